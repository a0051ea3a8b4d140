//! Packet captures of Linux siw, replayed to the wire parsers and to an RNIC.

use pcap_file::pcap::PcapReader;
use rnic_iwarp::wire::{FrameKind, Framing, Parsed, Segment, StartupFrame, Terminate};

use crate::support::*;

/// Returns the TCP byte streams of the initiator and the responder in the capture `name`.
fn load_capture(name: &str) -> [Vec<u8>; 2] {
    let file = std::fs::File::open(format!(
        "{}/tests/captures/{name}.pcap",
        env!("CARGO_MANIFEST_DIR")
    ));
    let (mut reader, mut streams) = (PcapReader::new(file.unwrap()).unwrap(), [vec![], vec![]]);
    while let Some(packet) = reader.next_packet() {
        let packet = packet.unwrap();
        let ip = smoltcp::wire::Ipv4Packet::new_checked(&packet.data()[14..]).unwrap();
        let tcp = smoltcp::wire::TcpPacket::new_checked(ip.payload()).unwrap();
        streams[usize::from(ip.src_addr().octets()[3] == 11)].extend(tcp.payload());
    }
    streams
}

fn parse_stream(kind: FrameKind, bytes: &[u8]) -> (StartupFrame, Vec<Vec<u8>>) {
    let (mut offset, frame) = StartupFrame::parse(kind, bytes).unwrap().unwrap();
    let mut segments = Vec::new();
    while let Parsed::Fpdu { ulpdu, wire_len } = Framing::new(false, false)
        .parse(&bytes[offset..], &mut Vec::new())
        .unwrap()
    {
        segments.push(ulpdu.to_vec());
        offset += wire_len;
    }
    assert_eq!(offset, bytes.len());
    (frame, segments)
}

#[test]
fn captured_payloads_are_parsed() {
    for (name, side, opcode) in [
        ("send", 0, SEND),
        ("write", 0, WRITE),
        ("read", 1, READ_RESPONSE),
    ] {
        let (frame, segments) = parse_stream(
            [FrameKind::Request, FrameKind::Reply][side],
            &load_capture(name)[side],
        );
        assert!(frame.revision == 2 && frame.enhanced.is_some() && !frame.crc);
        let payload = |segment: &Vec<u8>| match Segment::parse(segment, false).unwrap() {
            Segment::Tagged(segment) => segment.payload.to_vec(),
            Segment::Untagged(segment) => segment.payload.to_vec(),
        };
        let actual: Vec<_> = segments
            .iter()
            .filter(|it| it[1] == 0x40 | opcode)
            .flat_map(payload)
            .collect();
        assert!(actual.starts_with(&make_pattern(10_001)), "{name}");
    }
    let [request, reply] = load_capture("rping");
    let all = [
        parse_stream(FrameKind::Request, &request).1,
        parse_stream(FrameKind::Reply, &reply).1,
    ]
    .concat();
    assert!(
        all.len() > 20
            && all
                .iter()
                .all(|segment| Segment::parse(segment, false).is_ok())
    );
    let (reject, _) = parse_stream(FrameKind::Reply, &load_capture("reject")[1]);
    assert!(reject.reject && reject.private_data.starts_with(b"go away"));
}

#[test]
fn terminate_codes_are_parsed_in_siw_bit_order() {
    for (name, expected) in [
        ("no-receive", (1, 2, 2)),
        ("send-too-long", (1, 2, 2)),
        ("write-bad-stag", (1, 1, 0)),
        ("write-bounds", (1, 1, 1)),
        ("read-bad-stag", (0, 1, 0)),
    ] {
        let (_, segments) = parse_stream(
            FrameKind::Reply,
            &load_capture(&format!("terminate-{name}"))[1],
        );
        let (code, _) = Terminate::parse(&segments.last().unwrap()[18..]);
        assert_eq!((code.layer, code.kind, code.code), expected, "{name}");
    }
}

#[test]
fn captured_sends_are_delivered() {
    let fixture = Fixture::with_config(|config| config.mpa.crc = false);
    let mut qp = fixture.app.create_qp();
    (0..3).for_each(|id| {
        qp.post_receive(id, &[fixture.memory.make_sge(id as usize * 20_000, 20_000)])
    });
    let (stream, _) = fixture.accept_from_peer(&load_capture("send")[0], qp, &Params::default());
    let actual: Vec<_> = stream
        .poll_completions()
        .iter()
        .map(|it| (it.byte_len, it.solicited))
        .collect();
    assert_eq!(actual, [(10_001, false), (5, true), (0, false)]);
    assert_eq!(fixture.memory.read_bytes(0, 10_001), make_pattern(10_001));
}
