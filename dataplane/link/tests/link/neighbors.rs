//! ARP and IPv6 neighbor discovery.

use std::net::{Ipv4Addr, Ipv6Addr};

use rnic_link::{Route, RouteStatus, create_links, testing};

use crate::host::*;

const LOCAL_IP: [u8; 4] = [192, 0, 2, 1];
const PEER_IP: [u8; 4] = [192, 0, 2, 2];
const NEW_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

fn resolve_peer_route(host: &mut Host, shard: usize) -> Route {
    let mut route = host.find_route(shard, PEER_IP.into());
    assert_eq!(host.check_route(shard, &mut route), RouteStatus::Resolving);
    host.poll();
    host.poll();
    assert_eq!(
        host.take_sent_frames(),
        [build_arp(None, LOCAL_MAC, LOCAL_IP, PEER_IP)]
    );
    let epoch = host.links[shard].tx().route_epoch();
    host.receive_frame(&build_arp(Some(LOCAL_MAC), PEER_MAC, PEER_IP, LOCAL_IP));
    assert_ne!(host.links[shard].tx().route_epoch(), epoch);
    route
}

/// Sends a segment on `find_route` and returns its destination MAC address.
fn get_destination_mac(host: &mut Host, shard: usize, route: &mut Route) -> [u8; 6] {
    let (local, remote) = get_flows()[0];
    host.send_segment(shard, route, local, remote, b"");
    host.poll();
    let segment = host
        .take_sent_frames()
        .into_iter()
        .find(|frame| frame[13] == 0);
    *segment.unwrap().first_chunk().unwrap()
}

#[test] // RFC 826
fn arp_request_gets_reply_and_adds_neighbor_entry() {
    let mut host = Host::new(&create_params(1));
    host.receive_frame(&build_arp(None, PEER_MAC, PEER_IP, [192, 0, 2, 3]));
    assert!(host.take_sent_frames().is_empty());
    host.receive_frame(&build_arp(None, PEER_MAC, PEER_IP, LOCAL_IP));
    assert_eq!(
        host.take_sent_frames(),
        [build_arp(Some(PEER_MAC), LOCAL_MAC, LOCAL_IP, PEER_IP)]
    );
    let mut route = host.find_route(0, PEER_IP.into());
    assert_eq!(get_destination_mac(&mut host, 0, &mut route), PEER_MAC);
}

#[test]
fn arp_reply_reaches_requesting_shard() {
    let mut host = Host::new(&create_params(3));
    let mut route = resolve_peer_route(&mut host, 2);
    assert_eq!(get_destination_mac(&mut host, 2, &mut route), PEER_MAC);
}

#[test]
fn gratuitous_arp_updates_every_shard() {
    let mut host = Host::new(&create_params(2));
    let mut route = resolve_peer_route(&mut host, 1);
    assert_eq!(get_destination_mac(&mut host, 1, &mut route), PEER_MAC);
    host.run_for_millis(5);
    host.receive_frame(&build_arp(None, NEW_MAC, PEER_IP, PEER_IP));
    assert_eq!(get_destination_mac(&mut host, 1, &mut route), NEW_MAC);
}

#[test]
fn new_route_revalidates_old_entry() {
    let mut host = Host::new(&create_params(1));
    resolve_peer_route(&mut host, 0);
    host.run_for_millis(1500);
    let mut route = host.find_route(0, PEER_IP.into());
    assert!(matches!(
        host.check_route(0, &mut route),
        RouteStatus::Ready
    ));
    host.poll();
    assert_eq!(
        host.take_sent_frames(),
        [build_arp(None, LOCAL_MAC, LOCAL_IP, PEER_IP)]
    );
    host.receive_frame(&build_arp(Some(LOCAL_MAC), NEW_MAC, PEER_IP, LOCAL_IP));
    assert_eq!(get_destination_mac(&mut host, 0, &mut route), NEW_MAC);
}

#[test]
fn unanswered_arp_requests_time_out() {
    let mut host = Host::new(&create_params(1));
    let mut route = host.find_route(0, PEER_IP.into());
    host.check_route(0, &mut route);
    host.run_for_millis(2900);
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Resolving);
    host.run_for_millis(400);
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Unreachable);
    assert!((3..15).contains(&host.take_sent_frames().len()));
    assert_eq!(host.links[0].deadline(), None);
}

