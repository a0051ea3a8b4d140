//! A peer exhausts each resource in turn. Established connections must keep working, and the
//! resources must be released after a timeout.

use rnic_shard::MAX_PENDING;

use crate::support::*;

fn assert_read_succeeds(stream: &mut Stream, msn: u32) {
    stream.send(&[encode_read_request(
        msn,
        stream.fixture.memory.make_remote(0),
        1,
    )]);
    assert_eq!(stream.collect_segments(), [encode_read_response(&[0])]);
}

/// Builds a SYN from a simulated host that never completes the handshake.
fn make_spoofed_syn(host: u32, port: u16) -> Vec<u8> {
    use smoltcp::wire::{Ipv4Packet, TcpPacket};
    let mut frame = [
        &[2, 0, 0, 0, 0, 0, 2, 9][..],
        &host.to_be_bytes(),
        &[8, 0, 0x45, 0, 0, 40, 0, 0, 0, 0, 64, 6],
        &[0; 30],
    ]
    .concat();
    let (from, to) = (
        [192, 0, 2, 10 + (host % 200) as u8].into(),
        [192, 0, 2, 1].into(),
    );
    let mut ip = Ipv4Packet::new_unchecked(&mut frame[14..]);
    ip.set_src_addr(from);
    ip.set_dst_addr(to);
    ip.fill_checksum();
    let mut tcp = TcpPacket::new_unchecked(ip.payload_mut());
    tcp.set_src_port(port);
    tcp.set_dst_port(7471);
    tcp.set_header_len(20);
    tcp.set_syn(true);
    tcp.fill_checksum(&from.into(), &to.into());
    frame
}

#[test]
fn half_open_connections_are_bounded_and_evicted() {
    let fixture = Fixture::new();
    let mut stream = fixture.open_stream();
    for round in 0..30 {
        (0..500).for_each(|host| {
            fixture.network.borrow_mut().inject(
                0,
                make_spoofed_syn(host, 2000 + 3 * round + host as u16 / 200),
            )
        });
        assert_read_succeeds(&mut stream, u32::from(round) + 1);
    }
    assert_eq!(fixture.app.count_connections(), MAX_PENDING + 1);
    assert_read_succeeds(&mut fixture.open_stream(), 1);
    fixture.run_for(30 * SECOND);
    assert_eq!(fixture.app.count_connections(), 2);
}

#[test]
fn accepted_connection_without_rtr_is_evicted() {
    let fixture = Fixture::with_config(|config| config.dataplane.max_connections = 2);
    let peer_to_peer = encode_mpa_request(CRC | ENHANCED, 2, &encode_ird_ord(0x8001, 0x8001));
    let _silent = [(); 2].map(|()| {
        fixture.accept_from_peer(&peer_to_peer, fixture.app.create_qp(), &Params::default())
    });
    assert_read_succeeds(&mut fixture.open_stream(), 1);
    assert_eq!(fixture.app.count_connections(), 2);
}

#[test]
fn connections_above_limit_are_refused() {
    let fixture = Fixture::with_config(|config| config.dataplane.max_connections = 3);
    let mut streams = [
        fixture.open_stream(),
        fixture.open_stream(),
        fixture.open_stream(),
    ];
    assert!(
        !fixture
            .connect_and_send(&encode_mpa_request(CRC, 1, &[]))
            .tcp()
            .is_open()
    );
    streams
        .iter_mut()
        .for_each(|stream| assert_read_succeeds(stream, 1));
}

#[test]
fn unanswered_connection_requests_time_out() {
    let fixture = Fixture::new();
    let mut stream = fixture.open_stream();
    let _waiting: Vec<_> = (0..100)
        .map(|_| fixture.connect_and_send(&encode_mpa_request(CRC, 1, &[0; 512])))
        .collect();
    assert_read_succeeds(&mut stream, 1);
    fixture.run_for(30 * SECOND);
    assert_eq!(fixture.app.count_connections(), 1);
}

