//! Path MTU discovery and black hole detection.

use std::cell::Cell;
use std::rc::Rc;

use crate::network::*;

fn create_network_with_path_mtu(port_mtu: u32, path_mtu: usize) -> Network {
    let set = |config: &mut Config| config.link.mtu = port_mtu as _;
    let mut net = Network::with_config(lossless_link(), 0, set).with_connection();
    net.round_trip();
    net.update_paths(|path| path.max_frame_len = path_mtu + 14);
    net
}

#[test] // RFC 1191, RFC 5927 §4.1
fn packet_too_big_applies_only_to_segment_in_flight() {
    let mut net = create_network_with_path_mtu(1500, 1400);
    let sequence = Rc::new(Cell::new(0));
    let seen = sequence.clone();
    net.filters[0] = Some(Box::new(move |tcp| {
        seen.set(tcp.seq_number().0 as u32);
        true
    }));
    net.a.connections[0].send(MIB);
    net.run_for(10 * US);
    let now = rnic_tcp::to_nanos(net.now);
    let connection = &mut net.a.connections[0];
    connection
        .tcp
        .handle_packet_too_big(now, sequence.get() ^ 1 << 30, 576);
    connection
        .tcp
        .handle_packet_too_big(now, sequence.get(), 1400);
    net.exchange(0, 0, MS);
    assert!(net.paths[0].frames < 850, "{}", net.paths[0].frames);
}

#[test] // RFC 4821
fn mtu_black_hole_is_detected() {
    for (port, path) in [(9000, 1500), (1500, 1400), (9000, 1280), (1500, 600)] {
        let elapsed = create_network_with_path_mtu(port, path).exchange(MIB, MIB, SECOND);
        println!("{port} to {path}: {elapsed:?}");
    }
}

#[test] // RFC 4821 §7.7
fn black_hole_is_probed_again() {
    let mut net = create_network_with_path_mtu(9000, 1500);
    let mut count_frames_after_pause = |seconds, path_mtu: usize| {
        net.update_paths(|path| path.max_frame_len = path_mtu + 14);
        net.run_for(seconds * SECOND);
        let old_count = net.paths[0].frames;
        net.exchange(MIB, 0, SECOND);
        net.paths[0].frames - old_count
    };
    assert!(count_frames_after_pause(0, 1500) > 700);
    assert!(count_frames_after_pause(11, 1500) > 700);
    // The second interval is 20 s.
    assert!(count_frames_after_pause(11, 9000) > 700);
    assert!(count_frames_after_pause(11, 9000) < 130);
}

#[test]
fn peer_mss_limits_segment_size() {
    let mut jumbo = create_config(1);
    jumbo.link.mtu = 9000;
    let (a, b) = (Host::new(&jumbo, 1, 0), Host::new(&create_config(2), 2, 0));
    let mut net = Network::from_nodes(a, b, lossless_link(), 0).with_connection();
    net.update_paths(|path| path.max_frame_len = 1514);
    net.exchange(MIB, MIB, MS);
    assert_eq!(net.paths[0].lost, 0);
}
