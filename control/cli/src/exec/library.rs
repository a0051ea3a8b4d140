//! Locates `librnic_verbs.so`: the packaged file, or else the copy embedded in this binary.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::ensure;
use rustix::fs::{StatVfsMountFlags, statvfs};

use super::runtime_file;

/// Relative to the directory of the binary.
const PACKAGED_PATH: &str = "../lib/rnic/librnic_verbs.so";
/// The length of the library's prefix that contains its build ID.
const HEADER_LEN: usize = 4096;

pub fn find_library(executable: &Path) -> anyhow::Result<PathBuf> {
    (executable.with_file_name(PACKAGED_PATH).canonicalize().ok())
        .filter(|path| can_be_preloaded(path))
        .map_or_else(extract_library, Ok)
}

/// `LD_PRELOAD` is split at these characters, and has no quoting.
fn can_be_preloaded(path: &Path) -> bool {
    !(path.as_os_str().as_bytes().iter()).any(|byte| b" :".contains(byte))
}

/// Returns the copy that `build.rs` embedded.
fn get_embedded_library() -> &'static [u8] {
    unsafe extern "C" {
        static rnic_verbs_start: [u8; 0];
        static rnic_verbs_end: [u8; 0];
    }
    let (start, end) = (&raw const rnic_verbs_start, &raw const rnic_verbs_end);
    // SAFETY: `build.rs` defines the two symbols around the library's bytes, in a read-only section.
    unsafe { std::slice::from_raw_parts(start.cast(), end.addr() - start.addr()) }
}

/// Writes the embedded copy to the runtime directory. Each build gets its own file.
fn extract_library() -> anyhow::Result<PathBuf> {
    let directory = rnic_attach::ensure_runtime_directory()?;
    ensure!(
        can_be_preloaded(&directory)
            && !statvfs(&directory)?
                .f_flag
                .contains(StatVfsMountFlags::NOEXEC),
        "a library cannot be preloaded from {directory:?}, which is mounted noexec or has a space or \
         a colon in its name; set RNIC_RUNTIME_DIR to another directory"
    );
    let library = get_embedded_library();
    runtime_file::ensure_file(("librnic_verbs", "so"), &library[..HEADER_LEN], library)
}
