//! ECN and DCTCP.

use rnic_link::testing::Conditions;
use rnic_tcp::CongestionControl;

use crate::network::*;

/// A path that holds 125 kB, with a queue that marks at 30 kB and drops at 400 kB.
fn create_marking_network(algorithm: CongestionControl) -> Network {
    let conditions = Conditions {
        queue: Some(400_000),
        ecn_threshold: Some(30_000),
        ..long_path(MS)
    };
    Network::with_config(conditions, 0, |config| {
        config.tcp.congestion_control = algorithm
    })
}

#[test] // RFC 3168, RFC 8257
fn marks_keep_the_queue_short_without_loss() {
    use CongestionControl::*;
    let [reno, _, dctcp] = [Reno, Cubic, Dctcp].map(|algorithm| {
        let mut net = create_marking_network(algorithm).with_connection();
        net.exchange(4 * MIB, 0, SECOND);
        let (elapsed, old_bytes) = (100 * MS, net.paths[0].bytes);
        net.a.connections[0].send(1 << 40);
        net.run_for(elapsed);
        let srtt = net.a.connections[0].tcp.statistics().srtt;
        assert!(
            net.paths[0].lost == 0 && srtt < 1_400_000,
            "{algorithm:?}: {srtt} ns"
        );
        (net.paths[0].bytes - old_bytes) as f64 * 8.0 / elapsed.as_secs_f64() / 1e9
    });
    assert!(
        dctcp > 0.97 && (0.7..0.95).contains(&reno),
        "utilization: {dctcp}, {reno}"
    );
}

#[test] // RFC 3168 §6.1.1.1
fn connection_opens_without_ecn_if_its_setup_syn_is_dropped() {
    let mut net = create_marking_network(CongestionControl::Cubic);
    net.filters[0] = Some(Box::new(|tcp| !(tcp.syn() && tcp.ece())));
    let mut net = net.with_connection();
    net.exchange(8 * MIB, 0, SECOND);
    assert!(
        net.paths[0].lost > 0,
        "the queue must overflow if no packet is ECN-capable"
    );
}
