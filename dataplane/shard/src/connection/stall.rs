//! The timeouts for a peer that leaves an FPDU incomplete or blocks a close.

use std::time::Duration;

use rnic_iwarp::CLOSE_TIMEOUT;

use super::State;
use crate::CloseReason;
use crate::llp::Llp;
use crate::time::{NEVER, Nanos, to_nanos};

/// What a connection is blocked on, and at which offset in the LLP's byte stream.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Stall {
    /// A close waits for the peer's window to open.
    Close(u64),
    /// The rest of an FPDU has not arrived.
    PartialFpdu(u64),
    /// The peer has closed, and its next Send waits for a receive WQE.
    UndeliveredSend(u64),
}

impl Stall {
    #[inline]
    fn detect(state: &State, llp: &impl Llp) -> Option<Self> {
        let close_stall = || Some(Self::Close(llp.get_statistics().bytes_acked));
        let read_offset = || llp.get_statistics().bytes_received - llp.unread_bytes() as u64;
        let rdma = match state {
            State::RdmaMode(rdma) => rdma,
            State::Closed(_) if llp.is_send_window_closed() && !llp.is_fully_acked() => {
                return close_stall();
            }
            _ => return None,
        };
        if rdma.stream().is_closing() && llp.is_send_window_closed() {
            close_stall()
        } else if llp.unread_bytes() == 0 {
            None
        } else if !rdma.is_rnr_waiting() {
            (!rdma.allows_partial_fpdu()).then(|| Self::PartialFpdu(read_offset()))
        } else {
            let is_unreported = rdma.has_undelivered_send() && !rdma.stream().is_receive_only();
            (llp.is_peer_closed() && is_unreported).then(|| Self::UndeliveredSend(read_offset()))
        }
    }
}

/// A connection's current stall and its deadline.
#[derive(Default)]
pub(super) struct StallTimer(Option<(Stall, Nanos)>);

impl StallTimer {
    /// Starts or stops the timer. Any progress in the byte stream restarts it.
    #[inline(always)]
    pub fn update(&mut self, state: &State, llp: &impl Llp, now: Nanos, fpdu_timeout: Duration) {
        let stall = Stall::detect(state, llp);
        if stall.is_some() || self.0.is_some() {
            self.set_stall(stall, now, fpdu_timeout);
        }
    }

    #[inline(never)]
    fn set_stall(&mut self, stall: Option<Stall>, now: Nanos, fpdu_timeout: Duration) {
        if stall != self.0.map(|(previous, _)| previous) {
            self.0 = stall.map(|stall| {
                let timeout = match stall {
                    Stall::PartialFpdu(_) => fpdu_timeout,
                    Stall::Close(_) | Stall::UndeliveredSend(_) => CLOSE_TIMEOUT,
                };
                (stall, now + to_nanos(timeout))
            });
        }
    }

    #[inline]
    pub fn deadline(&self) -> Nanos {
        self.0.map_or(NEVER, |(_, deadline)| deadline)
    }

    /// Returns the reason to report if the timer has expired.
    pub fn check_expiry(&self, now: Nanos) -> Option<CloseReason> {
        let (stall, _) = self.0.filter(|&(_, deadline)| deadline <= now)?;
        Some(match stall {
            Stall::Close(_) => CloseReason::CloseStalled,
            Stall::PartialFpdu(_) => CloseReason::PartialFpdu,
            Stall::UndeliveredSend(_) => CloseReason::PEER_CLOSED,
        })
    }
}
