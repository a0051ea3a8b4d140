//! Connection setup (RFC 5044 §7.1, RFC 6581): the negotiation of CRCs, markers, IRD, ORD and RTR.
//!
//! The active side creates an [`MpaInitiator`], sends its Request and parses the Reply. The passive
//! side parses a [`MpaRequest`], then accepts or rejects it. Both get [`NegotiatedParams`].

use rnic_qp::RcRetryAttributes;
use serde::{Deserialize, Serialize};

use crate::error::StreamError;
use crate::mpa::{Enhanced, FrameKind, RtrForms, SetupError, StartupFrame};
use crate::rdmap::Extensions;

/// The maximum length of an application's private data, with any MPA revision.
pub const MAX_PRIVATE_DATA: usize = 508;

/// The local parameters of an MPA Request or Reply.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MpaParams {
    /// The revision of a Request: 1 or 2. A Reply uses the revision of its Request.
    pub revision: u8,
    /// Whether CRCs are requested.
    pub crc: bool,
    /// Whether the peer must insert markers.
    pub markers: bool,
    /// Whether a Request of revision 2 requests peer-to-peer mode, in which either side may send first.
    pub peer_to_peer: bool,
    /// The maximum number of the peer's outstanding Reads and atomics.
    pub ird: u16,
    /// The maximum number of local outstanding Reads and atomics.
    pub ord: u16,
    /// At most [`MAX_PRIVATE_DATA`] bytes.
    pub private_data: Vec<u8>,
    /// Selects IB compatibility mode. Both ends must agree on it, which they do in the private data.
    pub ib_compat: Option<RcRetryAttributes>,
    /// The options for an rnic peer, without `ib_compat`. The startup frames do not carry them.
    pub extensions: Extensions,
    /// The IP traffic class that the LLP is to use.
    pub traffic_class: u8,
}

impl Default for MpaParams {
    fn default() -> Self {
        Self {
            revision: 2,
            crc: true,
            markers: false,
            peer_to_peer: true,
            ird: 16,
            ord: 16,
            private_data: Vec::new(),
            ib_compat: None,
            extensions: Extensions::default(),
            traffic_class: 0,
        }
    }
}

/// The parameters in the peer's Request or Reply.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PeerMpaParams {
    /// The MPA revision: 1 or 2.
    pub revision: u8,
    /// Whether the peer requests CRCs.
    pub crc: bool,
    /// Whether the peer requires markers.
    pub markers: bool,
    /// Whether the peer uses peer-to-peer mode.
    pub peer_to_peer: bool,
    /// The peer's IRD, if its frame has one.
    pub ird: Option<u16>,
    /// The peer's ORD, if its frame has one.
    pub ord: Option<u16>,
    /// The peer application's private data.
    pub private_data: Vec<u8>,
}

impl From<&StartupFrame> for PeerMpaParams {
    fn from(frame: &StartupFrame) -> Self {
        let is_negotiated = |depth: &u16| *depth != Enhanced::NOT_NEGOTIATED;
        Self {
            revision: frame.revision,
            crc: frame.crc,
            markers: frame.markers,
            peer_to_peer: frame.enhanced.is_some_and(|words| words.rtr.is_some()),
            ird: frame.enhanced.map(|words| words.ird).filter(is_negotiated),
            ord: frame.enhanced.map(|words| words.ord).filter(is_negotiated),
            private_data: frame.private_data.clone(),
        }
    }
}

/// The local end's role in the MPA exchange.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Role {
    /// It sent the Request.
    Initiator,
    /// It sent the Reply.
    Responder,
}