#[test]
fn zero_window_is_tolerated_until_stall_timeout() {
    let fixture = Fixture::new();
    let (mut stream, mut slow, large) = (
        fixture.open_stream(),
        fixture.open_stream(),
        fixture.app.create_mr(8 << 20, ALL_ACCESS),
    );
    slow.send(
        &(1..=16)
            .map(|msn| encode_read_request(msn, large.make_remote(0), 8 << 20))
            .collect::<Vec<_>>(),
    );
    fixture.run_for(35 * SECOND);
    assert_read_succeeds(&mut stream, 1);
    assert!(slow.is_alive());
    fixture.run_for(300 * SECOND);
    assert!(
        slow.qp
            .take_disconnected_event()
            .flatten()
            .unwrap()
            .contains("acknowledged no data within tcp.stall_timeout")
    );
    assert_eq!(fixture.app.count_connections(), 1);
}

#[test]
fn partial_fpdu_blocks_only_its_stream_and_times_out() {
    let fixture = Fixture::new();
    let (mut stream, mut stuck) = (fixture.open_stream(), fixture.open_stream());
    stuck.send_raw(&[&[0xFF, 0xFF][..], &[0; 60_000]].concat());
    assert_read_succeeds(&mut stream, 1);
    fixture.run_for(300 * SECOND);
    assert!(!stuck.is_alive() && stream.is_alive());
}

#[test]
fn mtu_black_hole_recovers_or_reports_mtu_error() {
    for (max_frame_len, is_recoverable) in [(1000, true), (300, false)] {
        let mut pair = Pair::new();
        let [mut qp, _peer] = pair.connect_qps();
        pair.network.conditions_mut(1).max_frame_len = max_frame_len;
        pair.memory[0].memory.write(0, &make_pattern(5000));
        qp.post(
            1,
            SendOp::Write(pair.memory[1].make_remote(0)),
            &[pair.memory[0].make_sge(0, 5000)],
        );
        let error = pair
            .network
            .run_until(300 * SECOND, || qp.take_disconnected_event())
            .flatten();
        assert_eq!(
            error.map(|message| message.contains("MTU")),
            (!is_recoverable).then_some(true)
        );
        assert_eq!(
            pair.memory[1].read_bytes(0, 5000) == make_pattern(5000),
            is_recoverable
        );
    }
}

#[test]
fn close_times_out_when_peer_posts_no_receive_wqes() {
    let mut pair = Pair::new();
    let [mut qp, peer] = pair.connect_qps();
    (0..32).for_each(|id| qp.post(id, SendOp::Send, &[pair.memory[0].make_sge(0, 60_000)]));
    qp.app.call_ok(Request::Disconnect(qp.endpoint));
    pair.network.run_for(2 * SECOND);
    assert!(
        qp.take_disconnected_event().flatten().is_some()
            && peer.take_disconnected_event().flatten().is_some()
    );
    assert_eq!(qp.cq.drain().last().unwrap().status, Status::Flushed);
}

#[test]
fn disconnect_is_reported_to_peer_with_empty_rq() {
    // The Send fits in the peer's receive window; in that plus the send buffer; or in neither.
    for len in [1000, 400_000, 2_000_000] {
        let mut pair = Pair::new();
        let [mut active, mut passive] = pair.apps.each_ref().map(App::create_qp);
        let connected =
            pair.network
                .connect(&active, &mut passive, make_address(2), &Params::default());
        connected.unwrap();
        let source = pair.apps[0].create_mr(len, ALL_ACCESS);
        active.post(0, SendOp::Send, &[source.make_sge(0, len)]);
        pair.network.run_for(SECOND / 10);
        pair.apps[0].call_ok(Request::Disconnect(active.endpoint));
        let event = pair
            .network
            .run_until(3 * SECOND, || passive.take_disconnected_event());
        // Only a close that cannot send everything ends with an RST.
        let is_reset = event.map(|error| error.is_some());
        assert_eq!(is_reset, Some(len > 1000), "{len} bytes");
    }
}
