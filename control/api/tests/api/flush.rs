//! Outstanding work is flushed when the RNIC stops.

use std::time::Duration;

use rnic_api::raw::{
    Capacity, Channel, Cq, CqConfig, Event, Payload, PostError, Qp, QpConfig, Rnic, SendFlags,
    SendOp, SendWork, Status,
};
use rnic_api::{ErrorKind, Opcode, Remote};

use crate::support::*;

const TIMEOUT: Option<Duration> = Some(Duration::from_secs(30));
const DEPTH: u32 = 4;

fn post_send(qp: &Qp, wr_id: u64, op: SendOp, flags: SendFlags) -> Result<(), PostError> {
    // SAFETY: the work request has no buffer.
    unsafe { qp.post_send(&SendWork { wr_id, op, flags }, Payload::Sges(&[])) }
}

fn post_receive(qp: &Qp, wr_id: u64) -> Result<(), PostError> {
    // SAFETY: the work request has no buffer.
    unsafe { qp.post_receive(wr_id, &[]) }
}

/// Takes all the completions of `cq` in one poll.
fn poll_all(cq: &Cq) -> Vec<(u64, Status)> {
    let mut completions = Vec::new();
    let result = cq.poll(usize::MAX, |it| completions.push((it.wr_id, it.status)));
    assert_eq!(result.unwrap(), completions.len());
    completions
}

fn expect_cq_event(channel: &Channel, expected: &Cq) {
    let event = channel.next(TIMEOUT);
    assert!(
        matches!(event, Ok(Some(Event::Completion { cq })) if cq == expected.id()),
        "{event:?}"
    );
}

fn check_flush(dataplane: Dataplane, rnic: &Rnic) {
    let (pd, channel) = (rnic.create_pd().unwrap(), rnic.create_channel().unwrap());
    let config = CqConfig {
        notify: Some(&channel),
        ..CqConfig::default()
    };
    let [send_cq, receive_cq] = [(); 2].map(|()| rnic.create_cq(&config).unwrap());
    let capacity = Capacity {
        sends: DEPTH,
        receives: DEPTH,
        ..Capacity::default()
    };
    let config = QpConfig {
        capacity,
        ..QpConfig::new(&send_cq, &receive_cq)
    };
    let [qp, unconnected_qp] = [(); 2].map(|()| pd.create_qp(&config).unwrap());
    let peer_rnic = dataplane.attach();
    let listener = peer_rnic.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = rnic.create_channel().unwrap().create_endpoint().unwrap();
    (endpoint.connect(listener.address(), &qp, &Default::default())).unwrap();
    let incoming = listener.next().unwrap();
    let mut peer = incoming.accept(&Default::default()).unwrap();

    // One real CQE, which is left unpolled. The unsignaled Writes around it succeed.
    let write = SendOp::Write(Remote::default());
    send_cq.arm(false);
    post_send(&qp, 0, write, SendFlags::empty()).unwrap();
    post_send(&qp, 1, write, SendFlags::SIGNALED).unwrap();
    post_send(&qp, 2, SendOp::Send, SendFlags::empty()).unwrap();
    expect_cq_event(&channel, &send_cq);
    peer.receive(peer_rnic.buffer(1).unwrap()).unwrap();
    assert_eq!(peer.wait().unwrap().opcode, Opcode::Receive);
    // This work stays outstanding.
    post_send(&unconnected_qp, 3, write, SendFlags::empty()).unwrap();
    post_send(&unconnected_qp, 4, write, SendFlags::SIGNALED).unwrap();
    (5..7).for_each(|wr_id| post_receive(&unconnected_qp, wr_id).unwrap());
    receive_cq.arm(true);

    drop(dataplane);
    expect_cq_event(&channel, &receive_cq);
    assert!(channel.try_next().is_err(), "the send CQ is not armed");
    let flushed = Status::Flushed;
    assert_eq!(
        poll_all(&send_cq),
        [(1, Status::Success), (3, flushed), (4, flushed)]
    );
    assert_eq!(poll_all(&receive_cq), [(5, flushed), (6, flushed)]);

    // Later posts behave as in the error state.
    for _ in 0..2 {
        let wr_ids = 10..10 + u64::from(DEPTH);
        let expected: Vec<_> = wr_ids.clone().map(|wr_id| (wr_id, flushed)).collect();
        send_cq.arm(false);
        receive_cq.arm(false);
        for wr_id in wr_ids {
            post_send(&unconnected_qp, wr_id, write, SendFlags::empty()).unwrap();
            post_receive(&unconnected_qp, wr_id).unwrap();
        }
        assert_eq!(post_receive(&unconnected_qp, 0), Err(PostError::Full));
        for cq in [&send_cq, &receive_cq] {
            expect_cq_event(&channel, cq);
            assert_eq!(poll_all(cq), expected);
        }
    }

    post_receive(&unconnected_qp, 20).unwrap();
    drop(unconnected_qp);
    let error = receive_cq.poll(1, |it| panic!("{it:?} after the QP was destroyed"));
    assert_eq!(error.unwrap_err().kind, ErrorKind::NoDevice);
}

#[test]
fn attached_work_is_flushed_after_the_real_completions() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach().raw();
    check_flush(dataplane, &rnic);
}

#[test]
fn embedded_work_is_flushed_after_the_real_completions() {
    let dataplane = Dataplane::new("");
    let rnic = Rnic::on(&dataplane.node).unwrap();
    check_flush(dataplane, &rnic);
}

#[test]
fn flush_returns_the_posted_buffer() {
    let dataplane = Dataplane::new("");
    let rnic = dataplane.attach();
    let (mut client, _server) = connect(&rnic, &rnic);
    client.receive(rnic.buffer(7).unwrap()).unwrap();
    drop(dataplane);
    let failure = client.wait().unwrap_err();
    assert_eq!(failure.error.kind, ErrorKind::NoDevice);
    assert_eq!(failure.buffer.unwrap().capacity(), 7);
}
