//! Intercepts the waits of an event loop. A thread that has armed a CQ polls the shard before it
//! blocks, as it would in `ibv_get_cq_event`. An event then needs no wakeup of another thread.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::mem::{MaybeUninit, transmute};
use std::ptr;

use libc::{epoll_event, nfds_t, pollfd, sigset_t, timespec};

use crate::call;
use crate::process::Process;
use crate::redirect::NextFunction;

thread_local! {
    /// Set when this thread arms a CQ, and cleared when it blocks.
    static EXPECTS_CQ_EVENT: Cell<bool> = const { Cell::new(false) };
}

/// Makes this thread poll the shard in its waits, until one of them blocks.
#[inline]
pub fn expect_cq_event() {
    EXPECTS_CQ_EVENT.set(true);
}

/// Runs `call`, one of libc's waits, with `timeout_ms`. `call_with_mask` is the same wait, with a signal
/// mask or null. Both are cancellation points, so this frame holds no value with a destructor.
fn poll_shard_and_wait(
    (timeout_ms, signal_mask): (c_int, Option<&sigset_t>),
    call: impl Fn(c_int) -> c_int,
    call_with_mask: impl Fn(c_int, *const sigset_t) -> c_int,
) -> c_int {
    let may_poll = timeout_ms != 0 && EXPECTS_CQ_EVENT.get();
    let Some(process) = may_poll.then(Process::get_if_open).flatten() else {
        return call(timeout_ms);
    };
    let mut result = call(0);
    if result != 0 {
        return result;
    }
    // A signal handler must not run while the shard is locked, and must interrupt the wait.
    let previous_mask = set_signal_mask(None);
    let mut errno = 0;
    EXPECTS_CQ_EVENT.set(false);
    let _ = call::run_guarded("poll", || {
        Ok(process.rnic.poll_until(|| {
            (result, errno) = (call_with_mask(0, ptr::null()), call::get_errno());
            result != 0
        }))
    });
    if result == 0 {
        result = call_with_mask(timeout_ms, signal_mask.unwrap_or(&previous_mask));
        errno = call::get_errno();
    } else {
        expect_cq_event();
    }
    set_signal_mask(Some(&previous_mask));
    call::set_errno(errno);
    result
}

/// Sets this thread's signal mask to `mask`, or else blocks all signals. Returns the previous mask.
fn set_signal_mask(mask: Option<&sigset_t>) -> sigset_t {
    let [mut full_mask, mut previous_mask] = [MaybeUninit::zeroed(); 2];
    // SAFETY: each pointer refers to a `sigset_t`, for which all zeros are valid.
    unsafe {
        libc::sigfillset(full_mask.as_mut_ptr());
        let mask = mask.map_or(full_mask.as_ptr(), ptr::from_ref);
        libc::pthread_sigmask(libc::SIG_SETMASK, mask, previous_mask.as_mut_ptr());
        previous_mask.assume_init()
    }
}

/// Declares the definitions that follow ours, as the functions of the module `next`.
macro_rules! declare_next_functions {
    ($($name:ident($($parameter:ident: $type:ty),*);)*) => {
        mod next {
            use super::*;

            $(mod $name {
                use super::NextFunction;

                pub static NEXT: NextFunction = NextFunction::new(concat!(stringify!($name), "\0"));
            }

            /// # Safety
            /// The arguments are valid for libc's function.
            pub unsafe fn $name($($parameter: $type),*) -> c_int {
                type Function = unsafe extern "C-unwind" fn($($type),*) -> c_int;
                // SAFETY: libc defines the function with this signature.
                unsafe { transmute::<*mut c_void, Function>($name::NEXT.get_address())($($parameter),*) }
            })*

            /// `dlsym` is not safe in a signal handler.
            #[used]
            #[unsafe(link_section = ".init_array")]
            static RESOLVE_AT_LOAD: extern "C" fn() = {
                extern "C" fn resolve_all() {
                    $($name::NEXT.get_address();)*
                }
                resolve_all
            };
        }
    };
}

declare_next_functions! {
    poll(entries: *mut pollfd, count: nfds_t, timeout_ms: c_int);
    ppoll(entries: *mut pollfd, count: nfds_t, timeout: Option<&timespec>, mask: *const sigset_t);
    __poll_chk(entries: *mut pollfd, count: nfds_t, timeout_ms: c_int, buffer_len: usize);
    epoll_wait(epoll: c_int, events: *mut epoll_event, max_count: c_int, timeout_ms: c_int);
    epoll_pwait(
        epoll: c_int, events: *mut epoll_event, max_count: c_int, timeout_ms: c_int,
        mask: *const sigset_t
    );
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn poll(entries: *mut pollfd, count: nfds_t, timeout_ms: c_int) -> c_int {
    let to_timespec = |timeout_ms: c_int| timespec {
        tv_sec: (timeout_ms / 1000).into(),
        tv_nsec: (timeout_ms % 1000 * 1_000_000).into(),
    };
    // SAFETY: `entries` points to `count` entries, as poll(2) requires.
    unsafe {
        poll_shard_and_wait(
            (timeout_ms, None),
            |timeout_ms| next::poll(entries, count, timeout_ms),
            |timeout_ms, mask| {
                let timeout = (timeout_ms >= 0).then(|| to_timespec(timeout_ms));
                next::ppoll(entries, count, timeout.as_ref(), mask)
            },
        )
    }
}

/// `poll` in a program that was built with `_FORTIFY_SOURCE`.
#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn __poll_chk(
    entries: *mut pollfd,
    count: nfds_t,
    timeout_ms: c_int,
    buffer_len: usize,
) -> c_int {
    // SAFETY: `entries` points to `buffer_len` bytes. If they are too few, libc aborts the program.
    unsafe {
        match count as usize <= buffer_len / size_of::<pollfd>() {
            true => poll(entries, count, timeout_ms),
            false => next::__poll_chk(entries, count, timeout_ms, buffer_len),
        }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_wait(
    epoll: c_int,
    events: *mut epoll_event,
    max_count: c_int,
    timeout_ms: c_int,
) -> c_int {
    // SAFETY: `events` has space for `max_count` events, as epoll_wait(2) requires.
    unsafe {
        poll_shard_and_wait(
            (timeout_ms, None),
            |timeout_ms| next::epoll_wait(epoll, events, max_count, timeout_ms),
            |timeout_ms, mask| next::epoll_pwait(epoll, events, max_count, timeout_ms, mask),
        )
    }
}

#[unsafe(no_mangle)]
unsafe extern "C-unwind" fn epoll_pwait(
    epoll: c_int,
    events: *mut epoll_event,
    max_count: c_int,
    timeout_ms: c_int,
    signal_mask: Option<&sigset_t>,
) -> c_int {
    // SAFETY: `events` has space for `max_count` events, as epoll_pwait(2) requires.
    let call_with_mask =
        |timeout_ms, mask| unsafe { next::epoll_pwait(epoll, events, max_count, timeout_ms, mask) };
    let mask = signal_mask.map_or(ptr::null(), ptr::from_ref);
    let call = |timeout_ms| call_with_mask(timeout_ms, mask);
    poll_shard_and_wait((timeout_ms, signal_mask), call, call_with_mask)
}
