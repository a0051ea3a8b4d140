//! The device's files in `/sys/class` and `/dev/infiniband`.

use crate::environment::{Mode, TestEnvironment, assert_contains};

const DEVICE: &str = "/sys/class/infiniband/rnic0";

/// Returns the lines `NAME:CONTENTS` of the files below `directory`, which `prefix` reads.
fn read_files(env: &TestEnvironment, prefix: &str, directory: &str) -> String {
    let script = format!("{prefix} sh -c 'cd {directory} && grep -r .'");
    env.start_shell(&script).expect_success()
}

test_both_modes! {
    fn files_are_visible_through_each_libc_call(env) {
        env.run_case("", "device_files", "paths_are_visible_through_each_call");
    }

    fn files_agree_with_the_verbs_queries(env) {
        env.share_address_with_kernel();
        env.run_case("", "device_files", "contents_agree_with_queries");
    }

    fn gids_name_the_interface_that_has_their_address(env) {
        env.share_address_with_kernel();
        let files = read_files(env, &env.get_exec_prefix("server"), DEVICE);
        for line in [
            "ports/1/gids/0:0000:0000:0000:0000:0000:ffff:c000:0201\n",
            "ports/1/gids/1:2001:0db8:0000:0000:0000:0000:0000:0001\n",
            "ports/1/gid_attrs/types/1:RoCE v2\n",
            "ports/1/gid_attrs/ndevs/0:lo\n",
            "ports/1/gid_attrs/ndevs/1:rnic0\n",
            "node_type:1: CA\n",
        ] {
            assert_contains(&files, line);
        }
        assert_eq!(env.start(&format!("ls {DEVICE}/device/net")).expect_success(), "lo\nrnic0\n");
        assert_eq!(env.start(&format!("--iwarp cat {DEVICE}/node_type")).expect_success(), "4: RNIC\n");
    }
}

#[test]
fn counters_follow_the_traffic() {
    let env = TestEnvironment::new(Mode::Attached);
    let read_counters = || read_files(&env, "$RNIC exec", &format!("{DEVICE}/ports/1/counters"));
    assert_contains(&read_counters(), "port_rcv_data:0\n");
    env.run_pair_over_tcp("ibv_rc_pingpong -g 0 -n 10 -s 4000");
    let counters = read_counters();
    for name in ["port_rcv_data", "port_xmit_data"] {
        assert_contains(&counters, &format!("{name}:{}\n", 2 * 10 * 4000 / 4));
    }
}

#[test]
fn script_that_lists_the_device_leaves_an_embedded_port_to_its_program() {
    let env = TestEnvironment::new(Mode::Embedded);
    let script =
        format!("read gid <{DEVICE}/ports/1/gids/0 && test -d {DEVICE} && ibv_devinfo; exit");
    let output = env.start(&format!("bash -c '{script}'")).expect_success();
    assert_contains(&output, "PORT_ACTIVE");

    // The state of an earlier run is not shown while the RNIC is stopped.
    let state = env
        .start(&format!("cat {DEVICE}/ports/1/state"))
        .expect_success();
    assert_eq!(state, "4: ACTIVE\n");
    let files = read_files(&env, &env.get_exec_prefix("server"), DEVICE);
    assert!(!files.contains("state:"), "{files}");
}

#[test]
fn devices_of_the_host_are_hidden() {
    let env = TestEnvironment::new(Mode::Embedded);
    let script = "mount -t tmpfs sysfs /sys/class
        mkdir -p /sys/class/{infiniband/mlx5_0,infiniband_verbs/uverbs7,infiniband_mad/umad0,other/device}
        $RNIC exec bash -c 'echo /sys/class/{infiniband,infiniband_verbs,infiniband_mad,other}/*'";
    std::fs::write(env.get_path("script"), script).unwrap();
    assert_eq!(
        env.start_privileged("unshare --mount bash -e script")
            .expect_success(),
        "/sys/class/infiniband/rnic0 /sys/class/infiniband_verbs/abi_version \
         /sys/class/infiniband_verbs/uverbs0 /sys/class/infiniband_mad/* /sys/class/other/device\n"
    );
}
