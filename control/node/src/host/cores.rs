//! Checks that this process may run on the configured cores.

use rnic_config::Error;
use rustix::thread::{CpuSet, sched_getaffinity};

use super::files::read_attribute;

pub(super) fn check_available(cores: &[usize]) -> Result<(), Error> {
    let Ok(affinity) = sched_getaffinity(None) else {
        return Ok(());
    };
    let mut available: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&core| affinity.is_set(core))
        .collect();
    // Cores in `isolcpus` are outside the default affinity mask, but a thread can be pinned to them.
    if cores.iter().any(|core| !available.contains(core)) {
        available.extend(read_isolated_cores());
    }
    match cores.iter().find(|core| !available.contains(core)) {
        None => Ok(()),
        Some(core) => Err(Error::at(
            "dataplane.cores",
            format!(
                "core {core} is offline or outside this process's CPU affinity; expected cores from {available:?}, or extend the affinity (taskset, or the container's cpuset)"
            ),
        )),
    }
}

fn read_isolated_cores() -> Vec<usize> {
    let list = read_attribute("/sys/devices/system/cpu/isolated").unwrap_or_default();
    let parse_range = |range: &str| {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(first.parse().ok()?..=last.parse().ok()?)
    };
    list.split(',').filter_map(parse_range).flatten().collect()
}
