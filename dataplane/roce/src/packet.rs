//! A datagram as a RoCEv2 packet (InfiniBand specification, annex A17).
//!
//! | Part | Bytes |
//! |---|---|
//! | IPv4 or IPv6 header | 20 or 40 |
//! | UDP header | 8 |
//! | BTH: opcode, SE and pad count, P_Key, reserved, destination QP, reserved, PSN | 12 |
//! | DETH: Q_Key, reserved, source QP | 8 |
//! | immediate data | 0 or 4 |
//! | payload, padded to a multiple of 4 | |
//! | invariant CRC (ICRC) | 4 |

use rnic_queues::QpId;
use smoltcp::wire::{IpProtocol, Ipv4Packet, Ipv6Packet, UdpPacket};
use std::net::IpAddr;

use crate::header::{GRH_LEN, Header, MAX_PAYLOAD_LEN};

/// The UDP destination port of RoCEv2.
pub const UDP_PORT: u16 = 4791;

const IPV4_HEADER_LEN: usize = 20;
const MAX_IP_HEADER_LEN: usize = 60;
/// The UDP header, the BTH and the DETH.
const HEADER_WORD_COUNT: usize = 7;
const HEADERS_LEN: usize = 4 * HEADER_WORD_COUNT;
const ICRC_LEN: usize = 4;

const UDP_HEADER_LEN: usize = 8;
/// The offset of the identification field in an IPv4 header.
const IPV4_ID_OFFSET: usize = 4;

/// The length of the IPv6 and UDP headers.
pub const MAX_UDP_PAYLOAD_OFFSET: usize = GRH_LEN + UDP_HEADER_LEN;
/// The length of the longest valid UDP payload.
pub const MAX_UDP_PAYLOAD_LEN: usize =
    HEADERS_LEN - UDP_HEADER_LEN + 4 + MAX_PAYLOAD_LEN + ICRC_LEN;

const UD_SEND_ONLY: u8 = 0x64;
const UD_SEND_ONLY_WITH_IMMEDIATE: u8 = 0x65;
const SOLICITED_EVENT: u8 = 0x80;
/// Full membership of the default partition.
const PKEY: u16 = 0xffff;
const PKEY_MEMBERSHIP: u16 = 0x8000;
const MASK_24_BIT: u32 = 0xff_ffff;

/// Returns the length of the UDP datagram that carries `payload_len` bytes.
#[inline]
pub fn get_udp_len(header: &Header, payload_len: usize) -> usize {
    HEADERS_LEN + header.immediate.map_or(0, |_| 4) + payload_len.next_multiple_of(4) + ICRC_LEN
}

/// Returns the length of the IP packet that carries `payload_len` bytes.
#[inline]
pub fn get_len(header: &Header, payload_len: usize) -> usize {
    let ip_header_len = match header.destination {
        IpAddr::V4(_) => IPV4_HEADER_LEN,
        IpAddr::V6(_) => GRH_LEN,
    };
    ip_header_len + get_udp_len(header, payload_len)
}

/// Writes an IP packet.
///
/// # Panics
/// Unless `header` is valid and `packet` has the length that [`get_len`] returns.
pub fn encode(header: &Header, payload: &[u8], packet: &mut [u8]) {
    encode_with_source_port(header, get_source_port(header), payload, packet);
}

/// Like [`encode`], for a UDP socket that is bound to [`UDP_PORT`] and sends an IPv4 ID of 0.
/// Returns the UDP payload.
pub fn encode_for_socket<'a>(header: &Header, payload: &[u8], packet: &'a mut [u8]) -> &'a [u8] {
    encode_with_source_port(header, UDP_PORT, payload, packet);
    &packet[packet.len() - get_udp_len(header, payload.len()) + UDP_HEADER_LEN..]
}

#[inline(always)]
fn write_ip_header(header: &Header, udp_len: usize, ip_header: &mut [u8]) {
    let packet_len = ip_header.len() + udp_len;
    if let (IpAddr::V4(source), IpAddr::V4(destination)) = (header.source, header.destination) {
        ip_header.fill(0);
        (ip_header[0], ip_header[1]) = (0x45, header.traffic_class);
        let mut ip = Ipv4Packet::new_unchecked(ip_header);
        ip.set_total_len(packet_len as u16);
        ip.set_dont_frag(true);
        ip.set_hop_limit(header.hop_limit);
        ip.set_next_header(IpProtocol::Udp);
        ip.set_src_addr(source);
        ip.set_dst_addr(destination);
        ip.fill_checksum();
    } else {
        ip_header.copy_from_slice(&header.to_grh(udp_len));
    }
}

