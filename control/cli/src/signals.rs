//! SIGINT and SIGTERM request a graceful shutdown. A second signal terminates the process.

use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::flag;
use signal_hook::iterator::Signals;

const SHUTDOWN_SIGNALS: [i32; 2] = [SIGINT, SIGTERM];

/// Returns a flag that the first signal sets, for commands that poll.
pub fn register_stop_flag() -> io::Result<Arc<AtomicBool>> {
    let stop = Arc::new(AtomicBool::new(false));
    for signal in SHUTDOWN_SIGNALS {
        flag::register_conditional_default(signal, stop.clone())?;
        flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}

/// Returns an iterator over future signals, for commands that block.
pub fn register_iterator() -> io::Result<Signals> {
    register_stop_flag()?;
    Signals::new(SHUTDOWN_SIGNALS)
}
