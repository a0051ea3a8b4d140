//! Receivers that are slow or stopped.

use super::*;

/// More datagrams of the MTU than fit in a ring.
const BURST_COUNT: u32 = 400;

#[test]
fn burst_to_a_stopped_program_is_delivered_when_it_resumes() {
    let mut cluster = Cluster::new();
    for host in [1, 2] {
        let (mut sender, mut receiver) =
            (cluster.create_attached(1), cluster.create_attached(host));
        receiver.post_receives(BURST_COUNT as usize);
        receiver.qp.app.set_stopped(true);
        (0..BURST_COUNT)
            .for_each(|immediate| sender.send(receiver.get_destination(), immediate, MTU));
        cluster.network.run_for(50 * MILLISECOND);
        receiver.qp.app.set_stopped(false);
        cluster.run_until_idle();
        assert_eq!(
            receiver.take_datagrams(),
            list_expected(&sender, 0..BURST_COUNT)
        );
    }
}

#[test]
fn stopped_program_delays_other_destinations_only_until_the_stall_timeout() {
    let mut cluster = Cluster::new();
    let [mut sender, stopped, mut receiver] = [(); 3].map(|()| cluster.create_attached(1));
    stopped.qp.app.set_stopped(true);
    receiver.post_receives(2);
    (0..BURST_COUNT).for_each(|immediate| sender.send(stopped.get_destination(), immediate, MTU));
    sender.send(receiver.get_destination(), 0, 8);
    cluster.network.run_for(SECOND + 5 * MILLISECOND);
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 0..1));

    sender.send(stopped.get_destination(), 0, MTU);
    sender.send(receiver.get_destination(), 1, 8);
    cluster.run_until_idle();
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 1..2));
    let ring_count = rnic_queues::RingEnd::CAPACITY / (64 + MTU);
    cluster.assert_drops(
        1,
        &[(
            "ud_queue_full",
            u64::from(BURST_COUNT) + 1 - ring_count as u64,
        )],
    );
}

#[test]
fn datagrams_wait_for_a_program_that_is_behind_on_its_cq_until_a_timeout() {
    let mut cluster = Cluster::new();
    let [mut sender, mut receiver] = [(); 2].map(|()| cluster.create_attached(1));
    receiver.post_receives(40);
    (0..100).for_each(|immediate| sender.send(receiver.get_destination(), immediate, 8));
    cluster.run_until_idle();
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 0..40));
    cluster.run_until_idle();
    receiver.post_receives(40);
    cluster.network.run_for(105 * MILLISECOND);
    assert_eq!(receiver.take_datagrams(), list_expected(&sender, 40..80));
    cluster.assert_drops(1, &[("ud_no_receive", 20)]);
}

#[test]
fn datagram_without_a_receive_wqe_is_dropped_at_once() {
    let mut cluster = Cluster::new();
    let [mut sender, mut receiver] = [(); 2].map(|()| cluster.create_attached(1));
    receiver.post_receives(1);
    (0..2).for_each(|immediate| sender.send(receiver.get_destination(), immediate, 8));
    cluster.network.run_for(MILLISECOND);
    cluster.assert_drops(1, &[("ud_no_receive", 1)]);
}
