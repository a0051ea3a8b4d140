//! Connection establishment, close, reset and peer timeouts.

use rnic_tcp::{State, TcpError, TransmitStatus};

use crate::host::PORT;
use crate::network::*;

#[test]
fn open_transfer_and_close_need_no_retransmission() {
    for (local, remote) in [("192.0.2.1", "192.0.2.2"), ("2001:db8::1", "2001:db8::2")] {
        let mut net = Network::new(lossless_link());
        net.a.connect(local, remote);
        net.run_until(MS, |net| {
            net.b.connections.len() == 1 && net.are_all_in_state(State::Established)
        });
        net.round_trip();
        net.a.connections[0].close();
        net.run_until(MS, |net| net.b.connections[0].tcp.is_fin_received());
        net.exchange(0, MIB, 10 * MS);
        net.b.connections[0].close();
        net.run_until(MS, |net| net.are_all_in_state(State::Closed));
        for host in [&net.a, &net.b] {
            let retransmissions = host.stack.counters().retransmissions();
            assert_eq!(retransmissions.map(|(_, count)| count), [0; 4]);
        }
        let statistics = net.a.connections[0].tcp.statistics();
        assert_eq!(
            (statistics.bytes_sent, statistics.bytes_received),
            (64, MIB + 64)
        );
    }
}

#[test]
fn loopback_connection_transfers_and_closes() {
    let mut net = Network::new(lossless_link());
    net.a.connect("127.0.0.1", "127.0.0.1");
    net.run_until(MS, |net| {
        net.a.connections.len() == 2 && net.are_all_in_state(State::Established)
    });
    net.a
        .connections
        .iter_mut()
        .for_each(|connection| connection.send(4 * MIB));
    net.run_until(MS, |net| {
        net.a
            .connections
            .iter()
            .all(|connection| connection.sink.read == 4 * MIB)
    });
    net.a.connections.iter_mut().for_each(TestConnection::close);
    net.run_until(MS, |net| net.are_all_in_state(State::Closed));
}

#[test]
fn syn_to_closed_port_is_refused() {
    let mut net = Network::new(lossless_link());
    net.b.is_listening = false;
    net.a.connect("192.0.2.1", "192.0.2.2");
    net.run_until(MS, |net| {
        net.are_all_in_state(State::Failed(TcpError::Refused))
    });
}

#[test]
fn unresolved_neighbor_is_unreachable() {
    let mut net = Network::new(lossless_link());
    net.a.connect("192.0.2.1", "192.0.2.9");
    net.run_until(10 * SECOND, |net| {
        net.a.connections[0].status == TransmitStatus::Unreachable
    });
}

#[test]
fn short_connection_survives_any_single_segment_loss() {
    for (side, lost) in (0..2).flat_map(|side| (0..6).map(move |lost| (side, lost))) {
        let (mut net, mut count) = (Network::new(lossless_link()), 0..);
        net.filters[side] = Some(Box::new(move |_| count.next() != Some(lost)));
        let mut net = net.with_connection();
        net.round_trip();
        net.a.connections[0].close();
        net.run_until(SECOND, |net| net.b.connections[0].tcp.is_fin_received());
        net.b.connections[0].close();
        net.run_until(SECOND, |net| net.are_all_in_state(State::Closed));
    }
}

#[test]
fn rst_after_lost_last_ack_is_a_graceful_close() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.a.connections[0].close();
    net.run_for(MS);
    net.filters[0] = Some(Box::new(|tcp| tcp.rst()));
    net.b.connections[0].close();
    net.run_until(MS, |net| net.a.connections[0].tcp.state() == State::Closed);
    net.a.connections.clear();
    net.run_until(SECOND, |net| net.are_all_in_state(State::Closed));
}

/// Closes a connection, and drops `a`'s end in TIME-WAIT. `b` does not get the last ACK.
fn create_network_in_time_wait() -> Network {
    let mut net = Network::new(lossless_link()).with_connection();
    net.round_trip();
    net.a.connections[0].close();
    net.run_for(MS);
    net.filters[0] = Some(Box::new(|_| false));
    net.b.connections[0].close();
    net.run_until(MS, |net| net.a.connections[0].tcp.state() == State::Closed);
    net.a.abort(0);
    net
}

