//! How `librnic_verbs.so` gets into the `rnic` binary. Both packages' build scripts include this.
//!
//! `cargo install` installs no libraries, so the binary embeds this one. Stable Cargo does not give a
//! dependent the path of a `cdylib` (artifact dependencies need `-Z bindeps`), and a nested
//! `cargo build` would compile every dependency twice. So this package's link step copies the library
//! to a directory that both build scripts can compute, and the binary's link step includes that copy.
//! Cargo links a binary after its dependencies, and again when one changes. A missing copy fails the link.

use std::path::PathBuf;

/// The file name of the copy. It is unusual because `.incbin` searches the working directory first.
pub const FILE_NAME: &str = "librnic_verbs.embedded";

/// Returns the directory of the copy: the profile's `build` directory.
///
/// The result has the form `$OUT_DIR/../..`, and must not be canonicalized. Cargo caches a build
/// script's output, and rewrites only the `OUT_DIR` prefix in it when the target directory is moved
/// or copied. Any other absolute path would still refer to the old directory and its stale library.
pub fn get_directory() -> PathBuf {
    let mut directory = PathBuf::from(std::env::var_os("OUT_DIR").expect("cargo sets OUT_DIR"));
    let depth = (directory.ancestors())
        .position(|ancestor| ancestor.ends_with("build"))
        .expect("OUT_DIR is inside the profile's build directory");
    directory.extend(std::iter::repeat_n("..", depth));
    directory
}
