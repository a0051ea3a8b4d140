//! RoCEv2 on the kernel's UDP sockets.

use std::collections::BTreeMap;
use std::ffi::c_int;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};

use nix::libc::{self, IPPROTO_IP, IPPROTO_IPV6, IPPROTO_UDP, SOL_SOCKET};
use nix::sys::socket::{
    ControlMessage, ControlMessageOwned, MsgFlags, SockaddrStorage, recvmsg, sendmsg,
};
use parking_lot::Mutex;
use rnic_shard::{DatagramHeader, UdpEnvelope};
use rustix::event::{Timespec, epoll};
use rustix::net::{AddressFamily, SocketFlags, SocketType, sockopt};

use super::to_ip_address;

/// The requested size of each socket's buffers. `net.core.rmem_max` and `wmem_max` limit it.
const BUFFER_SIZE: c_int = 4 << 20;

const IPV4_OPTIONS: &[(c_int, c_int, c_int)] = &[
    // The ICRC covers the flags and the ID. An unconnected socket with this option sends DF and 0.
    (IPPROTO_IP, libc::IP_MTU_DISCOVER, libc::IP_PMTUDISC_DO),
    (IPPROTO_IP, libc::IP_PKTINFO, 1),
    (IPPROTO_IP, libc::IP_RECVTOS, 1),
    (IPPROTO_IP, libc::IP_RECVTTL, 1),
    (IPPROTO_IP, libc::IP_MULTICAST_LOOP, 0),
];

const IPV6_OPTIONS: &[(c_int, c_int, c_int)] = &[
    (IPPROTO_IPV6, libc::IPV6_V6ONLY, 1),
    (IPPROTO_IPV6, libc::IPV6_DONTFRAG, 1),
    (IPPROTO_IPV6, libc::IPV6_RECVPKTINFO, 1),
    (IPPROTO_IPV6, libc::IPV6_RECVTCLASS, 1),
    (IPPROTO_IPV6, libc::IPV6_RECVHOPLIMIT, 1),
    (IPPROTO_IPV6, libc::IPV6_MULTICAST_LOOP, 0),
    // Adapters and rxe send no UDP checksum.
    (IPPROTO_UDP, libc::UDP_NO_CHECK6_RX, 1),
];

#[derive(Default)]
struct State {
    open_count: usize,
    port_offset: u16,
    /// The unicast sockets, with their bound addresses.
    sockets: Vec<(IpAddr, OwnedFd)>,
    /// One socket for each multicast group, because the kernel limits a socket to 20 memberships.
    groups: BTreeMap<IpAddr, OwnedFd>,
}

impl State {
    fn get_port(&self) -> u16 {
        rnic_link::ROCE_PORT + self.port_offset
    }
}

pub(super) struct UdpSockets {
    epoll_fd: OwnedFd,
    state: Mutex<State>,
}

impl UdpSockets {
    pub fn new() -> io::Result<Self> {
        Ok(Self {
            epoll_fd: epoll::create(epoll::CreateFlags::CLOEXEC)?,
            state: Mutex::default(),
        })
    }

    pub fn readiness_fd(&self) -> RawFd {
        self.epoll_fd.as_raw_fd()
    }

    /// Binds `addresses`, unless they are still bound. The IPv6 wildcard stands for both versions.
    pub fn open(&self, addresses: &[IpAddr], port_offset: u16) -> Result<(), (IpAddr, io::Error)> {
        let mut state = self.state.lock();
        if state.sockets.is_empty() || state.port_offset != port_offset {
            self.close_sockets(&mut state);
            state.port_offset = port_offset;
            let is_wildcard = addresses == [Ipv6Addr::UNSPECIFIED];
            let ipv4_wildcard = is_wildcard.then_some(Ipv4Addr::UNSPECIFIED.into());
            for &ip in ipv4_wildcard.iter().chain(addresses) {
                match self.bind_socket((ip, state.get_port()).into()) {
                    Ok(socket) => state.sockets.push((ip, socket)),
                    // The kernel has no IPv6.
                    Err(error)
                        if is_wildcard && error.raw_os_error() == Some(libc::EAFNOSUPPORT) => {}
                    Err(error) => {
                        self.close_sockets(&mut state);
                        return Err((ip, error));
                    }
                }
            }
        }
        state.open_count += 1;
        Ok(())
    }

