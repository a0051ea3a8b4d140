//! Observing real processes: their counters, their frames and their entries in /proc.

use std::fs::{self, File};

use pcap_file::pcap::PcapReader;
use rustix::process::Signal;
use serde_json::Value;

use crate::environment::TestEnvironment;
use crate::process::{Process, wait_until};

/// Starts a generator that attaches to the server, and connects to its target over loopback.
pub fn start_attached_load(env: &TestEnvironment, flags: &str) -> Process {
    env.spawn_rnic(&format!("load --to 127.0.0.1:7471 --timeout 60s {flags}"))
}

/// Starts an attached load of one operation per second, which runs until it is dropped. Returns
/// once `connection_count` connections exist. The server counts both ends of each.
pub fn hold_attached_load(env: &TestEnvironment, connection_count: u64, flags: &str) -> Process {
    let wait_for_ends = |expected| {
        wait_until("the expected number of connections", || {
            (get_counter(env, "/connections") == expected).then_some(())
        })
    };
    wait_for_ends(0);
    let load = start_attached_load(env, &format!("--rate 1 --duration 10m {flags}"));
    wait_for_ends(2 * connection_count);
    load
}

/// Runs a load over memif with no warmup and no verification, and returns its report.
#[track_caller]
pub fn run_load(env: &TestEnvironment, flags: &str) -> Value {
    let load = env.start_load(&format!("--json --warmup 0 --timeout 60s {flags}"));
    serde_json::from_str(&load.expect_success()).unwrap()
}

#[track_caller]
pub fn get_statistics(env: &TestEnvironment) -> Value {
    serde_json::from_str(&env.spawn_rnic("stat --json").expect_success()).unwrap()
}

/// The counter at the JSON pointer `path` in the server's first shard, or 0 if it is not listed.
#[track_caller]
pub fn get_counter(env: &TestEnvironment, path: &str) -> u64 {
    let statistics = get_statistics(env);
    let counter = statistics["shards"][0].pointer(path);
    counter.map_or(0, |counter| counter.as_u64().unwrap())
}

/// The frames that pass the server's port during a load with `flags`.
pub fn capture_load(env: &TestEnvironment, flags: &str) -> Vec<Vec<u8>> {
    let capture = env
        .spawn_rnic("capture --write load.pcap")
        .wait_for_output("capturing");
    run_load(env, flags);
    capture.send_signal(Signal::INT);
    capture.expect_success();
    read_frames(env, "load.pcap")
}

pub fn read_frames(env: &TestEnvironment, file_name: &str) -> Vec<Vec<u8>> {
    let mut reader = PcapReader::new(File::open(env.path(file_name)).unwrap()).unwrap();
    std::iter::from_fn(|| Some(reader.next_packet()?.unwrap().data().to_vec())).collect()
}

/// The value of `field` in the status of each of the process's threads, the main thread's first.
pub fn read_thread_status(process: &Process, field: &str) -> Vec<String> {
    let threads = fs::read_dir(format!("/proc/{}/task", process.id())).unwrap();
    let read_field = |status: String| {
        let value = status.lines().find_map(|line| line.strip_prefix(field));
        value.unwrap().trim_start_matches([':', '\t']).to_owned()
    };
    threads
        .filter_map(|thread| fs::read_to_string(thread.ok()?.path().join("status")).ok())
        .map(read_field)
        .collect()
}

/// The cores that this process may use.
pub fn list_cores() -> Vec<usize> {
    let cores = core_affinity::get_core_ids().unwrap();
    cores.iter().map(|core| core.id).collect()
}
