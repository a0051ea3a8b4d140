//! Round-robin between the requester and the responder, by whole messages (RFC 5041 §5.3).

use rnic_qp::{EngineContext, QpError, QueuePair};

use super::receiver::MessageCounts;
use super::requester::Requester;
use super::responder::Responder;
use crate::error::StreamError;
use crate::mpa::FpduWriter;

/// Bounds one call. The buffer does not, because local WQEs write nothing to it.
const MAX_STEPS: usize = 4096;

/// An error, and the part that found it.
pub(crate) enum TransmitError {
    Requester(StreamError),
    Responder(QpError),
}

#[derive(Debug, Default)]
pub(crate) struct Arbiter {
    /// Whether a WQE goes before the next response.
    is_requester_next: bool,
}

impl Arbiter {
    /// Writes requests and responses until `writer` is full or neither part is ready. While
    /// `is_closing`, responses count as progress too.
    #[inline]
    pub fn transmit(
        &mut self,
        context: &mut EngineContext,
        qp: &mut QueuePair,
        writer: &mut FpduWriter,
        (requester, responder): (&mut Requester, &mut Responder),
        delivered: MessageCounts,
        is_closing: bool,
    ) -> Result<(), TransmitError> {
        for _ in 0..MAX_STEPS {
            if writer.is_full() {
                break;
            }
            let may_respond = responder.is_ready(delivered) && !requester.is_mid_message();
            if !may_respond || (self.is_requester_next && !responder.is_mid_message()) {
                if requester
                    .transmit(context, qp, writer)
                    .map_err(TransmitError::Requester)?
                {
                    self.is_requester_next = false;
                    requester.record_progress(context.now);
                    continue;
                }
                // A WQE that did not fit stays next.
                if !may_respond || requester.is_ready(qp) {
                    break;
                }
            }
            if !responder
                .transmit(context, qp, writer)
                .map_err(TransmitError::Responder)?
            {
                break;
            }
            self.is_requester_next = true;
            if is_closing {
                requester.record_progress(context.now);
            }
        }
        Ok(())
    }
}
