/* QPs connected without rdma_cm, as on InfiniBand and RoCE. */
#include "transitions.h"

static struct endpoint a, b;

CASE(send_waits_for_peer_to_reach_rtr) {
    /* 34 s with a retry_cnt of 7. */
    qp_attr.timeout = 20;
    for (int order = 0; order < 2; order++) {
        struct endpoint ends[2] = {0}, *sender = &ends[order], *receiver = &ends[!order];
        move_to_init(&ends[0]);
        move_to_init(&ends[1]);
        move_to_rts(sender, receiver);
        fill_pattern(sender->buffer, 100, 1);
        post_send(sender, build_request(IBV_WR_SEND, sender, receiver, 100));
        post_receive(receiver, 0, 100);
        sleep(2);
        expect_no_completion(sender);
        move_to_rtr(receiver, sender);
        expect_completion(receiver, IBV_WC_SUCCESS);
        expect_completion(sender, IBV_WC_SUCCESS);
        CHECK(has_pattern(receiver->buffer, 100, 1));
        CHECK(query_state(sender) == IBV_QPS_RTS && query_state(receiver) == IBV_QPS_RTR);
    }
}

CASE(lid_addressing_works_within_one_rnic) {
    struct ibv_port_attr port;
    OK(ibv_query_port(get_cm_context(), 1, &port));
    qp_attr.ah_attr = (struct ibv_ah_attr){.dlid = port.lid, .port_num = 1};
    connect_qps(&a, &b);
    check_send_receive(&a, &b);
}

CASE(qp_can_connect_to_itself) {
    move_to_init(&a);
    move_to_rts(&a, &a);
    fill_pattern(a.buffer, 100, 1);
    post_receive(&a, 100, 100);
    post_send(&a, build_request(IBV_WR_SEND, &a, &a, 100));
    expect_completion(&a, IBV_WC_SUCCESS);
    expect_completion(&a, IBV_WC_SUCCESS);
    CHECK(has_pattern(a.buffer + 100, 100, 1));
}

CASE(only_dest_qp_num_can_connect) {
    struct endpoint before = {0}, after = {0};
    move_to_init(&before);
    move_to_init(&a);
    move_to_init(&b);
    move_to_init(&after);
    move_to_rts(&b, &a);
    struct endpoint *other_qps[] = {&before, &after};
    for (int i = 0; i < 2; i++) {
        move_to_rts(other_qps[i], &b);
        fill_pattern(other_qps[i]->buffer, 8, 1);
        post_send(other_qps[i], build_request(IBV_WR_RDMA_WRITE, other_qps[i], &b, 8));
    }
    expect_no_completion(&b);
    EQUAL(b.buffer[0], 0);
    move_to_rts(&a, &b);
    check_send_receive(&a, &b);
}

CASE(qps_of_different_types_do_not_connect) {
    qp_attr.timeout = 1;
    struct ibv_qp_init_attr attributes = make_qp_attributes(&b);
    attributes.qp_type = IBV_QPT_UC;
    CHECK(b.qp = ibv_create_qp(b.pd, &attributes));
    connect_qps(&a, &b);
    post_send(&a, build_request(IBV_WR_RDMA_WRITE, &a, &b, 8));
    expect_completion(&a, IBV_WC_RETRY_EXC_ERR);
}

CASE(atomic_write_stores_an_aligned_word) {
    struct ibv_send_wr *bad, *wr;
    connect_qps(&a, &b);
    fill_pattern(a.buffer, 8, 1);
    wr = build_request(IBV_WR_ATOMIC_WRITE, &a, &b, 8);
    EQUAL(ibv_post_send(a.qp, wr, &bad), EINVAL);
    wr->send_flags |= IBV_SEND_INLINE;
    post_send(&a, wr);
    EQUAL(expect_completion(&a, IBV_WC_SUCCESS).opcode, IBV_WC_ATOMIC_WRITE);
    CHECK(has_pattern(b.buffer, 8, 1));
    wr->wr.rdma.remote_addr += 4;
    post_send(&a, wr);
    expect_completion(&a, IBV_WC_REM_INV_REQ_ERR);
    CHECK(has_pattern(b.buffer, 8, 1) && !b.buffer[8]);
}

CASE(qp_is_reusable_after_reset) {
    for (int round = 0; round < 20; round++) {
        connect_qps(&a, &b);
        check_send_receive(&a, &b);
        post_receive(&b, 1, 1);
        modify_state(&b, IBV_QPS_RESET, 0);
        modify_state(&a, IBV_QPS_RESET, 0);
        EQUAL(query_state(&a), IBV_QPS_RESET);
    }
}

CASE(error_state_flushes_wqes) {
    move_to_init(&a);
    post_receive(&a, 5, 1);
    modify_state(&a, IBV_QPS_ERR, 0);
    EQUAL(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 5);
}

CASE(peer_loss_is_reported_only_after_post_send) {
    connect_qps(&a, &b);
    check_send_receive(&a, &b);
    post_receive(&a, 0, 1);
    OK(ibv_destroy_qp(b.qp));
    expect_no_completion(&a);
    EQUAL(query_state(&a), IBV_QPS_RTS);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    expect_completion(&a, IBV_WC_RETRY_EXC_ERR);
    expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
}

