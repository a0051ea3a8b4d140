//! Congestion behavior: the initial window, pacing, spurious retransmissions and fairness.

use std::time::Duration;

use rnic_link::testing::Conditions;
use rnic_tcp::BufferSize;

use crate::network::*;

/// Returns the number of frames that `a` sends within `time` of getting 1 MiB to send.
fn count_first_frames(net: &mut Network, time: Duration) -> u64 {
    let old_count = net.paths[0].frames;
    net.a.connections[0].send(MIB);
    net.run_for(time);
    let frame_count = net.paths[0].frames - old_count;
    net.exchange(0, 0, SECOND);
    frame_count
}

#[test] // RFC 6928, RFC 5681 §4.1
fn first_flight_is_ten_segments_also_after_idle() {
    let mut net = Network::new(long_path(20 * MS)).with_connection();
    assert_eq!(count_first_frames(&mut net, 19 * MS), 10);
    net.run_for(30 * MS);
    assert!(count_first_frames(&mut net, 19 * MS) > 300);
    net.run_for(2 * SECOND);
    assert_eq!(count_first_frames(&mut net, 19 * MS), 10);
}

#[test]
fn pacing_keeps_an_open_window_from_overflowing_a_short_queue() {
    let mut net = Network::new(long_path(20 * MS)).with_connection();
    net.exchange(700_000, 0, SECOND);
    net.run_for(30 * MS);
    net.paths[0].conditions.queue = Some(100 << 10);
    assert!(count_first_frames(&mut net, 19 * MS) > 300);
    assert_eq!(net.paths[0].lost, 0);
}

#[test] // RFC 3522
fn delay_spike_beyond_the_rto_retransmits_only_the_first_and_last_segment() {
    let mut net = Network::new(long_path(MS)).with_connection();
    net.exchange(MIB, 0, SECOND);
    net.run_for(10 * MS);
    net.paths[1].conditions.delay = 150 * MS;
    net.a.connections[0].send(100_000);
    net.run_for(149 * MS);
    net.paths[1].conditions.delay = MS / 2;
    net.run_for(10 * MS);
    assert_eq!(net.a.connections[0].tcp.statistics().retransmissions, 2);
}

#[test] // RFC 6298 §5
fn rto_backoff_lasts_until_an_rtt_above_the_rto_is_measured() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.update_paths(|path| path.delay = 150 * MS);
    (0..20).for_each(|_| _ = net.round_trip());
    let statistics = net.a.connections[0].tcp.statistics();
    assert!(
        statistics.retransmissions <= 3 && statistics.srtt > 200_000_000,
        "{statistics:?}"
    );
}

#[test]
fn high_rtt_causes_no_retransmission() {
    for round_trip in [MS, 20 * MS, 100 * MS] {
        let fix_window =
            |config: &mut Config| config.tcp.receive_buffer = BufferSize::fixed(256 << 10);
        let mut net = Network::with_config(long_path(round_trip), 0, fix_window).with_connection();
        let elapsed = net.exchange(8 * MIB, 0, 60 * SECOND);
        // 32 round trips at the full window, plus slow start.
        assert!(elapsed < 42 * round_trip + 80 * MS, "{elapsed:?}");
        (0..100).for_each(|_| _ = net.round_trip());
        for host in [&net.a, &net.b] {
            assert_eq!(host.get_counter("fast") + host.get_counter("timeout"), 0);
            assert_eq!(host.get_counter("handshake"), 0);
            assert!(
                host.get_counter("probe") <= 2,
                "{}",
                host.get_counter("probe")
            );
        }
    }
}

#[test]
fn high_rtt_with_loss_causes_few_spurious_retransmissions() {
    for round_trip in [MS, 20 * MS, 100 * MS] {
        let mut net = Network::new(long_path(round_trip)).with_connection();
        net.paths[0].conditions.drop = 0.01;
        let elapsed = net.exchange(8 * MIB, 0, 600 * SECOND);
        let (lost, spurious) = (net.paths[0].lost, net.b.get_counter("tcp_duplicate"));
        println!("{round_trip:?}: {elapsed:?}, {lost} lost, {spurious} spurious");
        assert!(spurious <= lost / 4);
    }
}

#[test]
fn rtt_increase_causes_few_retransmissions() {
    for delay in [MS / 2, 10 * MS, 50 * MS] {
        let mut net = Network::new(lossless_link()).with_connection();
        net.exchange(MIB, 0, SECOND);
        net.update_paths(|path| path.delay = delay);
        net.exchange(4 * MIB, 0, 60 * SECOND);
        let (spurious, probes) = (
            net.b.get_counter("tcp_duplicate"),
            net.a.get_counter("probe"),
        );
        println!("{delay:?}: {spurious} spurious, {probes} probes");
        assert!(spurious < 10 && probes < 40);
    }
}

#[test]
fn thirty_two_senders_share_bottleneck_fairly() {
    // The first path's capacity is less than the sum of the senders' minimum cwnd.
    for (delay, queue, max_loss_rate) in [(10 * US, 64 << 10, 0.2), (500 * US, 128 << 10, 0.06)] {
        let conditions = Conditions {
            delay,
            queue: Some(queue),
            ..long_path(MS)
        };
        let mut net = (0..32).fold(Network::new(conditions), |net, _| net.with_connection());
        net.a
            .connections
            .iter_mut()
            .for_each(|connection| connection.send(1 << 40));
        net.run_for(SECOND);
        let shares = Vec::from_iter(
            net.b
                .connections
                .iter()
                .map(|connection| connection.sink.read as f64),
        );
        let total: f64 = shares.iter().sum();
        let jain = total * total / (32.0 * shares.iter().map(|share| share * share).sum::<f64>());
        let min_share = shares.iter().copied().fold(f64::MAX, f64::min) * 32.0 / total;
        let utilization = total * 8.0 / 1e9;
        let lost = net.paths[0].lost as f64 / net.paths[0].frames as f64;
        println!(
            "{delay:?}: Jain {jain:.3}, minimum share {min_share:.2}, utilization {utilization:.2}, lost {lost:.3}"
        );
        assert!(jain > 0.9 && min_share > 0.4 && utilization > 0.85 && lost < max_loss_rate);
    }
}
