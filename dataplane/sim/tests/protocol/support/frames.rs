//! Encoders of the wire formats, written from the RFCs. They share no code with the implementation.

use rnic_queues::Remote;

pub const MARKERS: u8 = 0x80;
pub const CRC: u8 = 0x40;
pub const REJECT: u8 = 0x20;
pub const ENHANCED: u8 = 0x10;

pub const WRITE: u8 = 0;
pub const READ_REQUEST: u8 = 1;
pub const READ_RESPONSE: u8 = 2;
pub const SEND: u8 = 3;
pub const SEND_INVALIDATE: u8 = 4;
pub const SEND_SOLICITED: u8 = 5;
pub const TERMINATE: u8 = 7;
pub const IMMEDIATE: u8 = 8;
pub const ATOMIC_REQUEST: u8 = 10;
pub const ATOMIC_RESPONSE: u8 = 11;

/// The data sink of the peer's Read Requests.
pub const SINK: Remote = Remote {
    stag: rnic_queues::Stag(0x77),
    offset: 0x1000,
};

fn encode_startup_frame(key: &[u8; 16], flags: u8, revision: u8, data: &[u8]) -> Vec<u8> {
    [
        &key[..],
        &[flags, revision],
        &(data.len() as u16).to_be_bytes(),
        data,
    ]
    .concat()
}

pub fn encode_mpa_request(flags: u8, revision: u8, data: &[u8]) -> Vec<u8> {
    encode_startup_frame(b"MPA ID Req Frame", flags, revision, data)
}

pub fn encode_mpa_reply(flags: u8, revision: u8, data: &[u8]) -> Vec<u8> {
    encode_startup_frame(b"MPA ID Rep Frame", flags, revision, data)
}

/// Encodes the IRD and ORD words of an enhanced MPA frame (RFC 6581 §9).
pub fn encode_ird_ord(ird: u16, ord: u16) -> Vec<u8> {
    [ird.to_be_bytes(), ord.to_be_bytes()].concat()
}

fn encode_remote(target: Remote) -> Vec<u8> {
    [
        &target.stag.0.to_be_bytes()[..],
        &target.offset.to_be_bytes(),
    ]
    .concat()
}

pub fn encode_tagged(opcode: u8, last: bool, target: Remote, payload: &[u8]) -> Vec<u8> {
    [
        &[0x81 | u8::from(last) << 6, 0x40 | opcode][..],
        &encode_remote(target),
        payload,
    ]
    .concat()
}

pub fn encode_untagged(
    opcode: u8,
    last: bool,
    queue: u32,
    msn: u32,
    offset: u32,
    payload: &[u8],
) -> Vec<u8> {
    let fields = [0, queue, msn, offset].map(u32::to_be_bytes);
    [
        &[0x01 | u8::from(last) << 6, 0x40 | opcode][..],
        fields.as_flattened(),
        payload,
    ]
    .concat()
}

pub fn encode_write(target: Remote, payload: &[u8]) -> Vec<u8> {
    encode_tagged(WRITE, true, target, payload)
}

pub fn encode_send(msn: u32, payload: &[u8]) -> Vec<u8> {
    encode_send_segment(msn, 0, true, payload)
}

/// Encodes one segment of a Send.
pub fn encode_send_segment(msn: u32, offset: u32, last: bool, payload: &[u8]) -> Vec<u8> {
    encode_untagged(SEND, last, 0, msn, offset, payload)
}

pub fn encode_send_invalidate(msn: u32, stag: rnic_queues::Stag) -> Vec<u8> {
    let mut segment = encode_untagged(SEND_INVALIDATE, true, 0, msn, 0, b"x");
    segment[2..6].copy_from_slice(&stag.0.to_be_bytes());
    segment
}

pub fn encode_read_request_to(sink: Remote, msn: u32, source: Remote, len: u32) -> Vec<u8> {
    let body = [
        encode_remote(sink),
        len.to_be_bytes().into(),
        encode_remote(source),
    ]
    .concat();
    encode_untagged(READ_REQUEST, true, 1, msn, 0, &body)
}

pub fn encode_read_request(msn: u32, source: Remote, len: u32) -> Vec<u8> {
    encode_read_request_to(SINK, msn, source, len)
}

pub fn encode_read_response(payload: &[u8]) -> Vec<u8> {
    encode_tagged(READ_RESPONSE, true, SINK, payload)
}

/// `operands` are the add or swap data, its mask, the compare data and its mask. The request
/// identifier is set to `msn`.
pub fn encode_atomic_request(
    msn: u32,
    operation: u32,
    target: Remote,
    operands: [u64; 4],
) -> Vec<u8> {
    let (head, operands) = (
        [operation, msn].map(u32::to_be_bytes),
        operands.map(u64::to_be_bytes),
    );
    let body = [
        head.as_flattened(),
        &encode_remote(target),
        operands.as_flattened(),
    ]
    .concat();
    encode_untagged(ATOMIC_REQUEST, true, 1, msn, 0, &body)
}

pub fn encode_atomic_response(msn: u32, id: u32, old: u64) -> Vec<u8> {
    encode_untagged(
        ATOMIC_RESPONSE,
        true,
        3,
        msn,
        0,
        &[&id.to_be_bytes()[..], &old.to_be_bytes()].concat(),
    )
}

/// The MPA framing state of one direction of a stream.
#[derive(Clone, Copy)]
pub struct Framer {
    pub markers: bool,
    pub crc: bool,
    pub offset: usize,
}

impl Framer {
    /// Encodes `segment` as an FPDU, with a marker at every multiple of 512 stream bytes if
    /// enabled.
    pub fn frame(&mut self, segment: &[u8]) -> Vec<u8> {
        let mut plain = [&(segment.len() as u16).to_be_bytes()[..], segment].concat();
        plain.resize(plain.len().next_multiple_of(4) + 4, 0);
        let (mut wire, mut length_field) = (Vec::new(), None);
        for word in plain.chunks(4) {
            if self.markers && (self.offset + wire.len()).is_multiple_of(512) {
                let pointer = length_field.map_or(0, |offset| wire.len() - offset);
                wire.extend((pointer as u32).to_be_bytes());
            }
            length_field.get_or_insert(wire.len());
            wire.extend(word);
        }
        if self.crc {
            update_crc(&mut wire);
        }
        self.offset += wire.len();
        wire
    }

    /// Removes one complete FPDU from `bytes` and returns its segment. Panics unless the FPDU
    /// equals what [`Self::frame`] produces for that segment.
    pub fn deframe(&mut self, bytes: &mut Vec<u8>) -> Option<Vec<u8>> {
        let is_data = |&(offset, _): &(usize, _)| !self.markers || offset % 512 >= 4;
        let mut data = (self.offset..)
            .zip(bytes.iter().copied())
            .filter(is_data)
            .map(|(_, byte)| byte);
        let len = usize::from(u16::from_be_bytes([data.next()?, data.next()?]));
        let segment: Vec<u8> = data.take(len).collect();
        let mut after = *self;
        let expected = after.frame(&segment);
        if segment.len() < len || bytes.len() < expected.len() {
            return None;
        }
        assert_eq!(bytes.drain(..expected.len()).as_slice(), expected);
        *self = after;
        Some(segment)
    }
}

/// Recomputes the CRC of `fpdu`.
pub fn update_crc(fpdu: &mut [u8]) {
    let (covered, crc) = fpdu.split_last_chunk_mut().unwrap();
    *crc = crc32c::crc32c(covered).to_le_bytes();
}
