//! A binary POSIX semaphore. Like `read`, `sem_wait` honors `SA_RESTART` and is a cancellation point.

use std::cell::UnsafeCell;
use std::ffi::c_int;
use std::mem::MaybeUninit;
use std::sync::Arc;

use rnic_api::raw::Wake;

use crate::call;

// A thread that is cancelled while it waits unwinds out of this.
unsafe extern "C-unwind" {
    fn sem_wait(semaphore: *mut libc::sem_t) -> c_int;
}

/// It holds no resources, so it needs no `sem_destroy`.
pub struct Semaphore(UnsafeCell<MaybeUninit<libc::sem_t>>);

// SAFETY: the `sem_t` is accessed only through the `sem_*` functions, which are thread-safe.
unsafe impl Sync for Semaphore {}

impl Semaphore {
    pub fn new() -> Arc<Self> {
        let semaphore = Arc::new(Self(UnsafeCell::new(MaybeUninit::uninit())));
        // SAFETY: the `sem_t` is at its final address, and no other thread has it yet.
        unsafe { libc::sem_init(semaphore.as_ptr(), 0, 0) };
        semaphore
    }

    fn as_ptr(&self) -> *mut libc::sem_t {
        self.0.get().cast()
    }

    /// Blocks until it is woken, or fails with an `errno`.
    pub fn wait(&self) -> Result<(), c_int> {
        // SAFETY: `new` initialized the `sem_t`.
        match unsafe { sem_wait(self.as_ptr()) } {
            0 => Ok(()),
            _ => Err(call::get_errno()),
        }
    }
}

impl Wake for Semaphore {
    /// Wakes one thread. The channel calls this again if that thread leaves events in the queue.
    fn wake(&self) {
        let mut value = 0;
        // SAFETY: `new` initialized the `sem_t`.
        unsafe {
            libc::sem_getvalue(self.as_ptr(), &mut value);
            if value <= 0 {
                libc::sem_post(self.as_ptr());
            }
        }
    }
}
