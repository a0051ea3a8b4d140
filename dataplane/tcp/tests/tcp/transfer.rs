//! Data transfer, flow control and buffer management.

use std::cell::RefCell;
use std::rc::Rc;

use rnic_tcp::{State, TcpError};

use crate::network::*;

#[test]
fn bulk_saturates_path_without_retransmission() {
    for mtu in [576, 1500, 9000, 65_000] {
        let set_mtu = |config: &mut Config| config.link.mtu = mtu;
        let mut net = Network::with_config(lossless_link(), 0, set_mtu).with_connection();
        let elapsed = net.exchange(16 * MIB, 0, SECOND);
        let wire_time = net.paths[0].bytes as f64 * 8.0 / 25e9;
        assert!(
            elapsed.as_secs_f64() < 1.1 * wire_time,
            "{mtu}: {elapsed:?}"
        );
        net.exchange(4 * MIB, 4 * MIB, 3 * MS);
        assert_eq!(net.a.get_counter("fast") + net.a.get_counter("timeout"), 0);
        assert_eq!(net.b.get_counter("tcp_duplicate"), 0);
    }
}

#[test]
fn round_trip_takes_two_frames() {
    let mut net = Network::new(lossless_link()).with_connection();
    let frames = |net: &Network| net.paths[0].frames + net.paths[1].frames;
    let before = frames(&net);
    for _ in 0..1000 {
        assert!(net.round_trip() < 6 * US);
    }
    assert_eq!(frames(&net) - before, 2000);
}

#[test]
fn reader_gets_contiguous_units_across_segments() {
    for read_unit in [3, 1000, 9001, 66_064, 100 << 10] {
        let mut net = Network::new(lossless_link()).with_connection();
        net.b.connections[0].sink.read_unit = read_unit;
        net.exchange(2 * MIB / read_unit as u64 * read_unit as u64, 0, 2 * MS);
    }
}

#[test] // RFC 5044 §5.1
fn segments_end_at_record_boundaries_under_loss() {
    let cases = [(1448, 0.0), (100, 0.0), (1000, 0.03), (1448, 0.03)];
    for ((max_record_len, drop), seed) in cases.into_iter().flat_map(|case| [(case, 0), (case, 1)])
    {
        let mut net = Network::with_config(lossless_link(), seed, |_| {}).with_connection();
        net.update_paths(|path| path.drop = drop);
        let (segment_ends, mut first) = (Rc::new(RefCell::new(Vec::new())), None);
        let seen = segment_ends.clone();
        net.filters[0] = Some(Box::new(move |tcp| {
            let len = tcp.payload_mut().len();
            if len > 1 {
                let start = tcp.seq_number() - *first.get_or_insert(tcp.seq_number());
                seen.borrow_mut().push((start + len) as u64);
            }
            true
        }));
        net.a.connections[0].source.max_record_len = max_record_len;
        net.exchange(4 * MIB, 0, SECOND);
        let record_ends = &net.a.connections[0].source.record_ends;
        assert!(segment_ends.borrow().len() > 2000);
        assert!((segment_ends.borrow().iter()).all(|end| record_ends.binary_search(end).is_ok()));
    }
}

#[test]
fn tso_is_used_when_port_supports_it() {
    let mut net = Network::with_config(lossless_link(), 1, |_| {}).with_connection();
    net.exchange(16 * MIB, 0, 7 * MS);
    let packets = net.a.wire().tso_packet_count();
    println!("{packets} packets for {} frames", net.paths[0].frames);
    assert!(packets > 0 && net.paths[0].lost == 0);
}

fn create_network_with_zero_window() -> Network {
    let mut net = Network::new(lossless_link()).with_connection();
    net.b.connections[0].sink.limit = 10_000;
    net.a.connections[0].send(2 * MIB);
    net.run_for(30 * SECOND);
    assert!(net.b.connections[0].tcp.unread_bytes() > 250 << 10);
    net
}