#[test] // RFC 9293 §3.6.1
fn time_wait_acknowledges_a_retransmitted_fin_for_ten_seconds() {
    for (pause, expects_rst) in [(8 * SECOND, false), (11 * SECOND, true)] {
        let mut net = create_network_in_time_wait();
        net.filters[1] = Some(Box::new(|_| false));
        net.run_for(pause);
        let check_reply: Filter = Box::new(move |tcp| {
            assert_eq!(tcp.rst(), expects_rst);
            true
        });
        net.filters = [Some(check_reply), None];
        net.run_until(2 * SECOND, |net| net.are_all_in_state(State::Closed));
    }
}

#[test] // RFC 6191
fn syn_reopens_a_connection_in_time_wait() {
    let mut net = create_network_in_time_wait();
    net.filters[0] = None;
    net.b.connections.clear();
    net.b
        .connect_from(("192.0.2.2", PORT), ("192.0.2.1", 40_000));
    net.run_until(MS, |net| {
        net.a.connections.len() == 1 && net.are_all_in_state(State::Established)
    });
    net.round_trip();
}

#[test] // RFC 9293 §3.5
fn simultaneous_open_and_close_succeed() {
    let mut net = Network::new(lossless_link());
    let (a, b) = (("192.0.2.1", 1000), ("192.0.2.2", 2000));
    net.a.connect_from(a, b);
    net.b.connect_from(b, a);
    net.run_until(MS, |net| net.are_all_in_state(State::Established));
    net.exchange(MIB, MIB, 2 * MS);
    net.run_for(MS);
    net.a.connections[0].close();
    net.b.connections[0].close();
    net.run_until(MS, |net| net.are_all_in_state(State::Closed));
}

#[test]
fn abort_resets_peer_despite_lost_data() {
    for lost in [0..0, 0..1, 1..2] {
        let mut net = Network::new(lossless_link()).with_connection();
        net.drop_data_segments(lost);
        net.a.connections[0].send(2000);
        net.run_for(US);
        net.a.abort(0);
        net.run_until(MS, |net| {
            net.are_all_in_state(State::Failed(TcpError::Reset))
        });
    }
}

#[test] // RFC 5961 §3.2
fn rst_with_inexact_sequence_is_ignored() {
    let mut net = Network::new(lossless_link()).with_connection();
    let mut once = true;
    net.filters[0] = Some(Box::new(move |tcp| {
        if std::mem::take(&mut once) {
            tcp.set_rst(true);
            tcp.set_seq_number(tcp.seq_number() + 1000);
        }
        true
    }));
    net.round_trip();
    assert!(net.are_all_in_state(State::Established));
}

#[test]
fn restarted_peer_resets_on_data_or_keepalive() {
    for (bytes, limit) in [(64, MS), (0, 6 * SECOND)] {
        let mut net = Network::new(lossless_link()).with_connection();
        net.b = Host::new(&create_config(2), 2, 9);
        net.a.connections[0].send(bytes);
        net.run_until(limit, |net| {
            net.are_all_in_state(State::Failed(TcpError::Reset))
        });
    }
}

#[test]
fn dead_peer_times_out_after_few_probes() {
    for bytes in [0, 64, MIB] {
        let mut net = Network::new(lossless_link()).with_connection();
        net.round_trip();
        net.update_paths(|path| path.drop = 1.0);
        net.a.connections[0].send(bytes);
        let elapsed = net.run_until(17 * SECOND, |net| {
            net.a.connections[0].tcp.state() == State::Failed(TcpError::PeerTimeout)
        });
        assert!(elapsed > 15 * SECOND - MS, "{elapsed:?}");
        assert!(net.paths[0].frames < 100, "{}", net.paths[0].frames);
    }
}

#[test]
fn partition_shorter_than_peer_timeout_loses_no_data() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.a.connections[0].send(8 * MIB);
    net.b.connections[0].send(8 * MIB);
    net.run_for(MS);
    net.update_paths(|path| path.drop = 1.0);
    net.run_for(10 * SECOND);
    net.update_paths(|path| path.drop = 0.0);
    net.exchange(0, 0, SECOND + 50 * MS);
}

#[test]
fn idle_connection_stays_open_with_few_wakeups() {
    let mut net = Network::new(lossless_link()).with_connection();
    net.exchange(MIB, MIB, SECOND);
    let poll_count = net.poll_count;
    net.run_for(600 * SECOND);
    assert!(
        net.poll_count - poll_count < 2000,
        "{}",
        net.poll_count - poll_count
    );
    net.exchange(MIB, MIB, 2 * MS);
}
