//! UD datagrams: RoCEv2 packets, ring records and SIDR messages. What one decoder accepts must survive
//! both encodings, because the gateway converts between them.

#![no_main]

use std::net::IpAddr;

use rnic_mad::sidr;
use rnic_roce::{Header, packet, record};

/// Returns the packet of a datagram, and the offset of its UDP header.
fn encode_packet(header: &Header, payload: &[u8]) -> (Vec<u8>, usize) {
    let mut bytes = vec![0; packet::get_len(header, payload.len())];
    packet::encode(header, payload, &mut bytes);
    let udp_offset = bytes.len() - packet::get_udp_len(header, payload.len());
    (bytes, udp_offset)
}

libfuzzer_sys::fuzz_target!(|input: (u8, u16, &[u8])| {
    let (udp_offset, corrupt_offset, bytes) = input;
    packet::decode(bytes, udp_offset.into());

    // A record has no CRC, so the fuzzer reaches every field of a packet through it.
    if let Some((header, payload)) = record::decode(bytes) {
        let mut encoded = vec![0; record::get_len(payload.len())];
        record::encode(&header, payload, &mut encoded);
        assert_eq!(record::decode(&encoded), Some((header, payload)));

        let expected = Header {
            psn: header.psn & 0xff_ffff,
            flow_label: if header.source.is_ipv4() {
                0
            } else {
                header.flow_label
            },
            ..header
        };
        let (mut encoded, udp_offset) = encode_packet(&header, payload);
        assert_eq!(
            packet::decode(&encoded, udp_offset),
            Some((expected, payload))
        );

        // Only fields that routers may change are outside the ICRC.
        let len = encoded.len();
        encoded[usize::from(corrupt_offset) % len] ^= 1 << (corrupt_offset >> 13);
        if let Some((decoded, decoded_payload)) = packet::decode(&encoded, udp_offset) {
            let (traffic_class, hop_limit, flow_label) =
                (decoded.traffic_class, decoded.hop_limit, decoded.flow_label);
            assert_eq!(
                (decoded, decoded_payload),
                (
                    Header {
                        traffic_class,
                        hop_limit,
                        flow_label,
                        ..expected
                    },
                    payload
                )
            );
        }
    }

    if let Some((transaction, message)) = sidr::decode(bytes) {
        let host = IpAddr::from([192, 0, 2, 1]);
        let encoded = sidr::encode(transaction, &message, host, host);
        assert_eq!(sidr::decode(&encoded), Some((transaction, message)));
    }
});
