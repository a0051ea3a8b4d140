//! Compares the keys in the serde schema and the flags in clap's definition with the tested ones.

use std::collections::BTreeSet;
use std::path::Path;

use rnic_config::Config;
use serde_json::json;

use crate::environment::TestEnvironment;

const TESTED_HERE: &[&[&str]] = &[
    crate::attach::COVERED,
    crate::command_flags::COVERED,
    crate::dataplane::COVERED,
    crate::faults::COVERED,
    crate::load_flags::COVERED,
    crate::mpa::COVERED,
    crate::port::COVERED,
    crate::rdma::COVERED,
    crate::target::COVERED,
    crate::tcp::COVERED,
];

/// Settings whose effect another test binary shows: the setting, that binary, and the test.
#[rustfmt::skip]
const TESTED_ELSEWHERE: &[(&str, &str, &str)] = &[
    ("attach.group", "interop", "group_attaches_within_limit_and_only_owner_can_inspect"),
    ("port.kernel_tap", "interop", "kernel_tap_shares_port_and_address_with_kernel_tcp"),
    ("port.offloads", "interop", "offloads_let_packets_exceed_the_mtu"),
    ("port.port_offset", "interop", "socket_port_interoperates_with_a_dpdk_port"),
    ("management.allow", "processes", "query_from_disallowed_host_times_out"),
    ("metrics.listen", "processes", "metrics_pass_promtool"),
    ("target.memory", "processes", "target_rejects_requests_beyond_its_memory_limit"),
    ("exec --capture", "verbs", "capture_has_the_first_and_the_last_message"),
    ("exec --check", "verbs", "each_bug_is_reported_with_wr_id_queue_and_call_site"),
    ("exec --fault-delay", "verbs", "faults_apply_to_connected_qps"),
    ("exec --fault-disconnect-after", "verbs", "faults_apply_to_connected_qps"),
    ("exec --fault-error-after", "verbs", "faults_apply_to_connected_qps"),
    ("exec --fault-loss", "verbs", "faults_apply_to_connected_qps"),
    ("exec --fault-seed", "verbs", "seed_selects_the_lost_messages"),
    ("exec --require-rdma", "verbs", "require_rdma_needs_payload_of_its_own_program"),
    ("exec --stat", "verbs", "stat_counts_a_killed_descendant"),
    ("exec --config", "verbs", "invalid_config_is_reported_before_exec"),
    ("exec --iwarp", "verbs", "ibv_devices_and_devinfo"),
    ("exec --network", "interop", "compose_example_runs_without_privilege"),
    ("exec --port-offset", "interop", "second_user_gets_the_udp_port_with_an_offset"),
    ("exec --roce", "verbs", "ibv_devices_and_devinfo"),
    ("exec --strict", "verbs", "strict_mode_rejects_and_logs_iwarp_violations"),
    ("load --hdr-log", "processes", "sweep_writes_hdr_log_and_plot"),
    ("load --plot", "processes", "sweep_writes_hdr_log_and_plot"),
    ("query --json", "processes", "query_reads_node_counters_and_selected_connections"),
    ("query --only", "processes", "query_reads_node_counters_and_selected_connections"),
    ("query --to", "processes", "query_reads_node_counters_and_selected_connections"),
    ("run --private", "processes", "private_dataplane_is_replaced_only_when_unused"),
];

/// The keys below `path`. A section lists its fields when it refuses an unknown one.
fn list_keys(path: &[&str]) -> Vec<String> {
    let document = (path.iter()).rfold(json!({ "?": 0 }), |inner, name| json!({ *name: inner }));
    let error = serde_json::from_value::<Config>(document).expect_err("`?` is not a key");
    match error.to_string().strip_prefix("unknown field `?`") {
        Some(expected) => (expected.split('`').skip(1).step_by(2))
            .flat_map(|field| list_keys(&[path, &[field]].concat()))
            .collect(),
        None => vec![path.join(".")],
    }
}

/// Every `SUBCOMMAND --flag`, hidden ones included, from the script that clap generates for Elvish.
fn list_flags() -> Vec<String> {
    let script = TestEnvironment::new()
        .spawn_rnic("completions elvish")
        .expect_success();
    let (mut subcommand, mut flags) = (String::new(), Vec::new());
    for line in script.lines().map(str::trim) {
        if let Some(heading) = line.strip_prefix("&'rnic") {
            subcommand = heading.split('\'').next().unwrap().replace(';', " ");
        } else if let Some(candidate) = line.strip_prefix("cand --") {
            flags.push(match candidate.split(' ').next().unwrap() {
                "help" => "--help".to_owned(),
                flag => format!("{subcommand} --{flag}").trim().to_owned(),
            });
        }
    }
    flags
}

#[test]
fn every_key_and_flag_has_a_test() {
    let (keys, flags) = (list_keys(&[]), list_flags());
    let defined: BTreeSet<_> = keys.iter().chain(&flags).map(String::as_str).collect();
    let elsewhere = TESTED_ELSEWHERE.iter().map(|entry| entry.0);
    let tested: BTreeSet<_> = TESTED_HERE.concat().into_iter().chain(elsewhere).collect();
    let (untested, undefined) = (&defined - &tested, &tested - &defined);
    assert!(
        untested.is_empty() && undefined.is_empty(),
        "settings without a test: {untested:?}; tested settings that do not exist: {undefined:?}"
    );
}

#[test]
fn every_referenced_test_exists() {
    let tests = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests");
    for (setting, binary, test) in TESTED_ELSEWHERE {
        let files = tests.join(binary).read_dir().unwrap();
        let mut sources = files.filter_map(|file| std::fs::read_to_string(file.ok()?.path()).ok());
        assert!(
            sources.any(|source| source.contains(&format!("fn {test}("))),
            "{setting}: tests/{binary} has no test named {test}"
        );
    }
}

#[test]
fn every_key_is_documented_in_its_section() {
    let manual = include_str!("../../../../docs/configuration.md");
    for key in list_keys(&[]) {
        let (section, field) = key.split_once('.').unwrap();
        let is_in_section = (manual.split("\n## "))
            .any(|text| text.starts_with(section) && text.contains(&format!("`{field}`")));
        assert!(
            is_in_section || manual.contains(&format!("| `{key}` |")),
            "docs/configuration.md lacks {key}"
        );
    }
}
