//! Programs that attach to `rnic run` or to a private dataplane.

use std::os::unix::net::UnixStream;

use rustix::process::Signal;
use rustix::thread::sched_getaffinity;
use serde_json::Value;

use crate::environment::{TestEnvironment, VERIFY_FLAGS, count_open_fds, expect_verified};
use crate::process::{Process, wait_until};

pub const LOOPBACK_LOAD: &str = "load --to 127.0.0.1:7471";

pub fn get_statistics(env: &TestEnvironment, flags: &str) -> Value {
    serde_json::from_str(
        &env.spawn_rnic(&format!("stat --json {flags}"))
            .expect_success(),
    )
    .unwrap()
}

pub fn get_array_len(list: &Value) -> usize {
    list.as_array().unwrap().len()
}

pub fn start_long_attached_load(env: &TestEnvironment) -> Process {
    let load = env.spawn_rnic(&format!(
        "{LOOPBACK_LOAD} --op write --size 64KiB --depth 4 --memory heap --duration 10m --timeout 1m"
    ));
    wait_until("both ends of the connection", || {
        (get_array_len(&get_statistics(env, "")["connections"]) == 2).then_some(())
    });
    load
}

#[test]
fn attached_load_verifies_with_allocator_and_heap_memory() {
    let env = TestEnvironment::new();
    let _server = env.start_server();
    for (memory, op) in ["allocator", "heap"]
        .into_iter()
        .flat_map(|it| ["send", "mix", "cmp-swap"].map(|op| (it, op)))
    {
        expect_verified(env.spawn_rnic(&format!(
            "{LOOPBACK_LOAD} {VERIFY_FLAGS} --memory {memory} --op {op} --size 100001 --depth 4 --count 40"
        )));
    }
}

#[test]
fn stopped_or_killed_program_is_isolated_and_cleaned_up() {
    let env = TestEnvironment::new();
    let server = env.start_server();
    let fd_count = count_open_fds(&server);
    for _ in 0..10 {
        let load = start_long_attached_load(&env);
        load.send_signal(Signal::STOP);
        env.run_verified_load("--count 20");
        load.send_signal(Signal::KILL);
        wait_until("the program's resources to be freed", || {
            let statistics = get_statistics(&env, "");
            (get_array_len(&statistics["connections"]) == 0
                && get_array_len(&statistics["applications"]) == 1)
                .then_some(())
        });
    }
    wait_until("the program's descriptors to be closed", || {
        (count_open_fds(&server) == fd_count).then_some(())
    });
}

#[test]
fn killed_dataplane_fails_its_programs_and_can_restart() {
    let env = TestEnvironment::new();
    let mut server = env.start_server();
    let load = start_long_attached_load(&env);
    server.send_signal(Signal::KILL);
    load.expect_failure("the RNIC has stopped");
    server.wait();
    let _server = env.start_server();
    expect_verified(env.spawn_rnic(&format!("{LOOPBACK_LOAD} {VERIFY_FLAGS} --count 5")));
}

#[test]
fn private_dataplane_inherits_no_affinity_or_cpu_limit() {
    let env = TestEnvironment::new();
    let mut shell = env.create_command("sh");
    let script = r#"ulimit -St 1000; exec taskset -c 0 "$0" exec -- sleep 600"#;
    shell.args(["-c", script, env!("CARGO_BIN_EXE_rnic")]);
    let _program = Process::spawn("sh", &mut shell);
    let pid = wait_until("the private dataplane", || {
        let mut files = std::fs::read_dir(env.path("run")).ok()?;
        let socket = files.find_map(|file| UnixStream::connect(file.ok()?.path()).ok())?;
        Some(rustix::net::sockopt::socket_peercred(socket).unwrap().pid)
    });
    assert!(sched_getaffinity(Some(pid)).unwrap().count() > 1);
    let limits = std::fs::read_to_string(format!("/proc/{pid}/limits")).unwrap();
    let time = limits.lines().find(|line| line.contains("cpu time"));
    assert!(!time.unwrap().contains("1000"), "{limits}");
}

#[test]
fn private_dataplane_is_replaced_only_when_unused() {
    let env = TestEnvironment::new();
    let program = env.spawn_rnic("exec -- sleep 600");
    wait_until("the private dataplane", || {
        env.spawn_rnic("stat").wait().success().then_some(())
    });
    env.spawn_rnic("run")
        .expect_failure("programs are still using it");
    env.spawn_rnic("run server.toml")
        .expect_failure("programs are still using it");
    drop(program);
    let _server = env.spawn_rnic("run").wait_for_output("ready");
    env.spawn_rnic("run").expect_failure("already running");
}

#[test]
fn idle_shard_sleeps() {
    // The RNIC inherits one CPU, so its shard busy-polls for only 2 µs after each `rnic stat`.
    let mut cpus = rustix::thread::CpuSet::new();
    cpus.set(rustix::thread::sched_getcpu());
    rustix::thread::sched_setaffinity(None, &cpus).unwrap();
    let env = TestEnvironment::new();
    let _server = env.start_server();
    let get_poll_count = || {
        get_statistics(&env, "")["shards"][0]["polls"]
            .as_u64()
            .unwrap()
    };
    let mut previous = get_poll_count();
    for _ in 0..10 {
        std::thread::sleep(std::time::Duration::from_millis(100));
        let current = get_poll_count();
        assert!(current - previous < 1000, "{} polls", current - previous);
        previous = current;
    }
}
