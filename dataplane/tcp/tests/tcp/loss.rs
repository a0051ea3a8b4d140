//! Recovery from lost, reordered, duplicated and corrupted segments.

use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rnic_link::testing::Conditions;
use rnic_tcp::{BufferSize, CongestionControl, State};

use crate::network::*;

fn create_warmed_up_network() -> Network {
    let mut net = Network::new(lossless_link()).with_connection();
    net.exchange(MIB, 0, SECOND);
    net
}

#[test]
fn only_lost_segments_are_retransmitted() {
    for lost in [&[50][..], &[50, 51], &[50, 55, 60], &[0], &[720, 724]] {
        let mut net = create_warmed_up_network();
        net.drop_data_segments(lost.iter().copied());
        net.exchange(MIB, 0, MS + 500 * US);
        assert_eq!(net.a.get_counter("fast"), lost.len() as u64, "{lost:?}");
        assert_eq!(net.b.get_counter("tcp_duplicate"), 0, "{lost:?}");
        assert!(net.b.connections[0].sink.previewed > 0);
    }
}

#[test]
fn late_reply_to_an_earlier_probe_causes_no_retransmission() {
    let mut net = create_warmed_up_network();
    net.run_for(10 * MS);
    // The first message's ACK arrives after its probe has been sent.
    net.paths[1].conditions.delay = 300 * US;
    net.exchange(64, 0, SECOND);
    // The reply to that probe arrives after the second message's probe has been sent.
    net.paths[0].conditions.delay = 2 * MS;
    net.run_for(MS);
    net.exchange(64, 0, SECOND);
    net.run_for(10 * MS);
    assert!(net.a.get_counter("probe") >= 2);
    assert_eq!(net.a.connections[0].tcp.statistics().retransmissions, 0);
}

#[test]
fn burst_loss_recovers_without_waiting_for_rto() {
    let mut net = create_warmed_up_network();
    net.drop_data_segments(50..150);
    net.exchange(MIB, 0, 2 * MS);
}

#[test]
fn bulk_throughput_under_loss_stays_above_minimum() {
    for (drop, min_ratio) in [(0.001, 0.9), (0.01, 0.6), (0.05, 0.1)] {
        let mut net = create_warmed_up_network();
        let lossless = net.exchange(16 * MIB, 0, SECOND);
        net.update_paths(|path| path.drop = drop);
        let ratio = lossless.div_duration_f64(net.exchange(16 * MIB, 0, 100 * SECOND));
        println!("{drop}: {ratio:.2} {:?}", net.a.stack.counters());
        assert!(ratio > min_ratio, "{drop}: {ratio}");
    }
}

#[test]
fn tail_loss_recovers_in_under_a_millisecond() {
    let mut net = create_warmed_up_network();
    net.update_paths(|path| path.drop = 0.01);
    let mut times = Vec::from_iter((0..20_000).map(|_| net.round_trip()));
    times.sort();
    println!("p99.9 {:?}, max {:?}", times[19_980], times[19_999]);
    assert!(times[19_980] < 600 * US && times[19_999] < 3 * MS);
}

#[test]
fn steady_reordering_causes_few_spurious_retransmissions() {
    let mut net = create_warmed_up_network();
    net.update_paths(|path| path.reorder = 0.02);
    let elapsed = net.exchange(16 * MIB, 0, SECOND);
    let spurious = net.b.get_counter("tcp_duplicate");
    println!("{elapsed:?}, {spurious} of {} frames", net.paths[0].frames);
    assert!(spurious < 50 && elapsed < 10 * MS);
}

/// Runs seeded random paths, parameters, writers and readers. `SEEDS=from..to` selects other seeds.
#[test]
fn random_scenarios_deliver_all_data_and_close() {
    let seeds = std::env::var("SEEDS").unwrap_or("0..60".into());
    let (from, to) = seeds.split_once("..").unwrap();
    for seed in from.parse().unwrap()..to.parse().unwrap() {
        let result = std::panic::catch_unwind(|| run_random_scenario(seed));
        assert!(result.is_ok(), "replay with SEEDS={seed}..{}", seed + 1);
    }
}

fn pick<T: Copy>(random: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(random).unwrap()
}

fn run_random_scenario(seed: u64) {
    use CongestionControl::*;
    let random = &mut SmallRng::seed_from_u64(seed);
    let conditions = Conditions {
        delay: pick(random, &[US, 50 * US, 5 * MS]),
        queue: pick(random, &[Option::None, Some(20_000), Some(1 << 20)]),
        drop: pick(random, &[0.0, 0.01, 0.1]),
        duplicate: pick(random, &[0.0, 0.05]),
        corrupt: pick(random, &[0.0, 0.01]),
        reorder: pick(random, &[0.0, 0.02, 0.3]),
        max_reorder_delay: pick(random, &[5 * US, 500 * US]),
        ..lossless_link()
    };
    let mtu = pick(random, &[576, 1500, 1500, 9000, 65_000]);
    let [small, odd, large] = [64 << 10, 200_001, 2 << 20].map(BufferSize::fixed);
    let buffers = [(); 2].map(|()| pick(random, &[small, odd, BufferSize::AUTO, large]));
    let algorithm = pick(random, &[Cubic, Reno, Dctcp, None]);
    let mut net = Network::with_config(conditions, seed, |config| {
        config.link.mtu = mtu;
        [config.tcp.send_buffer, config.tcp.receive_buffer] = buffers;
        config.tcp.congestion_control = algorithm;
    })
    .with_connection();
    let read_units = [(); 2].map(|()| pick(random, &[1, 1, 700, 9000, 66_064]));
    (
        net.b.connections[0].sink.read_unit,
        net.a.connections[0].sink.read_unit,
    ) = (read_units[0], read_units[1]);
    for _ in 0..12 {
        for (connection, read_unit) in [&mut net.a.connections[0], &mut net.b.connections[0]]
            .into_iter()
            .zip(read_units)
        {
            let max_len = pick(random, &[1, 100, 5000, 400_000_usize]);
            connection.send(random.random_range(0..max_len).next_multiple_of(read_unit) as u64);
            connection.source.max_record_len = pick(random, &[90, 1000, usize::MAX, usize::MAX]);
            connection.sink.limit =
                connection.sink.read + pick(random, &[0, 3000, 100_000, 1 << 40]);
        }
        net.run_for(pick(random, &[3 * US, 100 * US, 20 * MS, 400 * MS]));
    }
    for connection in [&mut net.a.connections[0], &mut net.b.connections[0]] {
        (connection.sink.limit, connection.needs_transmit) = (u64::MAX, true);
    }
    net.run_until(300 * SECOND, |net| {
        for connection in [&mut net.a.connections[0], &mut net.b.connections[0]] {
            if connection.source.written == connection.source.write_limit {
                connection.close();
            }
        }
        net.are_all_in_state(State::Closed)
    });
    net.exchange(0, 0, US);
}
