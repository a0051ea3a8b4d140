//! Threads that never run the host program's signal handlers.

use std::io;
use std::thread::{Builder, JoinHandle};

use nix::sys::signal::{SigSet, SigmaskHow};

/// Spawns a thread with all signals blocked. The caller's signal mask is unchanged on return.
pub fn spawn_without_signals<T: Send + 'static>(
    name: &str,
    function: impl FnOnce() -> T + Send + 'static,
) -> io::Result<JoinHandle<T>> {
    let function = || crate::sanitizer::ignore_accesses(function);
    let previous_mask = SigSet::all().thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    let thread = Builder::new().name(name.to_owned()).spawn(function);
    previous_mask.thread_set_mask()?;
    thread
}
