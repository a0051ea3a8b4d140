//! Debian's Open MPI and MPICH, as docs/mpi.md describes them. No flag selects the RNIC.

mod ucx;

use std::fs;

use crate::support::cluster::{Cluster, Layout, expect_no_warning, find_newest_ucx};
use crate::support::create_topology_or_skip;

/// The longest message of `mpi-check`.
const MAX_MESSAGE_BYTES: u64 = 2 << 20;

#[derive(Clone, Copy)]
struct Library {
    compiler: &'static str,
    launcher: &'static str,
    /// The launcher's flags for other hosts, which end with the flag that takes their names.
    remote_flags: &'static str,
}

const OPEN_MPI: Library = Library {
    compiler: "mpicc.openmpi",
    launcher: "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none \
        --mca mpi_yield_when_idle 1",
    remote_flags: "--mca plm_rsh_agent $PWD/agent --mca plm_rsh_no_tree_spawn 1 \
        --mca if_base_do_not_resolve 1 --host",
};

const MPICH: Library = Library {
    compiler: "mpicc.mpich",
    launcher: "mpirun.mpich",
    remote_flags: "-launcher rsh -launcher-exec $PWD/agent -iface switch -genvnone -hosts",
};

/// Makes Open MPI use libfabric instead of UCX, except for one-sided calls.
const LIBFABRIC_FLAGS: &str = "--mca pml cm";

/// Runs `mpi-check` with `flags`: four ranks on one host, or one on each of several.
fn run_check(library: Library, flags: &str, layout: Layout) {
    let topology = create_topology_or_skip!();
    let program = topology.compile(library.compiler, "mpi-check", &[]);
    let (cluster, rank_count, hosts, exec_flags) = match layout {
        Layout::OneHost => (Cluster::create_single_host(&topology), 4, None, ""),
        Layout::DpdkPorts => (
            Cluster::create_bridged(&topology, &["one", "two", "three"]),
            3,
            Some("one,two,three"),
            "",
        ),
        Layout::HostNetwork => (
            Cluster::create_without_ports(&topology, &["one", "two"]),
            2,
            Some("one,two"),
            "--network host",
        ),
    };
    let placement = hosts.map_or(String::new(), |hosts| {
        format!("{} {hosts}", library.remote_flags)
    });
    // The launch agent replaces ssh.
    let directory = topology.directory().display();
    let agent = format!(
        r#"#!/bin/sh
           host=$1; shift; export RNIC_RUNTIME_DIR={directory}/$host/run
           exec ip netns exec $host unshare --uts sh -c "hostname $host; $*""#
    );
    let first_host = cluster.hosts[0];
    fs::write(first_host.directory().join("agent"), agent).unwrap();
    let output = expect_no_warning(first_host.spawn(&format!(
        "chmod +x agent; {} {flags} {placement} -np {rank_count} $RNIC exec {exec_flags} -- {program}",
        library.launcher
    )));

    for rank in 0..rank_count {
        let line = format!("rank {rank} of {rank_count} verified");
        assert!(output.contains(&line), "{output}");
    }
    // A rank gets one message from each other rank in the broadcasts and in the all-to-all, and one
    // each in the exchange, the reduction, the put and the get.
    let rank_bytes = (2 * (rank_count - 1) + 4) * MAX_MESSAGE_BYTES;
    cluster.assert_received(rank_bytes * rank_count / cluster.hosts.len() as u64);
}

#[test]
fn open_mpi_through_ucx_on_one_host() {
    run_check(OPEN_MPI, "", Layout::OneHost);
}

#[test]
fn open_mpi_through_ucx_on_three_hosts() {
    run_check(OPEN_MPI, "", Layout::DpdkPorts);
}

#[test]
fn open_mpi_through_ucx_on_the_host_network() {
    run_check(OPEN_MPI, "", Layout::HostNetwork);
}

#[test]
fn open_mpi_through_newest_ucx_on_three_hosts() {
    if let Some(prefix) = find_newest_ucx() {
        run_check(
            OPEN_MPI,
            &format!("-x LD_LIBRARY_PATH={prefix}/lib"),
            Layout::DpdkPorts,
        );
    }
}

#[test]
fn open_mpi_through_libfabric_on_one_host() {
    run_check(OPEN_MPI, LIBFABRIC_FLAGS, Layout::OneHost);
}

#[test]
fn open_mpi_through_libfabric_on_three_hosts() {
    run_check(OPEN_MPI, LIBFABRIC_FLAGS, Layout::DpdkPorts);
}

#[test]
fn mpich_on_one_host() {
    run_check(MPICH, "", Layout::OneHost);
}

#[test]
fn mpich_on_three_hosts() {
    run_check(MPICH, "", Layout::DpdkPorts);
}
