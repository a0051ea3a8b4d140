//! DPDK runs inside applications, and must not change or leak their process's resources.

use std::process::Command;

use rustix::thread::sched_getaffinity;

use crate::support::*;

#[test]
fn affinity_is_preserved_and_descriptors_are_close_on_exec() {
    let list_inherited_fds = || Command::new("ls").arg("/proc/self/fd").output().unwrap();
    let before = (sched_getaffinity(None), list_inherited_fds().stdout);
    let (pair_params, _directory) = create_memif_params(|_| {});
    let _ports = TestPort::open_pair(&pair_params);
    assert_eq!(
        (sched_getaffinity(None), list_inherited_fds().stdout),
        before
    );
}

#[test]
fn closing_a_port_frees_its_id_and_memory() {
    // In total, more ports than `RTE_MAX_ETHPORTS` and more memory than DPDK's heap.
    let (pair_params, _directory) = create_memif_params(|params| {
        params.mtu = 65_000;
        params.buffer_count = Some(256);
    });
    for _ in 0..40 {
        transfer_both_ways(&mut TestPort::open_pair(&pair_params), 2, 1514, usize::MAX);
    }
}
