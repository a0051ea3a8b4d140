//! The capture tap.

use rnic_link::Capture;

use crate::host::*;

#[test]
fn rx_tx_and_loopback_frames_are_captured_once_with_checksums() {
    let mut host = Host::new(&create_params(1));
    let capture = Capture::new(8, 2000);
    host.links[0].set_capture(Some(capture.clone()));
    let (local, remote) = get_flows()[0];
    let received = build_peer_frame(&build_tcp(remote, local, b"in"));
    host.receive_frame(&received);
    let mut reply_route = host.links[0]
        .tx()
        .create_reply_route(local.ip(), remote.ip());
    host.send_segment(0, &mut reply_route, local, remote, b"out");
    let mut loopback = host.find_route(0, local.ip());
    host.send_segment(0, &mut loopback, local, local, b"local");
    host.poll();

    let captured: Vec<_> =
        std::iter::from_fn(|| capture.read_next(|frame| frame.bytes.to_vec())).collect();
    let transmitted = build_frame(PEER_MAC, LOCAL_MAC, &build_tcp(local, remote, b"out"));
    let looped = build_frame([0; 6], [0; 6], &build_tcp(local, local, b"local"));
    assert_eq!(captured, [received, transmitted, looped]);
}

#[test]
fn full_capture_queue_counts_misses_and_does_not_block() {
    let mut host = Host::new(&create_params(1));
    let capture = Capture::new(2, 20);
    host.links[0].set_capture(Some(capture.clone()));
    let (local, remote) = get_flows()[0];
    for _ in 0..5 {
        assert_eq!(
            host.receive_frame(&build_peer_frame(&build_tcp(remote, local, b"")))
                .len(),
            1
        );
    }
    assert_eq!(capture.missed_count(), 3);
    assert_eq!(
        capture.read_next(|frame| (frame.bytes.len(), frame.len)),
        Some((20, 54))
    );
}
