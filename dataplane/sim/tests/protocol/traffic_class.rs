//! The DSCP and the ECN field of a connection's packets.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;

use crate::support::*;

const TRAFFIC_CLASSES: [u8; 2] = [0x6B, 0xB8];

/// Connects two QPs with `connect`, and checks the TOS byte of every TCP segment with data.
fn assert_tos_of_data(connect: impl FnOnce(&mut Pair, &mut [TestQp; 2])) {
    let mut pair = Pair::new();
    let seen = Rc::new(RefCell::new(BTreeSet::new()));
    let recorded = seen.clone();
    pair.network.set_filter(move |_, frame| {
        if frame[12..14] != [0x08, 0] || frame[23] != 6 {
            return true;
        }
        let payload = &frame[34 + usize::from(frame[46] >> 2)..];
        // If both QPs connect at once, one attempt is rejected and so belongs to no QP.
        let is_reject = payload.starts_with(b"MPA ID Rep Frame") && payload[16] & 0x20 != 0;
        if payload.len() > 1 && !is_reject {
            recorded.borrow_mut().insert((frame[29], frame[15]));
        }
        true
    });
    let mut qps = pair.apps.each_ref().map(App::create_qp);
    connect(&mut pair, &mut qps);
    let write = SendOp::Write(pair.memory[1].make_remote(0));
    qps[0].post(1, write, &[pair.memory[0].make_sge(0, 30_000)]);
    assert_eq!(pair.poll_results(&qps[0]), [(1, Status::Success)]);
    // Each host's DSCP, and ECT(0) whatever the low bits of its traffic class.
    assert_eq!(seen.take(), BTreeSet::from([(1, 0x6A), (2, 0xBA)]));
}

#[test]
fn connect_and_accept_set_the_dscp_of_their_direction() {
    assert_tos_of_data(|pair, [active, passive]| {
        let [connect, accept] = TRAFFIC_CLASSES.map(|traffic_class| Params {
            traffic_class,
            ..Params::default()
        });
        active.start_connect(make_address(2), connect);
        (pair
            .network
            .run_until(SECOND, || passive.try_accept(&accept)))
        .unwrap();
        (pair
            .network
            .run_until(SECOND, || active.take_established_event()))
        .unwrap();
    });
}

#[test]
fn out_of_band_qp_uses_the_traffic_class_of_its_path() {
    assert_tos_of_data(|_, qps| {
        for (index, traffic_class) in TRAFFIC_CLASSES.into_iter().enumerate() {
            let change = QpChange {
                traffic_class,
                ..QpChange::default()
            };
            let remote = make_address(2 - index as u8).ip();
            qps[index].connect_out_of_band(remote, qps[1 - index].id, change);
        }
    });
}
