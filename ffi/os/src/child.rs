//! Runs a child process in such a way that its parent's parent sees no difference from `exec`.

use std::io;
use std::mem::MaybeUninit;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Command, ExitCode, ExitStatus};

use nix::sys::signal::{SigSet, SigmaskHow};

/// Runs `command`, and forwards every signal to it until it exits. All signals stay blocked in this
/// thread, and must be blocked in every other.
pub fn run_with_signal_forwarding(mut command: Command) -> io::Result<ExitStatus> {
    let (signals, parent) = (SigSet::all(), std::process::id());
    let previous_mask = signals.thread_swap_mask(SigmaskHow::SIG_SETMASK)?;
    // SAFETY: no handler is installed. If SIGCHLD stayed ignored, the exit status would be discarded.
    let previous_action = unsafe { libc::signal(libc::SIGCHLD, libc::SIG_DFL) };
    let prepare_child = move || {
        // SAFETY: these calls take no pointer, and `previous_action` is from `signal`.
        unsafe {
            libc::signal(libc::SIGCHLD, previous_action);
            // SIGKILL cannot be forwarded.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            if libc::getppid() as u32 != parent {
                libc::raise(libc::SIGKILL);
            }
        }
        Ok(previous_mask.thread_set_mask()?)
    };
    // SAFETY: the closure makes only async-signal-safe calls.
    let mut child = unsafe { command.pre_exec(prepare_child) }.spawn()?;
    let pid = child.id() as libc::pid_t;
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        let mut info = MaybeUninit::zeroed();
        // SAFETY: both pointers are valid, and all zeros are a valid `siginfo_t`. The child has not
        // been reaped, so `pid` still names it.
        unsafe {
            let signal = libc::sigwaitinfo(signals.as_ref(), info.as_mut_ptr());
            let info = info.assume_init();
            // The terminal signals the whole process group, which includes the child. Only a session
            // leader gets a hangup alone, and only this process its inherited timers.
            let is_for_group = match signal {
                _ if info.si_code <= 0 => info.si_pid() == pid,
                libc::SIGHUP | libc::SIGCONT => libc::getsid(0) as u32 != parent,
                _ => signal != libc::SIGALRM,
            };
            if signal > 0 && !is_for_group {
                libc::kill(pid, signal);
            }
            if matches!(signal, libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU) {
                raise_unblocked(signal);
            }
        }
    }
}

/// Takes the current action of `signal`, which is blocked before and afterwards.
fn raise_unblocked(signal: libc::c_int) {
    let mut set = *SigSet::empty().as_ref();
    // SAFETY: `set` is an initialized signal set.
    unsafe {
        libc::sigaddset(&raw mut set, signal);
        libc::raise(signal);
        libc::pthread_sigmask(libc::SIG_UNBLOCK, &raw const set, std::ptr::null_mut());
        libc::pthread_sigmask(libc::SIG_BLOCK, &raw const set, std::ptr::null_mut());
    }
}

/// Returns the exit code of `status`. If a signal has ended the child, it ends this process too.
pub fn propagate_status(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // SAFETY: neither call takes a pointer. The first keeps this process from replacing the child's
    // core dump.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
    }
    raise_unblocked(signal);
    ExitCode::from(128 + signal as u8)
}
