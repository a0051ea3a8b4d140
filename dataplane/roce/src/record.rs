//! A datagram in a ring between two processes: a header of one cache line, and the payload, padded to
//! a multiple of that.
//!
//! | Word | Contents, from the low bits |
//! |---|---|
//! | 0 | payload length (16 bits), flags (8), hop limit (8), immediate data (32) |
//! | 1 | destination QP, source QP |
//! | 2 | Q_Key, PSN |
//! | 3 | flow label, traffic class |
//! | 4 and 5 | source GID |
//! | 6 and 7 | destination GID |

use std::net::Ipv6Addr;

use rnic_queues::{QpId, load_field};

use crate::header::{Header, MAX_PAYLOAD_LEN, to_gid};

const HEADER_LEN: usize = 64;
const HAS_IMMEDIATE: u32 = 1 << 16;
const IS_SOLICITED: u32 = 1 << 17;

/// Returns the length of the record that carries `payload_len` bytes.
#[inline]
pub fn get_len(payload_len: usize) -> usize {
    HEADER_LEN + payload_len.next_multiple_of(HEADER_LEN)
}

/// Writes a record.
///
/// # Panics
/// If `record` is shorter than [`get_len`] returns.
#[inline]
pub fn encode(header: &Header, payload: &[u8], record: &mut [u8]) {
    let flags = header.immediate.map_or(0, |_| HAS_IMMEDIATE)
        | if header.is_solicited { IS_SOLICITED } else { 0 };
    let fields = [
        payload.len() as u32 | flags | u32::from(header.hop_limit) << 24,
        header.immediate.unwrap_or(0),
        header.destination_qp.0,
        header.source_qp.0,
        header.qkey,
        header.psn,
        header.flow_label,
        header.traffic_class.into(),
    ];
    let record = &mut record[..HEADER_LEN + payload.len()];
    record[..32].copy_from_slice(fields.map(u32::to_le_bytes).as_flattened());
    record[32..48].copy_from_slice(&to_gid(header.source));
    record[48..HEADER_LEN].copy_from_slice(&to_gid(header.destination));
    record[HEADER_LEN..].copy_from_slice(payload);
}

/// Returns the valid header and the payload of the record at the start of `bytes`, or `None` if that
/// is malformed. The writer may change `bytes` concurrently, so each field is loaded once.
#[inline]
pub fn decode(bytes: &[u8]) -> Option<(Header, &[u8])> {
    let (words, _) = bytes.first_chunk::<HEADER_LEN>()?.as_chunks::<8>();
    let load_word = |index: usize| u64::from_le_bytes(load_field(&words[index]));
    let load_halves = |index| {
        let word = load_word(index);
        (word as u32, (word >> 32) as u32)
    };
    let load_address = |index| {
        let gid = u128::from(load_word(index)) | u128::from(load_word(index + 1)) << 64;
        Ipv6Addr::from(gid.to_le_bytes()).to_canonical()
    };
    let ((first, immediate), (destination_qp, source_qp)) = (load_halves(0), load_halves(1));
    let ((qkey, psn), (flow_label, traffic_class)) = (load_halves(2), load_halves(3));
    let header = Header {
        source: load_address(4),
        destination: load_address(6),
        source_qp: QpId(source_qp & 0xff_ffff),
        destination_qp: QpId(destination_qp & 0xff_ffff),
        qkey,
        psn,
        immediate: (first & HAS_IMMEDIATE != 0).then_some(immediate),
        is_solicited: first & IS_SOLICITED != 0,
        traffic_class: traffic_class as u8,
        hop_limit: (first >> 24) as u8,
        flow_label: flow_label & 0xf_ffff,
    };
    let payload_len = usize::from(first as u16);
    let payload = &bytes.get(HEADER_LEN..get_len(payload_len))?[..payload_len];
    (header.is_valid() && payload_len <= MAX_PAYLOAD_LEN).then_some((header, payload))
}
