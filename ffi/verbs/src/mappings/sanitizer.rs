//! MRs in memory that a sanitizer's allocator frees.
//!
//! The sanitizer cannot see the RNIC's accesses, and it unmaps large blocks with system calls that no
//! hook sees. So its `free` callback revokes the block's MRs, and this module reports accesses to them.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::thread::{self, Thread};
use std::time::Duration;

use parking_lot::Mutex;
use rnic_api::raw::DeniedAccess;
use rnic_os::sanitizer::find_function;

use super::index;
use crate::call::{self, log_once};
use crate::process::{Process, ProcessLocal};

/// While a freed block is registered, the interval at which refused accesses are looked for.
const MONITOR_INTERVAL: Duration = Duration::from_millis(20);

/// From this size on, a block has a mapping of its own. Smaller blocks stay mapped.
const MIN_MAPPED_BLOCK_SIZE: usize = 128 << 10;

type MallocHook = extern "C" fn(*const c_void, usize);
type FreeHook = unsafe extern "C" fn(*const c_void);

/// The functions of `sanitizer/allocator_interface.h`.
struct Allocator {
    get_ownership: unsafe extern "C" fn(*const c_void) -> c_int,
    get_allocated_size: unsafe extern "C" fn(*const c_void) -> usize,
    install_hooks: unsafe extern "C" fn(MallocHook, FreeHook) -> c_int,
}

static ALLOCATOR: OnceLock<Allocator> = OnceLock::new();
/// Reports accesses even if the program makes no further call.
static MONITOR: OnceLock<Thread> = OnceLock::new();

/// Does nothing in a program without a sanitizer.
pub fn install_free_hook() {
    extern "C" fn ignore_malloc(_: *const c_void, _: usize) {}
    // SAFETY: the fields have the signatures of the header, and the hooks and the handler live as long as the process.
    unsafe {
        if let Some(get_ownership) = find_function(c"__sanitizer_get_ownership")
            && let Some(get_allocated_size) = find_function(c"__sanitizer_get_allocated_size")
            && let Some(install_hooks) = find_function(c"__sanitizer_install_malloc_and_free_hooks")
        {
            let allocator = ALLOCATOR.get_or_init(|| Allocator {
                get_ownership,
                get_allocated_size,
                install_hooks,
            });
            (allocator.install_hooks)(ignore_malloc, revoke_freed_block);
            libc::atexit(report_accesses_to_freed_memory);
            if let Ok(monitor) = rnic_os::spawn_without_signals("rnic-sanitizer", run_monitor) {
                let _ = MONITOR.set(monitor.thread().clone());
            }
        }
    }
}

fn run_monitor() {
    loop {
        match report_accesses() {
            true => thread::sleep(MONITOR_INTERVAL),
            false => thread::park(),
        }
    }
}

/// Does nothing in a program without a sanitizer.
pub extern "C" fn report_accesses_to_freed_memory() {
    if ALLOCATOR.get().is_some() {
        call::return_errno("free", || {
            report_accesses();
            Ok(())
        });
    }
}

/// Returns whether a freed block is still registered.
fn report_accesses() -> bool {
    // The process must not exit during another thread's report. A forked child has no such thread.
    static LOCKS: ProcessLocal<Mutex<()>> = ProcessLocal::new();
    let _guard = Process::get_if_open().map(|process| LOCKS.get(process).lock());
    loop {
        let DeniedAccess { address, is_write } = match index::take_access_to_freed_block() {
            Ok(access) => access,
            Err(has_freed_block) => return has_freed_block,
        };
        if let Some(activity) = Process::get_if_open().and_then(|it| it.rnic.activity()) {
            activity.count_finding();
        }
        let access = if is_write { "write to" } else { "read from" };
        log_once(format_args!(
            "heap-use-after-free: refused an RDMA {access} {address:#x}, in memory that was freed \
             while its MR was registered"
        ));
        // SAFETY: that is the signature in `sanitizer/asan_interface.h`, and it accepts any address.
        unsafe {
            find_function::<unsafe extern "C" fn(usize)>(c"__asan_describe_address")
                .inspect(|describe_address| describe_address(address));
        }
    }
}

/// # Safety
/// The sanitizer calls it, before it releases `block`.
unsafe extern "C" fn revoke_freed_block(block: *const c_void) {
    // SAFETY: the first takes any pointer, and the second one that the allocator owns.
    let size = ALLOCATOR.get().and_then(|allocator| unsafe {
        ((allocator.get_ownership)(block) != 0).then(|| (allocator.get_allocated_size)(block))
    });
    if let Some(size) = size
        && let addresses = (block.addr()..block.addr() + size)
        && index::revoke_freed_block(&addresses, size >= MIN_MAPPED_BLOCK_SIZE)
    {
        MONITOR.get().inspect(|monitor| monitor.unpark());
    }
}