#[inline(always)]
fn encode_with_source_port(header: &Header, source_port: u16, payload: &[u8], packet: &mut [u8]) {
    let (packet_len, udp_len) = (packet.len(), get_udp_len(header, payload.len()));
    let udp_offset = packet_len - udp_len;
    let (ip_header, udp) = packet.split_at_mut(udp_offset);
    write_ip_header(header, udp_len, ip_header);
    let pad_count = payload.len().wrapping_neg() % 4;
    let opcode = (header.immediate).map_or(UD_SEND_ONLY, |_| UD_SEND_ONLY_WITH_IMMEDIATE);
    let flags = if header.is_solicited {
        SOLICITED_EVENT
    } else {
        0
    } | (pad_count as u8) << 4;
    let words = [
        u32::from(source_port) << 16 | u32::from(UDP_PORT),
        // A17.3.2.4: the ICRC makes the UDP checksum unnecessary.
        (udp_len as u32) << 16,
        u32::from_be_bytes([opcode, flags, 0, 0]) | u32::from(PKEY),
        header.destination_qp.0 & MASK_24_BIT,
        header.psn & MASK_24_BIT,
        header.qkey,
        header.source_qp.0 & MASK_24_BIT,
    ];
    let (headers, mut body) = udp.split_at_mut(HEADERS_LEN);
    headers.copy_from_slice(words.map(u32::to_be_bytes).as_flattened());
    if let Some(immediate) = header.immediate {
        body[..4].copy_from_slice(&immediate.to_be_bytes());
        body = &mut body[4..];
    }
    body[..payload.len()].copy_from_slice(payload);
    body[payload.len()..].fill(0);
    let (covered, icrc) = packet.split_at_mut(packet_len - ICRC_LEN);
    icrc.copy_from_slice(&compute_icrc(covered, udp_offset));
    // RFC 8200 §8.1: IPv6 nevertheless requires it.
    if header.source.is_ipv6() {
        UdpPacket::new_unchecked(&mut packet[udp_offset..])
            .fill_checksum(&header.source.into(), &header.destination.into());
    }
}

/// Folds the flow label, or else the source QP number, into the range that RoCEv2 uses for ECMP.
fn get_source_port(header: &Header) -> u16 {
    let entropy = match header.flow_label {
        0 => header.source_qp.0,
        flow_label => flow_label,
    };
    0xc000 | (entropy ^ entropy >> 14) as u16
}

/// What a UDP socket reports of a datagram's headers. Both addresses have the same IP version.
#[derive(Clone, Copy, Debug)]
pub struct UdpEnvelope {
    /// The source address.
    pub source: IpAddr,
    /// The destination address.
    pub destination: IpAddr,
    /// The source port.
    pub source_port: u16,
    /// The IPv6 traffic class or IPv4 type of service.
    pub traffic_class: u8,
    /// The IPv6 hop limit or IPv4 time to live.
    pub hop_limit: u8,
}

/// Writes the IP and UDP headers before the UDP payload at [`MAX_UDP_PAYLOAD_OFFSET`] of `buffer`.
/// Returns the IP packet.
pub fn restore_headers<'a>(envelope: &UdpEnvelope, buffer: &'a mut [u8]) -> &'a [u8] {
    let header = Header {
        traffic_class: envelope.traffic_class,
        hop_limit: envelope.hop_limit,
        ..Header::for_mad(envelope.source, envelope.destination, QpId(0))
    };
    let udp_len = buffer.len() - GRH_LEN;
    let udp_offset = get_len(&header, 0) - get_udp_len(&header, 0);
    let packet = &mut buffer[GRH_LEN - udp_offset..];
    let (ip_header, udp) = packet.split_at_mut(udp_offset);
    write_ip_header(&header, udp_len, ip_header);
    let fields = [envelope.source_port, UDP_PORT, udp_len as u16, 0];
    udp[..UDP_HEADER_LEN].copy_from_slice(fields.map(u16::to_be_bytes).as_flattened());
    if header.source.is_ipv4()
        && udp_len >= HEADERS_LEN + ICRC_LEN
        && let Some(id) = recover_ipv4_id(packet)
    {
        let mut ip = Ipv4Packet::new_unchecked(&mut *packet);
        ip.set_ident(id);
        ip.fill_checksum();
    }
    packet
}

/// Returns the IPv4 ID for which the ICRC of `packet`, whose own ID is 0, is valid.
///
/// The ICRC covers the ID, which a socket does not report. A CRC is linear, so the difference
/// between the two ICRCs is the ID, shifted by the bytes that follow it. The other 16 bits of the
/// difference still detect corruption.
fn recover_ipv4_id(packet: &[u8]) -> Option<u16> {
    let (covered, icrc) = packet.split_last_chunk::<ICRC_LEN>()?;
    let computed_icrc = compute_icrc(covered, IPV4_HEADER_LEN);
    let difference = u32::from_le_bytes(computed_icrc) ^ u32::from_le_bytes(*icrc);
    if difference == 0 {
        return Some(0);
    }
    // The polynomial is primitive, so a shift by 2^32 - 1 bytes is the identity.
    let inverse_shift = u64::from(u32::MAX) - (covered.len() - IPV4_ID_OFFSET) as u64;
    let mut hasher = crc32fast::Hasher::new_with_initial(difference);
    hasher.combine(&crc32fast::Hasher::new_with_initial_len(0, inverse_shift));
    u16::try_from(hasher.finalize()).ok().map(u16::swap_bytes)
}

