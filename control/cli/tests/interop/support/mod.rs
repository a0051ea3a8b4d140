//! Network namespaces as hosts, and the peers and capture tools that run on them.

pub mod capture;
pub mod cluster;
pub mod container;
pub mod guest;
pub mod markers;
pub mod peer;
#[path = "../../common/process.rs"]
pub mod process;
pub mod tcp_streams;
pub mod topology;

/// The binary under test.
pub const RNIC: &str = env!("CARGO_BIN_EXE_rnic");

/// Creates a [`topology::NamespaceTopology`]. Without root, skips the test, or fails it in CI.
macro_rules! create_topology_or_skip {
    () => {
        match crate::support::topology::NamespaceTopology::new() {
            Some(topology) => topology,
            None => return,
        }
    };
}
pub(crate) use create_topology_or_skip;
