//! A child process whose stdout and stderr are captured, and printed if the test fails.

#![allow(dead_code, reason = "each test binary uses a subset")]

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::thread::{panicking, sleep};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use tempfile::NamedTempFile;

/// The timeout of each wait. It is longer for the interop tests, whose VM guest is slow on a
/// loaded host.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(match env!("CARGO_CRATE_NAME").as_bytes() {
    b"interop" => 60,
    _ => 40,
});

/// Calls `poll` until it returns a value. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            Instant::now() < deadline,
            "timed out after {TEST_TIMEOUT:?} waiting for {description}"
        );
        sleep(Duration::from_millis(5));
    }
}

/// A child in its own process group. Dropping it kills the group if the child is still running.
pub struct Process {
    name: String,
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Process {
    pub fn spawn(name: &str, command: &mut Command) -> Self {
        let [stdout, stderr] = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let child = command
            .process_group(0)
            .stdin(Stdio::null())
            .stdout(stdout.reopen().unwrap())
            .stderr(stderr.reopen().unwrap())
            .spawn()
            .unwrap_or_else(|error| panic!("{name}: {error}"));
        Self {
            name: name.to_owned(),
            child,
            stdout,
            stderr,
        }
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    pub fn send_signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// Waits until stdout or stderr contains `text`.
    #[track_caller]
    pub fn wait_for_output(mut self, text: &str) -> Self {
        wait_until(&format!("`{}` to print {text:?}", self.name), || {
            let has_exited = self.try_wait().is_some();
            let found = self.read_stdout().contains(text) || self.read_stderr().contains(text);
            assert!(
                found || !has_exited,
                "`{}` exited without printing {text:?}",
                self.name
            );
            found.then_some(())
        });
        self
    }

    /// Waits for the process to exit.
    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        wait_until(&format!("`{}` to exit", self.name), || self.try_wait())
    }

    /// Waits for exit status 0, and returns stdout.
    #[track_caller]
    pub fn expect_success(mut self) -> String {
        let status = self.wait();
        assert!(status.success(), "`{}` failed with {status}", self.name);
        self.read_stdout()
    }

    /// Waits for exit status 1 or 2 (not a signal or a panic), with `text` in stderr.
    #[track_caller]
    pub fn expect_failure(mut self, text: &str) {
        let status = self.wait();
        let is_error_exit = matches!(status.code(), Some(1 | 2));
        assert!(
            is_error_exit,
            "`{}`: expected exit status 1 or 2, got {status}",
            self.name
        );
        assert!(
            self.read_stderr().contains(text),
            "expected {text:?} in stderr"
        );
    }

    pub fn read_stdout(&self) -> String {
        read_lossy(&self.stdout)
    }

    pub fn read_stderr(&self) -> String {
        read_lossy(&self.stderr)
    }

    /// Returns the exit status, or `None` while the process is running.
    pub fn try_wait(&mut self) -> Option<ExitStatus> {
        self.child.try_wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        if self.try_wait().is_none() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
        if panicking() {
            eprintln!(
                "---- {}\n{}{}",
                self.name,
                self.read_stdout(),
                self.read_stderr()
            );
        }
    }
}

fn read_lossy(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file).unwrap()).into_owned()
}
