//! The connection's state machine (RFC 9293 §3.3.2), which is one smoltcp socket.
//!
//! The socket sees the connection with its data removed, as through a SYN proxy with a sequence
//! offset: in each direction the SYN has position -1 and the FIN position 0. It gets each received
//! segment that can change the state, and decides which SYN, FIN and RST to send. Its headers have
//! placeholder addresses, so one `Interface` serves all connections of a shard.

use std::net::Ipv4Addr;

use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{self, ChecksumCapabilities, DeviceCapabilities, Medium};
use smoltcp::socket::tcp::{self, SocketBuffer};
use smoltcp::time::Instant;
use smoltcp::wire::{
    HardwareAddress, IpCidr, IpProtocol, Ipv4Packet, Ipv4Repr, TcpControl, TcpPacket, TcpRepr,
    TcpSeqNumber, TcpTimestampRepr,
};

use crate::clock::{MICROSECOND, Nanos};
use crate::segment::{Options, Segment};

pub(crate) use smoltcp::socket::tcp::State as SocketState;

const LOCAL_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 1);
const REMOTE_IP: Ipv4Addr = Ipv4Addr::new(192, 0, 2, 2);
const PORT: u16 = 1;
const IP_HEADER_LEN: usize = 20;
/// The length of an IPv4 header plus a TCP header with the maximum length of options.
const MAX_PACKET_LEN: usize = IP_HEADER_LEN + 60;

/// A smoltcp device that holds one input packet and one output packet.
struct SinglePacketDevice<'a> {
    input: Option<&'a [u8]>,
    output: TxPacket,
}

struct RxPacket<'a>(&'a [u8]);

struct TxPacket {
    bytes: [u8; MAX_PACKET_LEN],
    len: usize,
}

impl<'a> SinglePacketDevice<'a> {
    fn new(input: Option<&'a [u8]>) -> Self {
        let bytes = [0; MAX_PACKET_LEN];
        let output = TxPacket { bytes, len: 0 };
        Self { input, output }
    }
}

impl phy::RxToken for RxPacket<'_> {
    fn consume<R, F: FnOnce(&[u8]) -> R>(self, read: F) -> R {
        read(self.0)
    }
}

impl phy::TxToken for &mut TxPacket {
    fn consume<R, F: FnOnce(&mut [u8]) -> R>(self, len: usize, write: F) -> R {
        self.len = len;
        write(&mut self.bytes[..len])
    }
}

impl phy::Device for SinglePacketDevice<'_> {
    type RxToken<'a>
        = RxPacket<'a>
    where
        Self: 'a;
    type TxToken<'a>
        = &'a mut TxPacket
    where
        Self: 'a;

    fn receive(&mut self, _: Instant) -> Option<(RxPacket<'_>, &mut TxPacket)> {
        Some((RxPacket(self.input.take()?), &mut self.output))
    }

    fn transmit(&mut self, _: Instant) -> Option<&mut TxPacket> {
        Some(&mut self.output)
    }

    fn capabilities(&self) -> DeviceCapabilities {
        let mut capabilities = DeviceCapabilities::default();
        capabilities.medium = Medium::Ip;
        capabilities.max_transmission_unit = u16::MAX.into();
        capabilities.checksum = ChecksumCapabilities::ignored();
        capabilities
    }
}

/// Creates the interface that all sockets of a shard share.
pub(crate) fn create_interface() -> Interface {
    let device = &mut SinglePacketDevice::new(None);
    let mut interface = Interface::new(Config::new(HardwareAddress::Ip), device, Instant::ZERO);
    interface.update_ip_addrs(|addresses| addresses.extend([IpCidr::new(LOCAL_IP.into(), 24)]));
    interface
}

fn to_instant(now: Nanos) -> Instant {
    Instant::from_micros((now / MICROSECOND) as i64)
}

/// The options that a SYN has. Their values depend on the route, the receive buffer and the clock,
/// so the `Endpoint` fills them in.
#[derive(Clone, Copy, Default)]
pub(crate) struct SynOptions {
    pub window_scale: bool,
    pub sack_permitted: bool,
    pub timestamps: bool,
}

impl SynOptions {
    const ALL: Self = Self {
        window_scale: true,
        sack_permitted: true,
        timestamps: true,
    };

    /// Returns those that `options` has too.
    pub fn intersect(self, options: &Options) -> Self {
        Self {
            window_scale: self.window_scale && options.scale.is_some(),
            sack_permitted: self.sack_permitted && options.sack_permitted,
            timestamps: self.timestamps && options.timestamp.is_some(),
        }
    }
}

