//! Debian's programs that use rdma_cm, with their data validation enabled.

use std::fs;

use crate::environment::{TestEnvironment, assert_contains};

fn run_fio(env: &TestEnvironment, verb: &str, direction: &str) {
    let fio = "fio --name=j --ioengine=rdma --port=8999 --bs=64k --size=4m";
    let output = env.run_pair(
        &format!("{fio} --rw=read --iodepth=4"),
        &format!("{fio} --rw=write --hostname=$A --verb={verb}"),
    );
    assert_contains(&output, direction);
    assert_contains(&output, "io=4096KiB");
}

fn run_fi_pingpong(env: &TestEnvironment, endpoint: &str) {
    for (size, expected) in [(64, "\n64 "), (1 << 20, "\n1m ")] {
        let program = format!("fi_pingpong -p verbs -e {endpoint} -I 10 -S {size} -c");
        let server = env.start_tcp_listener(&program);
        let client = env.start_shell(&format!(
            "exec {} {program} 127.0.0.1",
            env.get_exec_prefix("client")
        ));
        for process in [client, server] {
            assert_contains(&process.expect_success(), expected);
        }
    }
}

test_both_modes! {
    fn ibv_devices_and_devinfo(env) {
        assert_contains(&env.start("ibv_devices").expect_success(), "rnic0");
        let info = env.start("ibv_devinfo -v").expect_success();
        for part in ["InfiniBand (0)", "PORT_ACTIVE", "ATOMIC_HCA", "::ffff:192.0.2.1", "2001:db8::1"] {
            assert_contains(&info, part);
        }
        for (flag, transport) in [("--roce", "InfiniBand (0)"), ("--iwarp", "iWARP"), ("--strict", "iWARP")] {
            assert_contains(&env.start(&format!("{flag} ibv_devinfo")).expect_success(), transport);
        }
    }

    fn rping(env) {
        for flags in ["-a $A", "-a $A6 -S 60000", "-a $A -q"] {
            let rping = format!("rping {flags} -C 10 -V");
            let output = env.run_pair(&format!("{rping} -s"), &format!("{rping} -c -v"));
            assert_contains(&output, "rdma-ping-9:");
        }
    }

    fn rping_with_its_own_qp_on_an_iwarp_device(env) {
        let rping = "--iwarp rping -a $A -q -C 10 -V";
        let output = env.run_pair(&format!("{rping} -s"), &format!("{rping} -c -v"));
        assert_contains(&output, "rdma-ping-9:");
    }

    fn rping_in_strict_mode_with_low_memlock_limit(env) {
        let rping = "--strict prlimit --memlock=65536 rping -a $A -C 10 -V";
        let output = env.run_pair(&format!("{rping} -s"), &format!("{rping} -c -v"));
        assert_contains(&output, "rdma-ping-9:");
    }

    fn ucmatose(env) {
        for flags in ["", "-c 8 -m"] {
            let [server, client] = ["-b", "-s"].map(|role| format!("ucmatose {role} $A {flags}"));
            assert_contains(&env.run_pair(&server, &client), "return status 0");
        }
    }

    fn cmtime(env) {
        let _server = env.start_listener("cmtime -b $A -c 100");
        assert_contains(&env.run_client("cmtime -s $A -c 100"), "disconnect   :");
    }

    fn rdma_server_and_client(env) {
        assert_contains(&env.run_pair("rdma_server -s $A", "rdma_client -s $A"), "end 0");
    }

    fn rstream(env) {
        for mode in ["", "-T b", "-T n", "-T r"] {
            let flags = format!("$A -S 4096 -C 10 -I 2 -T v {mode}");
            let output = env.run_pair(&format!("rstream -b {flags}"), &format!("rstream -s {flags}"));
            assert_contains(&output, "custom    4k      10      2       160k");
        }
    }

    fn rcopy(env) {
        let bytes: Vec<u8> = (0..1_000_000u32).flat_map(u32::to_le_bytes).collect();
        fs::write(env.get_path("in"), &bytes).unwrap();
        let _server = env.start_listener("rcopy");
        env.run_client("rcopy in $A:out");
        assert!(fs::read(env.get_path("out")).unwrap() == bytes);
    }

    fn fio_writes_reads_and_sends(env) {
        run_fio(env, "write", "WRITE:");
        run_fio(env, "read", "WRITE:");
        run_fio(env, "send", "WRITE:");
    }

    fn qperf(env) {
        env.share_address_with_kernel();
        let _server = env.start_tcp_listener("qperf");
        for (test, metric) in crate::out_of_band::QPERF {
            assert_contains(&env.run_client(&format!("qperf $A -cm1 -t 1 {test}")), metric);
        }
    }

    fn libfabric_lists_rnic_address_unknown_to_kernel(env) {
        assert_contains(&env.start("fi_info -p verbs -v").expect_success(), "fi_sockaddr_in://192.0.2.1");
    }

    fn fi_pingpong_on_msg(env) {
        run_fi_pingpong(env, "msg");
    }

    fn fi_pingpong_on_rdm(env) {
        run_fi_pingpong(env, "rdm");
    }
}
