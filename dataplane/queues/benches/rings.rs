//! The cost of the queues without a transport: `cargo bench -p rnic-queues`.
//!
//! A mock shard takes each 64-byte RDMA Write, copies its payload from one MR to another through
//! the memory table, and completes it. A counter ping-pong between two cores gives the lower bound.

use std::hint::spin_loop;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::Instant;

use core_affinity::CoreId;
use rnic_queues::*;

const ROUNDS: usize = 9;
const OPERATIONS: u64 = 200_000;
const DEPTH: u32 = 128;
const CONTEXT: AccessContext = AccessContext {
    pd: PdId(1),
    qp: QpId(1),
};
const SOURCE: Stag = Stag::new(1, 0);
const SINK: Stag = Stag::new(2, 0);

struct Application {
    producer: SqProducer,
    cq_consumer: CqConsumer,
    doorbell_writer: DoorbellWriter,
}

struct Shard {
    queue: SqConsumer,
    cq_producer: CqProducer,
    memory: MemoryTable,
}

fn create_queues() -> (Application, Shard) {
    let allocator = QueueAllocator::new(1 << 20).unwrap();
    let ring = allocator.create_sq(DEPTH, 1, 0).unwrap();
    let cq_producer = allocator
        .create_cq(CqId(1), DEPTH, ShardSharing::OneShard, None)
        .unwrap();
    let mut memory = MemoryTable::new();
    for stag in [SOURCE, SINK] {
        memory.insert(StagEntry::new_mr(
            stag,
            CONTEXT.pd,
            Memory::zeroed(4096),
            0,
            Access::all(),
            None,
        ));
    }
    let application = Application {
        producer: SqProducer::new(allocator.memory(), ring.layout(), 0).unwrap(),
        cq_consumer: CqConsumer::new(allocator.memory(), cq_producer.layout()).unwrap(),
        doorbell_writer: DoorbellWriter::new(allocator.memory(), []).unwrap(),
    };
    (
        application,
        Shard {
            queue: ring.open(),
            cq_producer,
            memory,
        },
    )
}

impl Application {
    /// Keeps `depth` Writes outstanding until all have completed, calling `wait` between batches.
    fn run(&mut self, depth: u64, mut wait: impl FnMut()) {
        let op = SendOp::Write(Remote {
            stag: SINK,
            offset: 0,
        });
        let sges = [Sge {
            addr: 0,
            len: 64,
            lkey: SOURCE,
        }];
        let (mut posted, mut completed) = (0, 0);
        while completed < OPERATIONS {
            let batch = posted..OPERATIONS.min(completed + depth);
            if !batch.is_empty() {
                posted = batch.end;
                for wr_id in batch {
                    let work = SendWork {
                        wr_id,
                        op,
                        flags: SendFlags::SIGNALED,
                    };
                    self.producer.post(&work, Payload::Sges(&sges)).unwrap();
                }
                self.producer.ring_doorbell(&self.doorbell_writer);
            }
            wait();
            while let Some(completion) = self.cq_consumer.pop() {
                assert_eq!(completion.wr_id, completed);
                completed += 1;
            }
        }
    }
}

impl Shard {
    fn poll(&mut self) {
        while let Some(wqe) = self.queue.get(self.queue.oldest()).unwrap() {
            let SendWqe {
                work:
                    SendWork {
                        wr_id,
                        op: SendOp::Write(target),
                        ..
                    },
                len,
                ..
            } = wqe
            else {
                unreachable!("only Writes are posted");
            };
            let payload = &mut [0; 64][..len as usize];
            wqe.read(&self.memory, 0, payload, CONTEXT).unwrap();
            let span = self.memory.resolve(
                target.stag,
                target.offset,
                len.into(),
                Access::REMOTE_WRITE,
                CONTEXT,
            );
            span.unwrap()
                .write_segment(
                    &mut PartialWord::default(),
                    payload,
                    SegmentEnd::LastOrdered,
                )
                .unwrap();
            self.queue.retire();
            self.cq_producer
                .push(&Completion::new(
                    wr_id,
                    CONTEXT.qp,
                    Opcode::Write,
                    Status::Success,
                    len,
                ))
                .unwrap();
        }
    }
}

fn measure_ns_per_operation(work: impl FnOnce()) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_nanos() as f64 / OPERATIONS as f64
}

