//! tshark decodes the traffic that rnic sends on a veth pair.

use std::io::{Read, Write};

use crate::support::capture::{Capture, CaptureFile};
use crate::support::create_topology_or_skip;
use crate::support::markers::{MARKER_INTERVAL, get_mpa_frame_length, parse_fpdus};
use crate::support::peer::{
    Peer, SEND, TERMINATE, WRITE, build_fpdu, build_tagged_segment, build_untagged_segment,
};
use crate::support::process::Process;
use crate::support::tcp_streams::{SyntheticCapture, reassemble_connections};
use crate::support::topology::{Host, NamespaceTopology};

const TARGET: &str = "192.0.2.1:7471";
/// Five messages of seven FPDUs travel as Sends, echoes, Writes and two sets of Read Responses.
const MIN_FPDUS: usize = 5 * 7 * 5;

/// Starts the target, and returns the host at the other end of its link.
fn start_target<'a>(topology: &'a NamespaceTopology, settings: &str) -> (Host<'a>, Process) {
    let (server, client) = (topology.add_host("server"), topology.add_host("client"));
    server.connect_veth(&client, 1500);
    let config = format!("address = '192.0.2.1/24'\n{settings}\n[target]");
    server.write_config("af_packet", "client", &config);
    (client, server.start_rnic())
}

fn capture_sends_writes_and_reads<'a>(
    topology: &'a NamespaceTopology,
    settings: &str,
    sizes: &[usize],
) -> (Host<'a>, CaptureFile<'a>) {
    let (client, _server) = start_target(topology, settings);
    let config = format!("address = '192.0.2.2/24'\n{settings}");
    client.write_config("af_packet", "server", &config);
    let capture = Capture::start(client, "server");
    for op in ["send", "write", "read"] {
        for size in sizes {
            client.run_verified_load(&format!("--to {TARGET} --op {op} --size {size} --count 5"));
        }
    }
    (client, capture.stop())
}

/// Asserts that tshark finds no error, every opcode, and only good CRCs. Returns the FPDU count.
#[track_caller]
fn assert_valid_fpdus(capture_file: &CaptureFile) -> usize {
    let text = capture_file.assert_well_formed("tcp");
    for opcode in ["Send", "Write", "Read Request", "Read Response"] {
        assert!(text.contains(&format!("OpCode: {opcode} (")), "no {opcode}");
    }
    let good_crc_count = text.matches("Good CRC32").count();
    assert_eq!(good_crc_count, text.matches("ULPDU length").count());
    good_crc_count
}

#[test]
fn default_traffic_is_well_formed_with_valid_crcs() {
    let topology = create_topology_or_skip!();
    let (_, capture_file) = capture_sends_writes_and_reads(&topology, "", &[1, 10_101]);
    let good_crc_count = assert_valid_fpdus(&capture_file);
    assert!(
        good_crc_count >= MIN_FPDUS,
        "only {good_crc_count} good CRCs"
    );
    let flags = [
        "iwarp_mpa.rev",
        "iwarp_mpa.crc_flag",
        "iwarp_mpa.marker_flag",
    ];
    let mpa_frames = capture_file.extract_fields("iwarp_mpa.req || iwarp_mpa.rep", &flags);
    assert_eq!(mpa_frames, ["2\t1\t0"; 12]);
}

