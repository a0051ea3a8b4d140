//! Flow steering and handoff between shards.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use rnic_link::{DropCause, Rss, create_links, testing};

use crate::host::*;

fn find_flow_of_shard(host: &Host, shard: usize) -> (SocketAddr, SocketAddr) {
    let (local, remote) = get_flows()[0];
    let remotes = (1..).map(|port| SocketAddr::new(remote.ip(), port));
    (
        local,
        remotes
            .take(1000)
            .find(|&remote| host.links[shard].owns_flow(local, remote))
            .unwrap(),
    )
}

#[test]
fn flows_spread_evenly_and_each_reaches_its_owner() {
    let mut host = Host::new(&create_params(8));
    for (local, mut remote) in get_flows() {
        let mut counts = [0; 8];
        for port in 1..=4000 {
            remote.set_port(port);
            host.wires[0].inject(&build_peer_frame(&build_tcp(remote, local, b"x")));
            let owner = usize::from(host.links[3].get_owner_shard(local, remote));
            assert_eq!(
                host.poll(),
                [(owner, Delivered::Tcp(local, remote, b"x".into()))]
            );
            counts[owner] += 1;
        }
        assert!(
            counts.iter().all(|count| (400..600).contains(count)),
            "{counts:?}"
        );
    }
}

#[test]
fn rss_table_determines_owner_shard() {
    let (mut port, wires) = testing::create_port(LOCAL_MAC, 2);
    // With only this bit of the key set, the hash's lowest bit is the source address's highest.
    let key = [&[0, 0, 0, 1][..], &[0; 36]].concat();
    port.capabilities.rss = Some(Rss {
        key,
        table: vec![0, 1],
    });
    let host = Host::with_port(&create_params(2), (port, wires));
    let (local, mut remote) = get_flows()[0];
    for port in 1..50 {
        remote.set_port(port);
        assert_eq!(host.links[0].get_owner_shard(local, remote), 1);
        assert_eq!(
            host.links[0].get_owner_shard(local, SocketAddr::new(parse_ip("10.0.0.1"), port)),
            0
        );
    }
}

#[test]
fn software_hash_is_seeded_and_symmetric() {
    let owners = |seed, swap: bool| {
        let link = create_links(&create_params(8), None, seed).remove(0);
        let owner = |port| {
            let (a, b) = (
                parse_endpoint("127.0.0.1:7471"),
                SocketAddr::new(parse_ip("192.0.2.1"), port),
            );
            if swap {
                link.get_owner_shard(a, b)
            } else {
                link.get_owner_shard(b, a)
            }
        };
        (1..100).map(owner).collect::<Vec<_>>()
    };
    assert_eq!(owners(1, false), owners(1, true));
    assert_ne!(owners(1, false), owners(2, false));
}

#[test]
fn ports_with_a_trusted_peer_steer_independently_of_the_seed() {
    let get_owners = |seed, has_trusted_peer| {
        let (mut port, _) = testing::create_port(LOCAL_MAC, 1);
        port.capabilities.has_trusted_peer = has_trusted_peer;
        let link = create_links(&create_params(8), Some(port), seed).remove(0);
        let (local, remote) = get_flows()[0];
        Vec::from_iter(
            (1..100).map(|port| link.get_owner_shard(local, SocketAddr::new(remote.ip(), port))),
        )
    };
    assert_eq!(get_owners(1, true), get_owners(2, true));
    assert_ne!(get_owners(1, false), get_owners(2, false));
}

#[test]
fn slow_owner_shard_causes_backpressure_without_drops() {
    let mut host = Host::new(&create_params(2));
    let (local, remote) = find_flow_of_shard(&host, 1);
    let data = |number: u16| number.to_be_bytes().to_vec();
    for number in 0..1000 {
        assert!(host.wires[0].inject(&build_peer_frame(&build_tcp(remote, local, &data(number)))));
    }
    while host.links[0].receive(Duration::ZERO, |_, _| unreachable!()) > 0 {}
    let received: Vec<_> = (0..100).flat_map(|_| host.poll()).collect();
    let expected = (0..1000).map(|number| (1, Delivered::Tcp(local, remote, data(number))));
    assert!(received.into_iter().eq(expected));
    assert_eq!(host.dropped(DropCause::HandOverFull), 0);
}

#[test]
fn handoff_wakes_only_a_sleeping_shard() {
    let mut host = Host::new(&create_params(2));
    let wakes = Arc::new(AtomicUsize::new(0));
    let counter = wakes.clone();
    host.links[1].set_waker(move || _ = counter.fetch_add(1, Relaxed));
    let (local, remote) = find_flow_of_shard(&host, 1);
    let frame = build_peer_frame(&build_tcp(remote, local, b""));
    host.receive_frame(&frame);
    assert_eq!(wakes.load(Relaxed), 0);

    assert!(host.links[1].prepare_to_sleep());
    host.wires[0].inject(&frame);
    host.links[0].receive(host.now, |_, _| unreachable!());
    host.links[0].tx().flush();
    assert_eq!(wakes.load(Relaxed), 1);
    assert!(!host.links[1].prepare_to_sleep());
}
