//! Conformance to the libibverbs and librdmacm man pages. The cases are in `programs/`.

use std::fs;

use crate::environment::{Mode, TestEnvironment, assert_contains};

test_c_cases! {
    cm {
        ipv6_only_listener_leaves_ipv4_port_free
        remote_access_can_be_revoked_on_connected_qp
        passive_side_can_send_first
        accept_after_five_seconds_succeeds
        request_and_reject_carry_private_data
        port_is_in_use_until_listener_is_destroyed
        off_link_address_fails_bind_and_resolve
        ipv4_and_ipv6_connect_and_report_addresses
        channel_supports_epoll_and_nonblocking_mode
        signal_or_cancellation_interrupts_get_cm_event
        migrate_id_moves_pending_events
        application_created_qps_connect
        disconnect_delivers_sent_data_and_flushes_receives
        thousand_teardowns_on_shared_queue_leak_nothing
    }
    work_requests {
        sends_wait_for_late_receives
        read_sink_needs_only_local_write_and_grants_no_remote_access
        write_with_immediate_consumes_one_receive_after_placement
        atomics_return_the_old_value
        sge_lists_gather_and_scatter_stack_memory
        every_sge_count_up_to_max_sge_works
        type_1_mw_grants_only_its_range
        send_with_invalidate_invalidates_type_2_mw
        mr_uses_latest_iova_and_access_flags
        batch_is_posted_atomically
        threads_share_qp_and_cq
    }
    queues {
        armed_cq_raises_one_event_of_requested_kind
        resized_cq_keeps_completion_order
        cq_overrun_raises_async_event
        extended_cq_returns_each_field
        srq_limit_event_is_raised_once
        destroying_object_in_use_fails
        parent_domain_shares_its_pd_and_counts_its_own_objects
        post_list_stops_at_first_request_over_capacity
    }
    modify_qp {
        connection_attributes_are_reported
    }
    slots {
        send_slots_are_freed_by_polling
        receive_slots_are_freed_by_polling
        srq_slots_are_freed_by_polling
        flushes_cannot_overflow_a_cq_sized_for_its_queues
        destroy_removes_cqes_from_both_cqs
        destroy_frees_cq_slots_and_keeps_other_cqes_in_order
        reset_removes_earlier_cqes_and_frees_slots
        destroy_removes_cqes_from_a_resized_extended_cq
        destroy_frees_srq_slots
        destroy_frees_the_srq_slot_of_a_partly_received_message
        concurrent_pollers_get_no_cqe_of_a_destroyed_qp
        teardown_succeeds_while_another_thread_handles_events
    }
    out_of_band {
        send_waits_for_peer_to_reach_rtr
        lid_addressing_works_within_one_rnic
        qp_can_connect_to_itself
        only_dest_qp_num_can_connect
        qps_of_different_types_do_not_connect
        atomic_write_stores_an_aligned_word
        qp_is_reusable_after_reset
        error_state_flushes_wqes
        peer_loss_is_reported_only_after_post_send
        send_carries_immediate_data
        remote_access_error_is_reported_on_failing_write
        errors_have_infiniband_precedence
        qp_access_flags_are_enforced
        send_longer_than_receive_fails_on_both_sides
        send_without_receive_exceeds_rnr_retry
        absent_peer_exceeds_retry_cnt
        out_of_order_transitions_are_rejected
    }
    uc {
        reads_atomics_and_reliable_attributes_are_rejected
        unacceptable_messages_are_dropped
        sender_outlives_absent_and_failed_peer
        local_error_halts_only_the_send_queue
    }
    xrc {
        each_request_uses_its_srq_and_that_pd
        polling_frees_the_slot_and_destroying_removes_the_cqes
        file_identifies_the_domain
    }
    process_state {
        threads_start_lazily_and_affinity_and_signals_are_unchanged
        write_is_placed_while_program_polls_memory
        blocked_program_uses_little_cpu
        fork_and_system_preserve_connections
        dlopen_of_rdma_core_returns_rnic_library
    }
}

#[test]
fn accept_after_timeout_fails_once_on_each_side() {
    let env = TestEnvironment::with_config(Mode::Embedded, "[mpa]\nsetup_timeout = '1s'");
    let case = "accept_after_timeout_fails_once_on_each_side";
    assert_contains(&env.run_case("", "cm", case), "connection with 192.0.2.1");
}

test_both_modes! {
    fn reported_limits_are_enforced_and_logged(env) {
        let errors = env.run_case("", "queues", "reported_limits_are_enforced");
        assert_contains(&errors, "1024");
    }

    fn each_unsupported_feature_is_logged_once(env) {
        let errors = env.run_case("", "queues", "unsupported_features_are_rejected");
        assert_eq!(errors.matches("rnic does not support").count(), 2, "{errors}");
    }

    fn strict_mode_rejects_and_logs_iwarp_violations(env) {
        for (case, reason) in [
            ("send_without_receive", "receive"),
            ("read_into_mr_without_remote_write", "remote write"),
            ("opcodes_unsupported_by_iwarp_adapters", "do not support Send with Immediate"),
        ] {
            assert_contains(&env.run_case("--strict", "strict", case), reason);
        }
    }
}

#[test]
fn killed_dataplane_flushes_outstanding_wqes() {
    // This mode starts no dataplane, so the test can start one and kill it.
    let env = TestEnvironment::new(Mode::Embedded);
    env.compile("flush");
    let dataplane = env
        .start_shell("exec $RNIC run server.toml")
        .wait_for_output("ready");
    let pid = dataplane.id();
    (env.start_shell(&format!(
        "DATAPLANE_PID={pid} exec $RNIC exec ./flush killed_dataplane"
    )))
    .expect_success();
}

/// The remaining system calls transfer the shard between the program and the progress thread.
#[test]
fn posting_and_polling_make_no_system_call() {
    for mode in [Mode::Embedded, Mode::Attached] {
        let env = TestEnvironment::new(mode);
        env.run_case(
            "strace -o trace",
            "process_state",
            "ten_thousand_exchanges_between_markers",
        );
        let trace = fs::read_to_string(env.get_path("trace")).unwrap();
        let traced_calls = trace.split("getppid").nth(1).unwrap();
        assert!(traced_calls.lines().count() < 500, "{traced_calls}");
    }
}
