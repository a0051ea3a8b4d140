//! The first FPDU in each direction: the ready-to-receive (RTR) message of peer-to-peer mode
//! (RFC 6581 §9.2), and the [`Signature`] by which two rnic ends identify each other.

use std::time::Duration;

use rnic_queues::{PeerQp, QpSpec, Remote, Stag};

use super::extensions::{PeerKind, Signature};
use super::messages::ReadRequest;
use super::opcode::Opcode;
use super::receiver::Receiver;
use super::requester::Requester;
use super::responder::Responder;
use super::segment::{Segment, TaggedSegment, UntaggedSegment};
use crate::config::StreamConfig;
use crate::ddp::Msn;
use crate::mpa::{FpduWriter, RtrForms};

/// The buffer that zero-length messages name. Some adapters reserve STag 0, so siw uses 1 too.
const DUMMY_BUFFER: Remote = Remote {
    stag: Stag(1),
    offset: 0,
};

/// siw misses bytes that arrive just after its MPA Reply until more follow. So while nothing has been
/// received, another zero-length Write is sent after each of these intervals.
const RESEND_INTERVALS: [Duration; 3] = [
    Duration::from_millis(10),
    Duration::from_millis(200),
    Duration::from_secs(2),
];

/// Time for the initiator to read the MPA Reply. siw fails if more bytes follow it in one read.
const SPEAK_FIRST_DELAY: Duration = Duration::from_millis(500);

/// How long an initiator waits for the responder's [`Signature`]. Other implementations send none.
const SIGNATURE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
enum RtrState {
    /// The initiator has to send an RTR message in one of these forms.
    SendRtr(RtrForms),
    /// Either side has to send a zero-length Write with this signature, or with tagged offset 0.
    SendSignature(Option<Signature>),
    /// The initiator awaits the responder's signature until this deadline.
    AwaitSignature(Duration),
    /// The initiator has resent its RTR message this many times, and does again at the deadline.
    AwaitResend(u8, Duration),
    /// That deadline has expired.
    ResendRtr(u8),
    /// The responder awaits the first FPDU, which may be an RTR message in one of these forms.
    AwaitRtr(RtrForms),
    /// With `mpa.speak_first`, the responder awaits the first FPDU only until this deadline.
    DelayFirstFpdu(Duration),
    /// The responder has to answer an RTR Read with this sink. It uses no slot of the IRD.
    SendReadResponse(Remote),
    Done,
}

#[derive(Debug)]
pub(crate) struct RtrExchange {
    state: RtrState,
    is_initiator: bool,
    awaits_first_fpdu: bool,
    /// The forms that the MPA Reply allows, in peer-to-peer mode.
    forms: Option<RtrForms>,
    /// The local one. It also has `has_infinite_rnr_retry` if the peer's has.
    signature: Signature,
    /// False if the peer is known to be rnic, which always answers a signature.
    has_signature_timeout: bool,
}

impl RtrExchange {
    pub fn new(
        qp: &QpSpec,
        is_initiator: bool,
        forms: Option<RtrForms>,
        peer: PeerKind,
        has_infinite_rnr_retry: bool,
        config: &StreamConfig,
        now: Duration,
    ) -> Self {
        qp.send.store_peer_qp(match peer {
            PeerKind::Unknown => PeerQp::Pending,
            PeerKind::Standard | PeerKind::Rnic => PeerQp::Unavailable,
        });
        let signature = Signature {
            qp: qp.id,
            has_infinite_rnr_retry,
        };
        let state = match (is_initiator, forms) {
            (false, None) if config.speak_first => {
                RtrState::DelayFirstFpdu(now + SPEAK_FIRST_DELAY)
            }
            (false, _) => RtrState::AwaitRtr(forms.unwrap_or_default()),
            (true, _) if peer == PeerKind::Unknown => RtrState::SendSignature(Some(signature)),
            (true, _) => forms.map_or(RtrState::Done, RtrState::SendRtr),
        };
        Self {
            state,
            is_initiator,
            awaits_first_fpdu: true,
            forms,
            signature,
            has_signature_timeout: !config.waits_for_stopped_peer,
        }
    }

    /// Cancels the exchange, because the negotiation has failed.
    pub fn cancel(&mut self) {
        self.state = RtrState::Done;
    }

    pub fn is_initiator(&self) -> bool {
        self.is_initiator
    }

    #[inline]
    pub fn awaits_first_fpdu(&self) -> bool {
        self.awaits_first_fpdu
    }

    pub fn has_infinite_rnr_retry(&self) -> bool {
        self.signature.has_infinite_rnr_retry
    }

    #[inline]
    pub fn wants_to_transmit(&self) -> bool {
        matches!(
            self.state,
            RtrState::SendRtr(_)
                | RtrState::SendSignature(_)
                | RtrState::SendReadResponse(_)
                | RtrState::ResendRtr(_)
        )
    }

    #[inline]
    pub fn deadline(&self) -> Option<Duration> {
        match self.state {
            RtrState::AwaitResend(_, deadline)
            | RtrState::AwaitSignature(deadline)
            | RtrState::DelayFirstFpdu(deadline) => Some(deadline),
            _ => None,
        }
    }

