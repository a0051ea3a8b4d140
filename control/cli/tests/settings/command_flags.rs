//! The flags of `rnic` itself, and of `stat`, `capture` and `demo`.

use std::time::{Duration, Instant};

use serde_json::Value;

use crate::environment::TestEnvironment;
use crate::observe::*;

setting_tests! {
    #[covers("--help", "--version")]
    fn help_and_version_are_printed() {
        let env = TestEnvironment::new();
        let expected = concat!("rnic ", env!("CARGO_PKG_VERSION"), "\n");
        assert_eq!(env.spawn_rnic("--version").expect_success(), expected);
        assert!(env.spawn_rnic("load --help").expect_success().contains("Usage: rnic load"));
    }

    #[covers("stat --connections", "stat --json")]
    fn stat_lists_many_connections_on_request() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let _load = hold_attached_load(&env, 11, "--idle-connections 10");
        let count_rows = |command| {
            env.spawn_rnic(command).expect_success().matches("127.0.0.1:7471").count()
        };
        assert_eq!(count_rows("stat"), 0);
        assert_eq!(count_rows("stat --connections"), 22);
        assert_eq!(get_statistics(&env)["connections"].as_array().unwrap().len(), 22);
    }

    #[covers("stat --watch", "stat --count")]
    fn stat_watches_for_count_intervals() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        // At the default interval of 1s, this would exceed the test's timeout.
        let start = Instant::now();
        let text = env.spawn_rnic("stat --json --watch 5ms --count 100").expect_success();
        assert!(start.elapsed() >= Duration::from_millis(500));
        assert_eq!(text.matches("frames_in_per_second").count(), 100);
    }

    #[covers("stat --pid", "capture --pid", "capture --count", "capture --write")]
    fn pid_selects_an_embedded_rnic() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        // Only the generator's own RNIC sees this traffic, from the target in its process.
        env.write_config("client", 2, "[target]");
        let flags = "--json --rate 100 --duration 100ms --size";
        let sizes = ["64"; 1200].join(",");
        let load = env.spawn_rnic(&format!("load client.toml --to 127.0.0.1:7471 {flags} {sizes}"));
        let load = load.wait_for_output("ops");

        let text = env.spawn_rnic(&format!("stat --json --pid {}", load.id())).expect_success();
        let statistics: Value = serde_json::from_str(&text).unwrap();
        assert_eq!(statistics["applications"][0]["pid"], load.id());
        let arguments = format!("capture --pid {} --count 9 --write nine.pcap", load.id());
        env.spawn_rnic(&arguments).expect_success();
        assert_eq!(read_frames(&env, "nine.pcap").len(), 9);
    }

    #[covers("capture --duration")]
    fn capture_ends_after_its_duration() {
        let env = TestEnvironment::new();
        let _server = env.start_server();
        let start = Instant::now();
        env.spawn_rnic("capture --write a.pcap --duration 500ms").expect_success();
        assert!(start.elapsed() >= Duration::from_millis(500));
    }

    #[covers("demo --duration")]
    fn demo_measures_each_case_for_its_duration() {
        let env = TestEnvironment::new();
        // Longer than the default, since a loaded machine can only lengthen a measurement.
        let text = env.spawn_rnic("demo --duration 1500ms").wait_for_output("ops/s").read_stdout();
        let mut words = text.split_once(" operations in ").unwrap().1.split(' ');
        assert!(words.next().unwrap().parse::<f64>().unwrap() > 1.25, "{text}");
    }
}
