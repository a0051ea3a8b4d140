//! The transmit side of a link: route lookup and packet output.

use std::net::IpAddr;
use std::time::Duration;

use crate::addresses::{Addresses, RouteError};
use crate::checksum::Checksum;
use crate::counters::DropCause;
use crate::device::{PortCapabilities, RxChecksum, TcpOffload, TxBuffer, TxFrame};
use crate::discovery::Discovery;
use crate::egress::Egress;
use crate::ethernet::{L2Address, Mac};
use crate::exception_path::ExceptionPath;
use crate::gso::{ChecksumMode, HeaderTemplate, Segmenter};
use crate::icmp;
use crate::interface::Interface;
use crate::ip::IpPacket;
use crate::neighbors::NeighborTable;
use crate::params::LinkParams;
use crate::route::{Route, RouteStatus};

/// A longer payload is gathered by the port, or written straight into its ring, where it can be.
const MAX_SMALL_PAYLOAD_LEN: usize = 2048;

/// Sends frames for one shard.
pub struct Transmitter {
    egress: Egress,
    offloads_checksums: bool,
    max_tso_packet_len: usize,
    /// Whether loopback packets need checksums, because fault injection may corrupt them.
    checksums_loopback: bool,
    interface: Interface,
    neighbors: NeighborTable,
    kernel: ExceptionPath,
    /// The source MAC address of the frame being delivered.
    rx_source_mac: Mac,
    /// Whether the frame being delivered came from loopback.
    is_delivering_loopback: bool,
}

impl Transmitter {
    pub(crate) fn new(
        params: &LinkParams,
        mac: Mac,
        capabilities: &PortCapabilities,
        egress: Egress,
        kernel: ExceptionPath,
    ) -> Self {
        let offloads_checksums = egress.owns_queue() && capabilities.tcp_checksum_offload;
        Self {
            egress,
            offloads_checksums,
            max_tso_packet_len: match offloads_checksums {
                true => capabilities.max_tso_packet_len.min(u16::MAX.into()),
                false => 0,
            },
            checksums_loopback: params.faults.is_some_and(|faults| faults.corrupt > 0.0),
            interface: Interface {
                l2_address: L2Address {
                    mac,
                    vlan: params.vlan.unwrap_or(0),
                },
                mtu: params.mtu.try_into().unwrap_or(u16::MAX),
                addresses: Addresses::new(params),
            },
            neighbors: NeighborTable::new(),
            kernel,
            rx_source_mac: [0; 6],
            is_delivering_loopback: false,
        }
    }

    /// Looks up the route from the local address `local` to `remote`.
    pub fn find_route(&self, local: IpAddr, remote: IpAddr) -> Result<Route, RouteError> {
        let same_family = local.is_ipv4() == remote.is_ipv4();
        if self.interface.addresses.is_local(remote) {
            let is_valid = same_family && self.interface.addresses.is_local(local);
            return is_valid
                .then(|| Route::local(remote))
                .ok_or(RouteError::InvalidSource);
        }
        let next_hop = self.interface.addresses.find_next_hop(remote)?;
        if !self.egress.has_port() {
            Err(RouteError::NoPort)
        } else if !same_family || !self.interface.addresses.is_port_address(local) {
            Err(RouteError::InvalidSource)
        } else {
            Ok(Route::via_next_hop(&self.interface, next_hop))
        }
    }

    /// Returns the route to a multicast `group` on the port, if `local` is one of its addresses, and
    /// the route on loopback.
    pub fn find_multicast_routes(&self, local: IpAddr, group: IpAddr) -> (Option<Route>, Route) {
        let is_on_port = self.egress.has_port() && self.interface.addresses.is_port_address(local);
        (
            is_on_port.then(|| Route::to_group(&self.interface, group)),
            Route::local(group),
        )
    }

    /// Creates a route to the source of the packet being delivered. It is usable immediately and
    /// needs no neighbor entry.
    pub fn create_reply_route(&self, _local: IpAddr, remote: IpAddr) -> Route {
        if self.interface.addresses.is_local(remote) {
            return Route::local(remote);
        }
        let next_hop = self.interface.addresses.find_next_hop(remote).ok();
        Route::via_next_hop(&self.interface, remote).with_reply_mac(
            self.egress.now(),
            self.rx_source_mac,
            next_hop,
        )
    }

    /// Refreshes `route` if it is stale, and returns whether frames can be sent on it now.
    #[inline]
    pub fn check_route(&mut self, now: Duration, route: &mut Route) -> RouteStatus {
        if !route.is_current(now, &self.neighbors)
            && let Err(status) = route.refresh(now, &mut self.neighbors)
        {
            return status;
        }
        match self.count_free_slots(route) {
            0 => RouteStatus::Full,
            _ => RouteStatus::Ready,
        }
    }

    /// Returns the number of frames that can be sent now on `route`, which must have passed
    /// [`Self::check_route`] in this poll iteration.
    #[inline]
    pub fn count_free_slots(&mut self, route: &Route) -> usize {
        self.egress.count_free_slots(route.is_local())
    }

