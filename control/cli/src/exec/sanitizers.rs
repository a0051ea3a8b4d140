//! The environment under which a program that was built with a sanitizer, or is under valgrind, runs with the verbs library.

use std::ffi::{OsStr, OsString};
use std::path::PathBuf;
use std::{env, fs};

use anyhow::Result;

use super::runtime_file;

/// For the library's accesses that it does not hide from ThreadSanitizer itself.
const TSAN_SUPPRESSIONS: &str = "race:librnic_verbs\n";

/// rustix leaves this argument's register unset, because the kernel ignores it without a signal mask.
const VALGRIND_SUPPRESSIONS: &str =
    "{\nrnic\nMemcheck:Param\nepoll_pwait(sigsetsize)\nobj:*librnic_verbs*\n}\n";

/// Returns the options of AddressSanitizer, ThreadSanitizer and valgrind, which include the user's own.
pub fn list_variables() -> Vec<(&'static str, OsString)> {
    // gcc's runtime would refuse to follow a preloaded library. Ours calls the runtime's interceptors.
    let asan_options = append_option("ASAN_OPTIONS", "verify_asan_link_order=0".as_ref());
    // A program without a sanitizer must also run if the runtime directory is read-only.
    let tsan_options = write_tsan_suppressions().map(|path| {
        let option = ["suppressions='".as_ref(), path.as_os_str(), "'".as_ref()];
        append_option("TSAN_OPTIONS", &OsString::from_iter(option))
    });
    let variables = [asan_options].into_iter().chain(tsan_options);
    variables.chain(build_valgrind_options()).collect()
}

fn build_valgrind_options() -> Option<(&'static str, OsString)> {
    let contents = VALGRIND_SUPPRESSIONS.as_bytes();
    let path = runtime_file::ensure_file(("valgrind", "supp"), contents, contents).ok()?;
    // valgrind splits the variable at white space, and has no quoting.
    let path = (path.to_str()).filter(|path| !path.contains(char::is_whitespace))?;
    let mut options = env::var_os("VALGRIND_OPTS").unwrap_or_default();
    options.push(format!(" --suppressions={path}"));
    Some(("VALGRIND_OPTS", options))
}

fn append_option(name: &'static str, option: &OsStr) -> (&'static str, OsString) {
    let mut options = env::var_os(name).unwrap_or_default();
    if !options.is_empty() {
        options.push(":");
    }
    options.push(option);
    (name, options)
}

/// Returns the value of the last option `suppressions`.
fn find_suppressions_path(options: &str) -> Option<&str> {
    let (_, value) = options
        .rsplit_once("suppressions=")
        .filter(|(before, _)| before.is_empty() || before.ends_with([':', ',', ' ', '\t', '\n']))?;
    match value.strip_prefix(['\'', '"']) {
        Some(quoted) => quoted.split(&value[..1]).next(),
        None => value.split([':', ',', ' ', '\t', '\n']).next(),
    }
}

/// ThreadSanitizer reads only one file, so this one also has the contents of the user's.
fn write_tsan_suppressions() -> Result<PathBuf> {
    let options = env::var("TSAN_OPTIONS").unwrap_or_default();
    let options = options.replace("print_suppressions=", "");
    let user_file = find_suppressions_path(&options).and_then(|it| fs::read_to_string(it).ok());
    let contents = match user_file.unwrap_or_default() {
        text if text.starts_with(TSAN_SUPPRESSIONS) => text,
        text => format!("{TSAN_SUPPRESSIONS}{text}"),
    };
    runtime_file::ensure_file(("tsan", "supp"), contents.as_bytes(), contents.as_bytes())
}
