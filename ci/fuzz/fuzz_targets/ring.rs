//! A local connection whose peer writes arbitrary bytes to the headers, buffers and doorbells: no
//! shard panics, memory that it has no STag for stays unchanged, and everything is freed.

#![no_main]

use std::time::Duration;

use rnic_protocol::{Params, Request};
use rnic_queues::{Access, RingEnd, RingSegment, SendOp};
use rnic_sim::Network;

/// The offset of the first slot's buffers in a segment. The headers precede them.
const BUFFERS_OFFSET: usize =
    RingSegment::LEN - 2 * RingSegment::SLOT_COUNT as usize * RingEnd::CAPACITY;
const MR_LEN: usize = 1 << 16;
/// The depth of a QP's queues.
const MAX_STEP_COUNT: usize = 32;

/// The selector of a work request's QP and opcode, and its length.
type Work = (u8, u16);
/// The selector of a shared memory area, the offset in it, and the bytes to write there.
type Corruption = (u8, u16, Vec<u8>);

libfuzzer_sys::fuzz_target!(|input: (bool, Vec<(Work, Corruption, u8)>)| {
    let mut network = Network::new(0);
    let owner = network.add_host(rnic_sim::create_config(1, 1), 1);
    let apps = [(); 2].map(|()| owner.create_local_sibling());
    apps[1].listen(7471);
    let [active, mut passive] = apps.each_ref().map(|app| app.create_qp());
    let params = Params {
        ird: 4,
        ord: 4,
        acknowledged: input.0,
        ..Params::default()
    };
    network
        .connect(
            &active,
            &mut passive,
            ([192, 0, 2, 1], 7471).into(),
            &params,
        )
        .unwrap();
    let mut qps = [active, passive];
    let regions = apps
        .each_ref()
        .map(|app| app.create_mr(MR_LEN, Access::LOCAL_WRITE | Access::REMOTE));
    let private_region = apps[0].create_mr(MR_LEN, Access::LOCAL_WRITE);
    regions
        .iter()
        .for_each(|region| region.memory.write(0, &[0xA5; MR_LEN]));
    let peer = apps[1].list_peer_memory().remove(0);

    for ((selector, len), (area, offset, bytes), delay) in input.1.into_iter().take(MAX_STEP_COUNT)
    {
        let own = usize::from(selector & 1);
        let remote = regions[1 - own].make_remote(0);
        let ops = [SendOp::Send, SendOp::Write(remote), SendOp::Read(remote)];
        qps[1 - own].post_receive(0, &[regions[1 - own].make_sge(0, MR_LEN)]);
        qps[own].post(
            0,
            ops[usize::from(selector / 2) % ops.len()],
            &[regions[own].make_sge(0, len.into())],
        );

        let (memory, offset) = match (area % 4, usize::from(offset)) {
            (0, offset) => (&peer.segments[0], offset % 1024),
            (1, offset) => (&peer.segments[0], BUFFERS_OFFSET + offset),
            (2, offset) => (
                &peer.segments[0],
                BUFFERS_OFFSET + RingEnd::CAPACITY + offset,
            ),
            (_, offset) => (&peer.doorbells, offset % peer.doorbells.len()),
        };
        memory.write(offset, &bytes[..bytes.len().min(memory.len() - offset)]);
        network.run_for(Duration::from_micros(u64::from(delay).pow(3)));
    }

    apps[1].close_session();
    network.run_for(Duration::from_millis(1));
    apps[0].call_ok(Request::DestroyQp(qps[0].id));
    network.run_for(Duration::from_millis(1));
    assert_eq!(
        (owner.count_connections(), apps[0].list_peer_memory().len()),
        (0, 0)
    );
    assert!(private_region.memory.to_vec() == [0; MR_LEN]);
});