    /// A counter that changes when a [`RouteStatus::Resolving`] route may have been resolved or have
    /// failed.
    #[inline]
    pub fn route_epoch(&self) -> u32 {
        self.neighbors.epoch()
    }

    /// Returns the maximum IP packet length for [`Self::send_tcp`] on `route`. It exceeds the MTU
    /// only with TSO.
    #[inline]
    pub fn get_max_tcp_packet_len(&self, route: &Route) -> usize {
        match route.is_local() || self.egress.is_capturing() {
            true => route.mtu(),
            false => self.max_tso_packet_len.max(route.mtu()),
        }
    }

    /// Returns the maximum length of `data` for [`Self::send_tcp`] on `route` now: a nonzero
    /// multiple of `segment_size`.
    #[inline]
    pub fn get_max_data_len(
        &mut self,
        route: &Route,
        headers_len: usize,
        segment_size: usize,
    ) -> usize {
        let max_packet_len = match self.has_tso(route) {
            true => self.max_tso_packet_len,
            false => u16::MAX.into(),
        };
        // A packet that the port rejects for TSO takes a slot for each segment.
        let segment_count = (max_packet_len - headers_len) / segment_size;
        segment_count.min(self.count_free_slots(route)).max(1) * segment_size
    }

    /// Whether the port, and not [`Self::send_tcp`], segments large packets on `route`.
    #[inline]
    pub fn has_tso(&self, route: &Route) -> bool {
        self.max_tso_packet_len > 0 && !route.is_local() && !self.egress.is_capturing()
    }

    /// Returns memory from which [`Self::send_tcp`] sends on `route` without a copy, if the port has
    /// any.
    #[inline]
    pub fn allocate_buffer(&mut self, route: &Route) -> Option<Box<dyn TxBuffer>> {
        self.has_tso(route).then(|| self.egress.allocate_buffer())?
    }

    /// Sends a TCP packet. `write_headers` gets a buffer that holds stale data, and writes its first
    /// `headers_len` bytes. `data` and the checksums are filled in afterwards. If `segment_size` is
    /// nonzero, `data` leaves in segments of that size, by TSO or by GSO.
    ///
    /// Returns false, and sends nothing, if the route is unresolved or the port is full.
    #[inline(always)]
    pub fn send_tcp(
        &mut self,
        route: &Route,
        headers_len: usize,
        data: &[u8],
        segment_size: u16,
        write_headers: impl FnOnce(&mut [u8]),
    ) -> bool {
        if !route.is_usable() {
            return false;
        }
        if segment_size > 0 || data.len() > MAX_SMALL_PAYLOAD_LEN {
            return HeaderTemplate::new(route.header(), headers_len, write_headers)
                .is_some_and(|headers| self.send_large_packet(route, headers, data, segment_size));
        }
        let checksum_mode = self.select_checksum_mode(route);
        let (l2_len, ip_len) = (route.header().len(), headers_len + data.len());
        let len = l2_len + ip_len;
        self.egress.send(route.is_local(), len, |frame| {
            let packet = &mut route.header().write(frame)[..ip_len];
            write_headers(packet);
            let sum = if checksum_mode == ChecksumMode::Software {
                let sum = Checksum::from_copy(data, &mut packet[headers_len..]);
                Some((data.len(), sum))
            } else {
                packet[headers_len..].copy_from_slice(data);
                None
            };
            let offload = match IpPacket::get_fast_path_len(packet) {
                _ if checksum_mode == ChecksumMode::Omit => None,
                Some(_) => fill_checksums(IpPacket::from_fast_path(packet), l2_len, sum),
                None => fill_checksums_slow_path(packet, l2_len, sum),
            };
            TxFrame { len, offload }
        })
    }

    #[inline(never)]
    fn send_large_packet(
        &mut self,
        route: &Route,
        mut headers: HeaderTemplate,
        data: &[u8],
        segment_size: u16,
    ) -> bool {
        if self.has_tso(route) {
            headers.set_payload_len(data.len());
            let frame = TxFrame {
                len: headers.as_bytes().len() + data.len(),
                offload: Some(headers.create_offload(segment_size)),
            };
            if self.egress.send_with_tail(frame, headers.as_bytes(), data) {
                return true;
            }
        }
        let (segment_size, count) = match usize::from(segment_size) {
            0 => (data.len(), 1),
            size => (size, data.len().div_ceil(size)),
        };
        let checksum_mode = self.select_checksum_mode(route);
        let mut segmenter = Segmenter::new(headers, data, segment_size, checksum_mode);
        let frames = (count, segmenter.max_frame_len());
        (self.egress).send_frames(route.is_local(), frames, |buffer| {
            segmenter.write_frame(buffer)
        })
    }

    #[inline(always)]
    fn select_checksum_mode(&self, route: &Route) -> ChecksumMode {
        match route.is_local() {
            _ if self.egress.is_capturing() => ChecksumMode::Software,
            true if !self.checksums_loopback => ChecksumMode::Omit,
            false if self.offloads_checksums => ChecksumMode::Offload,
            _ => ChecksumMode::Software,
        }
    }

