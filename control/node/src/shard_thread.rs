//! The poll loop of a shard that has a dedicated thread.

use std::time::Duration;

use rnic_config::Idle;

use crate::runtime::{CURRENT_SHARD_SLOT, Runtime};

/// How long an idle shard busy-polls before it sleeps, if `dataplane.idle` allows sleeping.
const SPIN_DURATION: Duration = Duration::from_micros(200);
/// Replaces `SPIN_DURATION` if the shard may share its core with an application.
const SHARED_CORE_SPIN_DURATION: Duration = Duration::from_micros(2);
/// The number of idle poll iterations per clock read, which costs a third of an iteration.
const IDLE_POLLS_PER_CLOCK_READ: usize = 4;

/// A poll callback, which a shard's thread calls after each poll iteration. It returns whether it
/// did any work, and may make control calls.
pub type Guest = Box<dyn FnMut() -> bool + Send>;

pub(crate) fn run_poll_loop(runtime: &Runtime, index: usize, mut callback: Option<Guest>) {
    let slot = &runtime.shard_slots[index];
    CURRENT_SHARD_SLOT.set(std::ptr::from_ref(slot).addr());
    let may_sleep = runtime.config.dataplane.idle_mode() == Idle::Sleep;
    let has_core = !runtime.config.dataplane.cores.is_empty()
        || std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 3);
    let spin_duration = if has_core {
        SPIN_DURATION
    } else {
        SHARED_CORE_SPIN_DURATION
    };
    let mut last_work_time = runtime.now();
    while !runtime.shutdown.is_requested() {
        let now = runtime.now();
        let busy = (0..IDLE_POLLS_PER_CLOCK_READ).any(|_| {
            let busy = runtime.poll_shard(index, now);
            let callback_did_work = callback.as_mut().is_some_and(|callback| callback());
            if callback_did_work {
                slot.try_with(|shard| shard.transmit(now));
            }
            busy || callback_did_work
        });
        match now - last_work_time {
            _ if busy => last_work_time = now,
            idle if may_sleep && idle > spin_duration => runtime.sleep_on_shard(index, now, idle),
            _ => {}
        }
    }
}
