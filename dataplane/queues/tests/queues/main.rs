//! Tests of the queues and of checked memory access, through the public API.

mod allocator;
mod backings;
mod byte_ring;
mod completions;
mod corrupt_rings;
mod regions;
mod windows;
mod words;
mod work_queues;

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use rnic_queues::*;

const CONTEXT: AccessContext = AccessContext {
    pd: PdId(1),
    qp: QpId(10),
};
const OTHER_QP: AccessContext = AccessContext {
    qp: QpId(11),
    ..CONTEXT
};
const OTHER_PD: AccessContext = AccessContext {
    pd: PdId(2),
    qp: QpId(12),
};

const REGION: Stag = Stag::new(0x12_3456, 0x78);
const BASE: u64 = 0x1000;

fn create_allocator() -> QueueAllocator {
    QueueAllocator::new(1 << 32).unwrap()
}

/// Creates a table with one MR, `REGION`, of 64 bytes at `BASE`.
fn create_table(access: Access, stream: Option<QpId>) -> (MemoryTable, Memory) {
    let memory = Memory::zeroed(64);
    let mut table = MemoryTable::new();
    table.insert(StagEntry::new_mr(
        REGION,
        CONTEXT.pd,
        memory.clone(),
        BASE,
        access,
        stream,
    ));
    (table, memory)
}

#[derive(Default)]
struct WakeCounter(AtomicU32);

impl Wake for WakeCounter {
    fn wake(&self) {
        self.0.fetch_add(1, Relaxed);
    }
}

impl WakeCounter {
    fn take(&self) -> u32 {
        self.0.swap(0, Relaxed)
    }
}