/// Times `work` while a thread on `core` calls `serve` in a loop.
fn measure_with_server(core: CoreId, mut serve: impl FnMut() + Send, work: impl FnOnce()) -> f64 {
    let serving = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            core_affinity::set_for_current(core);
            serving.store(true, Relaxed);
            while serving.load(Relaxed) {
                serve();
            }
        });
        while !serving.load(Relaxed) {
            std::thread::yield_now();
        }
        let time = measure_ns_per_operation(work);
        serving.store(false, Relaxed);
        time
    })
}

fn measure_ping_pong(core: CoreId) -> f64 {
    #[derive(Default)]
    #[repr(align(128))]
    struct CacheLine(AtomicU64);

    let [ping, pong] = [(); 2].map(|()| Arc::new(CacheLine::default()));
    let mut last = 0;
    let echo = || {
        let seen = ping.0.load(Acquire);
        if std::mem::replace(&mut last, seen) != seen {
            pong.0.store(seen, Release);
        }
    };
    measure_with_server(core, echo, || {
        for count in 1..=OPERATIONS {
            ping.0.store(count, Release);
            while pong.0.load(Acquire) != count {
                spin_loop();
            }
        }
    })
}

fn measure_two_cores(core: CoreId, depth: u64) -> f64 {
    let (mut application, mut shard) = create_queues();
    measure_with_server(core, || shard.poll(), || application.run(depth, spin_loop))
}

fn measure_one_core(depth: u64) -> f64 {
    let (mut application, mut shard) = create_queues();
    measure_ns_per_operation(|| application.run(depth, || shard.poll()))
}

/// Times pushes to a multi-producer CQ, with a second producer on the core `other` if that is set.
fn measure_shared_cq(other: Option<CoreId>) -> f64 {
    let allocator = QueueAllocator::new(1 << 20).unwrap();
    let cq_producer = (allocator.create_cq(CqId(1), 4096, ShardSharing::ManyShards, None)).unwrap();
    let cq_consumer =
        parking_lot::Mutex::new(CqConsumer::new(allocator.memory(), cq_producer.layout()).unwrap());
    let completion = Completion::new(0, CONTEXT.qp, Opcode::Write, Status::Success, 64);
    // With only two cores, the producers also have to consume the CQEs.
    let burst = || {
        (0..DEPTH).for_each(|_| cq_producer.push(&completion).unwrap());
        let mut cq_consumer = cq_consumer.lock();
        (0..DEPTH).for_each(|_| while cq_consumer.pop().is_none() {});
    };
    let work = || (0..OPERATIONS / u64::from(DEPTH)).for_each(|_| burst());
    match other {
        Some(core) => measure_with_server(core, burst, work),
        None => measure_ns_per_operation(work),
    }
}

fn main() {
    let Some(&[main_core, other_core, ..]) = core_affinity::get_core_ids().as_deref() else {
        panic!("this benchmark needs two cores");
    };
    core_affinity::set_for_current(main_core);
    let cases: [(&str, &dyn Fn() -> f64); 7] = [
        ("two cores, counter ping-pong", &|| {
            measure_ping_pong(other_core)
        }),
        ("two cores, post to completion, depth 1", &|| {
            measure_two_cores(other_core, 1)
        }),
        ("two cores, post to completion, depth 128", &|| {
            measure_two_cores(other_core, DEPTH.into())
        }),
        ("one core, post to completion, depth 1", &|| {
            measure_one_core(1)
        }),
        ("one core, post to completion, depth 128", &|| {
            measure_one_core(DEPTH.into())
        }),
        ("multi-producer CQ, one producer", &|| {
            measure_shared_cq(None)
        }),
        ("multi-producer CQ, two producers", &|| {
            measure_shared_cq(Some(other_core))
        }),
    ];
    let rounds = [(); ROUNDS].map(|()| cases.map(|(_, case)| case()));
    println!("ns per operation: median (min to max) of {ROUNDS} interleaved rounds");
    for (case, (name, _)) in cases.iter().enumerate() {
        let mut times = rounds.map(|round| round[case]);
        times.sort_by(f64::total_cmp);
        println!(
            "{name:42} {:7.1} ({:.1} to {:.1})",
            times[ROUNDS / 2],
            times[0],
            times[ROUNDS - 1]
        );
    }
}
