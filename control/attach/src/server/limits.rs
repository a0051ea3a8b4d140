//! Resource limits of a dataplane process.

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::{CpuSet, sched_setaffinity};

/// Raises a soft limit to the hard one, which is always allowed.
fn raise_soft_limit(resource: Resource) {
    let maximum = getrlimit(resource).maximum;
    let current = maximum;
    let _ = setrlimit(resource, Rlimit { current, maximum });
}

/// Raises the soft `RLIMIT_NOFILE` to the hard limit, for the port and for attached programs.
///
/// Call it before opening the port, and only in a dedicated process: it would break a host program
/// that uses `select(2)`.
pub fn raise_descriptor_limit() {
    raise_soft_limit(Resource::Nofile);
}

/// Resets the CPU affinity, and the CPU and memory limits, that were inherited from the parent.
pub fn reset_inherited_limits() {
    let mut all_cpus = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|core| all_cpus.set(core));
    let _ = sched_setaffinity(None, &all_cpus);
    use Resource::{As, Cpu, Data, Fsize};
    [Cpu, As, Data, Fsize]
        .into_iter()
        .for_each(raise_soft_limit);
}
