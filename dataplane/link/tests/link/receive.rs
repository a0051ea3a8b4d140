//! Validation of received frames.

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rnic_link::{DropCause, RxChecksum};

use crate::host::*;

#[test]
fn segment_is_delivered_without_padding() {
    let mut host = Host::new(&create_params(1));
    for (local, remote) in get_flows() {
        let padded = [
            build_peer_frame(&build_tcp(remote, local, b"x")),
            vec![0xEE; 9],
        ]
        .concat();
        assert_eq!(
            host.receive_frame(&padded),
            [Delivered::Tcp(local, remote, b"x".into())]
        );
    }
}

#[test]
fn every_single_bit_error_in_ipv4_packet_is_dropped() {
    let mut host = Host::new(&create_params(1));
    let (local, remote) = get_flows()[0];
    let valid = build_peer_frame(&build_tcp(remote, local, &[7; 101]));
    for bit in 14 * 8..valid.len() * 8 {
        let mut corrupted = valid.clone();
        corrupted[bit / 8] ^= 1 << (bit % 8);
        assert_eq!(host.receive_frame(&corrupted), [], "bit {bit}");
    }
    let dropped: u64 = host.links[0]
        .counters()
        .drops()
        .map(|(_, count)| count)
        .sum();
    assert_eq!(dropped, (valid.len() as u64 - 14) * 8);
}

#[test]
fn partial_checksum_is_accepted_only_if_port_reports_it_possible() {
    let mut host = Host::new(&create_params(1));
    for (local, remote) in get_flows() {
        let data = vec![3; 65_000];
        let mut frame = build_partial_checksum_frame(remote, local, &data);
        let mut is_delivered = |frame: &[u8], checksum_status| {
            host.wires[0].inject_with_status(frame, checksum_status);
            host.poll() == [(0, Delivered::Tcp(local, remote, data.clone()))]
        };
        assert!(is_delivered(&frame, RxChecksum::MayBePartial));
        assert!(!is_delivered(&frame, RxChecksum::Unchecked));
        let field = frame.len() - data.len() - 3;
        frame[field] ^= 1;
        assert!(!is_delivered(&frame, RxChecksum::MayBePartial));
        assert!(is_delivered(&frame, RxChecksum::Verified));
        let finished = build_peer_frame(&build_tcp(remote, local, &data));
        assert!(is_delivered(&finished, RxChecksum::MayBePartial));
        assert!(!is_delivered(&finished, RxChecksum::Bad));
    }
    assert_eq!(host.dropped(DropCause::Checksum), 6);
}

#[test]
fn spoofed_local_addresses_are_dropped() {
    let mut host = Host::new(&create_params(1));
    for (from, to, cause) in [
        ("127.0.0.1:9", "192.0.2.1:7471", DropCause::ImpossibleSource),
        ("192.0.2.1:9", "192.0.2.1:7471", DropCause::ImpossibleSource),
        ("[::1]:9", "[2001:db8::1]:7471", DropCause::ImpossibleSource),
        (
            "[::ffff:127.0.0.1]:9",
            "[2001:db8::1]:7471",
            DropCause::ImpossibleSource,
        ),
        ("192.0.2.2:9", "127.0.0.1:7471", DropCause::OtherAddress),
        ("192.0.2.2:9", "192.0.2.3:7471", DropCause::OtherAddress),
    ] {
        let before = host.dropped(cause);
        assert_eq!(
            host.receive_frame(&build_peer_frame(&build_tcp(
                parse_endpoint(from),
                parse_endpoint(to),
                b""
            ))),
            []
        );
        assert_eq!(host.dropped(cause), before + 1, "{from} to {to}");
    }
}

#[test]
fn vlan_filters_received_frames_and_tags_sent_frames() {
    let mut params = create_params(1);
    params.vlan = Some(0x123);
    let mut host = Host::new(&params);
    let tagged =
        |frame: &[u8], tag: [u8; 2]| [&frame[..12], &[0x81, 0], &tag, &frame[12..]].concat();
    let (local, remote) = get_flows()[0];
    let untagged = build_peer_frame(&build_tcp(remote, local, b"x"));
    assert_eq!(host.receive_frame(&untagged), []);
    assert_eq!(host.receive_frame(&tagged(&untagged, [1, 0x24])), []);
    assert_eq!(host.dropped(DropCause::OtherVlan), 2);
    assert_eq!(
        host.receive_frame(&tagged(&untagged, [0xA1, 0x23])).len(),
        1
    );

    let mut route = host.links[0]
        .tx()
        .create_reply_route(local.ip(), remote.ip());
    host.send_segment(0, &mut route, local, remote, b"y");
    let reply = build_frame(PEER_MAC, LOCAL_MAC, &build_tcp(local, remote, b"y"));
    assert_eq!(host.take_sent_frames(), [tagged(&reply, [1, 0x23])]);
}

#[test]
fn management_datagrams_are_delivered_once_enabled() {
    let mut host = Host::new(&create_params(2));
    let (local, remote) = (
        parse_endpoint("192.0.2.1:4791"),
        parse_endpoint("192.0.2.2:5"),
    );
    let mut frame = build_peer_frame(&build_udp(remote, local, b"mad"));
    assert_eq!(host.receive_frame(&frame), []);
    host.links[1].accept_datagrams();
    let expected = [Delivered::Datagram(local, remote, b"mad".into())];
    assert_eq!(host.receive_frame(&frame), expected);
    frame[40] ^= 1;
    assert_eq!(host.receive_frame(&frame), []);
    frame[40..42].fill(0);
    assert_eq!(host.receive_frame(&frame), expected);
    assert_eq!(
        host.receive_frame(&build_peer_frame(&build_udp(
            remote,
            parse_endpoint("192.0.2.1:53"),
            b""
        ))),
        []
    );
}

#[test]
fn truncated_or_corrupted_frame_is_delivered_or_counted() {
    let mut host = Host::new(&create_params(1));
    let mut random = SmallRng::seed_from_u64(1);
    for (local, remote) in get_flows() {
        let valid = build_peer_frame(&build_tcp(remote, local, b"data"));
        for len in 0..valid.len() {
            assert_eq!(host.receive_frame(&valid[..len]), []);
        }
        for _ in 0..20_000 {
            let mut corrupted = valid.clone();
            corrupted[random.random_range(0..valid.len())] = random.random();
            let dropped = |host: &Host| {
                host.links[0]
                    .counters()
                    .drops()
                    .map(|(_, n)| n)
                    .sum::<u64>()
            };
            let before = dropped(&host);
            host.wires[0].inject_with_status(&corrupted, RxChecksum::Verified);
            assert_eq!(host.poll().len() as u64 + dropped(&host) - before, 1);
        }
    }
}
