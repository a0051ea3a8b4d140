//! A panic in any thread terminates the process, so that a service manager can restart it.

use std::backtrace::Backtrace;

/// The exit status of a Rust program whose main thread panics.
const PANIC_EXIT_STATUS: i32 = 101;

pub fn install_hook() {
    std::panic::set_hook(Box::new(|info| {
        // The default hook would block on a full standard error.
        let (thread, backtrace) = (std::thread::current(), Backtrace::capture());
        let name = thread.name().unwrap_or("<unnamed>");
        rnic_os::log::write_line(format!("thread '{name}' {info}\n{backtrace}\n"));
        rnic_os::log::flush();
        // Exit handlers are skipped: they could wait for a lock that this thread holds.
        signal_hook::low_level::exit(PANIC_EXIT_STATUS);
    }));
}
