//! Checks the directory of a memif socket, and any file that already exists at its path.

use std::os::unix::fs::FileTypeExt;

use rnic_config::{Error, PortConfig, Role};
use rnic_dpdk::MemifSocket;
use rustix::fs::Access;

use super::files::check_access;
use crate::port_params::convert_error;

pub(super) fn check_socket_path(port: &PortConfig) -> Result<(), Error> {
    let path = &port.device;
    let directory = MemifSocket::get_directory(path);
    let socket = check_access(directory, Access::READ_OK | Access::WRITE_OK | Access::EXEC_OK)
        .and_then(|()| MemifSocket::open(path))
        .map_err(|cause| {
            let message = format!(
                "the socket's directory {} cannot be used: {cause}; create it, or choose one that this user can write to",
                directory.display()
            );
            Error::at("port.device", message)
        })?;
    match std::fs::symlink_metadata(path) {
        Err(_) => return Ok(()),
        Ok(file) if file.file_type().is_socket() => {}
        Ok(file) if file.is_symlink() && port.role == Some(Role::Client) => return Ok(()),
        Ok(_) => {
            let message = format!("{path} exists and is not a socket; choose another path");
            return Err(Error::at("port.device", message));
        }
    }
    if let Err(cause) = check_access(path, Access::WRITE_OK) {
        let message = format!(
            "{path} is another user's socket: {cause}; run both ends as one user, or choose another path"
        );
        return Err(Error::at("port.device", message));
    }
    if port.role == Some(Role::Server) {
        socket.check_unused().map_err(convert_error)?;
    }
    Ok(())
}
