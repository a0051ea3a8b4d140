//! Finding a running RNIC.

use std::path::{Path, PathBuf};

use nix::sys::socket::{getsockopt, sockopt::PeerCredentials};

use crate::{Error, paths, socket};

/// Returns the socket of this user's running RNIC, or else that of the system-wide one.
pub fn find_running_socket() -> Result<PathBuf, Error> {
    for path in paths::list_candidate_sockets()? {
        match socket::connect(&path) {
            Ok(_) => return Ok(path),
            // For a user outside `attach.group`, the system-wide RNIC counts as absent.
            Err(_) if path == Path::new(paths::SYSTEM_SOCKET) => {}
            Err(Error::NotRunning(_)) => {}
            Err(other) => return Err(other),
        }
    }
    Err(Error::NotRunning(paths::get_user_socket()?))
}

/// Returns the socket of the RNIC in process `pid`. Without `pid`, returns [`find_running_socket`],
/// or else the socket of this user's only RNIC.
pub fn find_socket_to_inspect(pid: Option<u32>) -> Result<PathBuf, Error> {
    let running = find_running_socket();
    if pid.is_none() && running.is_ok() {
        return running;
    }
    let others = paths::list_process_sockets()?
        .into_iter()
        .map(|(_, path)| path);
    let with_pid = |path: PathBuf| {
        let peer = getsockopt(&socket::connect(&path).ok()?, PeerCredentials).ok()?;
        Some((peer.pid() as u32, path))
    };
    let mut live: Vec<_> = running
        .iter()
        .cloned()
        .chain(others)
        .filter_map(with_pid)
        .collect();
    match (pid, live.len()) {
        (Some(pid), _) => live
            .into_iter()
            .find(|it| it.0 == pid)
            .map(|it| it.1)
            .ok_or(Error::NotInProcess(pid)),
        (None, 0) => running,
        (None, 1) => Ok(live.remove(0).1),
        (None, _) => Err(Error::Ambiguous(live.into_iter().map(|it| it.0).collect())),
    }
}