/// Returns the header and the payload of an IP packet, whose IP and UDP headers the link has
/// validated. Returns `None` unless it is a UD Send in the default partition with a valid ICRC.
pub fn decode(packet: &[u8], udp_offset: usize) -> Option<(Header, &[u8])> {
    let (covered, icrc) = packet.split_last_chunk::<ICRC_LEN>()?;
    let (ip_header, udp) = covered.split_at_checked(udp_offset)?;
    let (words, mut body) = udp.split_first_chunk::<HEADERS_LEN>()?;
    let (words, _) = words.as_chunks();
    let read_word = |index: usize| u32::from_be_bytes(words[index]);
    let [opcode, flags, ..] = words[2];
    let immediate = match opcode {
        UD_SEND_ONLY => None,
        UD_SEND_ONLY_WITH_IMMEDIATE => {
            let (immediate, rest) = body.split_first_chunk()?;
            body = rest;
            Some(u32::from_be_bytes(*immediate))
        }
        _ => return None,
    };
    let (pad_count, version) = (usize::from(flags >> 4 & 3), flags & 0xf);
    let payload = &body[..body.len().checked_sub(pad_count)?];
    let (source, destination, traffic_class, hop_limit, flow_label) =
        match (ip_header.first()? >> 4, udp_offset) {
            (4, IPV4_HEADER_LEN..=MAX_IP_HEADER_LEN) => {
                let ip = Ipv4Packet::new_unchecked(ip_header);
                let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
                (source, destination, ip_header[1], ip.hop_limit(), 0)
            }
            (6, GRH_LEN) => {
                let ip = Ipv6Packet::new_unchecked(ip_header);
                let (source, destination) = (ip.src_addr().into(), ip.dst_addr().into());
                (
                    source,
                    destination,
                    ip.traffic_class(),
                    ip.hop_limit(),
                    ip.flow_label(),
                )
            }
            _ => return None,
        };
    let header = Header {
        source,
        destination,
        source_qp: QpId(read_word(6) & MASK_24_BIT),
        destination_qp: QpId(read_word(3) & MASK_24_BIT),
        qkey: read_word(5),
        psn: read_word(4) & MASK_24_BIT,
        immediate,
        is_solicited: flags & SOLICITED_EVENT != 0,
        traffic_class,
        hop_limit,
        flow_label,
    };
    let is_valid = version == 0
        && read_word(2) as u16 | PKEY_MEMBERSHIP == PKEY
        && body.len().is_multiple_of(4)
        && payload.len() <= MAX_PAYLOAD_LEN
        && compute_icrc(covered, udp_offset) == *icrc;
    is_valid.then_some((header, payload))
}

