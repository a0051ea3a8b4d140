//! The device's files in `/sys/class` and `/dev/infiniband`, which hide the host's RDMA devices.
//!
//! [`hooks`] intercepts libc's calls that take a path, and redirects those paths to a [`tree`] in the
//! runtime directory, which has the [`contents`] that Linux's would.

mod contents;
mod hooks;
mod tree;

use std::path::{Component, Path, PathBuf};

const ROOTS: [&str; 4] = [
    "/dev/infiniband",
    "/sys/class/infiniband",
    "/sys/class/infiniband_mad",
    "/sys/class/infiniband_verbs",
];

fn is_device_path(path: &Path) -> bool {
    ROOTS.iter().any(|root| path.starts_with(root))
}

/// Returns `path` without `.` and `..`, if it starts in one of [`ROOTS`]. The result may be outside them.
fn normalize_path(path: &Path) -> Option<PathBuf> {
    if !is_device_path(path) {
        return None;
    }
    let mut normalized = PathBuf::new();
    for component in path.components() {
        match component {
            Component::ParentDir => drop(normalized.pop()),
            _ => normalized.push(component),
        }
    }
    Some(normalized)
}
