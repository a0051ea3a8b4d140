//! Tracks the bytes that the kernel has accepted: their acknowledgment, the peer's window, and the
//! timeouts of a silent or stalled peer.
//!
//! No event reports an ACK or a window update, so `TCP_INFO` is read on demand and by a timer.
//! `TCP_USER_TIMEOUT` cannot replace that timer: it also fails a peer whose window is only closed.

use std::cell::Cell;

use crate::CloseReason;
use crate::socket::{SocketInfo, SocketParams};
use crate::time::{NEVER, Nanos, to_nanos};

/// While something waits, the interval between checks is one eighth of the time without progress,
/// up to this.
const MAX_POLL_INTERVAL: Nanos = 100_000_000;
const CHECKS_PER_TIMEOUT: Nanos = 4;

/// What waits for the peer's TCP.
#[derive(Clone, Copy, Default)]
pub(super) enum Waiter {
    #[default]
    None,
    /// Output waits for space in the send buffer, which an event reports.
    Output,
    /// A completion or a close.
    Completion,
}

#[derive(Default)]
pub(super) struct Delivery {
    /// [`SocketInfo::bytes_acked`] before the first byte was sent.
    initial_acked_len: u64,
    /// The number of bytes that the kernel has accepted.
    pub sent_len: u64,
    pub acked_len: u64,
    /// The stream offset of the right edge of the peer's window.
    pub window_edge: u64,
    pub is_window_closed: bool,
    pub mss: usize,
    pub waiter: Cell<Waiter>,
    check_time: Nanos,
    /// Since when bytes have been outstanding, and none has been acknowledged.
    progress_time: Nanos,
    /// When the stall timer was last restarted. `NEVER` restarts it at the next check.
    stall_restart_time: Nanos,
}

impl Delivery {
    /// `info` is that of a connection that has just been established.
    pub fn new(info: &SocketInfo, now: Nanos) -> Self {
        let mut delivery = Self {
            initial_acked_len: info.bytes_acked,
            ..Self::default()
        };
        delivery.update(info, now);
        delivery
    }

    pub fn record_sent(&mut self, len: usize, now: Nanos) {
        if self.acked_len == self.sent_len {
            (self.check_time, self.progress_time) = (now, now);
        }
        self.sent_len += len as u64;
    }

    /// Returns the number of acknowledged bytes according to `info`, without the FIN.
    pub fn get_acked_len(&self, info: &SocketInfo) -> u64 {
        (info.bytes_acked.saturating_sub(self.initial_acked_len)).min(self.sent_len)
    }

    pub fn update(&mut self, info: &SocketInfo, now: Nanos) {
        let acked_len = self.get_acked_len(info);
        if acked_len > self.acked_len {
            (self.acked_len, self.progress_time) = (acked_len, now);
        }
        // Before Linux 5.4 `snd_wnd` is 0, and only transmitted bytes are known to fit the window.
        let transmitted_len = match info.is_connected {
            true => self.sent_len.saturating_sub(info.unsent_len.into()),
            false => 0,
        };
        let edge = transmitted_len.max(acked_len + u64::from(info.snd_wnd));
        self.window_edge = self.window_edge.max(edge);
        let is_window_closed = info.unsent_len > 0 && info.unacked_segment_count == 0;
        if is_window_closed && !self.is_window_closed {
            // The connection has had no opportunity to restart the timer for this reason.
            self.restart_stall_timer();
        }
        (self.is_window_closed, self.mss) = (is_window_closed, info.mss as usize);
        self.stall_restart_time = self.stall_restart_time.min(now);
        self.check_time = now;
    }

    pub fn restart_stall_timer(&mut self) {
        self.stall_restart_time = NEVER;
    }

    /// Returns the time of the next call to [`Self::check_timeouts`].
    pub fn get_deadline(&self, params: &SocketParams) -> Nanos {
        if self.acked_len == self.sent_len {
            return NEVER;
        }
        let timeout = to_nanos(params.peer_timeout.min(params.stall_timeout));
        let min_interval = match self.waiter.get() {
            Waiter::None => return self.check_time + timeout / CHECKS_PER_TIMEOUT,
            Waiter::Output => 1_000_000,
            Waiter::Completion => 50_000,
        };
        let interval = (self.check_time - self.progress_time) / 8;
        self.check_time + interval.clamp(min_interval, MAX_POLL_INTERVAL)
    }

    /// Like [`Self::update`]. Returns the reason if a timeout has expired.
    pub fn check_timeouts(
        &mut self,
        info: &SocketInfo,
        params: &SocketParams,
        now: Nanos,
    ) -> Option<CloseReason> {
        self.update(info, now);
        let silent_time = (now - self.progress_time).min(to_nanos(info.time_since_ack));
        let stalled_time = now - self.progress_time.max(self.stall_restart_time);
        if self.acked_len == self.sent_len {
            None
        } else if info.is_peer_silent && silent_time >= to_nanos(params.peer_timeout) {
            Some(CloseReason::PeerTimeout)
        } else {
            (stalled_time >= to_nanos(params.stall_timeout)).then_some(CloseReason::PeerStalled)
        }
    }
}
