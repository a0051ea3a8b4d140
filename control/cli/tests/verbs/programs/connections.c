/* Delivery and error reporting between two rnic endpoints. */
#include "common.h"

enum { PORT = 7471, MESSAGE_COUNT = 3, MESSAGE_LENGTH = 5000, PAIR_COUNT = 300 };

/* Posts its receives only after the sender has exited. */
CASE(receive_after_sender_exits) {
    struct endpoint server = {0};
    struct rdma_cm_id *listener;
    struct sockaddr_storage local = parse_address(getenv("A"), PORT);
    OK(rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&local));
    OK(rdma_listen(listener, 1));
    take_request(&server, listener);
    create_qp(&server);
    OK(rdma_accept(server.id, NULL));
    expect_event(server.channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_event(server.channel, RDMA_CM_EVENT_DISCONNECTED);
    for (int index = 0; index < MESSAGE_COUNT; index++) {
        post_receive(&server, 0, BUFFER_SIZE);
        EQUAL(expect_completion(&server, IBV_WC_SUCCESS).byte_len, MESSAGE_LENGTH);
        CHECK(has_pattern(server.buffer, MESSAGE_LENGTH, index));
    }
    post_receive(&server, 0, BUFFER_SIZE);
    expect_completion(&server, IBV_WC_WR_FLUSH_ERR);
}

CASE(send_and_exit) {
    struct endpoint client = {0};
    struct sockaddr_storage remote = parse_address(getenv("A"), PORT);
    resolve_route(&client, (struct sockaddr *)&remote);
    create_qp(&client);
    OK(rdma_connect(client.id, NULL));
    expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
    for (int index = 0; index < MESSAGE_COUNT; index++) {
        fill_pattern(client.buffer, MESSAGE_LENGTH, index);
        post_send(&client, build_request(IBV_WR_SEND, &client, &client, MESSAGE_LENGTH));
        expect_completion(&client, IBV_WC_SUCCESS);
    }
}

/* Runs with an rdma.receive_wait far below the delay of its receive. */
CASE(rnr_retry_count_7_waits) {
    struct endpoint client = {0}, server = {0};
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&client, rdma_get_local_addr(listener));
    create_qp(&client);
    OK(rdma_connect(client.id, &(struct rdma_conn_param){.rnr_retry_count = 7}));
    take_request(&server, listener);
    create_qp(&server);
    OK(rdma_accept(server.id, &(struct rdma_conn_param){0}));
    expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
    post_send(&client, build_request(IBV_WR_SEND, &client, &server, 8));
    usleep(500000);
    post_receive(&server, 0, BUFFER_SIZE);
    expect_completion(&server, IBV_WC_SUCCESS);
    expect_completion(&client, IBV_WC_SUCCESS);
}

static void check_send_with_immediate(struct endpoint *from, struct endpoint *to, uint32_t value) {
    post_receive(to, 0, BUFFER_SIZE);
    fill_pattern(from->buffer, MESSAGE_LENGTH, value & 0xFF);
    struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_IMM, from, to, MESSAGE_LENGTH);
    wr->imm_data = htonl(value);
    post_send(from, wr);
    struct ibv_wc wc = expect_completion(to, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.wc_flags & IBV_WC_WITH_IMM);
    EQUAL(ntohl(wc.imm_data), value);
    CHECK(wc.byte_len == MESSAGE_LENGTH && has_pattern(to->buffer, MESSAGE_LENGTH, value & 0xFF));
    expect_completion(from, IBV_WC_SUCCESS);
}

CASE(send_with_immediate) {
    struct endpoint client = {0}, server = {0};
    connect_endpoints(&client, &server);
    check_send_with_immediate(&client, &server, 0x11223344);
    check_send_with_immediate(&server, &client, 0x55667788);
}

CASE(bad_rkey_fails_that_write) {
    struct endpoint client = {0}, server = {0};
    connect_endpoints(&client, &server);
    struct ibv_send_wr wrs[3], *bad;
    for (int index = 0; index < 3; index++) {
        wrs[index] = *build_request(IBV_WR_RDMA_WRITE, &client, &server, 8);
        wrs[index].wr_id = index;
        wrs[index].next = index < 2 ? &wrs[index + 1] : NULL;
    }
    wrs[1].wr.rdma.rkey ^= 1;
    OK(ibv_post_send(client.qp, wrs, &bad));
    EQUAL(expect_completion(&client, IBV_WC_SUCCESS).wr_id, 0);
    EQUAL(expect_completion(&client, IBV_WC_REM_ACCESS_ERR).wr_id, 1);
    EQUAL(expect_completion(&client, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
}

static void move_to_rts(struct ibv_qp *qp, struct ibv_qp *peer) {
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .port_num = 1, .qp_access_flags = REMOTE_ACCESS, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = peer->qp_num, .ah_attr = {.port_num = 1}, .timeout = 14, .retry_cnt = 7};
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PORT | IBV_QP_PKEY_INDEX | IBV_QP_ACCESS_FLAGS));
    attr.qp_state = IBV_QPS_RTR;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN |
                                    IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER));
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY |
                                    IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC));
}

/* More pairs than the RNIC connects at once. */
CASE(staggered_pairs_connect) {
    static struct ibv_qp *qps[2][PAIR_COUNT];
    struct endpoint endpoint = {0};
    struct ibv_qp_init_attr attributes = make_qp_attributes(&endpoint);
    for (int side = 0; side < 2; side++)
        for (int index = 0; index < PAIR_COUNT; index++)
            CHECK(qps[side][index] = ibv_create_qp(endpoint.pd, &attributes));
    for (int side = 0; side < 2; side++)
        for (int index = 0; index < PAIR_COUNT; index++) move_to_rts(qps[side][index], qps[!side][index]);
    for (int side = 0; side < 2; side++) {
        for (int index = 0; index < PAIR_COUNT; index++) {
            endpoint.qp = qps[side][index];
            post_send(&endpoint, build_request(IBV_WR_RDMA_WRITE, &endpoint, &endpoint, 0));
            EQUAL(expect_completion(&endpoint, IBV_WC_SUCCESS).qp_num, endpoint.qp->qp_num);
        }
    }
}
