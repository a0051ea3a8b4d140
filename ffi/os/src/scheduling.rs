//! Scheduler hints for latency-sensitive threads.

/// The shortest time slice that Linux grants.
const TIME_SLICE_NANOS: u64 = 100_000;

/// Requests a short time slice, so that a wakeup of this thread preempts one that is spinning.
/// Kernels before Linux 6.12 ignore it, and it does not change the thread's share of the CPU.
pub fn request_short_time_slice() {
    // SAFETY: `sched_attr` has only integer fields, so the all-zero bit pattern is a valid value.
    let mut attributes: libc::sched_attr = unsafe { std::mem::zeroed() };
    let size = size_of_val(&attributes);
    // SAFETY: both calls access only the `size` bytes of `attributes`, and the calling thread's policy.
    unsafe {
        if libc::syscall(libc::SYS_sched_getattr, 0, &raw mut attributes, size, 0) == 0
            && attributes.sched_policy == libc::SCHED_OTHER as u32
        {
            attributes.sched_runtime = TIME_SLICE_NANOS;
            libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0);
        }
    }
}
