//! The eight perftest programs, with rdma_cm and with out-of-band connections.

use crate::environment::TestEnvironment;

const PROGRAMS: [&str; 8] = [
    "ib_send_lat",
    "ib_write_lat",
    "ib_read_lat",
    "ib_atomic_lat",
    "ib_send_bw",
    "ib_write_bw",
    "ib_read_bw",
    "ib_atomic_bw",
];

const VARIANTS: [&str; 8] = [
    "ib_write_bw -b",
    "ib_send_bw -b",
    "ib_send_lat -e",
    "ib_read_bw -e",
    "ib_send_bw --use-srq",
    "ib_write_bw -q 64 -s 4096",
    "ib_atomic_bw -A CMP_AND_SWAP",
    "ib_send_lat -I 236 -s 236",
];

/// The number of message sizes that `-a` runs: 2 bytes to 8 MiB.
const SIZE_COUNT: usize = 23;

fn run_with_rdma_cm(env: &TestEnvironment, program: &str) -> String {
    env.run_pair(&format!("{program} -R"), &format!("{program} -R $A"))
}

fn run_out_of_band(env: &TestEnvironment, program: &str) -> String {
    env.run_pair_over_tcp(program)
}

/// Runs `program` with `run_pair`, and checks that it prints `row_count` rows of results.
fn check_program(
    env: &TestEnvironment,
    run_pair: fn(&TestEnvironment, &str) -> String,
    program: &str,
    row_count: usize,
) {
    let output = run_pair(env, &format!("{program} -F -n 20"));
    let is_result = |line: &&str| {
        let mut words = line.split_whitespace();
        words.clone().count() >= 5 && words.all(|word| word.parse::<f64>().is_ok())
    };
    assert_eq!(
        output.lines().filter(is_result).count(),
        row_count,
        "{output}"
    );
}

fn run_variants(env: &TestEnvironment, run_pair: fn(&TestEnvironment, &str) -> String) {
    for variant in VARIANTS {
        check_program(env, run_pair, variant, 1);
    }
    check_program(env, run_pair, "ib_write_lat -a", SIZE_COUNT);
}

test_both_modes! {
    fn all_programs_with_rdma_cm(env) {
        PROGRAMS.iter().for_each(|program| check_program(env, run_with_rdma_cm, program, 1));
    }

    fn all_programs_out_of_band(env) {
        PROGRAMS.iter().for_each(|program| check_program(env, run_out_of_band, program, 1));
    }

    fn programs_on_an_iwarp_device(env) {
        check_program(env, run_with_rdma_cm, "--iwarp ib_send_bw", 1);
        check_program(env, run_out_of_band, "--iwarp ib_read_bw", 1);
    }

    fn options_with_rdma_cm(env) {
        run_variants(env, run_with_rdma_cm);
    }

    fn options_out_of_band(env) {
        run_variants(env, run_out_of_band);
    }
}
