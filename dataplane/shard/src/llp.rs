//! The boundary between MPA and its lower layer protocol (LLP, RFC 5044 §3): a reliable byte stream.
//!
//! The LLP owns all buffers. It offers received bytes to the upper layer protocol ([`Ulp`]), and
//! pulls bytes from it when it can send them. Dispatch is static in both directions.

mod ring;
mod socket;
mod tcp;

use crate::flow::Flow;
use crate::time::Nanos;
use crate::{CapturedBytes, CloseReason};

pub(crate) use ring::{Peer, RingIo, RingLlp};
pub(crate) use socket::{SocketContext, SocketLlp};
pub(crate) use tcp::TcpLlp;

/// An initiator on a local shard gets its "established" event from the control plane, and programs
/// expect that event before any completion. So it reads nothing after the MPA Reply until the event
/// has been sent.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum InputGate {
    Open,
    ClosesAfterReply,
    Closed,
}

/// The result of [`Llp::transmit`], which determines when to call it again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TransmitStatus {
    /// Call again after input or a timeout, or when the ULP has new data.
    Idle,
    /// The scheduling quantum is used up. Call again in the next poll iteration.
    QuantumExpired,
    /// Call again when the port's transmit queue has a free slot.
    PortFull,
    /// The next hop is being resolved. Call again when the link's route epoch changes.
    Resolving,
    /// Resolution of the next hop timed out.
    Unreachable,
}

/// The statistics of one LLP connection.
pub struct LlpStatistics {
    /// The number of bytes that the peer has acknowledged.
    pub bytes_acked: u64,
    /// The number of bytes received in order.
    pub bytes_received: u64,
    pub retransmissions: u64,
    /// The smoothed round-trip time.
    pub srtt: Nanos,
}

/// One connection of a lower layer protocol.
pub trait Llp: Sized {
    /// The state that a shard's connections of this type share, borrowed for one call.
    type Io<'a>;

    /// Aborts the connection and starts another active open, if the LLP can.
    fn reconnect(&mut self, _io: &mut Self::Io<'_>, _flow: Flow) -> Result<(), CloseReason> {
        Err(CloseReason::ClosedDuringSetup)
    }

    /// Sets the IP traffic class, if the LLP sends packets.
    fn set_traffic_class(&mut self, _traffic_class: u8) {}

    /// Offers the [`Self::unread_bytes`] to `ulp`.
    fn read(&mut self, io: &mut Self::Io<'_>, ulp: impl Ulp);

    /// Sends what is due, and new data from `ulp` as far as flow control allows.
    fn transmit(&mut self, io: &mut Self::Io<'_>, ulp: impl Ulp) -> TransmitStatus;

    /// Closes the send direction after all written data. Returns false if it is already closed or
    /// the connection is not established.
    fn close(&mut self) -> bool;

    /// Drops the connection, and resets it if the peer may still have state for it.
    fn abort(self, io: &mut Self::Io<'_>);

    /// Returns the time at which [`Self::handle_timeout`] must next be called.
    fn get_deadline(&self, io: &Self::Io<'_>) -> Nanos;

    /// Runs the expired timers. Call [`Self::transmit`] afterwards.
    fn handle_timeout(&mut self, io: &mut Self::Io<'_>);

    /// Restarts the timer that leads to [`CloseReason::PeerStalled`].
    fn restart_stall_timer(&mut self);

    /// Whether an active open is in progress.
    fn is_connecting(&self) -> bool;

    /// Whether the connection is open in at least one direction, or its close is unacknowledged.
    fn is_established(&self) -> bool;

    /// Returns the reason if the connection has failed.
    fn get_error(&self) -> Option<CloseReason>;

    /// Whether the peer has closed its send direction, and all of its data has been received.
    fn is_peer_closed(&self) -> bool;

    /// The number of received bytes that the ULP has not consumed.
    fn unread_bytes(&self) -> usize;

    /// Whether no written data and no close awaits acknowledgment.
    fn is_fully_acked(&self) -> bool;

    /// Whether the peer's flow control window is smaller than one maximum-length record.
    fn is_send_window_closed(&self) -> bool;

    /// Returns how many more bytes are guaranteed to fit the peer's window. Negative if written
    /// bytes lie beyond it.
    fn get_window_credit(&self) -> i64;

    /// Like [`Self::get_window_credit`], for the completion of signaled Writes.
    #[inline]
    fn get_write_credit(&self) -> i64 {
        self.get_window_credit()
    }

    /// After the peer has closed: its last value of [`Ulp::get_accepted_count`], if the LLP keeps it.
    fn get_final_ack(&self) -> Option<u32> {
        None
    }

    fn get_statistics(&self) -> LlpStatistics;
}

/// The upper layer protocol: the consumer and the producer of an LLP's byte streams.
pub trait Ulp {
    /// Consumes a prefix of `bytes` and returns its length. The LLP offers the rest again, with the
    /// data that follows it.
    fn consume(&mut self, bytes: &[u8]) -> usize;

    /// The minimum number of contiguous bytes that the next call to [`Self::consume`] needs.
    fn min_read_len(&self) -> usize;

    /// Reports out-of-order bytes at stream offset `position`. They are offered again in order.
    fn preview_out_of_order(&mut self, position: u64, bytes: &[u8]);

    /// The number of the peer's messages that have been accepted. It wraps.
    fn get_accepted_count(&self) -> u32;

    /// Reports the result of `copy_bytes` if a capture is running, for an LLP that has no frames.
    fn capture(&mut self, copy_bytes: impl FnOnce() -> CapturedBytes);

    /// Whether the peer is known to be rnic.
    fn is_peer_rnic(&self) -> bool;

    /// Whether received bytes are covered by a CRC.
    fn checks_crc(&self) -> bool;

    /// Whether work waits for the LLP's credit to grow.
    fn awaits_credit(&self) -> bool;

    /// Whether [`Self::write`] may have data.
    fn is_ready(&self) -> bool;

    /// Writes records at the start of `buffer` and returns their total length. All but the last
    /// must be `record_len` bytes long. If `buffer` is shorter than `record_len`, the ULP must not
    /// split a message to fill it.
    fn write(&mut self, buffer: &mut [u8], record_len: usize) -> usize;
}
