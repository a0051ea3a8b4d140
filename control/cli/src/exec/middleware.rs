//! The environment that makes UCX, libfabric and MPI use the RNIC. By default they prefer shared memory
//! within a machine and fall back to TCP, so a program would succeed without any RDMA.

use std::env;

const VARIABLES: &[(&str, &str)] = &[
    // An exclusion keeps the transports that copy GPU memory.
    ("UCX_TLS", "^sm,tcp"),
    // Every address is reachable. UCX would look for a peer in the kernel's routes, not the RNIC's.
    ("UCX_IB_ROCE_LOCAL_SUBNET", "y"),
    ("UCX_IB_ROCE_SUBNET_PREFIX_LEN", "0"),
    // The strong fence of UCX 1.22 reads with an rkey that only Mellanox devices have. The weak one
    // suffices on one QP. Releases without this setting would print a warning about it.
    ("UCX_FENCE_MODE", "weak"),
    ("UCX_WARN_UNUSED_ENV_VARS", "n"),
    ("FI_PROVIDER", "verbs"),
    // ob1 and rdma run on Open MPI's own transports. These also replace Debian's settings, which
    // disable UCX and libfabric.
    ("OMPI_MCA_pml", "^ob1"),
    ("OMPI_MCA_mtl", "ofi"),
    ("OMPI_MCA_osc", "^rdma"),
    // Open MPI selects UCX only for Mellanox devices, and its shared-memory windows have priority 100.
    ("OMPI_MCA_opal_common_ucx_devices", "any"),
    ("OMPI_MCA_osc_ucx_priority", "101"),
    ("MPIR_CVAR_NOLOCAL", "1"),
];

/// Returns the variables that the user has not set.
pub fn list_missing_variables() -> impl Iterator<Item = (&'static str, &'static str)> {
    (VARIABLES.iter().copied()).filter(|(name, _)| env::var_os(name).is_none())
}
