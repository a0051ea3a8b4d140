//! Programs that are built with a sanitizer, or run under valgrind, with no variable set.

use crate::environment::{Mode, TestEnvironment, assert_contains};

/// Runs a correct case attached and embedded. It must print nothing.
fn expect_no_report(compiler: &str, sanitizers: &str) -> TestEnvironment {
    let env = TestEnvironment::new(Mode::Attached);
    env.compile_with(&format!("{compiler} -fsanitize={sanitizers}"), "sanitized");
    for exec in ["$RNIC exec", "A=192.0.2.2 $RNIC exec --config client.toml"] {
        let output = env.start_shell(&format!("{exec} ./sanitized correct_threads 2>&1"));
        assert_eq!(output.expect_success(), "");
    }
    env
}

fn check_address_sanitizer(compiler: &str) {
    let env = expect_no_report(compiler, "address,undefined");
    let report = (env.start("./sanitized write_into_freed_memory 2>&1")).expect_success();
    assert_contains(&report, "heap-use-after-free: refused an RDMA write to 0x");
    assert_contains(&report, "freed by thread T0 here");
}

fn check_thread_sanitizer(compiler: &str) {
    let env = expect_no_report(compiler, "thread");
    let mut racy = env.start("./sanitized own_data_race");
    assert_eq!(racy.wait().code(), Some(66));
    assert_contains(&racy.read_stderr(), "ThreadSanitizer: data race");
    let script = "echo race:increment_counter > own.supp
        TSAN_OPTIONS=suppressions=own.supp $RNIC exec ./sanitized own_data_race";
    env.start_shell(script).expect_success();
}

#[test]
fn address_sanitizer_of_gcc() {
    check_address_sanitizer("gcc");
}

#[test]
fn address_sanitizer_of_clang() {
    check_address_sanitizer("clang");
}

#[test]
fn thread_sanitizer_of_gcc() {
    check_thread_sanitizer("gcc");
}

#[test]
fn thread_sanitizer_of_clang() {
    check_thread_sanitizer("clang");
}

/// In this mode the dataplane stores the bytes, from another process.
#[test]
fn received_bytes_are_defined_under_valgrind() {
    let env = TestEnvironment::new(Mode::AttachedOverTcp);
    let valgrind =
        "valgrind -q --error-exitcode=3 --fair-sched=yes --leak-check=no --read-inline-info=no";
    let report = env.run_case(valgrind, "sanitized", "received_bytes_are_defined");
    assert_eq!(report, "");
}
