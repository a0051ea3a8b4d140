/* Cases for injected faults and for stalls. A stalled case prints "stalled", and waits for a signal. */
#include "common.h"

#include <signal.h>

static struct endpoint client, server;

static void post_numbered_writes(int count) {
    for (int index = 1; index <= count; index++) {
        struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE, &client, &server, 1);
        client.buffer[index] = index;
        wr->wr_id = index;
        wr->sg_list->addr += index;
        wr->wr.rdma.remote_addr += index;
        post_send(&client, wr);
    }
}

/* Three requests succeed, and the later ones place nothing. */
static void expect_fault_after_3(enum ibv_wc_status status) {
    connect_endpoints(&client, &server);
    post_numbered_writes(5);
    for (int index = 1; index <= 3; index++) EQUAL(expect_completion(&client, IBV_WC_SUCCESS).wr_id, index);
    EQUAL(expect_completion(&client, status).wr_id, 4);
    EQUAL(expect_completion(&client, IBV_WC_WR_FLUSH_ERR).wr_id, 5);
    expect_event(client.channel, RDMA_CM_EVENT_DISCONNECTED);
    expect_event(server.channel, RDMA_CM_EVENT_DISCONNECTED);
    OK(memcmp(server.buffer, "\0\1\2\3\0\0", 6));
}

CASE(error_after_3) { expect_fault_after_3(IBV_WC_RETRY_EXC_ERR); }

CASE(disconnect_after_3) { expect_fault_after_3(IBV_WC_WR_FLUSH_ERR); }

CASE(delay_of_100_ms) {
    connect_endpoints(&client, &server);
    for (int round = 0; round < 2; round++) {
        double start_time = get_seconds();
        OK(ibv_req_notify_cq(client.cq, 0));
        post_numbered_writes(3);
        CHECK(round > 0 || wait_readable(client.comp_channel->fd, 30000));
        for (int index = 1; index <= 3; index++) EQUAL(expect_completion(&client, IBV_WC_SUCCESS).wr_id, index);
        CHECK(get_seconds() - start_time >= 0.099);
    }
}

CASE(reliable_delivery) {
    connect_endpoints(&client, &server);
    post_numbered_writes(20);
    for (int index = 1; index <= 20; index++) EQUAL(expect_completion(&client, IBV_WC_SUCCESS).wr_id, index);
    OK(memcmp(server.buffer, client.buffer, 21));
}

CASE(total_loss) {
    connect_endpoints(&client, &server);
    post_numbered_writes(1);
    expect_completion(&client, IBV_WC_RETRY_EXC_ERR);
}

/* Moves a new QP of `endpoint` to INIT. */
static void create_unconnected_qp(struct endpoint *endpoint, enum ibv_qp_type type) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    attributes.qp_type = type;
    CHECK(endpoint->qp = ibv_create_qp(endpoint->pd, &attributes));
    struct ibv_qp_attr init = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = 1};
    int mask = IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT;
    OK(ibv_modify_qp(endpoint->qp, &init, mask | (type == IBV_QPT_UD ? IBV_QP_QKEY : IBV_QP_ACCESS_FLAGS)));
}

static struct ibv_ah_attr get_own_path(struct endpoint *endpoint) {
    struct ibv_ah_attr path = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1};
    OK(ibv_query_gid(endpoint->context, 1, 0, &path.grh.dgid));
    return path;
}

static void move_to_rts(struct endpoint *endpoint, struct endpoint *peer) {
    struct ibv_qp_attr attributes = {
        .qp_state = IBV_QPS_RTR, .path_mtu = IBV_MTU_1024, .dest_qp_num = peer->qp->qp_num,
        .ah_attr = get_own_path(endpoint), .rnr_retry = 7, .min_rnr_timer = 14};
    bool is_rc = endpoint->qp->qp_type == IBV_QPT_RC, is_ud = endpoint->qp->qp_type == IBV_QPT_UD;
    int mask = is_ud ? 0 : IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN;
    mask |= is_rc ? IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER : 0;
    OK(ibv_modify_qp(endpoint->qp, &attributes, IBV_QP_STATE | mask));
    attributes.qp_state = IBV_QPS_RTS;
    mask = is_rc ? IBV_QP_TIMEOUT | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_MAX_QP_RD_ATOMIC : 0;
    OK(ibv_modify_qp(endpoint->qp, &attributes, IBV_QP_STATE | IBV_QP_SQ_PSN | mask));
}

/* Prints the numbers of the messages that arrive. Those from 32 on only mark the end. */
static void print_delivered_messages(enum ibv_qp_type type) {
    create_unconnected_qp(&client, type);
    create_unconnected_qp(&server, type);
    move_to_rts(&client, &server);
    move_to_rts(&server, &client);
    struct ibv_ah_attr path = get_own_path(&client);
    struct ibv_ah *ah = ibv_create_ah(client.pd, &path);
    for (int index = 0; index < DEPTH; index++) post_receive(&server, 64 * index, 64);
    for (int index = 0; index < DEPTH; index++) {
        struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_IMM, &client, &server, 8);
        wr->imm_data = index;
        wr->wr.ud.ah = ah, wr->wr.ud.remote_qpn = server.qp->qp_num, wr->wr.ud.remote_qkey = 1;
        post_send(&client, wr);
    }
    for (int index = 0; index < DEPTH; index++) expect_completion(&client, IBV_WC_SUCCESS);
    for (int index; (index = expect_completion(&server, IBV_WC_SUCCESS).imm_data) < 32;) printf("%d ", index);
}

CASE(print_ud_messages) { print_delivered_messages(IBV_QPT_UD); }

CASE(print_uc_messages) { print_delivered_messages(IBV_QPT_UC); }

static void wait_for_signal(void) {
    puts("stalled");
    fflush(stdout);
    pause();
}

CASE(stall_without_receive) {
    connect_endpoints(&client, &server);
    post_receive(&client, 0, 8);
    for (int count = 0; count < 3; count++) post_send(&client, build_request(IBV_WR_SEND, &client, &server, 8));
    wait_for_signal();
}

/* With --iwarp, a waiting Send blocks the stream behind it. */
CASE(stall_behind_window) {
    connect_endpoints(&client, &server);
    for (int count = 0; count < DEPTH; count++)
        post_send(&client, build_request(IBV_WR_SEND, &client, &server, BUFFER_SIZE));
    wait_for_signal();
}

CASE(stall_without_rtr) {
    create_unconnected_qp(&client, IBV_QPT_RC);
    create_unconnected_qp(&server, IBV_QPT_RC);
    move_to_rts(&client, &server);
    post_send(&client, build_request(IBV_WR_SEND, &client, &server, 8));
    wait_for_signal();
}

/* The Send waits until the file "logged" exists, and then for another 1.2 s. */
CASE(late_receive) {
    connect_endpoints(&client, &server);
    printf("QP %u", server.qp->qp_num);
    post_send(&client, build_request(IBV_WR_SEND, &client, &server, 8));
    while (access("logged", F_OK) != 0) usleep(5000);
    usleep(1200000);
    post_receive(&server, 0, 8);
    expect_completion(&server, IBV_WC_SUCCESS);
}

CASE(write_and_kill_self) {
    connect_endpoints(&client, &server);
    post_numbered_writes(3);
    for (int count = 0; count < 3; count++) expect_completion(&client, IBV_WC_SUCCESS);
    /* A control call, which returns after the shard has counted those messages. */
    OK(ibv_dealloc_pd(ibv_alloc_pd(client.context)));
    raise(SIGKILL);
}
