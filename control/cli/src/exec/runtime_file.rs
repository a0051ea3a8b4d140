//! Files in the runtime directory, which only this user can write to.

use std::fs;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::Write;
use std::path::PathBuf;

use anyhow::{Context, Result};
use tempfile::NamedTempFile;

/// Returns a file with `contents`, and writes it if it is missing. Its name contains a hash of `key`,
/// which must identify the contents.
pub fn ensure_file(
    (stem, extension): (&str, &str),
    key: &[u8],
    contents: &[u8],
) -> Result<PathBuf> {
    let directory = rnic_attach::ensure_runtime_directory()?;
    let mut hasher = DefaultHasher::new();
    key.hash(&mut hasher);
    let path = directory.join(format!("{stem}-{:016x}.{extension}", hasher.finish()));
    if !fs::exists(&path)? {
        let write = || -> std::io::Result<_> {
            let mut file = NamedTempFile::new_in(&directory)?;
            file.write_all(contents)?;
            Ok(file.persist(&path)?)
        };
        write().with_context(|| format!("cannot write {path:?}"))?;
    }
    Ok(path)
}