/// A17.3.3: the CRC-32 of eight bytes of ones and the packet, with its variant fields set to ones.
fn compute_icrc(covered: &[u8], udp_offset: usize) -> [u8; ICRC_LEN] {
    const PREFIX_LEN: usize = 8;
    /// Short packets are hashed in one call, because the vectorized CRC needs 128 bytes.
    const BUFFER_LEN: usize = 256;
    let (head, tail) = covered.split_at(match covered.len() {
        len if len <= BUFFER_LEN - PREFIX_LEN => len,
        _ => 128 - PREFIX_LEN,
    });
    let masked = &mut [0xff; BUFFER_LEN][..PREFIX_LEN + head.len()];
    let ip = &mut masked[PREFIX_LEN..];
    ip.copy_from_slice(head);
    let variant_offsets = match ip[0] >> 4 {
        // The type of service, the time to live and the header checksum.
        4 => [1, 8, 10, 11],
        // The traffic class, the flow label and the hop limit.
        _ => {
            ip[0] |= 0x0f;
            [1, 2, 3, 7]
        }
    };
    // The UDP checksum, and the BTH's byte with the congestion bits.
    for offset in variant_offsets
        .into_iter()
        .chain([6, 7, 12].map(|offset| udp_offset + offset))
    {
        ip[offset] = 0xff;
    }
    let mut hasher = crc32fast::Hasher::new();
    hasher.update(masked);
    hasher.update(tail);
    hasher.finalize().to_le_bytes()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn make_header(address: &str) -> Header {
        let address = address.parse().unwrap();
        Header {
            source_qp: QpId(0x80_0001),
            psn: 0x80_0002,
            qkey: 0x8000_0003,
            traffic_class: 0x84,
            flow_label: if address == IpAddr::from([192, 0, 2, 1]) {
                0
            } else {
                0x8_0005
            },
            ..Header::for_mad(address, address, QpId(0x80_0006))
        }
    }

    fn build_packet(header: &Header, payload: &[u8]) -> (Vec<u8>, usize) {
        let mut packet = vec![0xaa; get_len(header, payload.len())];
        encode(header, payload, &mut packet);
        let udp_offset = packet.len() - get_udp_len(header, payload.len());
        (packet, udp_offset)
    }

    #[test]
    fn round_trip_preserves_every_field_and_length() {
        let bytes: Vec<_> = (0..MAX_PAYLOAD_LEN)
            .map(|index| (index % 251) as u8)
            .collect();
        for address in ["192.0.2.1", "2001:db8::1"] {
            for len in (0..260).chain([MAX_PAYLOAD_LEN]) {
                let header = Header {
                    immediate: (len % 3 == 0).then_some(0x8000_0007),
                    is_solicited: len % 5 == 0,
                    ..make_header(address)
                };
                let (packet, udp_offset) = build_packet(&header, &bytes[..len]);
                assert_eq!(decode(&packet, udp_offset), Some((header, &bytes[..len])));
            }
        }
    }

    #[test]
    fn icrc_covers_all_but_the_variant_fields() {
        for (address, expected) in [
            ("192.0.2.1", &[1, 8, 10, 11, 26, 27, 32][..]),
            ("2001:db8::1", &[0, 1, 2, 3, 7, 46, 47, 52]),
        ] {
            for len in [5, 300] {
                let (packet, udp_offset) = build_packet(&make_header(address), &vec![7; len]);
                let is_accepted = |&offset: &usize| {
                    let mut changed = packet.clone();
                    changed[offset] ^= 1;
                    decode(&changed, udp_offset).is_some()
                };
                assert_eq!(
                    Vec::from_iter((0..packet.len()).filter(is_accepted)),
                    expected
                );
            }
        }
    }

    /// Returns the packet that [`restore_headers`] builds from what a socket reports of `packet`.
    fn pass_through_socket(header: &Header, packet: &[u8], udp_offset: usize) -> Vec<u8> {
        let envelope = UdpEnvelope {
            source: header.source,
            destination: header.destination,
            source_port: get_source_port(header),
            traffic_class: header.traffic_class,
            hop_limit: header.hop_limit,
        };
        let udp_payload = &packet[udp_offset + UDP_HEADER_LEN..];
        let mut buffer = [&[0xaa; MAX_UDP_PAYLOAD_OFFSET], udp_payload].concat();
        restore_headers(&envelope, &mut buffer).to_vec()
    }

    #[test]
    fn ipv4_id_is_recovered_from_the_icrc() {
        let header = make_header("192.0.2.1");
        for (id, len) in [(0, 0), (1, 5), (0x1234, 300), (0xffff, MAX_PAYLOAD_LEN)] {
            let (mut packet, udp_offset) = build_packet(&header, &vec![7; len]);
            let mut ip = Ipv4Packet::new_unchecked(&mut packet);
            ip.set_ident(id);
            ip.fill_checksum();
            let (covered, icrc) = packet.split_last_chunk_mut().unwrap();
            *icrc = compute_icrc(covered, udp_offset);
            assert_eq!(pass_through_socket(&header, &packet, udp_offset), packet);
        }
    }

    #[test]
    fn restored_packet_is_rejected_if_corrupt_or_truncated() {
        for address in ["192.0.2.1", "2001:db8::1"] {
            let header = make_header(address);
            let (packet, udp_offset) = build_packet(&header, &[7; 64]);
            let is_accepted = |packet: &[u8]| {
                decode(
                    &pass_through_socket(&header, packet, udp_offset),
                    udp_offset,
                )
                .is_some()
            };
            assert!(is_accepted(&packet));
            for bit in 8 * (udp_offset + HEADERS_LEN)..8 * packet.len() {
                let mut changed = packet.clone();
                changed[bit / 8] ^= 1 << (bit % 8);
                assert!(!is_accepted(&changed), "bit {bit}");
            }
            assert!(
                (udp_offset + UDP_HEADER_LEN..packet.len()).all(|len| !is_accepted(&packet[..len]))
            );
        }
    }

    #[test]
    fn truncated_packet_is_rejected() {
        let (packet, udp_offset) = build_packet(&make_header("192.0.2.1"), b"payload");
        assert!((0..packet.len()).all(|len| decode(&packet[..len], udp_offset).is_none()));
    }
}
