//! The boundary with C: an error sets `errno` and is logged on standard error, and no panic unwinds
//! into C.

use std::collections::BTreeSet;
use std::ffi::c_int;
use std::fmt::Display;
use std::io::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;

use parking_lot::Mutex;
use rnic_api::raw;

/// The maximum number of messages that a process logs.
const MAX_LOG_MESSAGES: usize = 100;

const PTHREAD_CANCEL_DISABLE: c_int = 1;

unsafe extern "C" {
    safe fn pthread_setcancelstate(state: c_int, old_state: &mut c_int) -> c_int;
}

pub type Result<T> = std::result::Result<T, Error>;

/// An `errno`, with a reason to log unless the error is part of normal operation.
pub struct Error {
    pub errno: c_int,
    reason: Option<Box<str>>,
}

impl Error {
    #[cold]
    pub fn new(errno: c_int, reason: impl Display) -> Self {
        let reason = Some(reason.to_string().into());
        Self { errno, reason }
    }

    pub fn silent(errno: c_int) -> Self {
        Self {
            errno,
            reason: None,
        }
    }

    /// For a failure that correct programs cause, such as a probe for a limit. Its reason is logged
    /// only at the level `info`.
    #[cold]
    pub fn into_quiet(self) -> Self {
        self.reason.inspect(|reason| tracing::info!("{reason}"));
        Self::silent(self.errno)
    }

    /// Adds the `wr_id` of the failed work request to the reason.
    #[cold]
    pub fn with_wr_id(self, wr_id: u64) -> Self {
        match self.reason {
            Some(reason) => Self::new(self.errno, format_args!("wr_id {wr_id:#x}: {reason}")),
            None => self,
        }
    }

    pub fn invalid(reason: impl Display) -> Self {
        Self::new(libc::EINVAL, reason)
    }

    pub fn unsupported(feature: impl Display) -> Self {
        Self::new(
            libc::EOPNOTSUPP,
            format_args!("rnic does not support {feature}"),
        )
    }
}

impl From<raw::Error> for Error {
    fn from(error: raw::Error) -> Self {
        Self::new(error.errno(), error)
    }
}

/// Fails with `EINVAL` and `reason` unless `condition` is true.
pub fn require(condition: bool, reason: impl Display) -> Result<()> {
    match condition {
        true => Ok(()),
        false => Err(Error::invalid(reason)),
    }
}

/// Writes `message` to standard error, unless it has been logged before.
#[cold]
pub fn log_once(message: impl Display) {
    let message = message.to_string();
    log_unless_duplicate(message.clone(), &message);
}

fn log_unless_duplicate(key: String, message: &str) {
    static LOGGED_KEYS: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());
    let line = format!("rnic: {message}\n");
    let (_guard, mut keys) = (CancellationGuard::new(), LOGGED_KEYS.lock());
    if keys.len() < MAX_LOG_MESSAGES && keys.insert(key) {
        // A write error is ignored: the program still gets its `errno`.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
}

pub fn get_errno() -> c_int {
    std::io::Error::last_os_error().raw_os_error().unwrap_or(0)
}

pub fn set_errno(errno: c_int) {
    // SAFETY: `__errno_location` returns a valid pointer to thread-local storage.
    unsafe { *libc::__errno_location() = errno };
}

/// Runs the body of the entry point `name`. On failure, sets `errno` and returns its value.
#[inline]
pub fn run_guarded<T>(
    name: &str,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    rnic_os::sanitizer::ignore_accesses(|| run_data_path(name, true, body))
}

/// Like [`run_guarded`], for a post or a poll. It reaches a cancellation point only if it
/// `runs_port`, a DPDK port. Otherwise this saves two locked instructions.
#[inline(always)]
pub fn run_data_path<T>(
    name: &str,
    runs_port: bool,
    body: impl FnOnce() -> Result<T>,
) -> std::result::Result<T, c_int> {
    let _guard = runs_port.then(CancellationGuard::new);
    catch_unwind(AssertUnwindSafe(body))
        .unwrap_or(Err(Error::silent(libc::EIO)))
        .map_err(|error| report_error(name, error))
}

/// Disables cancellation: a thread must not unwind out of a system call made under one of our locks.
struct CancellationGuard {
    old_state: c_int,
}

impl CancellationGuard {
    #[inline]
    fn new() -> Self {
        let mut old_state = 0;
        pthread_setcancelstate(PTHREAD_CANCEL_DISABLE, &mut old_state);
        Self { old_state }
    }
}

impl Drop for CancellationGuard {
    #[inline]
    fn drop(&mut self) {
        pthread_setcancelstate(self.old_state, &mut 0);
    }
}

#[cold]
fn report_error(name: &str, error: Error) -> c_int {
    if let Some(reason) = error.reason {
        // Programs probe for limits such as `max_inline_data` by trying many values, so failures
        // that differ only in their numbers are logged once.
        let message = format!("{name}: {reason}");
        let is_text = |word: &&str| {
            let is_address = word.trim_end_matches([':', '.']).contains([':', '.']);
            is_address || !word.starts_with(|first: char| first.is_ascii_digit())
        };
        log_unless_duplicate(message.split(' ').filter(is_text).collect(), &message);
    }
    set_errno(error.errno);
    error.errno
}

/// For entry points that return 0 or an `errno`.
#[inline]
pub fn return_errno(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    run_guarded(name, body).err().unwrap_or(0)
}

/// [`run_data_path`] for entry points that return 0 or an `errno`.
#[inline(always)]
pub fn return_post_errno(name: &str, runs_port: bool, body: impl FnOnce() -> Result<()>) -> c_int {
    run_data_path(name, runs_port, body).err().unwrap_or(0)
}

/// For entry points that return 0 or -1.
pub fn return_minus_one(name: &str, body: impl FnOnce() -> Result<()>) -> c_int {
    run_guarded(name, body).map_or(-1, |()| 0)
}

/// For entry points that return an object or null.
pub fn return_pointer<T>(name: &str, body: impl FnOnce() -> Result<*mut T>) -> *mut T {
    run_guarded(name, body).unwrap_or(ptr::null_mut())
}