    /// Sends the IP packet of `len` bytes that `write` builds. Returns false if the route is unresolved
    /// or no buffer is available.
    pub fn send_ip(&mut self, route: &Route, len: usize, write: impl FnOnce(&mut [u8])) -> bool {
        route.is_usable()
            && self
                .egress
                .send_packet(route.is_local(), route.header(), len, write)
    }

    /// Counts and captures an IP packet from `source` that a kernel socket has sent.
    pub fn record_socket_packet(&mut self, source: IpAddr, packet: &[u8]) {
        self.egress.record_socket_packet(source, packet);
    }

    /// Whether [`Self::deliver_socket_packet`] has a buffer.
    pub fn can_deliver_socket_packet(&mut self) -> bool {
        self.egress.count_free_slots(true) > 0
    }

    /// Queues an IP packet from `source`, which a kernel socket has received, on loopback.
    pub fn deliver_socket_packet(&mut self, source: IpAddr, packet: &[u8]) {
        if self.send_ip(&Route::local(source), packet.len(), |ip| {
            ip.copy_from_slice(packet)
        }) {
            let counters = self.egress.counters_mut();
            counters.local -= 1;
            counters.received += 1;
            counters.received_bytes += packet.len() as u64;
        }
    }

    /// Forwards the segment being delivered, which matches no connection or listener, to the kernel
    /// tap. Returns true if the kernel is now responsible for replying.
    pub fn forward_to_kernel(&mut self, ip: &[u8]) -> bool {
        if !self.kernel.is_enabled() || self.is_delivering_loopback {
            return false;
        }
        self.kernel
            .forward_packet(&self.interface, &mut self.egress, self.rx_source_mac, ip);
        true
    }

    /// Ends a poll iteration: sends due neighbor requests and flushes all queues. Returns true if
    /// frames remain staged.
    #[inline(always)]
    pub fn flush(&mut self) -> bool {
        if self
            .neighbors
            .deadline()
            .is_some_and(|due| due <= self.egress.now())
        {
            self.discovery().send_due_requests();
        }
        self.egress.flush() | self.kernel.flush()
    }

    #[inline]
    pub(crate) fn interface(&self) -> &Interface {
        &self.interface
    }

    #[inline]
    pub(crate) fn egress(&self) -> &Egress {
        &self.egress
    }

    #[inline]
    pub(crate) fn egress_mut(&mut self) -> &mut Egress {
        &mut self.egress
    }

    /// The time of the next ARP or neighbor solicitation retry.
    pub(crate) fn discovery_deadline(&self) -> Option<Duration> {
        self.neighbors.deadline()
    }

    /// Borrows the state that ARP and neighbor discovery operate on.
    #[inline]
    pub(crate) fn discovery(&mut self) -> Discovery<'_> {
        Discovery::new(
            &self.interface,
            &mut self.neighbors,
            &mut self.egress,
            self.rx_source_mac,
        )
    }

    /// Records the source of the frame that is about to be delivered, for replies to it.
    #[inline(always)]
    pub(crate) fn begin_delivery(&mut self, source_mac: Mac, is_loopback: bool) {
        (self.rx_source_mac, self.is_delivering_loopback) = (source_mac, is_loopback);
    }

    /// Whether loopback packets carry checksums that the receiver has to verify.
    #[inline(always)]
    pub(crate) fn checksums_loopback(&self) -> bool {
        self.checksums_loopback
    }

    /// Sends an echo reply to the source of the frame being delivered.
    pub(crate) fn send_echo_reply(&mut self, request: &IpPacket) -> Result<(), DropCause> {
        icmp::send_echo_reply(
            &self.interface,
            &mut self.egress,
            self.rx_source_mac,
            request,
        )
    }

    pub(crate) fn has_kernel_tap(&self) -> bool {
        self.kernel.is_enabled()
    }

    /// Forwards a frame from the port to the kernel tap, if there is one.
    pub(crate) fn forward_frame_to_kernel(
        &mut self,
        frame: &mut [u8],
        checksum_status: RxChecksum,
    ) {
        self.kernel
            .forward_frame(&mut self.egress, self.interface.mtu, frame, checksum_status);
    }
}

/// Fills in the IPv4 header checksum. `data` is the payload's length and sum: with it, fills in the
/// TCP checksum too; without it, returns an offload request.
#[inline(always)]
fn fill_checksums(
    mut ip: IpPacket,
    l2_len: usize,
    data: Option<(usize, Checksum)>,
) -> Option<TcpOffload> {
    if data.is_some() {
        ip.fill_payload_checksum(data);
    }
    ip.fill_header_checksum();
    data.is_none().then_some(TcpOffload {
        l2_len: l2_len as u8,
        l3_len: ip.header_len as u8,
        ipv6: ip.is_ipv6,
        segment_size: 0,
    })
}

#[inline(never)]
fn fill_checksums_slow_path(
    packet: &mut [u8],
    l2_len: usize,
    data: Option<(usize, Checksum)>,
) -> Option<TcpOffload> {
    fill_checksums(IpPacket::from_prefix(packet).ok()?, l2_len, data)
}
