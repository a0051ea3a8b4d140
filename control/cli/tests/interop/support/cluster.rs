//! Hosts that each run an RNIC, for programs that also need the kernel's network to start.

use super::process::Process;
use super::topology::{Host, NamespaceTopology};

/// How the programs of a test reach each other.
#[derive(Clone, Copy)]
pub enum Layout {
    OneHost,
    DpdkPorts,
    HostNetwork,
}

pub struct Cluster<'a> {
    pub hosts: Vec<Host<'a>>,
    _rnics: Vec<Process>,
}

impl<'a> Cluster<'a> {
    /// One host, whose RNIC has no port.
    pub fn create_single_host(topology: &'a NamespaceTopology) -> Self {
        let host = topology.add_host("one");
        Self {
            hosts: vec![host],
            _rnics: vec![host.spawn("exec $RNIC run").wait_for_output("ready")],
        }
    }

    /// Hosts on a bridge. The RNIC of the Nth has 192.0.2.N, and its kernel 192.0.2.20N.
    pub fn create_bridged(topology: &'a NamespaceTopology, names: &[&'static str]) -> Self {
        Self::create_with(topology, names, |host, number| {
            host.write_config(
                "af_packet",
                "switch",
                &format!("address = '192.0.2.{number}/25'"),
            );
            host.start_rnic()
        })
    }

    /// The same hosts, whose RNICs have no port. Their programs need `--network host`.
    pub fn create_without_ports(topology: &'a NamespaceTopology, names: &[&'static str]) -> Self {
        Self::create_with(topology, names, |host, _| {
            host.spawn("exec $RNIC run").wait_for_output("ready")
        })
    }

    fn create_with(
        topology: &'a NamespaceTopology,
        names: &[&'static str],
        start_rnic: impl Fn(&Host, u8) -> Process,
    ) -> Self {
        let switch = topology.add_host("switch");
        let hosts: Vec<_> = names.iter().map(|name| topology.add_host(name)).collect();
        let mut rnics = Vec::new();
        for (number, host) in (1..).zip(&hosts) {
            host.connect_veth(&switch, 1500);
            host.run(&format!("ip address add 192.0.2.20{number}/25 dev switch"));
            rnics.push(start_rnic(host, number));
        }
        switch.create_bridge(names, "192.0.2.254/25");
        Self {
            hosts,
            _rnics: rnics,
        }
    }

    /// Asserts that each RNIC has received `min_bytes` of payload, over the bridge if there is one.
    #[track_caller]
    pub fn assert_received(&self, min_bytes: u64) {
        for host in &self.hosts {
            let payload_bytes = host.read_counter("/engine/received/payload_bytes");
            let wire_bytes =
                (self.hosts.len() > 1).then(|| host.read_interface_counters("switch", "rx")[0]);
            assert!(
                payload_bytes.min(wire_bytes.unwrap_or(u64::MAX)) >= min_bytes,
                "{}: {payload_bytes} bytes, {wire_bytes:?} over the bridge; expected {min_bytes}",
                host.name
            );
        }
    }
}

/// Returns the standard output of a process that succeeds with no message from rnic or UCX.
#[track_caller]
pub fn expect_no_warning(mut process: Process) -> String {
    assert!(process.wait().success());
    let output = process.read_stdout();
    for text in [&output, &process.read_stderr()] {
        let has_warning = ["rnic: ", " WARN ", " ERROR "]
            .iter()
            .any(|part| text.contains(part));
        assert!(!has_warning, "{text}");
    }
    output
}

/// Returns the directory of conda-forge's UCX, or `None` if the test must be skipped.
pub fn find_newest_ucx() -> Option<&'static str> {
    let prefix = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/tools/rdma-core");
    let is_installed = std::path::Path::new(prefix).join("bin/ucx_info").exists();
    let prerequisite = "conda-forge's UCX, which ./ci/test installs with micromamba";
    rnic_test_support::check_prerequisite(is_installed, prerequisite).then_some(prefix)
}
