/* Cases for `rnic exec --check`. Each has one bug, except those whose names start with "correct". */
#include "common.h"

#include <sys/mman.h>

enum { BUG_ID = 0x4d2, OTHER_ID = 77 };

static struct endpoint client, server;

static void connect_and_print_qp(void) {
    connect_endpoints(&client, &server);
    printf("QP %u", client.qp->qp_num);
    fflush(stdout);
}

static void post_write(uint64_t wr_id, unsigned flags) {
    struct ibv_send_wr *bad, *wr = build_request(IBV_WR_RDMA_WRITE, &client, &server, 5000);
    wr->wr_id = wr_id;
    wr->send_flags = flags;
    OK(ibv_post_send(client.qp, wr, &bad));
}

static void post_receive_into(struct ibv_mr *mr, uint64_t wr_id, int offset, int length) {
    struct ibv_sge sge = {(uintptr_t)mr->addr + offset, length, mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = wr_id, .sg_list = &sge, .num_sge = 1};
    OK(client.srq ? ibv_post_srq_recv(client.srq, &wr, &bad) : ibv_post_recv(client.qp, &wr, &bad));
}

static struct ibv_mr *map_and_register(void) {
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *mr = ibv_reg_mr(client.pd, page, 4096, ALL_ACCESS);
    CHECK(mr);
    return mr;
}

CASE(changed_send_buffer) {
    connect_and_print_qp();
    post_write(BUG_ID, IBV_SEND_SIGNALED);
    client.buffer[4321]++;
    expect_completion(&client, IBV_WC_SUCCESS);
}

CASE(changed_unsignaled_send_buffer) {
    connect_and_print_qp();
    post_write(BUG_ID, 0);
    client.buffer[4999]++;
    post_write(OTHER_ID, IBV_SEND_SIGNALED);
    expect_completion(&client, IBV_WC_SUCCESS);
}

CASE(changed_buffer_of_extended_qp) {
    create_resources(&client);
    struct ibv_cq_ex *cq = ibv_create_cq_ex(client.context, &(struct ibv_cq_init_attr_ex){.cqe = 16});
    CHECK(client.qp = ibv_create_qp_ex(client.context, &(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_RC, .send_cq = ibv_cq_ex_to_cq(cq), .recv_cq = client.cq, .cap = {4, 4, 1, 1},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = client.pd,
        .send_ops_flags = IBV_QP_EX_WITH_RDMA_WRITE}));
    OK(ibv_modify_qp(client.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_INIT, .port_num = 1},
                     IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    connect_and_print_qp();
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(client.qp);
    ibv_wr_start(qp);
    qp->wr_id = BUG_ID;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_rdma_write(qp, server.mr->rkey, (uintptr_t)server.buffer);
    ibv_wr_set_sge(qp, client.mr->lkey, (uintptr_t)client.buffer, 3);
    OK(ibv_wr_complete(qp));
    client.buffer[2]++;
    while (ibv_start_poll(cq, &(struct ibv_poll_cq_attr){0}) == ENOENT) continue;
    EQUAL(cq->status, IBV_WC_SUCCESS);
    ibv_end_poll(cq);
}

CASE(receive_posted_twice) {
    connect_and_print_qp();
    post_receive_into(client.mr, OTHER_ID, 0, 100);
    post_receive_into(client.mr, BUG_ID, 0, 100);
}

CASE(pool_buffer_posted_twice) {
    connect_and_print_qp();
    post_receive_into(client.mr, BUG_ID, 0, 100);
    post_receive_into(client.mr, OTHER_ID, 100, 100);
    post_receive_into(client.mr, BUG_ID, 0, 100);
}

CASE(overlapping_srq_receives) {
    create_resources(&client);
    CHECK(client.srq = ibv_create_srq(client.pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}}));
    printf("SRQ %u", client.srq->handle);
    post_receive_into(client.mr, BUG_ID, 0, 100);
    post_receive_into(client.mr, BUG_ID, 100, 100);
    post_receive_into(client.mr, BUG_ID, 199, 100);
}