    pub fn release(&self) {
        let mut state = self.state.lock();
        state.open_count -= 1;
        if state.open_count == 0 {
            self.close_sockets(&mut state);
        }
    }

    fn close_sockets(&self, state: &mut State) {
        for (_, socket) in state.sockets.drain(..) {
            // Closing is not enough, because a forked child may have the descriptor too.
            let _ = epoll::delete(&self.epoll_fd, socket);
        }
    }

    fn bind_socket(&self, address: SocketAddr) -> io::Result<OwnedFd> {
        let socket = create_socket(address.ip())?;
        rustix::net::bind(&socket, &address)?;
        let data = epoll::EventData::new_u64(socket.as_raw_fd() as u64);
        epoll::add(&self.epoll_fd, &socket, data, epoll::EventFlags::IN)?;
        Ok(socket)
    }

    pub fn join_group(&self, group: IpAddr, interface_index: u32) -> io::Result<()> {
        let mut state = self.state.lock();
        // A wildcard socket receives every group that any socket has joined.
        let socket = match group {
            _ if state.sockets.iter().any(|(ip, _)| ip.is_unspecified()) => create_socket(group),
            IpAddr::V4(_) => self.bind_socket((group, state.get_port()).into()),
            IpAddr::V6(group) => {
                let address = SocketAddrV6::new(group, state.get_port(), 0, interface_index);
                self.bind_socket(address.into())
            }
        }?;
        match group {
            IpAddr::V4(group) => {
                let (any, index) = (Ipv4Addr::UNSPECIFIED, interface_index);
                sockopt::set_ip_add_membership_with_ifindex(&socket, &group, &any, index)
            }
            IpAddr::V6(group) => sockopt::set_ipv6_add_membership(&socket, &group, interface_index),
        }?;
        state.groups.insert(group, socket);
        Ok(())
    }

    pub fn leave_group(&self, group: IpAddr) {
        if let Some(socket) = self.state.lock().groups.remove(&group) {
            let _ = epoll::delete(&self.epoll_fd, socket);
        }
    }

    /// If `interface_index` is 0, the kernel's routes select the interface.
    pub fn send(
        &self,
        header: &DatagramHeader,
        interface_index: u32,
        payload: &[u8],
    ) -> io::Result<()> {
        let (state, source) = (self.state.lock(), header.source);
        let can_send = |ip: IpAddr| ip == source || ip == super::get_wildcard_address(source);
        let (_, socket) = (state.sockets.iter().find(|(ip, _)| can_send(*ip)))
            .ok_or(io::ErrorKind::AddrNotAvailable)?;
        let destination = SocketAddr::new(header.destination, state.get_port());
        let send_with = |control: &[ControlMessage]| {
            let (buffers, address) = ([IoSlice::new(payload)], SockaddrStorage::from(destination));
            sendmsg(
                socket.as_raw_fd(),
                &buffers,
                control,
                MsgFlags::empty(),
                Some(&address),
            )
        };
        let hop_limit = header.hop_limit.max(1).into();
        let result = match source {
            IpAddr::V4(source) => send_with(&[
                ControlMessage::Ipv4PacketInfo(&libc::in_pktinfo {
                    ipi_ifindex: interface_index as _,
                    ipi_spec_dst: libc::in_addr {
                        s_addr: source.to_bits().to_be(),
                    },
                    ipi_addr: libc::in_addr { s_addr: 0 },
                }),
                ControlMessage::Ipv4Ttl(&hop_limit),
                ControlMessage::Ipv4Tos(&header.traffic_class),
            ]),
            IpAddr::V6(source) => send_with(&[
                ControlMessage::Ipv6PacketInfo(&libc::in6_pktinfo {
                    ipi6_ifindex: interface_index,
                    ipi6_addr: libc::in6_addr {
                        s6_addr: source.octets(),
                    },
                }),
                ControlMessage::Ipv6HopLimit(&hop_limit),
                ControlMessage::Ipv6TClass(&header.traffic_class.into()),
            ]),
        };
        result.map(drop).map_err(|errno| match errno {
            nix::Error::EMSGSIZE => io::ErrorKind::FileTooLarge.into(),
            _ => errno.into(),
        })
    }

