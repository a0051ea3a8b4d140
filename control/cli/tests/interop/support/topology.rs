//! Hosts as network namespaces, nested in one PID namespace. When the test ends, the kernel kills
//! every process in it.

use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::process::Command;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};
use serde_json::Value;
use tempfile::TempDir;

use super::RNIC;
use super::process::Process;

pub struct NamespaceTopology {
    namespace_holder: Process,
    directory: TempDir,
}

/// A network namespace with its own working directory.
#[derive(Clone, Copy)]
pub struct Host<'a> {
    topology: &'a NamespaceTopology,
    pub name: &'static str,
}

impl NamespaceTopology {
    /// Returns `None` if the test must be skipped because it is not run as root.
    pub fn new() -> Option<Self> {
        let is_root = rustix::process::geteuid().is_root();
        rnic_test_support::check_prerequisite(is_root, "root").then(|| {
            let mut unshare = Command::new("setpriv");
            unshare
                .args(["--pdeathsig", "KILL", "unshare", "--net", "--pid"])
                .args(["--kill-child", "--mount-proc", "sh", "-ec"])
                .arg("mount -t tmpfs run /run; echo ready; sleep 3600");
            Self {
                namespace_holder: Process::spawn("namespace holder", &mut unshare)
                    .wait_for_output("ready"),
                directory: TempDir::new().unwrap(),
            }
        })
    }

    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    pub fn add_host(&self, name: &'static str) -> Host<'_> {
        let host = Host {
            topology: self,
            name,
        };
        fs::create_dir(host.directory()).unwrap();
        Process::spawn(
            name,
            self.build_nsenter_command(&host)
                .args(["ip", "netns", "add", name]),
        )
        .expect_success();
        host.run("ip link set lo up");
        host
    }

    /// Builds `programs/NAME.c`, and returns the program's path.
    pub fn compile(&self, compiler: &str, name: &str, libraries: &[&str]) -> String {
        let sources = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/interop/programs");
        let program = format!("{}/{name}", self.directory().display());
        let mut command = Command::new(compiler);
        command
            .args(["-O2", "-Wall", "-Wextra", "-Werror", "-o", &program])
            .arg(format!("{sources}/{name}.c"))
            .args(libraries);
        Process::spawn(compiler, &mut command).expect_success();
        program
    }

    fn build_nsenter_command(&self, host: &Host) -> Command {
        let namespace_holder = self.namespace_holder.id();
        let mut nsenter = Command::new("nsenter");
        nsenter
            .args([
                "--target",
                &namespace_holder.to_string(),
                "--net",
                "--mount",
            ])
            .arg(format!(
                "--pid=/proc/{namespace_holder}/ns/pid_for_children"
            ))
            .arg(format!("--wdns={}", host.directory().display()))
            .env("RNIC_RUNTIME_DIR", host.directory().join("run"))
            .env_remove("RNIC_SOCKET")
            .env_remove("RNIC_CONFIG");
        nsenter
    }
}

impl Host<'_> {
    pub fn directory(&self) -> PathBuf {
        self.topology.directory().join(self.name)
    }

    /// Starts a shell script, in which `$RNIC` is the binary under test.
    pub fn spawn(&self, script: &str) -> Process {
        let mut command = self.topology.build_nsenter_command(self);
        command
            .args(["ip", "netns", "exec", self.name, "bash", "-ec", script])
            .env("RNIC", RNIC);
        Process::spawn(&format!("{}: {script}", self.name), &mut command)
    }

    #[track_caller]
    pub fn run(&self, script: &str) -> String {
        self.spawn(script).expect_success()
    }

    /// Connects two hosts with a default veth pair. Each interface is named after the remote host.
    pub fn connect_veth(&self, other: &Host, mtu: usize) {
        let (local, remote) = (self.name, other.name);
        self.run(&format!(
            "ip link add name {remote} up mtu {mtu} type veth peer name {local} mtu {mtu} netns {remote}
             ip -n {remote} link set dev {local} up"
        ));
    }

    /// Bridges the named interfaces, and gives this host's kernel an address on the bridge.
    pub fn create_bridge(&self, interfaces: &[&str], address: &str) {
        self.run(&format!(
            "ip link add name lan up address 02:00:00:00:00:fe type bridge mcast_snooping 0
             for port in {}; do ip link set dev $port master lan; done
             ip address add {address} dev lan",
            interfaces.join(" ")
        ));
    }

    /// Configures an `af_packet` port on a veth to `switch`, which bridges it to a guest's tap.
    pub fn connect_to_guest_switch(&self, switch: &Host, mtu: usize, settings: &str) {
        self.write_config("af_packet", switch.name, settings);
        self.connect_veth(switch, mtu);
        switch.run(&format!(
            "ip tuntap add tap mode tap; ip link set dev tap mtu {mtu} up"
        ));
        switch.create_bridge(&[self.name, "tap"], "192.0.2.3/24");
    }

    /// Writes `rnic.toml`. `extra_toml` continues the `[port]` section, and may add others.
    pub fn write_config(&self, kind: &str, device: &str, extra_toml: &str) {
        let text = format!("[port]\nkind = '{kind}'\ndevice = '{device}'\n{extra_toml}\n");
        fs::write(self.directory().join("rnic.toml"), text).unwrap();
    }

    /// Starts `rnic run` with `rnic.toml`.
    pub fn start_rnic(&self) -> Process {
        self.spawn("exec $RNIC run rnic.toml")
            .wait_for_output("ready")
    }

    /// Runs `rnic load --verify` with `rnic.toml`.
    #[track_caller]
    pub fn run_verified_load(&self, flags: &str) {
        let flags = format!("--json --verify --warmup 0s --timeout 60s {flags}");
        let report: Value =
            serde_json::from_str(&self.run(&format!("$RNIC load rnic.toml {flags}"))).unwrap();
        assert!(report["verified"] == true && report["ops"] != 0, "{report}");
    }

    /// Sums the counters of `rnic stat` under the JSON pointer `path`, over all shards.
    #[track_caller]
    pub fn read_counter(&self, path: &str) -> u64 {
        fn sum_counters(value: &Value) -> u64 {
            match value {
                Value::Object(fields) => fields.values().map(sum_counters).sum(),
                value => value.as_u64().unwrap(),
            }
        }
        let statistics: Value = serde_json::from_str(&self.run("$RNIC stat --json")).unwrap();
        let shards = statistics["shards"].as_array().unwrap().iter();
        shards
            .map(|shard| sum_counters(shard.pointer(path).unwrap()))
            .sum()
    }

    /// Returns the kernel's byte and packet counts of `interface`, for the `direction` `rx` or `tx`.
    pub fn read_interface_counters(&self, interface: &str, direction: &str) -> [u64; 2] {
        ["bytes", "packets"].map(|unit| {
            let path = format!("/sys/class/net/{interface}/statistics/{direction}_{unit}");
            self.run(&format!("cat {path}")).trim().parse().unwrap()
        })
    }

    /// Calls `f` on a thread in this host's network namespace.
    pub fn run_in_namespace<T: Send>(&self, f: impl FnOnce() -> T + Send) -> T {
        let path = format!(
            "/proc/{}/root/run/netns/{}",
            self.topology.namespace_holder.id(),
            self.name
        );
        let namespace = File::open(path).unwrap();
        std::thread::scope(|scope| {
            let thread = scope.spawn(|| {
                let network = Some(LinkNameSpaceType::Network);
                move_into_link_name_space(namespace.as_fd(), network).unwrap();
                f()
            });
            thread.join().unwrap()
        })
    }
}