#[test]
fn resolved_route_survives_failed_revalidation() {
    let mut host = Host::new(&create_params(1));
    let mut route = resolve_peer_route(&mut host, 0);
    for _ in 0..80 {
        assert_eq!(get_destination_mac(&mut host, 0, &mut route), PEER_MAC);
        host.run_for_millis(500);
    }
}

#[test]
fn link_down_suspends_resolution_and_link_up_sends_announcement() {
    let mut host = Host::new(&create_params(2));
    host.wires[0].set_link(false);
    let mut route = host.find_route(1, PEER_IP.into());
    host.check_route(1, &mut route);
    host.run_for_millis(5000);
    assert_eq!(host.check_route(1, &mut route), RouteStatus::Resolving);
    host.wires[0].set_link(true);
    host.run_for_millis(2);
    let sent = host.take_sent_frames();
    assert!(sent.contains(&build_arp(None, LOCAL_MAC, LOCAL_IP, LOCAL_IP)));
    assert!(sent.contains(&build_arp(None, LOCAL_MAC, LOCAL_IP, PEER_IP)));
}

#[test]
fn arp_flood_affects_neither_resolved_nor_pending_routes() {
    let mut host = Host::new(&create_params(1));
    let mut route = resolve_peer_route(&mut host, 0);
    host.check_route(0, &mut route);
    let mut later = host.find_route(0, parse_ip("192.0.2.3"));
    assert_eq!(host.check_route(0, &mut later), RouteStatus::Resolving);
    for requester in 0..5000 {
        let source = Ipv4Addr::from_bits(0x0A00_0000 + requester).octets();
        host.receive_frame(&build_arp(None, NEW_MAC, source, LOCAL_IP));
        host.take_sent_frames();
    }
    assert_eq!(get_destination_mac(&mut host, 0, &mut route), PEER_MAC);
    host.receive_frame(&build_arp(
        Some(LOCAL_MAC),
        NEW_MAC,
        [192, 0, 2, 3],
        LOCAL_IP,
    ));
    assert_eq!(get_destination_mac(&mut host, 0, &mut later), NEW_MAC);
}

#[test] // RFC 4861 §7.2.3, §7.2.4
fn solicitation_gets_advertisement_only_with_hop_limit_255() {
    let mut host = Host::new(&create_params(1));
    let target: Ipv6Addr = "2001:db8::1".parse().unwrap();
    let message = |head: [u8; 8], option, mac: [u8; 6]| {
        [&head[..], &target.octets(), &[option, 1], &mac].concat()
    };
    let solicitation = message([135, 0, 0, 0, 0, 0, 0, 0], 1, PEER_MAC);
    let solicitation = build_icmp(
        parse_ip("2001:db8::2"),
        parse_ip("ff02::1:ff00:1"),
        &solicitation,
    );
    let mut solicitation = build_frame([0x33, 0x33, 0xFF, 0, 0, 1], PEER_MAC, &solicitation);
    host.receive_frame(&solicitation);
    let reply = message([136, 0, 0, 0, 0x60, 0, 0, 0], 2, LOCAL_MAC);
    let reply = build_icmp(target.into(), parse_ip("2001:db8::2"), &reply);
    assert_eq!(
        host.take_sent_frames(),
        [build_frame(PEER_MAC, LOCAL_MAC, &reply)]
    );
    solicitation[14 + 7] = 254;
    host.receive_frame(&solicitation);
    assert!(host.take_sent_frames().is_empty());
}

#[test]
fn two_links_resolve_each_other_over_ipv6() {
    let (one, other) = testing::create_port_pair();
    let link =
        |address, port| create_links(&testing::create_params(address, 1), Some(port), 1).remove(0);
    let mut host = Host {
        links: vec![link("2001:db8::1/64", one), link("2001:db8::2/64", other)],
        wires: Vec::new(),
        now: Default::default(),
    };
    let (local, remote) = get_flows()[1];
    let mut route = host.find_route(0, remote.ip());
    assert_eq!(host.check_route(0, &mut route), RouteStatus::Resolving);
    host.run_for_millis(2);
    host.send_segment(0, &mut route, local, remote, b"hello");
    assert_eq!(
        host.poll(),
        [(1, Delivered::Tcp(remote, local, b"hello".into()))]
    );
}
