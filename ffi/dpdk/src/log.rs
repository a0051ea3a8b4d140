//! Captures DPDK's log for error messages, and optionally copies it to standard error.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

const MAX_RECENT_LINES: usize = 4;

static IS_STDERR_ENABLED: AtomicBool = AtomicBool::new(false);

thread_local! {
    static RECENT_LINES: RefCell<VecDeque<String>> = const { RefCell::new(VecDeque::new()) };
}

/// Redirects DPDK's log to this module. Call before `rte_eal_init`.
pub(crate) fn install_callback() {
    // SAFETY: `write_log` has the signature that the shim expects, and is a static function.
    unsafe { rnic_dpdk_sys::rnic_set_log_callback(Some(write_log)) }
}

/// Copies the log to standard error from now on.
pub(crate) fn enable_stderr() {
    IS_STDERR_ENABLED.store(true, Relaxed);
}

/// Returns the last lines that DPDK logged on this thread since the previous call.
pub(crate) fn take_recent_lines() -> Option<String> {
    let lines = Vec::from(RECENT_LINES.take());
    (!lines.is_empty()).then(|| lines.join("; "))
}

unsafe extern "C" fn write_log(text: *const u8, len: usize) {
    // SAFETY: the C library passes a stream's buffer and its length.
    let text = String::from_utf8_lossy(unsafe { std::slice::from_raw_parts(text, len) });
    for line in text.lines() {
        // The line may contain text from a peer, such as its memif name.
        let line = line.trim().replace(char::is_control, " ");
        if IS_STDERR_ENABLED.load(Relaxed) {
            rnic_os::log::write_line(format!("dpdk: {line}\n"));
        }
        let _ = RECENT_LINES.try_with(|recent| {
            let mut recent = recent.borrow_mut();
            if recent.len() == MAX_RECENT_LINES {
                recent.pop_front();
            }
            recent.push_back(line);
        });
    }
}