    pub fn receive(&self, buffer: &mut [u8]) -> Option<(UdpEnvelope, usize)> {
        // The lock keeps the descriptor open. epoll returns the readable ones in round-robin order.
        let (state, mut events) = (self.state.lock(), [MaybeUninit::uninit()]);
        let (events, _) =
            epoll::wait(&self.epoll_fd, &mut events, Some(&Timespec::default())).ok()?;
        let socket = events.first()?.data.u64() as RawFd;
        let mut control = nix::cmsg_space!(libc::in6_pktinfo, c_int, c_int);
        let buffers = &mut [IoSliceMut::new(buffer)];
        let message: nix::sys::socket::RecvMsg<SockaddrStorage> =
            recvmsg(socket, buffers, Some(&mut control), MsgFlags::empty()).ok()?;
        let address = message.address?;
        let ipv4_port = address.as_sockaddr_in().map(|v4| v4.port());
        let port = ipv4_port.or_else(|| address.as_sockaddr_in6().map(|v6| v6.port()))?;
        let (mut destination, mut traffic_class, mut hop_limit) = (None, 0, 0);
        for control in message.cmsgs().ok()? {
            match control {
                ControlMessageOwned::Ipv4PacketInfo(info) => {
                    destination = Some(info.ipi_addr.s_addr.to_ne_bytes().into());
                }
                ControlMessageOwned::Ipv6PacketInfo(info) => {
                    destination = Some(info.ipi6_addr.s6_addr.into());
                }
                ControlMessageOwned::Ipv4Tos(value) => traffic_class = value,
                ControlMessageOwned::Ipv6TClass(value) => traffic_class = value as u8,
                ControlMessageOwned::Ipv4Ttl(value) | ControlMessageOwned::Ipv6HopLimit(value) => {
                    hop_limit = value as u8;
                }
                _ => {}
            }
        }
        let envelope = UdpEnvelope {
            source: to_ip_address(&address)?,
            destination: destination?,
            source_port: port.wrapping_sub(state.port_offset),
            traffic_class,
            hop_limit,
        };
        Some((envelope, message.bytes))
    }
}

/// Creates a nonblocking socket with the IP version of `ip`.
fn create_socket(ip: IpAddr) -> io::Result<OwnedFd> {
    let (family, options) = match ip {
        IpAddr::V4(_) => (AddressFamily::INET, IPV4_OPTIONS),
        IpAddr::V6(_) => (AddressFamily::INET6, IPV6_OPTIONS),
    };
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    let socket = rustix::net::socket_with(family, SocketType::DGRAM, flags, None)?;
    let sizes = [libc::SO_RCVBUF, libc::SO_SNDBUF].map(|name| (SOL_SOCKET, name, BUFFER_SIZE));
    for (level, name, value) in options.iter().chain(&sizes) {
        let (value, len) = (std::ptr::from_ref(value).cast(), size_of::<c_int>() as _);
        // SAFETY: `value` points to a `c_int`, whose size is `len`.
        nix::Error::result(unsafe {
            libc::setsockopt(socket.as_raw_fd(), *level, *name, value, len)
        })?;
    }
    Ok(socket)
}
