//! Route lookup and source address selection.

use std::time::Duration;

use rnic_link::{Addresses, LinkParams, RouteError, RouteStatus, create_links};

use crate::host::*;

#[test]
fn source_selection_returns_address_or_error() {
    let addresses = Addresses::new(&create_params(1));
    for (remote, expected) in [
        ("192.0.2.2", Ok("192.0.2.1")),
        ("192.0.2.1", Ok("192.0.2.1")),
        ("127.9.9.9", Ok("127.0.0.1")),
        ("::1", Ok("::1")),
        ("fe80::2", Ok("2001:db8::1")),
        ("192.0.2.200", Err(RouteError::NoGateway)),
        ("192.0.2.127", Err(RouteError::NotUnicast)),
        ("ff02::1", Err(RouteError::NotUnicast)),
    ] {
        assert_eq!(
            addresses.select_source(parse_ip(remote)),
            expected.map(parse_ip),
            "{remote}"
        );
    }
    let portless = Addresses::new(&LinkParams::default());
    assert_eq!(
        portless.select_source(parse_ip("192.0.2.2")),
        Err(RouteError::NoPort)
    );
    let route = Host::new(&create_params(1)).links[0]
        .tx()
        .find_route(parse_ip("127.0.0.1"), parse_ip("192.0.2.2"));
    assert_eq!(route.err(), Some(RouteError::InvalidSource));
}

#[test]
fn off_link_destination_uses_gateway() {
    let mut params = create_params(1);
    params.gateways.push(parse_ip("192.0.2.126"));
    let mut host = Host::new(&params);
    let (local, remote) = (
        parse_endpoint("192.0.2.1:1"),
        parse_endpoint("192.0.2.200:2"),
    );
    let mut route = host.find_route(0, remote.ip());
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Resolving);
    host.poll();
    assert_eq!(
        host.take_sent_frames(),
        [build_arp(None, LOCAL_MAC, [192, 0, 2, 1], [192, 0, 2, 126])]
    );
    host.receive_frame(&build_arp(
        Some(LOCAL_MAC),
        PEER_MAC,
        [192, 0, 2, 126],
        [192, 0, 2, 1],
    ));
    host.send_segment(0, &mut route, local, remote, b"far");
    assert_eq!(
        host.take_sent_frames(),
        [build_frame(
            PEER_MAC,
            LOCAL_MAC,
            &build_tcp(local, remote, b"far")
        )]
    );
}

#[test]
fn reply_route_needs_no_resolution_and_checksums_are_valid() {
    let mut host = Host::new(&create_params(1));
    for (local, remote) in get_flows() {
        host.receive_frame(&build_peer_frame(&build_tcp(remote, local, b"")));
        let mut route = host.links[0]
            .tx()
            .create_reply_route(local.ip(), remote.ip());
        for len in (0..100).chain([1440]) {
            let data = vec![0xC3; len];
            host.send_segment(0, &mut route, local, remote, &data);
            host.run_for_millis(1);
            assert_eq!(
                host.take_sent_frames(),
                [build_frame(
                    PEER_MAC,
                    LOCAL_MAC,
                    &build_tcp(local, remote, &data)
                )]
            );
        }
    }
}

#[test]
fn loopback_needs_no_port_and_drops_nothing() {
    let mut host = Host {
        links: create_links(&LinkParams::default(), None, 1),
        wires: Vec::new(),
        now: Duration::ZERO,
    };
    let (from, to) = (parse_endpoint("127.0.0.1:1"), parse_endpoint("127.0.0.1:2"));
    let mut route = host.find_route(0, to.ip());
    let mut sent = Vec::new();
    while host.check_route(0, &mut route) != RouteStatus::Full {
        let data = vec![sent.len() as u8; route.mtu() - 40];
        host.send_segment(0, &mut route, from, to, &data);
        sent.push((0, Delivered::Tcp(to, from, data)));
    }
    assert!(!host.links[0].prepare_to_sleep());
    let received: Vec<_> = (0..10).flat_map(|_| host.poll()).collect();
    assert!(received == sent);
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Ready);
    assert_eq!(host.links[0].tx().count_free_slots(&route), sent.len());
    assert!(host.links[0].prepare_to_sleep());
}
