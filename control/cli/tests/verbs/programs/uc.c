/* UC QPs. */
#include "transitions.h"

static struct endpoint a, b;

static void create_uc_qps(void) {
    struct endpoint *endpoints[] = {&a, &b};
    for (int i = 0; i < 2; i++) {
        struct ibv_qp_init_attr attributes = make_qp_attributes(endpoints[i]);
        attributes.qp_type = IBV_QPT_UC;
        CHECK(endpoints[i]->qp = ibv_create_qp(endpoints[i]->pd, &attributes));
    }
}

static void run_request(struct ibv_send_wr *wr) {
    post_send(&a, wr);
    expect_completion(&a, IBV_WC_SUCCESS);
}

CASE(reads_atomics_and_reliable_attributes_are_rejected) {
    struct ibv_send_wr *bad;
    create_uc_qps();
    connect_qps(&a, &b);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_RDMA_READ, &a, &b, 8), &bad), EINVAL);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_ATOMIC_FETCH_AND_ADD, &a, &b, 8), &bad), EINVAL);
    EQUAL(ibv_modify_qp(a.qp, &qp_attr, IBV_QP_MIN_RNR_TIMER), EINVAL);
    check_send_receive(&a, &b);
}

CASE(unacceptable_messages_are_dropped) {
    create_uc_qps();
    connect_qps(&a, &b);
    /* No receive is posted. */
    run_request(build_request(IBV_WR_RDMA_WRITE_WITH_IMM, &a, &b, 8));
    run_request(build_request(IBV_WR_SEND, &a, &b, BUFFER_SIZE));
    run_request(build_request(IBV_WR_SEND_WITH_IMM, &a, &b, 1));
    post_receive(&b, 7, 100);

    /* Each Write starts before the MR. Its later segments, which lie inside, are dropped too. */
    fill_pattern(a.buffer, BUFFER_SIZE, 1);
    for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_RDMA_WRITE_WITH_IMM; opcode++) {
        struct ibv_send_wr *wr = build_request(opcode, &a, &b, BUFFER_SIZE);
        wr->wr.rdma.remote_addr -= 8;
        run_request(wr);
    }
    for (int i = 0; i < BUFFER_SIZE; i++) EQUAL(b.buffer[i], 0);

    run_request(build_request(IBV_WR_SEND, &a, &b, 50));
    struct ibv_wc wc = expect_completion(&b, IBV_WC_SUCCESS);
    CHECK(wc.wr_id == 7 && wc.opcode == IBV_WC_RECV && wc.byte_len == 50 && !wc.wc_flags);

    /* This Write overruns the MR after its first segments. The next message keeps its immediate data. */
    struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE, &a, &b, BUFFER_SIZE);
    wr->wr.rdma.remote_addr += BUFFER_SIZE - 100000;
    run_request(wr);
    for (int opcode = IBV_WR_SEND_WITH_IMM; opcode >= IBV_WR_RDMA_WRITE_WITH_IMM; opcode -= 2) {
        post_receive(&b, 0, BUFFER_SIZE);
        (wr = build_request(opcode, &a, &b, 70000))->imm_data = opcode;
        run_request(wr);
        wc = expect_completion(&b, IBV_WC_SUCCESS);
        CHECK(wc.wc_flags == IBV_WC_WITH_IMM && wc.imm_data == opcode && wc.byte_len == 70000);
        CHECK(has_pattern(b.buffer, 70000, 1));
    }
    CHECK(query_state(&a) == IBV_QPS_RTS && query_state(&b) == IBV_QPS_RTS);
}

static void check_both_directions(void) {
    /* This waits until the shard of `a` has stopped dropping its messages. */
    EQUAL(query_state(&a), IBV_QPS_RTS);
    check_send_receive(&a, &b);
    check_send_receive(&b, &a);
}

CASE(sender_outlives_absent_and_failed_peer) {
    create_uc_qps();
    move_to_init(&a);
    move_to_init(&b);
    move_to_rts(&a, &b);
    run_request(build_request(IBV_WR_SEND, &a, &b, 1));
    move_to_rts(&b, &a);
    check_both_directions();

    post_receive(&b, 0, 10);
    run_request(build_request(IBV_WR_SEND, &a, &b, 11));
    expect_completion(&b, IBV_WC_LOC_LEN_ERR);
    run_request(build_request(IBV_WR_SEND, &a, &b, 1));
    CHECK(query_state(&a) == IBV_QPS_RTS && query_state(&b) == IBV_QPS_ERR);

    modify_state(&b, IBV_QPS_RESET, 0);
    move_to_init(&b);
    move_to_rts(&b, &a);
    check_both_directions();
}

CASE(local_error_halts_only_the_send_queue) {
    create_uc_qps();
    connect_qps(&a, &b);
    check_both_directions();
    for (int opcode = IBV_WR_RDMA_WRITE; opcode <= IBV_WR_SEND_WITH_IMM; opcode++) {
        post_receive(&b, 0, BUFFER_SIZE);
        struct ibv_send_wr *wr = build_request(opcode, &a, &b, 70000);
        wr->sg_list->lkey ^= 1;
        post_send(&a, wr);
        post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
        expect_completion(&a, IBV_WC_LOC_PROT_ERR);
        expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
        EQUAL(query_state(&a), IBV_QPS_SQE);
        check_send_receive(&b, &a);

        post_send(&a, build_request(IBV_WR_SEND, &a, &b, 2));
        modify_state(&a, IBV_QPS_RTS, 0);
        post_send(&a, build_request(IBV_WR_SEND, &a, &b, 3));
        expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
        expect_completion(&a, IBV_WC_SUCCESS);
        struct ibv_wc wc = expect_completion(&b, IBV_WC_SUCCESS);
        CHECK(wc.byte_len == 3 && !wc.wc_flags && query_state(&a) == IBV_QPS_RTS);
    }

    /* The state also exists without a peer, and a reset ends it. */
    modify_state(&b, IBV_QPS_RESET, 0);
    struct ibv_send_wr *wr = build_request(IBV_WR_LOCAL_INV, &a, &b, 0);
    wr->invalidate_rkey = a.mr->rkey ^ 1;
    post_send(&a, wr);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    expect_completion(&a, IBV_WC_MW_BIND_ERR);
    expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
    EQUAL(query_state(&a), IBV_QPS_SQE);
    modify_state(&a, IBV_QPS_RESET, 0);
    connect_qps(&a, &b);
    check_both_directions();
}
