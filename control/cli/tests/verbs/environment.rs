//! The environment of a test: a temporary directory and an unprivileged network namespace.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::process::{Process, wait_until};

pub const RNIC: &str = env!("CARGO_BIN_EXE_rnic");

/// Defines each test in both modes: `embedded::NAME` and `attached::NAME`.
macro_rules! test_both_modes {
    ($(fn $name:ident($env:ident) $body:block)*) => {
        $(fn $name($env: &crate::environment::TestEnvironment) $body)*
        test_both_modes!(@ embedded Embedded $($name)*);
        test_both_modes!(@ attached Attached $($name)*);
    };
    (@ $module:ident $mode:ident $($name:ident)*) => {
        mod $module {
            $(#[test] fn $name() {
                super::$name(&crate::environment::TestEnvironment::new(crate::environment::Mode::$mode));
            })*
        }
    };
}

/// Defines a test in all three modes for each case of `programs/PROGRAM.c`. See `run_case`.
macro_rules! test_c_cases {
    ($($program:ident { $($case:ident)* })*) => {$(
        mod $program {
            test_both_modes! {$(
                fn $case(env) {
                    env.run_case("", stringify!($program), stringify!($case));
                }
            )*}
            test_both_modes!(@ attached_over_tcp AttachedOverTcp $($case)*);
        }
    )*};
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// An RNIC in each program, with memif between them.
    Embedded,
    /// One `rnic run`, which all the programs share.
    Attached,
    /// As `Attached`, but its shard carries their connections, as it does remote ones.
    AttachedOverTcp,
}

pub struct TestEnvironment {
    mode: Mode,
    dataplane: Option<Process>,
    namespace_holder: Process,
    directory: TempDir,
}

impl TestEnvironment {
    pub fn new(mode: Mode) -> Self {
        Self::with_config(mode, "")
    }

    /// `settings` is appended to each RNIC's configuration.
    pub fn with_config(mode: Mode, settings: &str) -> Self {
        let faults = if mode == Mode::AttachedOverTcp {
            "[faults]"
        } else {
            ""
        };
        let mut unshare = Command::new("setpriv");
        unshare
            .args(["--pdeathsig", "KILL", "unshare", "--map-root-user", "--net"])
            .args([
                "sh",
                "-ec",
                "ip link set lo up; echo ready; exec sleep 3600",
            ]);
        let mut env = Self {
            mode,
            dataplane: None,
            namespace_holder: Process::spawn("the namespace", &mut unshare)
                .wait_for_output("ready"),
            directory: TempDir::new().unwrap(),
        };
        for (role, host) in [("server", 1), ("client", 2)] {
            let config = format!(
                "[port]\nkind = 'memif'\ndevice = 'link.sock'\nrole = '{role}'\n\
                 address = ['192.0.2.{host}/24', '2001:db8::{host}/64']\n{settings}\n{faults}"
            );
            fs::write(env.get_path(&format!("{role}.toml")), config).unwrap();
        }
        if mode != Mode::Embedded {
            env.dataplane = Some(
                env.start_shell("exec $RNIC run server.toml")
                    .wait_for_output("ready"),
            );
        }
        env
    }

    pub fn get_dataplane_id(&self) -> u32 {
        self.dataplane.as_ref().unwrap().id()
    }

    pub fn get_path(&self, name: &str) -> PathBuf {
        self.directory.path().join(name)
    }

    fn create_nsenter_command(&self) -> Command {
        let mut nsenter = Command::new("nsenter");
        nsenter
            .args(["--target", &self.namespace_holder.id().to_string()])
            .args(["--user", "--net", "--preserve-credentials"])
            .current_dir(&self.directory)
            .env("RNIC_RUNTIME_DIR", self.get_path("run"))
            .env_remove("RNIC_SOCKET")
            .env_remove("RNIC_CONFIG")
            .env_remove("RNIC_LOG");
        nsenter
    }

    /// Starts a script. `$A` and `$A6` are the server's addresses.
    pub fn start_shell(&self, script: &str) -> Process {
        self.start_script(&["--bounding-set", "-all"], script)
    }

    /// As `start_shell`, with all capabilities inside the namespace.
    pub fn start_privileged(&self, script: &str) -> Process {
        self.start_script(&[], script)
    }

    fn start_script(&self, setpriv_options: &[&str], script: &str) -> Process {
        let mut command = self.create_nsenter_command();
        command
            .args(["setpriv", "--pdeathsig", "KILL"])
            .args(setpriv_options)
            .args(["bash", "-ec", script])
            .envs([("RNIC", RNIC), ("A", "192.0.2.1"), ("A6", "2001:db8::1")]);
        Process::spawn(script, &mut command)
    }

