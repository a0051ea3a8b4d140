//! Instruction counts of the hot paths: the work of both hosts' shards for one operation.
//!
//! Each budget is about 10% above the count measured in the `quick` profile.

#![allow(missing_docs, reason = "the harness makes public items")]

use std::time::Duration;

use gungraun::{
    Callgrind, EntryPoint, EventKind, LibraryBenchmarkConfig, library_benchmark,
    library_benchmark_group, main,
};
use rnic_protocol::Params;
use rnic_queues::{Access, Remote, SendOp, Status};
use rnic_sim::{Network, Region, TestQp};

const OPERATIONS: u64 = 200;

struct Pair {
    network: Network,
    qps: [TestQp; 2],
    memory: [Region; 2],
    op: SendOp,
    size: usize,
}

fn create_pair(op: fn(Remote) -> SendOp, size: usize) -> Pair {
    let mut network = Network::new(1);
    let apps = [1, 2].map(|host| network.add_host(rnic_sim::create_config(host, 1), 1));
    apps[1].listen(7471);
    let [active, mut passive] = apps.each_ref().map(|app| app.create_qp());
    let params = Params {
        ird: 1,
        ord: 1,
        ..Params::default()
    };
    network
        .connect(
            &active,
            &mut passive,
            ([192, 0, 2, 2], 7471).into(),
            &params,
        )
        .unwrap();
    let memory = apps.map(|app| app.create_mr(size, Access::LOCAL_WRITE | Access::REMOTE));
    let op = op(memory[1].make_remote(0));
    Pair {
        network,
        qps: [active, passive],
        memory,
        op,
        size,
    }
}

fn run_operations(mut pair: Pair) -> Pair {
    let Pair {
        network,
        qps: [active, passive],
        memory,
        op,
        size,
    } = &mut pair;
    for id in 0..OPERATIONS {
        if *op == SendOp::Send {
            passive.post_receive(id, &[memory[1].make_sge(0, *size)]);
        }
        active.post(id, *op, &[memory[0].make_sge(0, *size)]);
        let completion = network.run_until(Duration::from_secs(1), || active.cq.drain().pop());
        assert_eq!(completion.unwrap().status, Status::Success);
        network.run_for(Duration::from_micros(200));
        passive.cq.drain();
    }
    pair
}

fn create_budget(instructions_per_operation: u64) -> LibraryBenchmarkConfig {
    let mut callgrind = Callgrind::default();
    callgrind.entry_point(EntryPoint::Custom(
        "<rnic_shard::shard::Shard*>::poll".into(),
    ));
    callgrind.hard_limits([(EventKind::Ir, instructions_per_operation * OPERATIONS)]);
    LibraryBenchmarkConfig::default().tool(callgrind).clone()
}

#[library_benchmark(setup = create_pair)]
#[bench::send_64(args = (|_| SendOp::Send, 64), config = create_budget(15_700))]
#[bench::write_64(args = (SendOp::Write, 64), config = create_budget(14_900))]
#[bench::read_64(args = (SendOp::Read, 64), config = create_budget(21_700))]
#[bench::send_64k(args = (|_| SendOp::Send, 64 << 10), config = create_budget(510_000))]
#[bench::write_64k(args = (SendOp::Write, 64 << 10), config = create_budget(420_000))]
#[bench::read_64k(args = (SendOp::Read, 64 << 10), config = create_budget(435_000))]
fn operations(pair: Pair) -> Pair {
    run_operations(pair)
}

library_benchmark_group!(name = hot_paths, benchmarks = operations);
main!(library_benchmark_groups = hot_paths);
