//! A temporary directory with the configurations of both ends of a memif link, and helpers that run
//! commands in it.

use std::fs;
use std::os::unix::fs::chown;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::process::Process;

/// The address of the target that [`TestEnvironment::start_server`] starts.
pub const TARGET_ADDRESS: &str = "192.0.2.1:7471";
const NOBODY_UID: u32 = 65534;

pub struct TestEnvironment {
    directory: TempDir,
    /// The UID and GID for child processes, if the tests run as root.
    user: Option<u32>,
}

impl TestEnvironment {
    pub fn new() -> Self {
        Self::with_settings("", "")
    }

    /// Appends `common_settings` to the `[port]` section of both ends, and `target_settings` to the
    /// server's `[target]` section.
    pub fn with_settings(common_settings: &str, target_settings: &str) -> Self {
        let env = Self {
            directory: TempDir::new().unwrap(),
            user: rustix::process::geteuid().is_root().then_some(NOBODY_UID),
        };
        chown(env.directory.path(), env.user, env.user).unwrap();
        // That user may have no access to the build directory.
        let (built_binary, binary) = (env!("CARGO_BIN_EXE_rnic"), env.path("rnic"));
        if fs::hard_link(built_binary, &binary).is_err() {
            // Copy in a child process. Another test's child could inherit a descriptor that this
            // process had open for writing, and `exec` would then fail with ETXTBSY.
            Process::spawn("cp", Command::new("cp").arg(built_binary).arg(binary)).expect_success();
        }
        env.write_config(
            "server",
            1,
            &format!("{common_settings}\n[target]\n{target_settings}"),
        );
        env.write_config("client", 2, common_settings);
        env
    }

    /// Writes `ROLE.toml`, with `host` as the last part of each IP address.
    pub fn write_config(&self, role: &str, host: u8, extra_settings: &str) {
        let text = format!(
            "[port]\nkind = 'memif'\ndevice = 'link.sock'\nrole = '{role}'\n\
             address = ['192.0.2.{host}/24', '2001:db8::{host}/64']\n{extra_settings}\n"
        );
        self.write_file(&format!("{role}.toml"), &text);
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    pub fn write_file(&self, name: &str, text: &str) {
        fs::write(self.path(name), text).unwrap();
    }

    pub fn read_file(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Creates a command that runs in the directory, with its own `RNIC_RUNTIME_DIR`.
    pub fn create_command(&self, program: &str) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(self.directory.path())
            .env_clear()
            .env("PATH", "/usr/bin:/bin")
            .env("TMPDIR", self.directory.path())
            .env("RNIC_RUNTIME_DIR", self.path("run"));
        if let Some(user) = self.user {
            command.uid(user).gid(user);
        }
        command
    }

    pub fn spawn_rnic(&self, arguments: &str) -> Process {
        let mut command = self.create_command("./rnic");
        Process::spawn(arguments, command.args(arguments.split_whitespace()))
    }

    /// Starts `rnic run` with the server's configuration, and waits until it is ready.
    #[track_caller]
    pub fn start_server(&self) -> Process {
        self.spawn_rnic("run server.toml").wait_for_output("ready")
    }

    /// Starts `rnic load` with the client's configuration.
    pub fn start_load(&self, flags: &str) -> Process {
        self.spawn_rnic(&format!("load client.toml --to {TARGET_ADDRESS} {flags}"))
    }

    /// Starts one minute of Writes, and returns after the first report.
    #[track_caller]
    pub fn start_write_load(&self, flags: &str) -> Process {
        let sizes = format!("--size {}", ["64KiB"; 1200].join(","));
        let load = "--json --op write --depth 8 --warmup 0 --duration 50ms";
        self.start_load(&format!("{load} {sizes} {flags}"))
            .wait_for_output("ops")
    }

    /// Runs a load with `--verify` to completion, and returns its report.
    #[track_caller]
    pub fn run_verified_load(&self, flags: &str) -> Value {
        expect_verified(self.start_load(&format!("{VERIFY_FLAGS} {flags}")))
    }
}

/// The flags of a load whose report [`expect_verified`] can check.
pub const VERIFY_FLAGS: &str = "--json --verify --warmup 0 --timeout 60s";

/// Waits for `load` to succeed, asserts that it verified at least one operation, and returns its
/// report.
#[track_caller]
pub fn expect_verified(load: Process) -> Value {
    let report: Value = serde_json::from_str(&load.expect_success()).unwrap();
    assert!(report["verified"] == true && report["ops"] != 0, "{report}");
    report
}

/// Reads a field such as `VmRSS` from `/proc/PID/status`, in KiB.
pub fn read_memory_kib(process: &Process, name: &str) -> u64 {
    let status = fs::read_to_string(format!("/proc/{}/status", process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with(name)).unwrap();
    line.split_whitespace().nth(1).unwrap().parse().unwrap()
}

pub fn count_open_fds(process: &Process) -> usize {
    let directory = format!("/proc/{}/fd", process.id());
    fs::read_dir(directory).unwrap().count()
}
