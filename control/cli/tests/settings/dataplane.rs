//! `[dataplane]`.

use crate::environment::TestEnvironment;
use crate::observe::*;
use crate::process::{Process, wait_until};
use crate::simulate::create_fixture;
use crate::support::{CRC, encode_mpa_request};

/// Waits for 20 consecutive samples in which whether a thread is runnable equals `expected`.
fn wait_until_runnable_is(server: &Process, expected: bool) {
    let mut sample_count = 0;
    wait_until("the expected thread states", || {
        let states = read_thread_status(server, "State");
        let is_runnable = states.iter().any(|state| state.starts_with('R'));
        sample_count = (sample_count + 1) * u32::from(is_runnable == expected);
        (sample_count == 20).then_some(())
    });
}

setting_tests! {
    #[covers("dataplane.cores")]
    fn cores_pins_one_shard_to_each() {
        let cores: Vec<_> = list_cores().into_iter().take(2).collect();
        let settings = format!("[dataplane]\ncores = {cores:?}\nidle = 'sleep'");
        let env = TestEnvironment::with_settings(&settings, "");
        let server = env.start_server();
        assert_eq!(get_statistics(&env)["shards"].as_array().unwrap().len(), cores.len());
        wait_until("a thread on each core", || {
            let affinities = read_thread_status(&server, "Cpus_allowed_list");
            cores.iter().all(|core| affinities.contains(&core.to_string())).then_some(())
        });
    }

    #[covers("dataplane.idle")]
    fn idle_overrides_the_default_of_pinned_and_unpinned_shards() {
        let pinned = format!("cores = [{}]\nidle = 'sleep'", list_cores()[0]);
        for (settings, spins) in [("idle = 'spin'", true), (&pinned, false)] {
            let env = TestEnvironment::new();
            env.write_file("server.toml", &format!("[dataplane]\n{settings}"));
            wait_until_runnable_is(&env.start_server(), spins);
        }
    }

    #[covers("dataplane.max_connections")]
    fn max_connections_refuses_the_next_connection() {
        for limit in [1, 5] {
            let fixture = create_fixture(&format!("[dataplane]\nmax_connections = {limit}"));
            let streams: Vec<_> = (0..limit).map(|_| fixture.open_stream()).collect();
            let refused = fixture.connect_and_send(&encode_mpa_request(CRC, 1, &[]));
            assert!(!refused.tcp().is_open());
            assert!(streams.iter().all(|stream| stream.is_alive()));
        }
    }
}
