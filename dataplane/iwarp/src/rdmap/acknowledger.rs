//! The ACKs and RNR NAKs that the receiver sends, on a stream with acknowledgements.

use std::time::Duration;

use super::control::ControlMessage;
use crate::ddp::Msn;
use crate::mpa::FpduWriter;

#[derive(Debug, Default)]
pub(super) struct Acknowledger {
    /// The message count in the last ACK or NAK.
    acked_count: u32,
    /// The MSN of a Send whose RNR NAK has yet to be sent.
    pending_nak: Option<Msn>,
    /// Whether requests are dropped, from an RNR NAK until the peer's `Resume`, or on UC until the end
    /// of a message.
    is_dropping: bool,
    /// The last Send that found no receive WQE, and the time of its first attempt.
    rnr_wait: Option<(Msn, Duration)>,
}

impl Acknowledger {
    /// Returns when the Send with `msn` first found no receive WQE, across its retransmissions.
    pub fn record_rnr_wait(&mut self, msn: Msn, now: Duration) -> Duration {
        self.rnr_wait.take_if(|wait| wait.0 != msn);
        self.rnr_wait.get_or_insert((msn, now)).1
    }

    /// Excludes `duration` from the time for which the last Send has waited.
    pub fn postpone_rnr_wait(&mut self, duration: Duration) {
        if let Some((_, start)) = &mut self.rnr_wait {
            *start += duration;
        }
    }

    pub fn queue_rnr_nak(&mut self, msn: Msn) {
        self.pending_nak = Some(msn);
        self.is_dropping = true;
    }

    pub fn set_dropping(&mut self, is_dropping: bool) {
        self.is_dropping = is_dropping;
    }

    #[inline]
    pub fn is_dropping(&self) -> bool {
        self.is_dropping
    }

    #[inline]
    pub fn is_nak_pending(&self) -> bool {
        self.pending_nak.is_some()
    }

    #[inline]
    pub fn is_ack_pending(&self, accepted: u32) -> bool {
        self.acked_count != accepted || self.is_nak_pending()
    }

    /// Writes the pending ACK or NAK. Returns false if it does not fit.
    #[inline]
    pub fn transmit(&mut self, writer: &mut FpduWriter, accepted: u32) -> bool {
        let message = match self.pending_nak {
            Some(msn) => ControlMessage::RnrNak { accepted, msn },
            None => ControlMessage::Ack(accepted),
        };
        let is_written = message.try_write(writer);
        if is_written {
            (self.acked_count, self.pending_nak) = (accepted, None);
        }
        is_written
    }
}
