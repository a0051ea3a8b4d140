//! The growth of buffers, and its limits.

use rnic_link::testing::Conditions;

use crate::network::*;

/// A 3 Gb/s path with an RTT of 20 ms, which holds 7.5 MB.
fn create_long_network(change: impl Fn(&mut Config)) -> Network {
    let conditions = Conditions {
        bits_per_second: 3_000_000_000,
        queue: None,
        ..long_path(20 * MS)
    };
    Network::with_config(conditions, 0, change).with_connection()
}

#[test]
fn default_buffers_fill_a_long_path() {
    let mut net = create_long_network(|_| {});
    net.exchange(24 * MIB, 0, 400 * MS);
    let start = net.b.connections[0].sink.read;
    net.a.connections[0].send(1 << 40);
    // The data arrives after 10 ms.
    net.run_for(60 * MS);
    let bits_per_second = (net.b.connections[0].sink.read - start) as f64 * 8.0 / 0.05;
    assert!(bits_per_second > 2.7e9, "{bits_per_second}");
    assert_eq!(net.a.connections[0].tcp.statistics().retransmissions, 0);
}

#[test]
fn short_path_keeps_the_initial_window() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.b.connections[0].sink.limit = 8 * MIB;
    net.a.connections[0].send(16 * MIB);
    net.run_for(10 * MS);
    assert!((250 << 10..=256 << 10).contains(&net.b.connections[0].tcp.unread_bytes()));
}

#[test]
fn stalled_readers_stay_within_the_budget_and_lose_no_data() {
    const BUDGET: usize = 2 << 20;
    let net = create_long_network(|config| config.tcp.buffer_budget = BUDGET);
    let mut net = net.with_connection().with_connection();
    // Each connection's window grows while the others are idle, and stays when its buffer is freed.
    for index in 0..3 {
        net.a.connections[index].send(4 * MIB);
        net.run_until(SECOND, |net| net.b.connections[index].sink.read == 4 * MIB);
        net.b.connections[index].sink.limit = 4 * MIB;
        net.run_for(300 * MS);
    }
    (net.a.connections.iter_mut()).for_each(|connection| connection.send(3 * MIB));
    net.run_for(2 * SECOND);
    let unread_len: usize = (net.b.connections.iter())
        .map(|it| it.tcp.unread_bytes())
        .sum();
    assert!(
        (BUDGET / 2..=BUDGET + 3 * (256 << 10)).contains(&unread_len),
        "{unread_len}"
    );
    assert_eq!(net.a.get_counter("fast") + net.a.get_counter("timeout"), 0);
    for connection in &mut net.b.connections {
        (connection.sink.limit, connection.needs_transmit) = (u64::MAX, true);
    }
    net.run_until(10 * SECOND, |net| {
        (net.b.connections.iter()).all(|it| it.sink.read == 7 * MIB)
    });
}
