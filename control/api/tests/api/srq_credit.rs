//! A QP's limits on its share of an SRQ, and the credit that an attached application returns.

use std::time::Duration;

use rnic_api::Options;
use rnic_api::raw::{Completion, CqConfig, Event, Params, QpConfig, QpEvent, SrqConfig, Status};

use crate::support::*;

#[test]
fn returned_credit_keeps_a_qp_within_its_limits() {
    let dataplane = Dataplane::new("");
    let (rnic, peer_rnic) = (dataplane.attach().raw(), dataplane.attach());
    let (pd, channel) = (rnic.create_pd().unwrap(), rnic.create_channel().unwrap());
    let cq = rnic.create_cq(&CqConfig::default()).unwrap();
    let srq_config = SrqConfig {
        depth: 32,
        sges: 1,
        events: None,
    };
    let srq = pd.create_srq(&srq_config).unwrap();
    for wr_id in 0..32 {
        // SAFETY: a receive with no SGE covers no memory.
        unsafe { srq.post_receive(wr_id, &[]) }.unwrap();
    }
    let qp_config = QpConfig {
        srq: Some(&srq),
        shared_soft_limit: Some(1),
        shared_hard_limit: Some(2),
        events: Some(&channel),
        ..QpConfig::new(&cq, &cq)
    };
    let qp = pd.create_qp(&qp_config).unwrap();
    let listener = peer_rnic.listen("127.0.0.1:0".parse().unwrap()).unwrap();
    let endpoint = channel.create_endpoint().unwrap();
    (endpoint.connect(listener.address(), &qp, &Params::default())).unwrap();
    let incoming = listener.next().unwrap();
    let mut peer = incoming.accept(&Options::default()).unwrap();

    let mut send_message = || {
        peer.send(peer_rnic.buffer(0).unwrap()).unwrap();
        // The last Send may be flushed by the Terminate that it causes.
        let _ = peer.wait();
    };
    let wait_for_receive = || {
        let check_status = |done: Completion| assert_eq!(done.status, Status::Success);
        wait_until(|| cq.poll(1, check_status).unwrap() == 1)
    };
    for _ in 0..20 {
        send_message();
        wait_for_receive();
        let _batch = qp.sender();
        qp.return_receives(1);
    }
    for _ in 0..2 {
        send_message();
        wait_for_receive();
    }
    send_message();

    let mut soft_limit_count = 0;
    let error = loop {
        match channel.next(Some(Duration::from_secs(30))).unwrap() {
            Some(Event::Disconnected { error, .. }) => break error.unwrap(),
            Some(Event::Qp {
                event: QpEvent::ReceiveLimit,
                ..
            }) => soft_limit_count += 1,
            Some(_) => {}
            None => panic!("the connection was not terminated within 30s"),
        }
    };
    assert!(error.contains("limit of 2 receive WQEs"), "{error}");
    assert_eq!(soft_limit_count, 1);
}
