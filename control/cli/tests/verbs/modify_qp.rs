//! Validation in `ibv_modify_qp`. The cases are in `programs/modify_qp.c`.

test_both_modes! {
    fn masks_and_values_are_validated(env) {
        env.compile("modify_qp");
        env.start("./modify_qp masks_and_values_are_validated").expect_success();
        env.start("./modify_qp masks_are_validated_on_the_cm_context").expect_success();
    }

    fn attributes_from_rdma_cm_are_accepted(env) {
        env.compile("modify_qp");
        let log = env.run_case("", "modify_qp", "attributes_from_rdma_cm_are_accepted");
        assert!(!log.contains("ECE"), "{log}");
        env.start("--iwarp ./modify_qp attributes_from_rdma_cm_are_accepted").expect_success();
        env.start("--iwarp ./modify_qp iwarp_accepts_state_only_masks_for_rdma_cm").expect_success();
    }

    fn ack_timeout_option_is_reported(env) {
        env.compile("modify_qp");
        env.start("./modify_qp ack_timeout_option_is_reported").expect_success();
    }
}
