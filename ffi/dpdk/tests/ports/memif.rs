//! memif, with both ends in this process.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;

use rnic_dpdk::Port;

use crate::support::*;

/// One burst in each direction.
const MIN_BUFFER_COUNT: usize = 64;

#[test]
fn frames_of_mixed_sizes_arrive_intact_at_every_mtu() {
    for (mtu, count) in [(576, 2000), (1500, 70_000), (9000, 2000), (65_000, 300)] {
        let (pair_params, _directory) = create_memif_params(|params| params.mtu = mtu);
        transfer_both_ways(
            &mut TestPort::open_pair(&pair_params),
            count,
            usize::from(mtu) + 18,
            usize::MAX,
        );
    }
}

#[test]
fn mismatched_mtus_and_ring_sizes_transfer_frames_within_both_limits() {
    for larger in 0..2 {
        let (mut pair_params, _directory) = create_memif_params(|_| {});
        (pair_params[larger].mtu, pair_params[larger].ring_size) = (9000, Some(1024));
        let mut ports = TestPort::open_pair(&pair_params);
        // The client sets the slot size, so only its frames can exceed the peer's MTU and fit in a
        // slot.
        for sequence in (0..50).filter(|_| larger == 1) {
            ports[larger].send(0, &build_frame(sequence, 9014));
            ports[larger].send(0, &build_frame(sequence, 100));
            // An oversized frame may be dropped, but must not corrupt the next one.
            let mut frames = Vec::new();
            wait_until(|| {
                frames.extend(ports[1 - larger].receive());
                frames.last() == Some(&build_frame(sequence, 100))
            });
            assert!(frames.len() == 1 || frames[0] == build_frame(sequence, 9014));
        }
        transfer_both_ways(&mut ports, 3000, 1514, usize::MAX);
    }
}

#[test]
fn either_role_can_start_first_and_reconnect() {
    for persistent_side in 0..2 {
        let (pair_params, _directory) = create_memif_params(|_| {});
        let mut persistent = TestPort::open(&pair_params[persistent_side], 1);
        for up_count in 1..=3 {
            wait_until(|| !persistent.port.link_up());
            persistent.send(0, &build_frame(99, 60));
            let mut transient = TestPort::open(&pair_params[1 - persistent_side], 1);
            wait_until(|| persistent.port.link_up() && transient.port.link_up());
            assert_eq!(persistent.queues[0].tx.link_up_count(), Some(up_count));
            transfer(&mut persistent, &mut transient, 500, 1514, usize::MAX);
            transfer(&mut transient, &mut persistent, 500, 1514, usize::MAX);
        }
        assert_eq!(persistent.port.counters().tx_link_down, 3);
    }
}

#[test]
fn stale_socket_is_replaced_and_socket_in_use_is_rejected() {
    let (pair_params, _directory) = create_memif_params(|_| {});
    drop(UnixListener::bind(&pair_params[0].device).unwrap());
    let mut ports = TestPort::open_pair(&pair_params);
    let mode = fs::metadata(&pair_params[0].device)
        .unwrap()
        .permissions()
        .mode();
    assert_eq!(mode & 0o777, 0o600);

    let error = Port::open(&pair_params[0], 1).err().unwrap().to_string();
    assert!(error.contains("in use by a running server"), "{error}");
    transfer_both_ways(&mut ports, 100, 1514, usize::MAX);
}

#[test]
fn second_client_connects_after_first_disconnects() {
    let (pair_params, _directory) = create_memif_params(|_| {});
    let mut ports = TestPort::open_pair(&pair_params);
    let mut second = TestPort::open(&pair_params[1], 1);
    transfer_both_ways(&mut ports, 20_000, 1514, usize::MAX);
    assert!(!second.port.link_up());

    let [mut server, first] = ports;
    drop(first);
    wait_until(|| second.port.link_up() && server.queues[0].tx.link_up_count() == Some(2));
    transfer(&mut second, &mut server, 100, 1514, usize::MAX);
}

#[test]
fn minimum_ring_and_pool_apply_backpressure_without_loss() {
    let (pair_params, _directory) = create_memif_params(|params| {
        params.ring_size = Some(64);
        params.buffer_count = Some(MIN_BUFFER_COUNT);
    });
    let mut ports = TestPort::open_pair(&pair_params);
    for _ in 0..5 {
        // About 1 MiB in each direction, after which every mbuf must be free.
        transfer_both_ways(&mut ports, 1400, 1514, usize::MAX);
        for side in &mut ports {
            assert!(side.receive().is_empty());
            assert_eq!(side.port.count_free_buffers(), MIN_BUFFER_COUNT);
        }
    }
    let counters = ports[0].port.counters();
    assert!(counters.tx_ring_full > 0);
    assert_eq!((counters.tx_frames, counters.tx_refused), (7000, 0));
}

#[test]
fn every_queue_reaches_peer_with_different_queue_count() {
    for counts in [[2, 2], [4, 1], [1, 3]] {
        let (pair_params, _directory) = create_memif_params(|_| {});
        let mut ports = TestPort::open_pair_with_queues(&pair_params, counts);
        for (from, count) in counts.into_iter().enumerate() {
            assert_eq!(ports[from].queues.len(), count);
            for queue in 0..count {
                ports[from].send(queue, &build_frame(queue, 100));
                assert_eq!(
                    ports[1 - from].receive_at_least(1),
                    [build_frame(queue, 100)]
                );
            }
        }
    }
}

#[test]
fn frame_wakes_receiver_in_either_role() {
    let (pair_params, _directory) = create_memif_params(|_| {});
    let [mut server, mut client] = TestPort::open_pair(&pair_params);
    assert_frame_wakes_receiver(&mut server, &mut client);
    assert_frame_wakes_receiver(&mut client, &mut server);
}

#[test]
fn socket_path_can_exceed_sockaddr_un() {
    let (mut pair_params, directory) = create_memif_params(|_| {});
    let long_directory = directory.path().join("a, b=c ".repeat(30));
    fs::create_dir(&long_directory).unwrap();
    for params in &mut pair_params {
        params.device = long_directory.join("link.sock").display().to_string();
    }
    transfer_both_ways(
        &mut TestPort::open_pair(&pair_params),
        100,
        1514,
        usize::MAX,
    );
}

#[test]
fn frame_larger_than_mtu_is_rejected_and_counted() {
    let (pair_params, _directory) = create_memif_params(|_| {});
    let [mut server, _client] = TestPort::open_pair(&pair_params);
    assert!(server.queues[0].tx.reserve_buffer(2000).is_none());
    assert_eq!(server.port.counters().tx_refused, 1);
}
