//! af_packet, af_xdp and tap, each test in a network namespace of its own.

use std::net::UdpSocket;

use rnic_dpdk::PortKind::{self, AfPacket, AfXdp};
use rnic_dpdk::{Port, PortParams};

use crate::support::*;

/// These links have no flow control, so the frames in flight must fit in the smallest ring.
const MAX_IN_FLIGHT: usize = 48;

/// Creates a veth pair, and returns parameters for its two ends, or `None` if the test is skipped.
pub fn create_veth_params(
    kinds: [PortKind; 2],
    mtu: u16,
    queues: usize,
) -> Option<[PortParams; 2]> {
    enter_namespace().then(|| {
        let options = format!("mtu {mtu} numrxqueues {queues} numtxqueues {queues}");
        run_command(&format!(
            "ip link add v0 {options} type veth peer name v1 {options}"
        ));
        [0, 1].map(|side| {
            run_command(&format!("ip link set v{side} up"));
            PortParams {
                mtu,
                ..create_params(kinds[side], &format!("v{side}"))
            }
        })
    })
}

fn create_tap_params() -> PortParams {
    let kernel_mac = [2, 0, 0, 0, 0, 2];
    PortParams {
        mac: Some([2, 0, 0, 0, 0, 1]),
        ..create_params(PortKind::Tap { kernel_mac }, "t0")
    }
}

fn assert_transfer_and_wakeup(kinds: [PortKind; 2], mtu: u16) {
    let Some(pair_params) = create_veth_params(kinds, mtu, 1) else {
        return;
    };
    let mut ports = TestPort::open_pair(&pair_params);
    transfer_both_ways(&mut ports, 10_000, usize::from(mtu) + 14, MAX_IN_FLIGHT);
    let [a, b] = &mut ports;
    assert_frame_wakes_receiver(a, b);
    assert_frame_wakes_receiver(b, a);
    assert_eq!(a.port.counters().tx_errors, 0);
}

#[test]
fn af_packet_transfers_frames() {
    assert_transfer_and_wakeup([AfPacket; 2], 1500);
    assert_transfer_and_wakeup([AfPacket; 2], 9600);
}

#[test]
fn af_xdp_transfers_frames() {
    assert_transfer_and_wakeup([AfXdp; 2], 1500);
    assert_transfer_and_wakeup([AfXdp; 2], 3000);
}

#[test]
fn af_xdp_interoperates_with_af_packet() {
    assert_transfer_and_wakeup([AfXdp, AfPacket], 1500);
}

#[test]
fn tap_transfers_frames() {
    if !enter_namespace() {
        return;
    }
    // The af_packet port is on the kernel's side of the tap.
    let mut ports = TestPort::open_pair(&[create_tap_params(), create_params(AfPacket, "t0")]);
    transfer_both_ways(&mut ports, 10_000, 1514, MAX_IN_FLIGHT);
    let [tap, kernel] = &mut ports;
    assert_ne!(tap.mac, kernel.mac);
    assert_frame_wakes_receiver(kernel, tap);
}

#[test]
fn multi_queue_port_receives_from_every_tx_queue() {
    for (kind, max_queues, expected_count) in [(AfPacket, 2, 2), (AfXdp, 2, 2), (AfXdp, 3, 2)] {
        let Some(pair_params) = create_veth_params([kind; 2], 1500, 2) else {
            return;
        };
        let [mut a, mut b] = pair_params.map(|params| TestPort::open(&params, max_queues));
        assert_eq!(a.queues.len(), expected_count, "{kind:?}");
        for sequence in 0..100 {
            a.send(sequence % expected_count, &build_frame(sequence, 200));
            assert_eq!(b.receive_at_least(1), [build_frame(sequence, 200)]);
        }
    }
}

#[test]
fn af_xdp_with_fewer_queues_than_its_interface_is_rejected() {
    let Some(pair_params) = create_veth_params([AfXdp; 2], 1500, 2) else {
        return;
    };
    let error = Port::open(&pair_params[1], 1).err().unwrap().to_string();
    assert!(error.contains("ethtool -L v1 combined 1"), "{error}");
}

#[test]
fn port_survives_link_flap_and_can_be_reopened() {
    for kind in [AfPacket, AfXdp] {
        let Some(pair_params) = create_veth_params([kind; 2], 1500, 1) else {
            return;
        };
        for _ in 0..2 {
            let mut ports = TestPort::open_pair(&pair_params);
            run_command("ip link set v0 down");
            ports[0].try_stage(0, &build_frame(0, 60));
            ports[0].queues[0].tx.flush();
            run_command("ip link set v0 up");
            for from in 0..2 {
                wait_until(|| {
                    ports[from].send(0, &build_frame(1, 60));
                    ports[1 - from].receive().contains(&build_frame(1, 60))
                });
                assert!(ports[1 - from].receive().len() <= 1);
            }
            let [a, b] = &mut ports;
            assert_frame_wakes_receiver(b, a);
        }
    }
}

#[test]
fn af_packet_counts_drops_on_full_rx_ring() {
    let Some(mut pair_params) = create_veth_params([AfPacket; 2], 1500, 1) else {
        return;
    };
    pair_params[1].ring_size = Some(64);
    let [mut a, b] = TestPort::open_pair(&pair_params);
    (0..100).for_each(|sequence| a.send(0, &build_frame(sequence, 60)));
    wait_until(|| b.port.counters().rx_missed >= 36);
}

#[test]
fn multi_queue_tap_receives_from_kernel() {
    if !enter_namespace() {
        return;
    }
    let mut tap = TestPort::open(&create_tap_params(), 2);
    assert_eq!(tap.queues.len(), 2);
    run_command("ip address add 192.0.2.2/24 dev t0");
    let socket = UdpSocket::bind("192.0.2.2:0").unwrap();
    socket.send_to(b"?", "192.0.2.1:9").unwrap();
    let targets_port_address = |arp: &Vec<u8>| arp[38..42] == [192, 0, 2, 1];
    wait_until(|| tap.receive_type([8, 6]).iter().any(targets_port_address));
}

#[test]
fn errors_describe_missing_interface_and_undersized_pool() {
    let Some([mut xdp, _]) = create_veth_params([AfXdp; 2], 1500, 1) else {
        return;
    };
    xdp.buffer_count = Some(64);
    for (params, expected) in [
        (xdp, "BufferCount: expected at least"),
        (create_params(AfPacket, "v9"), "No such device"),
    ] {
        let error = Port::open(&params, 1).err().unwrap().to_string();
        assert!(error.contains(expected), "{error}");
    }
}
