//! `[port]`.

use std::fs;
use std::os::unix::fs::FileTypeExt;

use crate::environment::{TestEnvironment, VERIFY_FLAGS, expect_verified, read_memory_kib};
use crate::observe::*;
use crate::process::{Process, wait_until};
use crate::simulate::*;
use crate::support::{Params, Request};

/// The bytes of the memif regions that `process` has mapped.
fn get_memif_region_bytes(process: &Process) -> u64 {
    let maps = fs::read_to_string(format!("/proc/{}/maps", process.id())).unwrap();
    let regions = maps.lines().filter(|line| line.contains("memfd:memif"));
    let get_len = |line: &str| {
        let mut bounds = line.split(['-', ' ']).map(|it| u64::from_str_radix(it, 16));
        let start = bounds.next().unwrap().unwrap();
        bounds.next().unwrap().unwrap() - start
    };
    regions.map(get_len).sum()
}

setting_tests! {
    #[covers("port.kind", "port.device", "port.role")]
    fn only_a_memif_server_creates_the_socket_at_its_device() {
        for (settings, device, creates_socket) in [
            ("kind = 'memif'\nrole = 'server'", "other.sock", true),
            ("kind = 'memif'\nrole = 'client'", "other.sock", false),
            ("kind = 'vdev'", "net_null0,no-rx=1", false),
        ] {
            let env = TestEnvironment::new();
            let port = format!("[port]\naddress = '192.0.2.1/24'\ndevice = '{device}'");
            env.write_file("server.toml", &format!("{port}\n{settings}"));
            let _server = env.start_server();
            let file = env.path(device).metadata();
            assert_eq!(file.is_ok_and(|it| it.file_type().is_socket()), creates_socket);
            // The null driver needs no peer.
            let expected_link_up = settings.contains("vdev");
            wait_until("the expected link state", || {
                (get_statistics(&env)["port"]["link_up"] == expected_link_up).then_some(())
            });
        }
    }

    #[covers("port.address", "load --to")]
    fn every_address_is_reachable() {
        let env = TestEnvironment::new();
        env.write_config("server", 77, "[target]");
        let _server = env.start_server();
        for address in ["192.0.2.77", "[2001:db8::77]"] {
            let arguments = format!("load client.toml --to {address}:7471 {VERIFY_FLAGS} --count 1");
            expect_verified(env.spawn_rnic(&arguments));
        }
    }

    #[covers("port.gateway")]
    fn gateway_receives_packets_for_other_networks() {
        let remote = [198, 51, 100, 1];
        for (setting, is_routed) in [("", false), ("gateway = '192.0.2.2'", true)] {
            let fixture = create_fixture(setting);
            let (frames, qp) = (record_frames(&fixture, 1), fixture.app.create_qp());
            let to = (remote, 7471).into();
            // Without a route, the call itself may fail.
            let _ = fixture.app.call(Request::Connect(qp.endpoint, to, qp.id, Params::default()));
            fixture.run_until_idle();
            assert_eq!(frames.take().iter().any(|frame| frame[30..34] == remote), is_routed);
        }
    }

    #[covers("port.mtu")]
    fn mtu_is_the_largest_ip_packet() {
        for mtu in [1280, 9000] {
            let env = TestEnvironment::with_settings(&format!("mtu = {mtu}"), "");
            let _server = env.start_server();
            let frames = capture_load(&env, "--op write --size 32KiB --count 1");
            let max_packet_len = frames.iter().map(Vec::len).max().unwrap() - 14;
            // An FPDU is a multiple of 4 bytes, and is not split to fill a segment.
            assert!((mtu - 8..=mtu).contains(&max_packet_len), "{max_packet_len} at MTU {mtu}");
        }
    }

    #[covers("port.mac", "port.vlan")]
    fn frames_carry_the_mac_and_the_vlan_tag() {
        let env = TestEnvironment::new();
        env.write_config("server", 1, "vlan = 0x123\nmac = '02:00:5e:00:53:01'\n[target]");
        env.write_config("client", 2, "vlan = 0x123");
        let _server = env.start_server();
        let frames = capture_load(&env, "--count 1");
        assert!(frames.iter().any(|frame| frame[6..12] == [0x02, 0x00, 0x5E, 0x00, 0x53, 0x01]));
        assert!(frames.iter().all(|frame| frame[12..16] == [0x81, 0x00, 0x01, 0x23]));
    }

    #[covers("port.ring_size")]
    fn ring_size_scales_the_memif_region() {
        let [small, large] = [64, 1024].map(|ring_size| {
            let env = TestEnvironment::with_settings(&format!("ring_size = {ring_size}"), "");
            let server = env.start_server();
            let _load = env.start_write_load("");
            get_memif_region_bytes(&server)
        });
        assert!((15..=16).contains(&(large / small)), "{small} and {large} bytes");
    }

    #[covers("port.buffers")]
    fn buffers_sets_the_size_of_the_mbuf_pools() {
        let [small_kib, large_kib] = [64, 32_768].map(|buffers| {
            let env = TestEnvironment::with_settings(&format!("buffers = {buffers}"), "");
            read_memory_kib(&env.start_server(), "VmRSS")
        });
        // Each buffer holds a frame of 1.5 KiB, and initializing its header makes its page resident.
        assert!(large_kib > small_kib + 32_000 * 3 / 2, "{small_kib} and {large_kib} KiB");
    }

    #[covers("port.hugepages")]
    fn hugepages_are_used_or_reported_as_unavailable() {
        let env = TestEnvironment::with_settings("hugepages = false", "");
        assert_eq!(read_memory_kib(&env.start_server(), "HugetlbPages"), 0);

        let env = TestEnvironment::with_settings("hugepages = true", "");
        let mut server = env.spawn_rnic("run server.toml");
        wait_until("the server to start or fail", || {
            (server.try_wait().is_some() || server.read_stdout().contains("ready")).then_some(())
        });
        match server.try_wait() {
            Some(_) => server.expect_failure("hugepage"),
            None => assert!(read_memory_kib(&server, "HugetlbPages") > 0),
        }
    }

    #[covers("port.dpdk_log")]
    fn dpdk_log_shows_the_log_of_dpdk() {
        for value in [false, true] {
            let env = TestEnvironment::with_settings(&format!("dpdk_log = {value}"), "");
            assert_eq!(env.start_server().read_stderr().contains("dpdk: EAL"), value);
        }
    }
}
