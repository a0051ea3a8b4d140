//! The process's RNIC. The first RDMA call opens it, a forked child discards it, and `exit` drains it.

mod local;

use std::cell::Cell;
use std::ptr;
use std::sync::atomic::{AtomicPtr, Ordering};
use std::sync::{Once, OnceLock, mpsc};
use std::time::Duration;

use parking_lot::Mutex;
use rnic_api::raw::Rnic;

pub use self::local::ProcessLocal;
use crate::call::{self, Result};

/// How long an exiting program waits for its peers to receive its data.
pub const EXIT_DRAIN_TIMEOUT: Duration = Duration::from_secs(2);

pub struct Process {
    pub rnic: Rnic,
    /// Set by `rnic exec --strict`.
    pub strict: bool,
    pub is_embedded: bool,
}

#[derive(Default)]
struct Slot {
    open_lock: Mutex<()>,
    process: OnceLock<Process>,
}

/// Null, or a leaked `Slot`. A forked child allocates a new one, because its parent may hold the lock.
static SLOT: AtomicPtr<Slot> = AtomicPtr::new(ptr::null_mut());

thread_local! {
    /// Whether this thread is opening the RNIC, whose host checks call functions that we interpose.
    pub static IS_OPENING: Cell<bool> = const { Cell::new(false) };
}

fn get_slot() -> Option<&'static Slot> {
    // SAFETY: a slot is never freed.
    unsafe { SLOT.load(Ordering::Acquire).as_ref() }
}

/// Whether the environment variable `name` is 1, as `rnic exec` sets it for a flag.
pub fn is_flag_set(name: &str) -> bool {
    std::env::var_os(name).is_some_and(|value| value == "1")
}

impl Process {
    /// Returns the process's RNIC if it is open.
    pub fn get_if_open() -> Option<&'static Self> {
        get_slot()?.process.get()
    }

    /// Whether it belongs to the calling process, and not to the parent of a forked child.
    #[inline]
    pub fn is_current(&self) -> bool {
        Self::get_if_open().is_some_and(|process| ptr::eq(process, self))
    }

    /// Returns the process's RNIC, and opens it if necessary. After a failure, the next call retries.
    pub fn get() -> Result<&'static Self> {
        static HOOKS: Once = Once::new();
        // SAFETY: the handlers are in this library, which is preloaded and never unloaded.
        HOOKS.call_once(|| unsafe {
            crate::tools::leak_sanitizer::exempt_later_allocations();
            libc::pthread_atfork(None, None, Some(reset_in_child));
            libc::atexit(drain_at_exit);
            crate::log::start();
        });
        #[cfg(target_arch = "x86_64")]
        crate::fallback::rdmacm::redirect_unknown_calls();
        let _ = SLOT.try_update(Ordering::AcqRel, Ordering::Acquire, |slot| {
            slot.is_null().then(|| Box::into_raw(Box::default()))
        });
        let slot = get_slot().expect("SLOT was set above");
        let _guard = slot.open_lock.lock();
        if let Some(process) = slot.process.get() {
            return Ok(process);
        }
        IS_OPENING.set(true);
        let process = Self::open();
        IS_OPENING.set(false);
        let process = process?;
        Ok(slot.process.get_or_init(|| process))
    }

    fn open() -> Result<Self> {
        if crate::tools::valgrind::is_running() {
            Rnic::limit_queue_memory(crate::tools::valgrind::MAX_QUEUE_MEMORY);
        }
        let (rnic, strict) = (Rnic::open()?, is_flag_set("RNIC_STRICT"));
        rnic.set_strict(strict)?;
        Ok(Self {
            is_embedded: !rnic.is_attached(),
            rnic,
            strict,
        })
    }
}

extern "C" fn reset_in_child() {
    Process::get_if_open().inspect(|parent| parent.rnic.disown());
    SLOT.store(ptr::null_mut(), Ordering::Release);
}

/// A signal handler can call `exit` while its thread holds the lock of a shard or of the control
/// plane. The drain then never ends, so the exiting thread only waits for it, with a timeout.
fn drain_in_another_thread(process: &'static Process) {
    let (sender, receiver) = mpsc::channel();
    let _ = rnic_os::spawn_without_signals("rnic-drain", move || {
        process.rnic.drain(EXIT_DRAIN_TIMEOUT);
        sender.send(())
    });
    let _ = receiver.recv_timeout(EXIT_DRAIN_TIMEOUT);
}

extern "C" fn drain_at_exit() {
    if let Some(process) = Process::get_if_open() {
        call::return_errno("exit", || {
            match process.is_embedded {
                true => drain_in_another_thread(process),
                false => process.rnic.drain(EXIT_DRAIN_TIMEOUT),
            }
            // The log's own exit handler may have run before this one.
            rnic_os::log::flush();
            Ok(())
        });
    }
}
