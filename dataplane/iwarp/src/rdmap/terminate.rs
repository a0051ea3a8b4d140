//! The Terminate message (RFC 5040 §4.8) .

use super::messages::ReadRequest;
use super::opcode::Opcode;
use super::segment::Segment;
use crate::bytes::put;
use crate::ddp::{Msn, UntaggedHeader, get_header_len};
use crate::mpa::FpduWriter;
use crate::terminate_code::TerminateCode;

const HAS_LENGTH: u8 = 0x80;
const HAS_DDP_HEADER: u8 = 0x40;
const HAS_READ_REQUEST: u8 = 0x20;
/// siw has these three flags in the lowest bits, in reverse order.
const SIW_FLAGS: u8 = 0x07;
const SIW_HAS_DDP_HEADER: u8 = 0x02;
const ECHO_OFFSET: usize = 6;

/// A Terminate that is ready to be sent.
#[derive(Clone, Copy, Debug)]
pub struct Terminate {
    bytes: [u8; ECHO_OFFSET + UntaggedHeader::LEN + ReadRequest::LEN],
    len: u8,
}

impl Terminate {
    /// Creates a Terminate that echoes the complete headers in `ulpdu`, the invalid segment.
    pub fn new(code: TerminateCode, ulpdu: &[u8]) -> Self {
        let mut bytes = [0; _];
        put(&mut bytes, 0, [code.layer << 4 | code.kind, code.code]);
        let Some(mut echoed) = get_header_len(ulpdu).filter(|_| code.is_caused_by_message()) else {
            return Self { bytes, len: 4 };
        };
        bytes[2] = HAS_LENGTH | HAS_DDP_HEADER;
        if let Ok(Segment::Untagged(segment)) = Segment::parse(ulpdu, false)
            && segment.opcode == Opcode::ReadRequest
            && segment.payload.len() == ReadRequest::LEN
            && code.layer == 0
        {
            bytes[2] |= HAS_READ_REQUEST;
            echoed += ReadRequest::LEN;
        }
        put(&mut bytes, 4, (ulpdu.len() as u16).to_be_bytes());
        bytes[ECHO_OFFSET..][..echoed].copy_from_slice(&ulpdu[..echoed]);
        let len = (ECHO_OFFSET + echoed) as u8;
        Self { bytes, len }
    }

    /// Writes its FPDU. Returns false if it does not fit.
    pub fn try_write(&self, writer: &mut FpduWriter<'_>) -> bool {
        let header = Opcode::Terminate.create_untagged_header(Msn::FIRST);
        writer.try_write(header.encode(), &self.bytes[..self.len.into()])
    }

    /// The code of a received Terminate, and the untagged header that it echoes. Any payload is accepted.
    pub fn parse(payload: &[u8]) -> (TerminateCode, Option<UntaggedHeader>) {
        let &[first, code, flags, ..] = payload else {
            return (TerminateCode::new(0, 2, 0xFF), None);
        };
        // siw lays the control word out in its compiler's bit order, which the position of its flags reveals.
        let from_siw = flags != 0 && flags & !SIW_FLAGS == 0;
        let (first, has_header) = if from_siw {
            (first.rotate_left(4), flags & SIW_HAS_DDP_HEADER != 0)
        } else {
            (first, flags & HAS_DDP_HEADER != 0)
        };
        let echo = payload.get(ECHO_OFFSET..).filter(|_| has_header);
        let header = match echo.map(|echo| Segment::parse(echo, false)) {
            Some(Ok(Segment::Untagged(segment))) => Some(segment.header),
            _ => None,
        };
        (TerminateCode::new(first >> 4, first & 0x0F, code), header)
    }
}
