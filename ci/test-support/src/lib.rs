//! Prerequisite checks for the tests of every crate.

use std::fs::File;
use std::io::Write;
use std::path::Path;
use std::{env, thread};

/// The directory in which `ci/test` installs conda-forge's newest rdma-core.
pub const CONDA_PREFIX: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../target/tools/rdma-core");

/// Checks, as [`check_prerequisite`] does, that rdma-core is installed in [`CONDA_PREFIX`].
#[must_use]
#[track_caller]
pub fn has_conda_rdma_core() -> bool {
    let is_installed = Path::new(CONDA_PREFIX).join("lib/libibverbs.so").exists();
    let prerequisite = "conda-forge's rdma-core, which ./ci/test installs with micromamba";
    check_prerequisite(is_installed, prerequisite)
}

/// Returns `is_met`. A test returns early on `false`, and is then reported as skipped on standard
/// error and in the file that `RNIC_SKIP_LOG` names, which `ci/test` prints.
///
/// # Panics
///
/// If `is_met` is false and the environment variable `CI` is set: CI runs every test.
#[must_use]
#[track_caller]
pub fn check_prerequisite(is_met: bool, prerequisite: &str) -> bool {
    if is_met {
        return true;
    }
    assert!(
        !is_ci(env::var("CI").ok().as_deref()),
        "this test requires {prerequisite}, and cannot be skipped while CI is set"
    );
    let thread = thread::current();
    let test_name = thread.name().unwrap_or("a test");
    let message = format!("skipped: {test_name} requires {prerequisite}\n");
    // Unlike `eprint!`, this is not captured by `cargo test`.
    std::io::stderr().write_all(message.as_bytes()).unwrap();
    if let Some(path) = env::var_os("RNIC_SKIP_LOG") {
        let mut log = File::options().append(true).open(path).unwrap();
        log.write_all(message.as_bytes()).unwrap();
    }
    false
}

fn is_ci(value: Option<&str>) -> bool {
    !matches!(value, None | Some("" | "0" | "false"))
}
