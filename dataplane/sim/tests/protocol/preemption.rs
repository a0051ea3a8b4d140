//! A shard's thread that is descheduled while packets wait in its RX queue.

use crate::support::*;

#[test]
fn ack_that_arrives_during_preemption_prevents_retransmission() {
    let mut pair = Pair::new();
    let [mut sender, _receiver] = pair.connect_qps();
    pair.network.run_for(SECOND);
    let write = SendOp::Write(pair.memory[1].make_remote(0));

    // The ACK is still in flight when the sender's thread stops, before its probe timer expires.
    pair.network.conditions_mut(0).delay = Duration::from_micros(100);
    sender.post(1, write, &[pair.memory[0].make_sge(0, 3000)]);
    pair.network.run_for(Duration::from_micros(90));
    pair.network.suspend_for(SECOND);

    assert_eq!(pair.poll_results(&sender), [(1, Status::Success)]);
    for (cause, count) in &pair.apps[0].get_statistics().shards[0].retransmissions {
        assert_eq!(*count, 0, "retransmissions with cause {cause}");
    }
}
