//! The copy of the device files in the runtime directory. A user's programs share it if they use the
//! same RNIC, and each brings the files up to date that it is about to read.

use std::fs::{self, Permissions};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::time::Duration;
use std::{env, iter};

use rnic_api::Config;
use rnic_attach::HostNetworkRequest;
use tempfile::NamedTempFile;

use super::contents::{self, Contents, DeviceFile};
use crate::call::{Error, Result};
use crate::process::Process;
use crate::{device, gid};

/// Stands for each device node. Programs test that the node exists, and make their calls to this library.
const CHARACTER_DEVICE: &str = "/dev/null";

const TREE_PREFIX: &str = "device-";
/// Creating a tree removes the older ones. A program that still uses one recreates it.
const MAX_TREE_AGE: Duration = Duration::from_hours(24);

/// Returns the path that has the contents of `path`, which is a normalized device path.
pub fn prepare_path(path: &Path) -> Result<PathBuf> {
    // Opening an embedded RNIC would take the port from the program that a script is about to start.
    let config_file = env::var_os("RNIC_CONFIG").filter(|_| Process::get_if_open().is_none());
    let load_config =
        |file| Config::load_with_request(file, HostNetworkRequest::from_environment()?);
    let config = config_file.map(load_config).transpose();
    let networks = match config.map_err(Error::invalid)? {
        Some(config) if !config.has_socket_port() => {
            config.port.map_or_else(Vec::new, |port| port.address)
        }
        _ => Process::get()?.rnic.device().addresses.clone(),
    };
    let mut files = contents::list_files(&gid::list_addresses(&networks));
    let names: Vec<_> = files.iter().map(|file| file.path.clone()).collect();
    files.retain(|file| file.path.starts_with(path));
    let process = match &files[..] {
        [file] if file.path == path => match file.contents {
            Contents::Node => return Ok(CHARACTER_DEVICE.into()),
            Contents::Live(_) => Some(Process::get()?),
            Contents::Text(_) | Contents::Directory => None,
        },
        _ => Process::get_if_open(),
    };
    let root = get_root(&names, process.is_some())?;
    update_files(&root, &files, process).map_err(|error| {
        let errno = error.raw_os_error().unwrap_or(libc::EIO);
        Error::new(errno, format_args!("cannot update {root:?}: {error}"))
    })?;
    Ok(join_absolute(&root, path))
}

fn join_absolute(root: &Path, path: &Path) -> PathBuf {
    iter::once(root.as_os_str())
        .chain(path.iter().skip(1))
        .collect()
}

/// Returns a directory whose name depends on what selects the RNIC, and on the names of its files.
fn get_root(names: &[PathBuf], is_running: bool) -> Result<PathBuf> {
    let directory =
        rnic_attach::ensure_runtime_directory().map_err(|error| Error::new(libc::EACCES, error))?;
    let namespace = fs::metadata("/proc/thread-self/ns/net").map_or(0, |metadata| metadata.ino());
    let variables = [
        "RNIC_CONFIG",
        "RNIC_SOCKET",
        HostNetworkRequest::NETWORK_VARIABLE,
    ]
    .map(env::var_os);
    let mut hasher = DefaultHasher::new();
    (namespace, variables, device::is_roce(), names, is_running).hash(&mut hasher);
    let root = directory.join(format!("{TREE_PREFIX}{:016x}", hasher.finish()));
    if !root.exists() {
        remove_old_trees(&directory);
    }
    Ok(root)
}

fn remove_old_trees(directory: &Path) {
    for entry in fs::read_dir(directory).into_iter().flatten().flatten() {
        let get_age = || entry.metadata().ok()?.modified().ok()?.elapsed().ok();
        let name = entry.file_name();
        let hash = name
            .to_str()
            .and_then(|name| name.strip_prefix(TREE_PREFIX));
        let is_tree =
            hash.is_some_and(|hash| hash.len() == 16 && u64::from_str_radix(hash, 16).is_ok());
        if is_tree && get_age().is_some_and(|age| age > MAX_TREE_AGE) {
            // Another program may be removing it too.
            let _ = fs::remove_dir_all(entry.path());
        }
    }
}

/// Without `process`, the files that need the RNIC are omitted. It takes no lock, which a stopped
/// program could hold.
fn update_files(root: &Path, files: &[DeviceFile], process: Option<&Process>) -> io::Result<()> {
    let state = process.map(contents::LiveState::new);
    files.iter().try_for_each(|file| {
        let path = join_absolute(root, &file.path);
        fs::create_dir_all(path.parent().unwrap_or(root))?;
        match &file.contents {
            Contents::Directory => fs::create_dir_all(path),
            Contents::Node => match symlink(CHARACTER_DEVICE, path) {
                Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
                result => result,
            },
            Contents::Text(text) => write_line(root, &path, text),
            Contents::Live(format) => (state.as_ref().and_then(format))
                .map_or(Ok(()), |text| write_line(root, &path, &text)),
        }
    })
}

/// Replaces the file atomically, if its contents differ.
fn write_line(root: &Path, path: &Path, text: &str) -> io::Result<()> {
    let line = format!("{text}\n");
    if fs::read(path).is_ok_and(|current| current == line.as_bytes()) {
        return Ok(());
    }
    let mut file = NamedTempFile::new_in(root)?;
    file.write_all(line.as_bytes())?;
    file.as_file()
        .set_permissions(Permissions::from_mode(0o444))?;
    file.persist(path)?;
    Ok(())
}
