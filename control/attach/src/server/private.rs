//! The private dataplane, which `executable exec` starts if the user has no running RNIC.

use std::io;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use rnic_config::Config;
use rnic_node::Node;
use rustix::io::{FdFlags, fcntl_setfd};

use super::listener::Listener;
use super::{Server, limits};
use crate::error::{Error, IoContext};
use crate::message::{self, Purpose};
use crate::{find_running_socket, paths};

/// How long it keeps running without clients, so that a script's next program can reuse it.
const IDLE_TIMEOUT: Duration = Duration::from_secs(1);

/// Ensures that an RNIC is running. If none is, starts `executable run --private`.
///
/// The returned descriptor is inherited across `exec`. A private dataplane runs while it is open.
pub fn ensure_dataplane(executable: &Path) -> Result<OwnedFd, Error> {
    // Retry, because a dataplane that was found may be exiting.
    for _ in 0..5 {
        match find_running_socket()
            .and_then(|path| message::perform_handshake(&path, Purpose::Hold, &[]))
        {
            Ok((stream, _)) => {
                fcntl_setfd(&stream, FdFlags::empty())
                    .context("clear FD_CLOEXEC on the socket of", executable)?;
                return Ok(stream.into());
            }
            Err(Error::NotRunning(_)) => start_dataplane(executable)?,
            Err(other) => return Err(other),
        }
    }
    Err(Error::Private(
        "it exited immediately after each of 5 starts".into(),
    ))
}

/// Returns when the dataplane has closed its standard streams, or has failed.
fn start_dataplane(executable: &Path) -> Result<(), Error> {
    let mut command = Command::new(executable);
    command
        .args(["run", "--private"])
        .env_remove("LD_PRELOAD")
        .stdin(Stdio::null());
    let output = command.output().context("run", executable)?;
    match String::from_utf8_lossy(&output.stderr).trim() {
        "" => Ok(()),
        message => Err(Error::Private(message.into())),
    }
}

/// Daemonizes, and serves until the last client has disconnected.
///
/// # Safety
///
/// The process must be single-threaded, because it forks. It must own no descriptor above 2,
/// because those are closed.
pub unsafe fn run_private() -> rnic_protocol::Result<()> {
    // SAFETY: the caller owns no descriptor above 2. An inherited pipe must be closed, or its
    // reader would never see EOF.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
    // The program that `executable exec` becomes must not find a child that it did not start.
    nix::unistd::daemon(false, true).map_err(io::Error::from)?;
    // Later programs must not be subject to the first program's limits.
    limits::reset_inherited_limits();
    let Some(socket) = Listener::bind(&paths::get_user_socket()?, None)? else {
        return Ok(());
    };
    let node = Node::open(&Config::default())?;
    let _running = node.run(Vec::new())?;
    let server = Server::start(&node, socket, true)?;
    let null = std::fs::File::options().write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdout(&null)
        .and(rustix::stdio::dup2_stderr(&null))
        .map_err(io::Error::from)?;
    server.wait_until_unused(IDLE_TIMEOUT);
    drop(server);
    // The sockets of programs that have exited may still have completed work to deliver.
    node.drain(node.config().rdma.message_timeout);
    Ok(())
}
