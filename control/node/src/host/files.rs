//! File system queries that several host checks share.

use std::path::Path;
use std::{fs, io};

use rustix::fs::{Access, AtFlags, CWD, accessat};

/// Returns the trimmed contents of a sysfs or procfs file.
pub(super) fn read_attribute(path: impl AsRef<Path>) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned())
}

/// Checks that the effective user has `access` to `path`.
pub(super) fn check_access(path: impl AsRef<Path>, access: Access) -> io::Result<()> {
    Ok(accessat(CWD, path.as_ref(), access, AtFlags::EACCESS)?)
}