#[test]
fn zero_window_for_thirty_seconds_keeps_connection() {
    let mut net = create_network_with_zero_window();
    assert!(net.paths[0].frames < 300, "{}", net.paths[0].frames);
    net.b.connections[0].send(MIB);
    net.run_until(2 * MS, |net| net.a.connections[0].sink.read == MIB);
    (
        net.b.connections[0].sink.limit,
        net.b.connections[0].needs_transmit,
    ) = (u64::MAX, true);
    net.exchange(0, 0, 2 * MS);
    assert_eq!(net.a.connections[0].tcp.statistics().retransmissions, 0);
}

#[test] // RFC 9293 §3.8.6.1
fn zero_window_probe_recovers_lost_window_update() {
    let mut net = create_network_with_zero_window();
    net.update_paths(|path| path.drop = 1.0);
    net.b.connections[0].sink.limit = u64::MAX;
    net.b.connections[0].needs_transmit = true;
    net.run_for(MS);
    net.update_paths(|path| path.drop = 0.0);
    net.exchange(0, 0, SECOND + 10 * MS);
}

#[test]
fn persistent_zero_window_hits_stall_timeout() {
    let mut net = create_network_with_zero_window();
    let elapsed = net.run_until(32 * SECOND, |net| {
        net.a.connections[0].tcp.state() == State::Failed(TcpError::PeerStalled)
    });
    assert!(elapsed > 29 * SECOND);
}

#[test]
fn full_port_causes_backpressure_without_loss() {
    let mut net = (0..32).fold(Network::new(lossless_link()), |net, _| {
        net.with_connection()
    });
    net.a
        .connections
        .iter_mut()
        .for_each(|connection| connection.send(MIB));
    net.run_until(14 * MS, |net| {
        net.b
            .connections
            .iter()
            .all(|connection| connection.sink.read == MIB)
    });
    assert_eq!(net.a.get_counter("fast") + net.a.get_counter("timeout"), 0);
}

#[test]
fn sequence_numbers_wrap_under_loss() {
    for first in [u32::MAX, 0, u32::MAX - 100_000, i32::MAX as u32 - 100_000] {
        let start = |config: &mut Config| config.tcp.first_sequence = Some(first);
        let mut net = Network::with_config(lossless_link(), 0, start).with_connection();
        net.update_paths(|path| (path.drop, path.reorder) = (0.03, 0.05));
        net.exchange(MIB, MIB, SECOND);
    }
}

#[test]
#[ignore = "moves 5 GiB"]
fn stream_longer_than_sequence_space_is_delivered() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.update_paths(|path| path.drop = 0.001);
    for _ in 0..80 {
        net.exchange(64 * MIB, 0, SECOND);
    }
}

#[test]
fn idle_connection_releases_its_pages() {
    // The buffer mappings are `MAP_NORESERVE`, which smaps shows as the flag `nr`.
    let resident_kib = || {
        let maps = std::fs::read_to_string("/proc/self/smaps").unwrap();
        let (mut last, mut total) = (0, 0);
        for line in maps.lines() {
            match line.split_whitespace().collect::<Vec<_>>()[..] {
                ["Rss:", kib, _] => last = kib.parse().unwrap(),
                ["VmFlags:", ref flags @ ..] if flags.contains(&"nr") => total += last,
                _ => {}
            }
        }
        total
    };
    let mut net = (0..50).fold(Network::new(lossless_link()), |net, _| {
        net.with_connection()
    });
    for connection in net.a.connections.iter_mut().chain(&mut net.b.connections) {
        connection.sink.read_unit = 4096;
        connection.send(MIB);
    }
    net.run_until(SECOND, |net| {
        net.b
            .connections
            .iter()
            .all(|connection| connection.sink.read == MIB)
    });
    net.run_for(100 * MS);
    let busy: u64 = resident_kib();
    net.run_for(SECOND);
    let freed = busy - resident_kib();
    assert!(freed > 100 * 250, "{freed} of {busy} KiB");
    net.exchange(MIB, MIB, SECOND);
}
