//! Other releases of rdma-core: conda-forge's newest, which `ci/test` installs, and future ones.

use std::collections::BTreeSet;

pub use rnic_test_support::{CONDA_PREFIX, has_conda_rdma_core};

use crate::environment::{Mode, TestEnvironment, assert_contains};

const SOURCE_DIRECTORY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/verbs/programs");

/// The public exports that stay rdma-core's. They read no private state of an object: they convert
/// values, read public fields, or are rsockets, which calls our exports.
const SAFE_EXPORTS: &str = "
    ibv_copy_ah_attr_from_kern ibv_copy_path_rec_from_kern ibv_copy_path_rec_to_kern
    ibv_copy_qp_attr_from_kern ibv_dofork_range ibv_dontfork_range ibv_event_type_str
    ibv_get_sysfs_path ibv_node_type_str ibv_port_state_str ibv_rate_to_mbps ibv_rate_to_mult
    ibv_read_sysfs_file ibv_register_driver ibv_wc_status_str mbps_to_ibv_rate mult_to_ibv_rate
    rdma_event_str rdma_freeaddrinfo rdma_get_dst_port rdma_get_src_port rdma_getaddrinfo
    raccept rbind rclose rconnect repoll_create repoll_ctl repoll_wait rfcntl rgetpeername
    rgetsockname rgetsockopt riomap riounmap riowrite rlisten rpoll rread rreadv rrecv rrecvfrom
    rrecvmsg rselect rsend rsendmsg rsendto rsetsockopt rshutdown rsocket rwrite rwritev";

/// Returns the functions in the output of `nm`, without those that only providers may call.
fn parse_public_functions(nm_output: &str) -> BTreeSet<&str> {
    (nm_output.lines())
        .filter_map(|line| Some(line.split_once(" T ")?.1))
        .filter(|symbol| !symbol.contains("@IBVERBS_PRIVATE_"))
        .filter_map(|symbol| symbol.split('@').next())
        .collect()
}

fn assert_exports_are_covered(library_directory: &str) {
    let env = TestEnvironment::new(Mode::Embedded);
    let nm = "nm --dynamic --defined-only";
    let our_output = env
        .start(&format!("sh -c '{nm} $LD_PRELOAD'"))
        .expect_success();
    let script = format!("{nm} \"{library_directory}\"/lib{{ibverbs,rdmacm}}.so");
    let their_output = env.start_shell(&script).expect_success();
    let mut uncovered = parse_public_functions(&their_output);
    assert!(uncovered.contains("ibv_create_qp") && uncovered.contains("rdma_connect"));
    let our_functions = parse_public_functions(&our_output);
    for name in our_functions
        .into_iter()
        .chain(SAFE_EXPORTS.split_whitespace())
    {
        uncovered.remove(name);
    }
    assert!(
        uncovered.is_empty(),
        "define these, or add them to SAFE_EXPORTS: {uncovered:?}"
    );
}

#[test]
fn exports_of_system_rdma_core_are_covered() {
    assert_exports_are_covered("$(pkg-config --variable=libdir libibverbs)");
}

#[test]
fn exports_of_newest_rdma_core_are_covered() {
    if has_conda_rdma_core() {
        assert_exports_are_covered(&format!("{CONDA_PREFIX}/lib"));
    }
}

/// As `TestEnvironment::compile`, against conda-forge's headers and libraries.
fn compile_with_conda(env: &TestEnvironment, name: &str) {
    let script = format!(
        "cc -D_GNU_SOURCE -Wall -Werror -o {name} '{SOURCE_DIRECTORY}'/{{{name},common}}.c \
         -I'{CONDA_PREFIX}/include' -L'{CONDA_PREFIX}/lib' -libverbs -lrdmacm \
         -Wl,--disable-new-dtags,-rpath,'{CONDA_PREFIX}/lib'"
    );
    env.start_shell(&script).expect_success();
}

const LIBIBVERBS_CASE: &str = "./future_calls unknown_libibverbs_calls_fail";

#[test]
fn unknown_call_of_system_libibverbs_fails_with_eopnotsupp() {
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("future_calls");
    env.start(LIBIBVERBS_CASE).expect_success();
}

#[test]
fn unknown_call_of_newest_libibverbs_fails_with_eopnotsupp() {
    if has_conda_rdma_core() {
        let env = TestEnvironment::new(Mode::Embedded);
        compile_with_conda(&env, "future_calls");
        env.start(LIBIBVERBS_CASE).expect_success();
    }
}

#[test]
fn unknown_call_of_librdmacm_fails_with_eopnotsupp() {
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("future_calls");
    let script = format!(
        "echo 'RDMACM_1.0 {{ global: *; }}; RDMACM_1.2 {{}};' >versions
         cc -shared -fPIC -O2 -Wl,--version-script=versions,-soname,librdmacm.so.1 \
             -o librdmacm.so.1 '{SOURCE_DIRECTORY}/mock_librdmacm.c'
         LD_LIBRARY_PATH=$PWD {} ./future_calls unknown_librdmacm_call_fails",
        env.get_exec_prefix("server")
    );
    env.start_shell(&script).expect_success();
}

test_both_modes! {
    fn newest_rdma_core_tools_run(env) {
        if !has_conda_rdma_core() {
            return;
        }
        let bin = format!("{CONDA_PREFIX}/bin");
        let device_info = env.start(&format!("{bin}/ibv_devinfo -v")).expect_success();
        assert_contains(&device_info, "100.0 Gbps");
        let pingpong = format!("{bin}/ibv_rc_pingpong -g 0 -c -n 20");
        assert_contains(&env.run_pair_over_tcp(&pingpong), "20 iters in");
        let rping = format!("{bin}/rping -a $A -C 3 -V");
        let output = env.run_pair(&format!("{rping} -s"), &format!("{rping} -c -v"));
        assert_contains(&output, "rdma-ping-2:");
        let rstream = format!("{bin}/rstream -S 4096 -C 10 -I 1 -T v");
        let output = env.run_pair(&format!("{rstream} -b $A"), &format!("{rstream} -s $A"));
        assert_contains(&output, "custom");
    }

    fn calls_added_since_rdma_core_44_work(env) {
        if !has_conda_rdma_core() {
            return;
        }
        compile_with_conda(env, "new_calls");
        for case in [
            "reg_mr_ex_registers_and_validates_its_mask",
            "allocated_buffer_is_registered_within_its_bounds",
            "unsupported_features_fail_with_eopnotsupp",
            "resolved_addrinfo_is_queried_once",
            "user_events_arrive_in_order",
        ] {
            env.start(&format!("./new_calls {case}")).expect_success();
        }
    }
}