/// A received segment in the socket's sequence space.
pub(crate) struct Input<'a> {
    pub control: TcpControl,
    pub position: i64,
    pub ack: Option<i64>,
    pub segment: &'a Segment<'a>,
}

/// A segment that the socket sends.
#[derive(Clone, Copy)]
pub(crate) enum Output {
    Syn(SynOptions),
    Ack,
    Fin,
    Rst,
}

pub(crate) struct Socket {
    set: SocketSet<'static>,
    handle: SocketHandle,
    /// The socket's own ISS + 1, known once it has sent a SYN.
    first_sequence: TcpSeqNumber,
}

impl Socket {
    /// Creates a socket in SYN-SENT if `is_active`, and otherwise in LISTEN.
    pub fn new(interface: &mut Interface, is_active: bool) -> Option<Self> {
        let create_buffer = || SocketBuffer::new(&mut [][..]);
        let mut socket = tcp::Socket::new(create_buffer(), create_buffer());
        socket.set_ack_delay(None);
        socket.set_tsval_generator(Some(|| 0));
        match is_active {
            true => {
                (socket.connect(interface.context(), (REMOTE_IP, PORT), (LOCAL_IP, PORT))).ok()?
            }
            false => socket.listen(PORT).ok()?,
        }
        let mut set = SocketSet::new(Vec::with_capacity(1));
        Some(Self {
            handle: set.add(socket),
            set,
            first_sequence: TcpSeqNumber(0),
        })
    }

    pub fn state(&self) -> SocketState {
        self.set.get::<tcp::Socket>(self.handle).state()
    }

    /// The CLOSE call (RFC 9293 §3.10.4).
    pub fn close(&mut self) {
        self.set.get_mut::<tcp::Socket>(self.handle).close();
    }

    /// The ABORT call (RFC 9293 §3.10.5).
    pub fn abort(&mut self) {
        self.set.get_mut::<tcp::Socket>(self.handle).abort();
    }

    /// Processes a segment, and returns the socket's reply to it. Call [`Self::poll`] afterwards.
    pub fn receive(
        &mut self,
        interface: &mut Interface,
        now: Nanos,
        input: Input,
    ) -> Option<Output> {
        let (options, first_sequence) = (&input.segment.options, self.first_sequence.0);
        let tcp = TcpRepr {
            src_port: PORT,
            dst_port: PORT,
            control: input.control,
            seq_number: TcpSeqNumber(input.position as i32),
            ack_number: (input.ack)
                .map(|ack| TcpSeqNumber(first_sequence.wrapping_add(ack as i32))),
            window_len: input.segment.window,
            window_scale: options.scale,
            max_seg_size: options.mss,
            sack_permitted: options.sack_permitted,
            sack_ranges: [None; 3],
            timestamp: (options.timestamp).map(|(value, echo)| TcpTimestampRepr::new(value, echo)),
            payload: &[],
        };
        let ip = Ipv4Repr {
            src_addr: REMOTE_IP,
            dst_addr: LOCAL_IP,
            next_header: IpProtocol::Tcp,
            payload_len: tcp.header_len(),
            hop_limit: 1,
        };
        let packet = &mut [0; MAX_PACKET_LEN][..IP_HEADER_LEN + tcp.header_len()];
        let checksums = &ChecksumCapabilities::ignored();
        ip.emit(&mut Ipv4Packet::new_unchecked(&mut *packet), checksums);
        let header = &mut TcpPacket::new_unchecked(&mut packet[IP_HEADER_LEN..]);
        tcp.emit(header, &REMOTE_IP.into(), &LOCAL_IP.into(), checksums);
        let mut device = SinglePacketDevice::new(Some(packet));
        interface.poll_ingress_single(to_instant(now), &mut device, &mut self.set);
        self.parse_output(&device.output)
    }

    /// Runs the socket's timers, and returns its next segment.
    pub fn poll(&mut self, interface: &mut Interface, now: Nanos) -> Option<Output> {
        let mut device = SinglePacketDevice::new(None);
        interface.poll_egress(to_instant(now), &mut device, &mut self.set);
        self.parse_output(&device.output)
    }

    fn parse_output(&mut self, packet: &TxPacket) -> Option<Output> {
        let segment = Segment::parse(&packet.bytes[..packet.len], IP_HEADER_LEN)?;
        Some(if segment.rst {
            Output::Rst
        } else if segment.syn {
            self.first_sequence = TcpSeqNumber(segment.sequence as i32) + 1;
            Output::Syn(SynOptions::ALL.intersect(&segment.options))
        } else if segment.fin {
            Output::Fin
        } else {
            Output::Ack
        })
    }
}
