//! Tells ThreadSanitizer that a post happens before the poll that returns its completion.

use std::sync::LazyLock;

use rnic_os::sanitizer::find_function;

type Function = unsafe extern "C" fn(*const u8);

/// `__tsan_release` and `__tsan_acquire`.
static FUNCTIONS: LazyLock<Option<(Function, Function)>> = LazyLock::new(|| {
    // SAFETY: both have that signature in `sanitizer/tsan_interface.h`.
    unsafe { find_function(c"__tsan_release").zip(find_function(c"__tsan_acquire")) }
});

/// One for all queues, because a post on one QP causes completions on its peer.
static SYNC_OBJECT: u8 = 0;

pub fn is_running() -> bool {
    FUNCTIONS.is_some()
}

/// Call before a post.
pub fn release() {
    // SAFETY: the address only identifies the object.
    FUNCTIONS.inspect(|(release, _)| unsafe { release(&raw const SYNC_OBJECT) });
}

/// Call after a poll that has returned completions.
pub fn acquire() {
    // SAFETY: the address only identifies the object.
    FUNCTIONS.inspect(|(_, acquire)| unsafe { acquire(&raw const SYNC_OBJECT) });
}