    /// The RTR message is resent only while the peer `may_be_siw`.
    pub fn handle_timeout(
        &mut self,
        qp: &QpSpec,
        now: Duration,
        may_be_siw: bool,
        requester: &mut Requester,
    ) {
        self.state = match self.state {
            RtrState::DelayFirstFpdu(deadline) if deadline <= now => {
                requester.allow_transmit();
                RtrState::Done
            }
            RtrState::AwaitSignature(deadline) if deadline <= now => {
                qp.send.store_peer_qp(PeerQp::Unavailable);
                requester.set_peer(PeerKind::Standard);
                RtrState::Done
            }
            RtrState::AwaitResend(..) if !may_be_siw => RtrState::Done,
            RtrState::AwaitResend(count, deadline) if deadline <= now => RtrState::ResendRtr(count),
            state => state,
        };
    }

    /// Writes the pending message. `writer` must still be empty.
    #[cold]
    pub fn transmit(&mut self, writer: &mut FpduWriter, requester: &mut Requester, now: Duration) {
        let mut write_empty = |opcode: Opcode, sink| {
            writer.try_write(opcode.create_tagged_header(sink, true).encode(), &[])
        };
        let is_written = match self.state {
            RtrState::SendReadResponse(sink) => write_empty(Opcode::ReadResponse, sink),
            RtrState::SendSignature(signature) => {
                let offset = signature.map_or(0, Signature::encode);
                write_empty(
                    Opcode::Write,
                    Remote {
                        offset,
                        ..DUMMY_BUFFER
                    },
                )
            }
            // The remaining segments of that message have the same effect.
            RtrState::ResendRtr(_) if requester.is_mid_message() => true,
            RtrState::SendRtr(RtrForms { write: true, .. }) | RtrState::ResendRtr(_) => {
                write_empty(Opcode::Write, DUMMY_BUFFER)
            }
            RtrState::SendRtr(RtrForms { read: true, .. }) => {
                let request = ReadRequest {
                    sink: DUMMY_BUFFER,
                    len: 0,
                    source: DUMMY_BUFFER,
                };
                requester.write_rtr_read(writer, &request)
            }
            RtrState::SendRtr(_) => requester.write_rtr_send(writer),
            RtrState::AwaitRtr(_)
            | RtrState::DelayFirstFpdu(_)
            | RtrState::AwaitResend(..)
            | RtrState::AwaitSignature(_)
            | RtrState::Done => false,
        };
        if is_written {
            let await_resend = |count: u8| match RESEND_INTERVALS.get(usize::from(count)) {
                Some(&interval) => RtrState::AwaitResend(count, now + interval),
                None => RtrState::Done,
            };
            self.state = match self.state {
                RtrState::SendRtr(RtrForms { write: true, .. }) => await_resend(0),
                RtrState::SendSignature(_)
                    if requester.peer() == PeerKind::Unknown && self.has_signature_timeout =>
                {
                    RtrState::AwaitSignature(now + SIGNATURE_TIMEOUT)
                }
                RtrState::ResendRtr(count) => await_resend(count + 1),
                _ => RtrState::Done,
            };
        }
    }

    /// Handles the peer's first segment. Returns true if it is an RTR message or a signature, which
    /// needs no further processing.
    #[cold]
    pub fn handle_first_segment(
        &mut self,
        segment: &Segment,
        first_msn: Msn,
        qp: &QpSpec,
        requester: &mut Requester,
        receiver: &mut Receiver,
        responder: &mut Responder,
    ) -> bool {
        self.awaits_first_fpdu = false;
        let signature =
            Signature::parse(segment).filter(|_| self.forms.is_some_and(Signature::is_possible));
        if requester.peer() != PeerKind::Rnic {
            let (peer, peer_qp) = match signature.filter(|_| !qp.strict) {
                Some(signature) => {
                    self.signature.has_infinite_rnr_retry |= signature.has_infinite_rnr_retry;
                    (PeerKind::Rnic, PeerQp::Known(signature.qp))
                }
                None => (PeerKind::Standard, PeerQp::Unavailable),
            };
            qp.send.store_peer_qp(peer_qp);
            requester.set_peer(peer);
        }
        if self.is_initiator {
            if let RtrState::AwaitSignature(_) = self.state {
                self.state = RtrState::Done;
            }
            return signature.is_some();
        }
        requester.allow_transmit();
        if signature.is_some() {
            // In strict mode, a plain zero-length Write ends the initiator's wait for the signature.
            self.state = RtrState::SendSignature((!qp.strict).then_some(self.signature));
            return true;
        }
        let RtrState::AwaitRtr(forms) = std::mem::replace(&mut self.state, RtrState::Done) else {
            return false;
        };
        match *segment {
            Segment::Tagged(TaggedSegment {
                opcode,
                header,
                payload,
            }) => forms.write && opcode == Opcode::Write && header.is_last && payload.is_empty(),
            Segment::Untagged(UntaggedSegment {
                opcode,
                header,
                payload,
            }) => match opcode {
                _ if !header.is_whole_message() || header.msn != first_msn => false,
                Opcode::Send if forms.send && payload.is_empty() => {
                    receiver.skip_send();
                    true
                }
                Opcode::ReadRequest if forms.read => {
                    let Ok(ReadRequest { sink, len: 0, .. }) = ReadRequest::parse(payload) else {
                        return false;
                    };
                    responder.skip_request();
                    self.state = RtrState::SendReadResponse(sink);
                    true
                }
                _ => false,
            },
        }
    }
}