CASE(send_carries_immediate_data) {
    connect_qps(&a, &b);
    struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_IMM, &a, &b, 3000);
    wr->imm_data = htonl(0xfeedbeef);
    fill_pattern(a.buffer, 3000, 1);
    post_receive(&b, 0, BUFFER_SIZE);
    post_send(&a, wr);
    struct ibv_wc wc = expect_completion(&b, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM && wc.byte_len == 3000);
    CHECK(ntohl(wc.imm_data) == 0xfeedbeef && has_pattern(b.buffer, 3000, 1));
}

CASE(remote_access_error_is_reported_on_failing_write) {
    connect_qps(&a, &b);
    struct ibv_send_wr valid_wr = *build_request(IBV_WR_RDMA_WRITE, &a, &b, 64), list[] = {valid_wr, valid_wr, valid_wr};
    for (int i = 0; i < 3; i++) {
        list[i].wr_id = i;
        list[i].next = i < 2 ? &list[i + 1] : NULL;
    }
    list[1].wr.rdma.remote_addr += BUFFER_SIZE;
    post_send(&a, list);
    EQUAL(expect_completion(&a, IBV_WC_SUCCESS).wr_id, 0);
    EQUAL(expect_completion(&a, IBV_WC_REM_ACCESS_ERR).wr_id, 1);
    EQUAL(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
    EQUAL(query_state(&a), IBV_QPS_ERR);
}

static void expect_error(enum ibv_wr_opcode opcode, int lkey_xor, int rkey_xor, int offset, enum ibv_wc_status status) {
    connect_qps(&a, &b);
    struct ibv_send_wr *wr = build_request(opcode, &a, &b, 8);
    wr->sg_list->lkey ^= lkey_xor;
    *(opcode == IBV_WR_ATOMIC_FETCH_AND_ADD ? &wr->wr.atomic.rkey : &wr->wr.rdma.rkey) ^= rkey_xor;
    wr->wr.rdma.remote_addr += offset;
    fill_pattern(b.buffer, 16, 1);
    post_send(&a, wr);
    expect_completion(&a, status);
    CHECK(!a.buffer[0] && has_pattern(b.buffer, 16, 1));
    modify_state(&a, IBV_QPS_RESET, 0);
    modify_state(&b, IBV_QPS_RESET, 0);
}

CASE(errors_have_infiniband_precedence) {
    expect_error(IBV_WR_RDMA_WRITE, 1, 1, 0, IBV_WC_LOC_PROT_ERR);
    expect_error(IBV_WR_RDMA_READ, 1, 0, 0, IBV_WC_LOC_PROT_ERR);
    expect_error(IBV_WR_RDMA_READ, 1, 1, 0, IBV_WC_REM_ACCESS_ERR);
    expect_error(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0, 0, IBV_WC_LOC_PROT_ERR);
    expect_error(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 1, 0, IBV_WC_REM_ACCESS_ERR);
    expect_error(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 1, 1, IBV_WC_REM_INV_REQ_ERR);
}

CASE(qp_access_flags_are_enforced) {
    qp_attr.qp_access_flags = IBV_ACCESS_REMOTE_READ;
    connect_qps(&a, &b);
    post_send(&a, build_request(IBV_WR_RDMA_READ, &a, &b, 8));
    expect_completion(&a, IBV_WC_SUCCESS);
    fill_pattern(a.buffer, 8, 1);
    post_send(&a, build_request(IBV_WR_RDMA_WRITE, &a, &b, 8));
    expect_completion(&a, IBV_WC_REM_INV_REQ_ERR);
    EQUAL(b.buffer[0], 0);
}

CASE(send_longer_than_receive_fails_on_both_sides) {
    connect_qps(&a, &b);
    post_receive(&b, 0, 10);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 11));
    expect_completion(&b, IBV_WC_LOC_LEN_ERR);
    expect_completion(&a, IBV_WC_REM_INV_REQ_ERR);
}

CASE(send_without_receive_exceeds_rnr_retry) {
    qp_attr.rnr_retry = 1;
    connect_qps(&a, &b);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    expect_completion(&a, IBV_WC_RNR_RETRY_EXC_ERR);
}

CASE(absent_peer_exceeds_retry_cnt) {
    qp_attr.timeout = 8;
    qp_attr.retry_cnt = 1;
    move_to_init(&a);
    move_to_init(&b);
    move_to_rts(&a, &b);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    expect_completion(&a, IBV_WC_RETRY_EXC_ERR);
}

CASE(out_of_order_transitions_are_rejected) {
    struct ibv_send_wr *bad;
    move_to_init(&a);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_SEND, &a, &a, 1), &bad), EINVAL);
    qp_attr.qp_state = IBV_QPS_RTR;
    EQUAL(ibv_modify_qp(a.qp, &qp_attr, IBV_QP_STATE | IBV_QP_DEST_QPN), EINVAL);
    EQUAL(query_state(&a), IBV_QPS_INIT);
}
