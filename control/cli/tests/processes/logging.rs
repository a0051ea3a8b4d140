//! A blocked standard error never stalls the dataplane, and the log is flushed at exit.

use std::fs::{File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::os::unix::net::UnixStream;

use rustix::fs::{CWD, Mode, OFlags, mkfifoat};
use rustix::process::Signal;

use crate::environment::TestEnvironment;
use crate::process::{Process, wait_until};

/// More lines than the log's queue holds.
const OVERFLOW_LINE_COUNT: usize = 1500;

/// Starts `rnic run` with a full pipe as its standard error. Also returns the pipe's other end.
fn start_server_with_full_stderr(env: &TestEnvironment) -> (Process, File) {
    let path = env.path("stderr.fifo");
    mkfifoat(CWD, &path, Mode::RUSR | Mode::WUSR).unwrap();
    let mut pipe = (File::options().read(true).write(true))
        .custom_flags(OFlags::NONBLOCK.bits() as i32)
        .open(path)
        .unwrap();
    pipe.set_permissions(Permissions::from_mode(0o666)).unwrap();
    let error = pipe.write_all(&vec![b'\n'; 2 << 20]).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::WouldBlock);
    let script = "RNIC_LOG=debug RNIC_SOCKET=rnic.sock exec ./rnic run server.toml 2>stderr.fifo";
    let server = Process::spawn("run", env.create_command("sh").args(["-c", script]));
    (server.wait_for_output("ready"), pipe)
}

#[test]
fn traffic_continues_while_stderr_is_a_full_pipe() {
    let env = TestEnvironment::with_settings("dpdk_log = true", "");
    let (_server, mut pipe) = start_server_with_full_stderr(&env);

    // The control plane logs the refused connection.
    let script = "RNIC_SOCKET=rnic.sock exec ./rnic load --to 127.0.0.1:9 --count 1";
    Process::spawn("load", env.create_command("sh").args(["-c", script])).expect_failure("refused");
    // The attach server logs each oversized message before it closes the socket.
    for _ in 0..OVERFLOW_LINE_COUNT {
        let mut stream = UnixStream::connect(env.path("rnic.sock")).unwrap();
        stream.write_all(&u32::MAX.to_le_bytes()).unwrap();
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
    env.run_verified_load("--count 100");

    let mut log = Vec::new();
    for expected in ["dpdk: EAL", "127.0.0.1:9", "rnic: dropped "] {
        wait_until(expected, || {
            let error = pipe.read_to_end(&mut log).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
            String::from_utf8_lossy(&log).find(expected)
        });
    }
}

#[test]
fn dataplane_exits_while_stderr_is_a_full_pipe() {
    let env = TestEnvironment::new();
    let (server, _pipe) = start_server_with_full_stderr(&env);
    server.send_signal(Signal::TERM);
    server.expect_success();
}

#[test]
fn queued_lines_are_written_at_exit() {
    let env = TestEnvironment::new();
    let mut server = env.start_server();
    server.send_signal(Signal::TERM);
    assert!(server.wait().success());
    assert!(server.read_stderr().contains("closing connections"));
}