/// [`parse_fpdus`] checks every marker, and tshark must agree. With markers, tshark requires one
/// FPDU in each TCP segment, whereas the segmentation on the wire depends on timing. So it decodes
/// the captured bytes in a second capture, which has that segmentation.
#[test]
fn every_marker_is_correct_and_tshark_agrees() {
    let topology = create_topology_or_skip!();
    let sizes = [1, 10_101, 9_001, 11_003, 12_007, 13_009];
    let settings = "offloads = false\n[mpa]\nmarkers = true";
    let (host, capture_file) = capture_sends_writes_and_reads(&topology, settings, &sizes);
    let capture_file = capture_file.disable_mpa_dissector();
    capture_file.assert_well_formed("tcp");

    let mut synthetic_capture = SyntheticCapture::create(host, "resegmented");
    let (mut expected_rows, mut marked_counts) = (Vec::new(), [0; 2]);
    let connections = reassemble_connections(&capture_file);
    assert_eq!(connections.len(), 3 * sizes.len());
    for streams in &connections {
        let frame_lengths = streams.each_ref().map(|it| get_mpa_frame_length(&it.bytes));
        for (stream, frame_length) in streams.iter().zip(frame_lengths) {
            synthetic_capture.add_segment(stream, 0..frame_length);
        }
        for (side, (stream, base)) in streams.iter().zip(frame_lengths).enumerate() {
            for fpdu in parse_fpdus(&stream.bytes[base..]) {
                // tshark counts one marker too many in an FPDU that ends at a marker's offset.
                if fpdu.range.end.is_multiple_of(MARKER_INTERVAL) {
                    continue;
                }
                let range = base + fpdu.range.start..base + fpdu.range.end;
                let frame_number = synthetic_capture.add_segment(stream, range);
                let pointers: Vec<_> = fpdu.pointers.iter().map(usize::to_string).collect();
                expected_rows.push(format!("{frame_number}\t{}", pointers.join(",")));
                marked_counts[side] += usize::from(fpdu.pointers.iter().any(|&it| it > 0));
            }
        }
    }
    let fpdu_count = expected_rows.len();
    assert!(fpdu_count >= MIN_FPDUS, "only {fpdu_count} FPDUs");
    assert!(
        marked_counts.iter().all(|&count| count >= 5 * 7),
        "FPDUs with a marker, from each side: {marked_counts:?}"
    );

    let capture_file = synthetic_capture.finish();
    let fields = ["frame.number", "iwarp_mpa.marker_fpduptr"];
    assert_eq!(
        capture_file.extract_fields("iwarp_mpa.fpdu", &fields),
        expected_rows
    );
    assert_eq!(assert_valid_fpdus(&capture_file), fpdu_count);
}

#[test]
fn each_protocol_violation_gets_its_terminate_code() {
    type Violation = fn(&mut Peer);
    let violations: [(Violation, [u8; 2], &str); 8] = [
        (
            |peer| {
                peer.send_segment(&build_tagged_segment(
                    WRITE,
                    true,
                    peer.stag ^ 0x100,
                    peer.base,
                    b"x",
                ))
            },
            [0x11, 0x00],
            "DDP Tagged Buffer: Invalid STag",
        ),
        (
            |peer| peer.write(peer.base + peer.length - 5, b"8 bytes."),
            [0x11, 0x01],
            "DDP Tagged Buffer: Base or bounds violation",
        ),
        (
            |peer| peer.send_read_request(peer.stag ^ 0x100, peer.base, 1),
            [0x01, 0x00],
            "RDMA layer: Invalid STag",
        ),
        (
            |peer| peer.send_read_request(peer.stag, peer.base + peer.length, 1),
            [0x01, 0x01],
            "RDMA layer: Base or bounds violation",
        ),
        (
            |peer| peer.send_segment(&build_untagged_segment(SEND, true, [9, 1, 0], b"x")),
            [0x12, 0x01],
            "DDP Untagged Buffer: Invalid QN",
        ),
        (
            |peer| peer.send_segment(&build_untagged_segment(SEND, true, [0, 1000, 0], b"x")),
            [0x12, 0x03],
            "DDP Untagged Buffer: Invalid MSN - MSN range is not valid",
        ),
        (
            |peer| peer.send(&[0; (64 << 10) + 1]),
            [0x12, 0x05],
            "DDP Untagged Buffer: DDP Message too long for available buffer",
        ),
        (
            |peer| {
                let mut corrupt_fpdu =
                    build_fpdu(&build_untagged_segment(SEND, true, [0, 1, 0], b"four"));
                corrupt_fpdu[20] ^= 1;
                peer.stream.write_all(&corrupt_fpdu).unwrap();
            },
            [0x20, 0x02],
            "LLP layer: MPA CRC Error",
        ),
    ];

    let topology = create_topology_or_skip!();
    let (linux, _server) = start_target(&topology, "");
    linux.run("ip address add 192.0.2.2/24 dev server");
    let capture = Capture::start(linux, "server");
    for (violation, code, description) in violations {
        let mut peer = Peer::connect(linux, TARGET);
        violation(&mut peer);
        assert_eq!(peer.receive(TERMINATE)[..2], code, "{description}");
        assert_eq!(peer.stream.read(&mut [0]).unwrap(), 0, "a FIN follows");
    }

    let text = capture.stop().assert_well_formed("ip.src == 192.0.2.1");
    let codes = text.lines().filter_map(|line| {
        let (_, description) = line.split_once("Error Code for ")?;
        Some(description.rsplit_once(" (")?.0)
    });
    assert_eq!(
        codes.collect::<Vec<_>>(),
        violations.map(|(.., description)| description)
    );
}
