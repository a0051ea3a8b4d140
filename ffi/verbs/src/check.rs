//! `rnic exec --check`: finds the bugs that an adapter hides, or turns into rare corruption.
//!
//! The [`Tracker`] follows each work request from its post to its completion. The data path feeds it
//! through separate entry points, which the function tables have only while [`is_tracking`].

mod checksum;
pub mod events;
mod receive_map;
mod report;
mod request;
mod tracker;

use std::sync::LazyLock;

use parking_lot::{Mutex, MutexGuard};

pub use self::report::is_enabled;
pub use self::request::Region;
pub use self::tracker::{QpInfo, ReceiveQueueId, Tracker};
use crate::process::{Process, ProcessLocal};
use crate::tools::{thread_sanitizer, valgrind};

static TRACKER: ProcessLocal<Mutex<Tracker>> = ProcessLocal::new();

/// Whether work requests are tracked. Valgrind needs their buffers, too.
pub fn is_tracking() -> bool {
    static IS_TRACKING: LazyLock<bool> = LazyLock::new(|| is_enabled() || valgrind::is_running());
    *IS_TRACKING
}

/// Whether posts must go through the entry points that record them.
pub fn is_tracing_posts() -> bool {
    is_tracking() || thread_sanitizer::is_running()
}

/// Returns the tracker if [`is_tracking`], unless `process` is the parent of this one.
#[inline]
pub fn lock_tracker(process: &'static Process) -> Option<MutexGuard<'static, Tracker>> {
    if !is_tracking() || !process.is_current() {
        return None;
    }
    let mut tracker = TRACKER.get(process).lock();
    tracker.process_unmaps(process);
    Some(tracker)
}

/// Reports what is left at exit.
pub extern "C" fn finish() {
    if let Some(process) = Process::get_if_open() {
        if let Some(mut tracker) = TRACKER.get(process).try_lock_for(events::EXIT_LOCK_TIMEOUT) {
            tracker.process_unmaps(process);
        }
        events::report_unacknowledged(process);
    }
}
