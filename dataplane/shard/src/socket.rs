//! The system calls behind connections on the kernel's TCP. The owners of a shard and of the
//! control plane supply them.

use std::io;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::Duration;

use rnic_iwarp::MpaRequest;
use serde::{Deserialize, Serialize};

use crate::{CloseReason, ConnectionReport, ListenerId, ShardReport};

/// The parameters of a shard's connections on the kernel's TCP.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SocketParams {
    /// The timeout for a peer whose TCP does not answer retransmissions or window probes.
    pub peer_timeout: Duration,
    /// The timeout for a peer whose TCP answers, but acknowledges no data.
    pub stall_timeout: Duration,
    /// The kernel's port numbers exceed those of a connection's addresses by this, with wraparound.
    pub port_offset: u16,
}

impl SocketParams {
    /// Converts an address of a connection to the kernel's.
    pub fn to_kernel_address(&self, address: SocketAddr) -> SocketAddr {
        SocketAddr::new(address.ip(), address.port().wrapping_add(self.port_offset))
    }

    /// Reverses [`Self::to_kernel_address`], and converts an IPv4-mapped address to IPv4.
    pub fn to_program_address(&self, address: SocketAddr) -> SocketAddr {
        let port = address.port().wrapping_sub(self.port_offset);
        SocketAddr::new(address.ip().to_canonical(), port)
    }
}

/// The fields of `TCP_INFO` that are used. One that the kernel lacks is zero.
#[derive(Clone, Copy, Debug, Default)]
pub struct SocketInfo {
    /// Whether the state is ESTABLISHED or CLOSE-WAIT.
    pub is_connected: bool,
    /// Whether the last retransmission, or the last two probes, have had no answer.
    pub is_peer_silent: bool,
    /// The time since the last ACK arrived.
    pub time_since_ack: Duration,
    /// The acknowledged sequence space, which includes an initiator's SYN.
    pub bytes_acked: u64,
    /// The sequence space received in order.
    pub bytes_received: u64,
    /// The number of bytes that have been queued and not transmitted.
    pub unsent_len: u32,
    /// The number of segments in flight.
    pub unacked_segment_count: u32,
    /// The peer's receive window, in bytes.
    pub snd_wnd: u32,
    /// The payload length of a full outbound segment.
    pub mss: u32,
    /// The number of retransmitted segments.
    pub retransmissions: u64,
    /// The smoothed round-trip time.
    pub srtt: Duration,
}

impl SocketInfo {
    /// Sets the TCP statistics of `report`.
    pub fn fill_report(&self, report: &mut ConnectionReport) {
        let syn_len = u64::from(report.conn.incoming_shard().is_none());
        report.bytes_sent = self.bytes_acked.saturating_sub(syn_len);
        report.bytes_received = self.bytes_received;
        report.retransmissions = self.retransmissions;
        report.rtt_ns = self.srtt.as_nanos() as u64;
        report.window_closed = self.unsent_len > 0 && self.snd_wnd < self.mss;
    }
}

/// A TCP socket that is connected or connecting. No call blocks or raises a signal.
pub trait Socket: AsFd + Send + Sync {
    /// Queues a prefix of `bytes`. If `ends_segment`, later bytes start a new segment.
    fn send(&self, bytes: &[u8], ends_segment: bool) -> io::Result<usize>;

    /// Returns 0 at the end of the stream.
    fn receive(&self, buffer: &mut [u8]) -> io::Result<usize>;

    /// Sends a FIN after the queued bytes.
    fn shut_down(&self);

    /// Makes the connection end with an RST once the socket is dropped.
    fn request_reset(&self);

    /// Aborts the connection, and starts a new one.
    fn reconnect(&self, local: SocketAddr, remote: SocketAddr) -> io::Result<()>;

    /// Returns and clears the pending error.
    fn take_error(&self) -> Option<io::Error>;

    /// Sets the IP traffic class.
    fn set_traffic_class(&self, traffic_class: u8);

    /// Reads `TCP_INFO`.
    fn query_info(&self) -> SocketInfo;
}

/// The changes of a socket that a [`Poller`] reports. Each includes the previous.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Interest {
    /// The socket is not registered.
    None,
    /// New bytes, the peer's FIN, or an error.
    Input,
    /// Also free space in the send buffer, and the end of the handshake.
    InputAndOutput,
}

/// The state of a socket at an event.
#[derive(Clone, Copy, Debug)]
pub struct Readiness {
    /// Whether it has unread bytes.
    pub is_readable: bool,
    /// Whether its send buffer has free space.
    pub is_writable: bool,
    /// Whether the peer's FIN has arrived, or the connection has failed.
    pub has_hangup: bool,
}

/// An edge-triggered set of sockets. Its descriptor is readable while it has events.
pub trait Poller: AsFd + Send + Sync {
    /// Changes the registration of `socket` from the first to the second interest.
    fn set_interest(
        &self,
        socket: BorrowedFd,
        key: usize,
        change: (Interest, Interest),
    ) -> io::Result<()>;

    /// The most incoming connections in setup that this process can afford descriptors for.
    fn get_max_pending_count(&self) -> usize;

    /// Calls `on_event` with the key of each socket that has an event. It does not block.
    fn poll(&self, on_event: &mut dyn FnMut(usize, Readiness));
}

/// A socket that is bound to a local address. Dropping it frees that address.
pub trait BoundSocket: Send {
    /// Starts to accept connections, which become [`IncomingSocket`]s of `listener`.
    fn listen(&mut self, listener: ListenerId) -> io::Result<()>;
}

/// Opens the sockets of a control plane. All addresses are the kernel's.
///
/// A [`Socket`] from here is closed gracefully once it is dropped, whichever processes still have it.
pub trait SocketProvider: Send + Sync {
    /// With `v6_only`, the address `::` excludes IPv4.
    fn bind(&self, address: SocketAddr, v6_only: bool) -> io::Result<Box<dyn BoundSocket>>;

    /// Starts an active open, and returns its local address. Port 0 selects an ephemeral port.
    fn connect(
        &self,
        local: SocketAddr,
        remote: SocketAddr,
    ) -> io::Result<(Arc<dyn Socket>, SocketAddr)>;

    /// Adds the kernel's counters for all of its past and present connections to `report`.
    fn add_counts_to(&self, report: &mut ShardReport);
}

/// The result of a passive open. Its addresses are the kernel's.
pub struct IncomingSocket {
    /// From [`BoundSocket::listen`].
    pub listener: ListenerId,
    /// The local address.
    pub local: SocketAddr,
    /// The remote address.
    pub remote: SocketAddr,
    /// The socket and its MPA Request, which is still unread, or the reason that there was none.
    pub result: Result<(Arc<dyn Socket>, MpaRequest), CloseReason>,
}
