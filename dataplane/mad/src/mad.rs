//! The 256-byte wire format of a vendor-class MAD.

use zerocopy::big_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

/// The length of the data field of one MAD, in bytes.
pub const SEGMENT_DATA_LEN: usize = 216;

/// A vendor class in range 2 (0x30 to 0x4F), which supports RMPP, and a locally administered OUI.
const CLASS: u8 = 0x3C;
const OUI: [u8; 3] = [0x02, 0x72, 0x6E];
pub(crate) const VERSION: u8 = 1;

const RESPONSE: u8 = 0x80;
pub(crate) const ACTIVE: u8 = 1;
pub(crate) const FIRST: u8 = 2;
pub(crate) const LAST: u8 = 4;
/// The RRespTime value that means "no time provided", in its position in `rmpp_flags`.
const NO_RESPONSE_TIME: u8 = 0x1F << 3;

/// The status of a cookie challenge: the request must be repeated with the response's cookie.
pub(crate) const NEEDS_COOKIE: u16 = 0x0100;

/// The method of a request. The response to either method is sent with RMPP.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// A single-packet request with no data.
    Get = 0x01,
    /// A request sent with RMPP, which makes the transaction dual-sided.
    GetMulti = 0x14,
}

/// The RMPPType field.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RmppType {
    /// A data segment.
    Data = 1,
    /// Acknowledges a segment number, and advertises the last segment number of the window.
    Ack = 2,
    /// The receiver has exhausted its resources.
    Stop = 3,
    /// Ends the transfer after a protocol error or a timeout.
    Abort = 4,
}

/// A MAD of a vendor class, as on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
#[allow(missing_docs, reason = "the fields are InfiniBand's")]
pub struct Mad {
    pub base_version: u8,
    pub class: u8,
    pub class_version: u8,
    pub method: u8,
    pub status: U16,
    /// The upper 16 bits of the cookie. `modifier` holds the lower 32.
    pub class_specific: U16,
    pub tid: U64,
    pub attribute: U16,
    reserved: U16,
    pub modifier: U32,
    pub rmpp_version: u8,
    pub rmpp_type: u8,
    pub rmpp_flags: u8,
    pub rmpp_status: u8,
    pub segment: U32,
    /// The payload length of DATA, or the new window of an ACK.
    pub length: U32,
    vendor_reserved: u8,
    pub oui: [u8; 3],
    pub data: [u8; SEGMENT_DATA_LEN],
}

impl Mad {
    /// A request of our class, without RMPP.
    pub fn request(method: Method, tid: u64, attribute: u16) -> Self {
        Self {
            base_version: VERSION,
            class: CLASS,
            class_version: VERSION,
            method: method as u8,
            tid: tid.into(),
            attribute: attribute.into(),
            oui: OUI,
            ..Self::new_zeroed()
        }
    }

    pub(crate) fn is_supported_class(&self) -> bool {
        (self.base_version, self.class, self.class_version, self.oui)
            == (VERSION, CLASS, VERSION, OUI)
    }

    /// Whether the response bit of `method` is set.
    pub fn is_response(&self) -> bool {
        self.method & RESPONSE != 0
    }

    /// Whether the RMPP Active flag is set.
    pub fn is_rmpp_active(&self) -> bool {
        self.rmpp_flags & ACTIVE != 0
    }

    /// Returns the RMPP type, or `None` if RMPP is inactive or the type is unknown.
    pub fn get_rmpp_type(&self) -> Option<RmppType> {
        let all = [
            RmppType::Data,
            RmppType::Ack,
            RmppType::Stop,
            RmppType::Abort,
        ];
        all.into_iter()
            .find(|&kind| self.is_rmpp_active() && kind as u8 == self.rmpp_type)
    }

    /// Returns a MAD with this TID, attribute and cookie, and the response bit inverted.
    #[must_use]
    pub fn to_reply_header(&self) -> Self {
        let mut reply = Self::request(Method::Get, self.tid.get(), self.attribute.get());
        reply.method = self.method ^ RESPONSE;
        reply.set_cookie(self.cookie());
        reply
    }

    /// Returns an RMPP packet with this common header and no data.
    #[must_use]
    pub fn to_rmpp_packet(&self, kind: RmppType, status: u8, segment: u32, length: u32) -> Self {
        Self {
            rmpp_version: VERSION,
            rmpp_type: kind as u8,
            rmpp_flags: NO_RESPONSE_TIME | ACTIVE,
            rmpp_status: status,
            segment: segment.into(),
            length: length.into(),
            data: [0; SEGMENT_DATA_LEN],
            ..*self
        }
    }

    /// The 48-bit cookie, which proves that the requester receives packets at its source address.
    pub fn cookie(&self) -> u64 {
        u64::from(self.class_specific.get()) << 32 | u64::from(self.modifier.get())
    }

    /// Stores the lower 48 bits of `cookie`.
    pub fn set_cookie(&mut self, cookie: u64) {
        (self.class_specific, self.modifier) =
            (((cookie >> 32) as u16).into(), (cookie as u32).into());
    }
}