CASE(deregistered_under_receive) {
    connect_and_print_qp();
    post_receive_into(client.mr, BUG_ID, 0, 100);
    OK(ibv_dereg_mr(client.mr));
}

CASE(deregistered_under_send) {
    connect_and_print_qp();
    post_write(BUG_ID, IBV_SEND_SIGNALED);
    OK(ibv_dereg_mr(client.mr));
}

CASE(unmapped_under_receive) {
    connect_and_print_qp();
    struct ibv_mr *mr = map_and_register();
    post_receive_into(mr, BUG_ID, 0, 100);
    OK(munmap(mr->addr, 4096));
}

CASE(cq_smaller_than_one_qp) {
    CHECK(client.cq = ibv_create_cq(get_cm_context(), DEPTH / 2, NULL, NULL, 0));
    connect_and_print_qp();
    post_write(BUG_ID, IBV_SEND_SIGNALED);
}

CASE(cq_smaller_than_two_qps) {
    CHECK(server.cq = client.cq = ibv_create_cq(get_cm_context(), DEPTH, NULL, NULL, 0));
    connect_and_print_qp();
    for (int index = 0; index < DEPTH; index++) post_receive(&server, index, 1);
    post_receive_into(client.mr, BUG_ID, 0, 100);
}

CASE(only_unsignaled_sends) {
    connect_and_print_qp();
    for (int index = 1; index <= DEPTH; index++) post_write(index == DEPTH ? BUG_ID : index, 0);
}

static void take_cq_event(void) {
    struct ibv_cq *cq;
    void *context;
    connect_endpoints(&client, &server);
    printf("CQ %u has 1", client.cq->handle);
    OK(ibv_req_notify_cq(client.cq, 0));
    post_write(OTHER_ID, IBV_SEND_SIGNALED);
    OK(ibv_get_cq_event(client.comp_channel, &cq, &context));
}

CASE(cq_event_unacknowledged_at_destroy) {
    take_cq_event();
    rdma_destroy_qp(client.id);
    for (int attempt = 0; attempt < 2; attempt++) EQUAL(ibv_destroy_cq(client.cq), EBUSY);
    ibv_ack_cq_events(client.cq, 1);
    OK(ibv_destroy_cq(client.cq));
}

CASE(cm_event_unacknowledged_at_exit) {
    connect_endpoints(&client, &server);
    printf("rdma_cm_id %p has 1", (void *)client.id);
    OK(rdma_disconnect(client.id));
    take_event(client.channel, RDMA_CM_EVENT_DISCONNECTED);
}

/* The peer's reply shows that an unsignaled request has been delivered. */
CASE(correct_reuse_after_reply) {
    connect_endpoints(&client, &server);
    post_receive_into(client.mr, 1, 8000, 8);
    post_write(2, 0);
    post_send(&server, build_request(IBV_WR_SEND, &server, &client, 8));
    expect_completion(&client, IBV_WC_SUCCESS);
    client.buffer[100]++;

    post_write(3, 0);
    server.buffer[BUFFER_SIZE - 1] = 1;
    struct ibv_send_wr *reply = build_request(IBV_WR_RDMA_WRITE, &server, &client, 1);
    reply->sg_list->addr += BUFFER_SIZE - 1;
    reply->wr.rdma.remote_addr += BUFFER_SIZE - 1;
    post_send(&server, reply);
    while (!((volatile unsigned char *)client.buffer)[BUFFER_SIZE - 1]) usleep(100);
    client.buffer[100]++;
    post_write(4, IBV_SEND_SIGNALED);
    expect_completion(&client, IBV_WC_SUCCESS);
}

CASE(correct_teardown) {
    take_cq_event();
    expect_completion(&client, IBV_WC_SUCCESS);
    ibv_ack_cq_events(client.cq, 1);
    struct ibv_mr *mr = map_and_register();
    for (int index = 0; index < 3; index++) post_receive_into(mr, 1, 0, 100);
    OK(ibv_modify_qp(client.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    OK(munmap(mr->addr, 4096));
    OK(ibv_dereg_mr(mr));
    rdma_destroy_qp(client.id);
    OK(ibv_destroy_cq(client.cq));
}