/// The negotiated parameters of a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NegotiatedParams {
    /// The local role.
    pub role: Role,
    /// The MPA revision: 1 or 2.
    pub revision: u8,
    /// Whether both directions have CRCs.
    pub crc: bool,
    /// Whether outbound FPDUs have markers.
    pub send_markers: bool,
    /// Whether inbound FPDUs have markers.
    pub receive_markers: bool,
    /// The maximum number of the peer's outstanding Reads and atomics.
    pub ird: u16,
    /// The maximum number of local outstanding Reads and atomics.
    pub ord: u16,
    /// The peer's IRD, if its frame has one.
    pub peer_ird: Option<u16>,
    /// The peer's ORD, if its frame has one.
    pub peer_ord: Option<u16>,
    /// In peer-to-peer mode, the forms of the RTR message that the Reply allows.
    pub rtr: Option<RtrForms>,
    /// The QP's retry attributes, in IB compatibility mode.
    pub ib_compat: Option<RcRetryAttributes>,
    /// The options for an rnic peer, without `ib_compat`.
    pub extensions: Extensions,
}

impl NegotiatedParams {
    fn new(role: Role, local: &MpaParams, peer: &PeerMpaParams, rtr: Option<RtrForms>) -> Self {
        Self {
            role,
            revision: peer.revision,
            crc: local.crc || peer.crc,
            send_markers: peer.markers,
            receive_markers: local.markers,
            ird: local.ird,
            ord: local.ord.min(peer.ird.unwrap_or(u16::MAX)),
            peer_ird: peer.ird,
            peer_ord: peer.ord,
            rtr,
            ib_compat: local.ib_compat,
            extensions: local.extensions,
        }
    }

    /// RFC 6581 §9: the initiator terminates the stream if it cannot meet the Reply's parameters.
    pub(crate) fn validate(&self) -> Result<(), StreamError> {
        let ird = self.ird;
        match (self.role, self.peer_ord, self.rtr) {
            (Role::Responder, ..) => Ok(()),
            (_, Some(peer_ord), _) if peer_ord > ird => {
                Err(StreamError::IrdTooSmall { ird, peer_ord })
            }
            (_, _, Some(forms)) if forms == RtrForms::default() => Err(StreamError::NoCommonRtr),
            _ => Ok(()),
        }
    }
}

/// The responder's decision.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum MpaReply {
    /// Accepted. If the local end cannot meet the parameters, the stream only sends a Terminate.
    Accepted(NegotiatedParams, PeerMpaParams),
    /// Rejected.
    Rejected(PeerMpaParams),
}

/// The active side of the MPA exchange.
#[derive(Clone, Debug)]
pub struct MpaInitiator {
    local_params: MpaParams,
}

impl MpaInitiator {
    /// An initiator whose Request has the parameters `local_params`.
    pub fn new(local_params: MpaParams) -> Self {
        Self { local_params }
    }

    /// Whether it connects QPs out of band, so that the control plane decides on retries.
    pub fn is_out_of_band(&self) -> bool {
        self.local_params.ib_compat.is_some()
    }

    fn is_enhanced(&self) -> bool {
        self.local_params.revision >= 2
    }

    /// Returns the Request frame.
    pub fn encode_request(&self) -> Vec<u8> {
        let local_params = &self.local_params;
        let frame = StartupFrame {
            markers: local_params.markers,
            crc: local_params.crc,
            reject: false,
            revision: local_params.revision,
            enhanced: self.is_enhanced().then_some(Enhanced {
                ird: local_params.ird,
                ord: local_params.ord,
                rtr: local_params.peer_to_peer.then_some(RtrForms::ALL),
            }),
            private_data: local_params.private_data.clone(),
        };
        frame.encode(FrameKind::Request)
    }

    /// Returns the Reply and its length, once `bytes`, all bytes received so far, contain it.
    pub fn parse_reply(&self, bytes: &[u8]) -> Result<Option<(usize, MpaReply)>, SetupError> {
        let Some((len, reply)) = StartupFrame::parse(FrameKind::Reply, bytes)? else {
            return Ok(None);
        };
        let peer = PeerMpaParams::from(&reply);
        if reply.reject {
            return Ok(Some((len, MpaReply::Rejected(peer))));
        }
        if reply.enhanced.is_some() != self.is_enhanced() {
            return Err(SetupError::Mismatch);
        }
        let rtr =
            (reply.enhanced.and_then(|words| words.rtr)).filter(|_| self.local_params.peer_to_peer);
        let negotiated = NegotiatedParams::new(Role::Initiator, &self.local_params, &peer, rtr);
        Ok(Some((len, MpaReply::Accepted(negotiated, peer))))
    }

