//! The default socket paths.

use std::fs::{self, DirBuilder};
use std::io::ErrorKind;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{self, Path, PathBuf};
use std::{env, iter};

use rustix::process::geteuid;

use crate::error::{Error, IoContext};

/// The socket of the system-wide dataplane.
pub const SYSTEM_SOCKET: &str = "/run/rnic/rnic.sock";

const SOCKET_VARIABLE: &str = "RNIC_SOCKET";
const DIRECTORY_VARIABLE: &str = "RNIC_RUNTIME_DIR";

fn get_path_variable(name: &str) -> Option<PathBuf> {
    path::absolute(env::var_os(name)?).ok()
}

/// Returns this user's socket directory, creating it if needed. No other user can write to it.
///
/// It is `$RNIC_RUNTIME_DIR`, else `$XDG_RUNTIME_DIR/rnic`, else `/tmp/rnic-UID`.
pub fn ensure_runtime_directory() -> Result<PathBuf, Error> {
    let user = geteuid().as_raw();
    // `su` and `sudo -E` leave another user's directory in `XDG_RUNTIME_DIR`.
    let is_owned =
        |directory: &PathBuf| fs::metadata(directory).is_ok_and(|metadata| metadata.uid() == user);
    let directory = get_path_variable(DIRECTORY_VARIABLE)
        .or_else(|| {
            Some(
                get_path_variable("XDG_RUNTIME_DIR")
                    .filter(is_owned)?
                    .join("rnic"),
            )
        })
        .unwrap_or_else(|| format!("/tmp/rnic-{user}").into());
    create_private_directory(&directory)?;
    Ok(directory)
}

fn create_private_directory(directory: &Path) -> Result<(), Error> {
    match DirBuilder::new()
        .recursive(true)
        .mode(0o700)
        .create(directory)
    {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => {}
        result => result.context("create the directory", directory)?,
    }
    let name = fs::symlink_metadata(directory).context("stat", directory)?;
    let metadata = fs::metadata(directory).context("stat", directory)?;
    let reason = if [name.uid(), metadata.uid()] != [geteuid().as_raw(); 2] {
        "it belongs to another user; set RNIC_RUNTIME_DIR to a directory that you own"
    } else if !metadata.is_dir() {
        "it is not a directory"
    } else if metadata.mode() & 0o022 != 0 {
        "other users can write to it; run `chmod go-w` on it"
    } else {
        return Ok(());
    };
    Err(Error::Unsafe {
        path: directory.to_owned(),
        reason,
    })
}

/// Returns this user's socket path: `$RNIC_SOCKET`, else a file in the runtime directory.
///
/// Each network namespace has its own addresses, and therefore its own socket.
pub fn get_user_socket() -> Result<PathBuf, Error> {
    if let Some(socket) = get_path_variable(SOCKET_VARIABLE) {
        return Ok(socket);
    }
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |metadata| metadata.ino());
    Ok(ensure_runtime_directory()?.join(format!("net-{namespace}.sock")))
}

/// Returns the sockets that a client tries, in order. Setting `RNIC_SOCKET` or `RNIC_RUNTIME_DIR`
/// excludes [`SYSTEM_SOCKET`].
pub(crate) fn list_candidate_sockets() -> Result<Vec<PathBuf>, Error> {
    let override_path =
        get_path_variable(SOCKET_VARIABLE).or_else(|| get_path_variable(DIRECTORY_VARIABLE));
    let system = override_path.is_none().then(|| SYSTEM_SOCKET.into());
    Ok(iter::once(get_user_socket()?).chain(system).collect())
}

/// Returns the socket paths that the RNICs of process `pid` may bind, in order.
#[cfg(feature = "server")]
pub(crate) fn list_socket_names(pid: u32) -> Result<impl Iterator<Item = PathBuf>, Error> {
    let directory = ensure_runtime_directory()?;
    Ok((1..=64).map(move |index| match index {
        1 => directory.join(format!("pid-{pid}.sock")),
        _ => directory.join(format!("pid-{pid}-{index}.sock")),
    }))
}

/// Returns the per-process sockets in the runtime directory, each with its PID.
pub(crate) fn list_process_sockets() -> Result<Vec<(u32, PathBuf)>, Error> {
    let directory = ensure_runtime_directory()?;
    let parse_entry = |entry: fs::DirEntry| {
        let name = entry.file_name().into_string().ok()?;
        let numbers = name.strip_prefix("pid-")?.strip_suffix(".sock")?;
        Some((numbers.split('-').next()?.parse().ok()?, entry.path()))
    };
    let entries = fs::read_dir(&directory).context("list", &directory)?;
    let mut sockets: Vec<_> = entries.flatten().filter_map(parse_entry).collect();
    sockets.sort_by_key(|(pid, path)| (*pid, path.as_os_str().len()));
    Ok(sockets)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::PermissionsExt;

    use super::*;

    #[test]
    fn new_directory_has_mode_0700() {
        let parent = tempfile::tempdir().unwrap();
        let directory = parent.path().join("a/b");
        create_private_directory(&directory).unwrap();
        assert_eq!(fs::metadata(directory).unwrap().mode() & 0o777, 0o700);
    }

    #[test]
    fn world_writable_directory_is_rejected() {
        let directory = tempfile::tempdir().unwrap();
        fs::set_permissions(&directory, PermissionsExt::from_mode(0o777)).unwrap();
        let error = create_private_directory(directory.path())
            .unwrap_err()
            .to_string();
        assert!(error.contains("other users can write"), "{error}");
    }
}