    /// Assigns the server's address to `lo` too, for a program whose TCP side channel uses the RDMA
    /// address.
    pub fn share_address_with_kernel(&self) {
        let mut ip = self.create_nsenter_command();
        ip.args(["ip", "address", "add", "192.0.2.1/32", "dev", "lo"]);
        Process::spawn("ip", &mut ip).expect_success();
    }

    /// Returns the command prefix that runs a program on the RNIC of `role`: "server" or "client".
    pub fn get_exec_prefix(&self, role: &str) -> String {
        match self.mode {
            Mode::Embedded => format!("$RNIC exec --config {role}.toml"),
            Mode::Attached | Mode::AttachedOverTcp => "$RNIC exec".to_owned(),
        }
    }

    /// Starts a program on the RNIC that has the address `$A`.
    pub fn start(&self, program: &str) -> Process {
        self.start_shell(&format!(
            "exec {} {program}",
            self.get_exec_prefix("server")
        ))
    }

    /// As `start`, and waits until the program has called `rdma_listen`.
    pub fn start_listener(&self, program: &str) -> Process {
        let exec = self.get_exec_prefix("server");
        let script = format!("RNIC_LOG=warn,rnic_verbs=debug exec {exec} {program}");
        self.start_shell(&script).wait_for_output("listening on")
    }

    /// As `start`, and waits until the program listens on a kernel TCP port.
    pub fn start_tcp_listener(&self, program: &str) -> Process {
        let mut server = self.start(program);
        wait_until("the side channel", || {
            assert!(server.try_wait().is_none(), "the server has ended");
            (!self.start_shell("ss -Htln").expect_success().is_empty()).then_some(())
        });
        server
    }

    /// Runs a program on the client's RNIC, and returns its output once it has succeeded.
    #[track_caller]
    pub fn run_client(&self, program: &str) -> String {
        (self.start_shell(&format!(
            "exec {} {program}",
            self.get_exec_prefix("client")
        )))
        .expect_success()
    }

    /// Runs a server and its client to completion, and returns the client's output.
    #[track_caller]
    pub fn run_pair(&self, server: &str, client: &str) -> String {
        let server = self.start_listener(server);
        let output = self.run_client(client);
        server.expect_success();
        output
    }

    /// As `run_pair`, for a program that exchanges QP attributes over kernel TCP. Its client takes the
    /// server's address as the last argument.
    #[track_caller]
    pub fn run_pair_over_tcp(&self, program: &str) -> String {
        let server = self.start_tcp_listener(program);
        let output = self.run_client(&format!("{program} 127.0.0.1"));
        server.expect_success();
        output
    }

    /// Builds `program` and runs one of its cases, which must succeed and write nothing to standard
    /// output. `prefix` precedes the program on the command line. Returns its standard error.
    #[track_caller]
    pub fn run_case(&self, prefix: &str, program: &str, case: &str) -> String {
        self.compile(program);
        let mut process = self.start(&format!("{prefix} ./{program} {case}"));
        assert!(process.wait().success());
        assert_eq!(process.read_stdout(), "");
        process.read_stderr()
    }

    /// As `compile`, with the command `compiler` and no cache.
    pub fn compile_with(&self, compiler: &str, name: &str) {
        let directory = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs/programs");
        let sources = format!("'{directory}/{name}.c' '{directory}/common.c'");
        let script = format!("{compiler} -D_GNU_SOURCE -o {name} {sources} -libverbs -lrdmacm");
        self.start_shell(&script).expect_success();
    }

    /// Builds `programs/NAME.c` as `./NAME`.
    pub fn compile(&self, name: &str) {
        let source_directory = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/verbs/programs");
        // Each test is a process, so the cache is on disk. Its key is the contents of the sources.
        let mut hasher = DefaultHasher::new();
        for entry in fs::read_dir(&source_directory).unwrap() {
            fs::read(entry.unwrap().path()).unwrap().hash(&mut hasher);
        }
        let program =
            Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("{name}-{:x}", hasher.finish()));
        if !program.exists() {
            let output_directory = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
            let output = output_directory.path().join(name);
            let mut cc = Command::new("cc");
            cc.current_dir(source_directory)
                .args(["-D_GNU_SOURCE", "-O1", "-Wall", "-Werror", "-o"])
                .arg(&output)
                .args([&format!("{name}.c"), "common.c", "-libverbs", "-lrdmacm"]);
            Process::spawn("cc", &mut cc).expect_success();
            fs::rename(output, &program).unwrap();
        }
        // A process from an earlier call may still be executing the destination.
        let mut cp = Command::new("cp");
        cp.arg("--remove-destination").arg(program);
        Process::spawn("cp", cp.arg(self.get_path(name))).expect_success();
    }
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "expected {part:?} in:\n{text}");
}
