//! Ports given by a DPDK device string.

use rnic_dpdk::Port;
use rnic_dpdk::PortKind::Vdev;
use rnic_link::{DeviceTx, TcpOffload, TxFrame};

use crate::support::*;

#[test]
fn null_device_generates_and_discards_frames() {
    let mut null = TestPort::open(&create_params(Vdev, "net_null0,size=100"), 2);
    let mut lengths = Vec::new();
    let rx = &mut null.queues[1].rx;
    wait_until(|| rx.receive(&mut |frame, _| lengths.push(frame.len())) > 0);
    assert!(lengths.iter().all(|&len| len == 100));
    (0..5000).for_each(|sequence| null.send(0, &build_frame(sequence, 1514)));
    assert_eq!(null.port.counters().tx_frames, 5000);
}

#[test]
fn memif_device_string_connects_to_memif_port() {
    let ([server, _], _directory) = create_memif_params(|_| {});
    let socket = &server.device;
    let device_string = format!("net_memif7,role=client,socket={socket},socket-abstract=no");
    let pair_params = [server, create_params(Vdev, &device_string)];
    transfer_both_ways(
        &mut TestPort::open_pair(&pair_params),
        5000,
        1514,
        usize::MAX,
    );
}

#[test]
fn error_for_unknown_driver_or_argument_includes_device_string() {
    for device_string in ["net_nothing0", "net_null1,colour=red"] {
        let error = Port::open(&create_params(Vdev, device_string), 1)
            .err()
            .unwrap();
        assert!(error.to_string().contains(device_string), "{error}");
    }
}

#[test]
fn open_device_cannot_be_opened_again() {
    let params = create_params(Vdev, "net_null2");
    let mut first = TestPort::open(&params, 1);
    let error = Port::open(&params, 1).err().unwrap().to_string();
    assert!(error.contains("already open"), "{error}");
    first.send(0, &build_frame(0, 60));
}

/// Sends `payload` as one TSO packet. Returns false if the port rejects it.
fn send_tso_packet(tx: &mut dyn DeviceTx, payload: &[u8]) -> bool {
    let headers = tx.reserve_buffer(54).unwrap();
    headers.fill(0);
    headers[..6].fill(0xFF);
    let [high, low] = (40 + payload.len() as u16).to_be_bytes();
    headers[12..24].copy_from_slice(&[8, 0, 0x45, 0, high, low, 0, 0, 0x40, 0, 64, 6]);
    headers[46] = 0x50;
    let offload = Some(TcpOffload {
        l2_len: 14,
        l3_len: 20,
        ipv6: false,
        segment_size: 1460,
    });
    let len = 54 + payload.len();
    tx.commit_with_tail(TxFrame { len, offload }, payload)
}

#[test]
fn transmit_buffer_is_reused_only_after_its_frames_are_sent() {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("vhost.sock").display().to_string();
    let device_strings = [
        format!("net_vhost3,iface={socket},tso=1"),
        format!("net_virtio_user3,path={socket}"),
    ];
    let mut ports = TestPort::open_pair(&device_strings.map(|text| create_params(Vdev, &text)));
    let payload = build_frame(1, 50_000);
    for sender in 0..2 {
        let tx = &mut *ports[sender].queues[0].tx;
        let mut buffers: Vec<_> = std::iter::from_fn(|| tx.allocate_buffer()).collect();
        let buffer_count = buffers.len();
        assert!(
            !send_tso_packet(tx, &payload),
            "no buffer is free for a copy"
        );
        buffers[0][77..][..payload.len()].copy_from_slice(&payload);
        assert!(send_tso_packet(tx, &buffers[0][77..][..payload.len()]));
        drop(buffers);
        // This must not overwrite the frame, which virtio's peer has not read yet.
        for mut buffer in Vec::from_iter(std::iter::from_fn(|| tx.allocate_buffer())) {
            buffer.fill(0);
        }
        // A reference that leaked with each packet would exhaust the pool.
        for _ in 0..2 * buffer_count {
            let mut frames = Vec::new();
            wait_until(|| {
                ports[sender].queues[0].tx.flush();
                frames = ports[1 - sender].receive_type([8, 0]);
                !frames.is_empty()
            });
            assert!(frames.len() == 1 && frames[0][54..] == payload);
            assert!(send_tso_packet(&mut *ports[sender].queues[0].tx, &payload));
        }
    }
}