    /// RFC 6581 §10: the revision 1 initiator for a new connection, if the peer closed this one without a Reply.
    pub fn create_fallback(&self) -> Option<Self> {
        (self.is_enhanced() && !self.is_out_of_band()).then(|| {
            Self::new(MpaParams {
                revision: 1,
                ..self.local_params.clone()
            })
        })
    }
}

/// The passive side of the MPA exchange: a valid Request that has not been answered.
#[derive(Clone, Debug)]
pub struct MpaRequest {
    peer: PeerMpaParams,
    enhanced: Option<Enhanced>,
}

impl MpaRequest {
    /// Returns the Request and its length, once `bytes`, all bytes received so far, contain it.
    pub fn parse(bytes: &[u8]) -> Result<Option<(usize, Self)>, SetupError> {
        let parsed = StartupFrame::parse(FrameKind::Request, bytes)?;
        Ok(parsed.map(|(len, frame)| {
            let (peer, enhanced) = (PeerMpaParams::from(&frame), frame.enhanced);
            (len, Self { peer, enhanced })
        }))
    }

    /// The initiator's parameters.
    pub fn peer(&self) -> &PeerMpaParams {
        &self.peer
    }

    /// Returns the Reply frame that accepts it, and the negotiated parameters.
    pub fn accept(&self, local_params: &MpaParams) -> (Vec<u8>, NegotiatedParams) {
        let offered = self.enhanced.and_then(|words| words.rtr);
        let rtr = offered.map(|offered| select_rtr_forms(offered, local_params.ird));
        let mut negotiated = NegotiatedParams::new(Role::Responder, local_params, &self.peer, rtr);
        if rtr.is_some_and(|forms| forms.read) {
            negotiated.ird = negotiated.ird.max(1);
        }
        // RFC 6581 §9.1: a depth that the Request does not negotiate is not negotiated in the Reply.
        let if_negotiated =
            |peer_depth: Option<u16>, local| peer_depth.map_or(Enhanced::NOT_NEGOTIATED, |_| local);
        let reply = StartupFrame {
            markers: local_params.markers,
            crc: negotiated.crc,
            reject: false,
            revision: self.peer.revision,
            enhanced: self.enhanced.map(|_| Enhanced {
                ird: if_negotiated(self.peer.ord, negotiated.ird),
                ord: if_negotiated(self.peer.ird, negotiated.ord),
                rtr,
            }),
            private_data: local_params.private_data.clone(),
        };
        (reply.encode(FrameKind::Reply), negotiated)
    }

    /// Returns the Reply frame that rejects it.
    pub fn reject(&self, private_data: &[u8]) -> Vec<u8> {
        let reply = StartupFrame {
            markers: false,
            crc: self.peer.crc,
            reject: true,
            revision: self.peer.revision,
            enhanced: self.enhanced.map(|words| Enhanced {
                ird: 0,
                ord: 0,
                ..words
            }),
            private_data: private_data.to_vec(),
        };
        reply.encode(FrameKind::Reply)
    }
}

/// RFC 6581 §9.2: the RTR forms that the initiator offered, or all forms if it offered none.
/// A Read needs an IRD slot, so with an `ird` of 0 it is allowed only if it is the sole form.
fn select_rtr_forms(offered: RtrForms, ird: u16) -> RtrForms {
    let forms = if offered == RtrForms::default() {
        RtrForms::ALL
    } else {
        offered
    };
    RtrForms {
        read: forms.read && (ird > 0 || !(forms.send || forms.write)),
        ..forms
    }
}
