/* The attribute masks and values of ibv_modify_qp. */
#include "common.h"

static struct endpoint client, server;

static struct ibv_qp_attr query_qp(struct ibv_qp *qp) {
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(qp, &attr, ~0, &(struct ibv_qp_init_attr){0}));
    return attr;
}

static void expect_rejection(struct ibv_qp_attr attr, int mask) {
    struct ibv_qp_attr before = query_qp(client.qp);
    int error = ibv_modify_qp(client.qp, &attr, mask);
    EQUAL(error, mask & (IBV_QP_ALT_PATH | IBV_QP_CAP | IBV_QP_RATE_LIMIT) ? EOPNOTSUPP : EINVAL);
    struct ibv_qp_attr after = query_qp(client.qp);
#define UNCHANGED(field) EQUAL(after.field, before.field)
    UNCHANGED(qp_state), UNCHANGED(qp_access_flags), UNCHANGED(path_mtu), UNCHANGED(dest_qp_num);
    UNCHANGED(rq_psn), UNCHANGED(sq_psn), UNCHANGED(max_rd_atomic), UNCHANGED(max_dest_rd_atomic);
    UNCHANGED(min_rnr_timer), UNCHANGED(timeout), UNCHANGED(retry_cnt), UNCHANGED(rnr_retry), UNCHANGED(port_num);
}

/* Tries each missing and each forbidden attribute, then makes the transition. */
static void check_transition(struct ibv_qp_attr attr, int required, int optional) {
    for (int bit = 1 << 1; bit <= 1 << 26; bit <<= 1)
        if (!(optional & bit)) expect_rejection(attr, IBV_QP_STATE | (required ^ bit));
    if (required) expect_rejection(attr, IBV_QP_STATE);
    OK(ibv_modify_qp(client.qp, &attr, IBV_QP_STATE | required | optional));
    EQUAL(query_qp(client.qp).qp_state, attr.qp_state);
}

#define REJECT_VALUE(field, value, mask) \
    do { \
        struct ibv_qp_attr invalid = attr; \
        invalid.field = value; \
        expect_rejection(invalid, IBV_QP_STATE | (mask)); \
    } while (0)

static void check_all_transitions(void) {
    const int to_init = IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS;
    const int to_rtr = IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | IBV_QP_MAX_DEST_RD_ATOMIC |
                       IBV_QP_MIN_RNR_TIMER;
    const int to_rts = IBV_QP_SQ_PSN | IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    const int in_rts = IBV_QP_CUR_STATE | IBV_QP_ACCESS_FLAGS | IBV_QP_MIN_RNR_TIMER | IBV_QP_PATH_MIG_STATE;
    struct ibv_qp_init_attr init_attr = make_qp_attributes(&client);
    CHECK(client.qp = ibv_create_qp(client.pd, &init_attr));
    struct ibv_qp_attr attr = {
        .qp_state = IBV_QPS_INIT, .qp_access_flags = REMOTE_ACCESS, .port_num = 1, .path_mtu = IBV_MTU_1024,
        .dest_qp_num = client.qp->qp_num, .rq_psn = 0x7f000001, .sq_psn = 0x7f000001,
        .max_rd_atomic = 2, .max_dest_rd_atomic = 2, .min_rnr_timer = 12, .timeout = 14, .retry_cnt = 7, .rnr_retry = 7,
        .ah_attr = {.is_global = 1, .port_num = 1},
    };
    OK(ibv_query_gid(client.context, 1, 0, &attr.ah_attr.grh.dgid));

    REJECT_VALUE(qp_state, IBV_QPS_RTR, to_rtr);
    REJECT_VALUE(qp_state, IBV_QPS_ERR, 0);
    REJECT_VALUE(qp_state, 99, 0);
    REJECT_VALUE(port_num, 2, to_init);
    REJECT_VALUE(pkey_index, 1, to_init);
    REJECT_VALUE(qp_access_flags, 1 << 15, to_init);
    check_transition(attr, to_init, 0);
    check_transition(attr, 0, to_init);

    attr.qp_state = IBV_QPS_RTR;
    REJECT_VALUE(qp_state, IBV_QPS_RTS, to_rts);
    REJECT_VALUE(path_mtu, 0, to_rtr);
    REJECT_VALUE(path_mtu, IBV_MTU_4096 + 1, to_rtr);
    REJECT_VALUE(dest_qp_num, 1 << 24, to_rtr);
    REJECT_VALUE(min_rnr_timer, 32, to_rtr);
    REJECT_VALUE(ah_attr.port_num, 0, to_rtr);
    REJECT_VALUE(ah_attr.grh.sgid_index, 200, to_rtr);
    check_transition(attr, to_rtr, IBV_QP_ACCESS_FLAGS | IBV_QP_PKEY_INDEX);
    EQUAL(query_qp(client.qp).rq_psn, 1);

    attr.qp_state = IBV_QPS_RTS;
    attr.cur_qp_state = IBV_QPS_RTR;
    REJECT_VALUE(timeout, 32, to_rts);
    REJECT_VALUE(retry_cnt, 8, to_rts);
    REJECT_VALUE(rnr_retry, 8, to_rts);
    REJECT_VALUE(path_mig_state, 3, to_rts | in_rts);
    REJECT_VALUE(cur_qp_state, IBV_QPS_INIT, to_rts | in_rts);
    check_transition(attr, to_rts, in_rts);
    attr.cur_qp_state = IBV_QPS_RTS;
    check_transition(attr, 0, in_rts);
    expect_rejection(attr, IBV_QP_TIMEOUT);
    OK(ibv_modify_qp(client.qp, &attr, IBV_QP_MIN_RNR_TIMER));

    attr.qp_state = IBV_QPS_ERR;
    check_transition(attr, 0, 0);
    REJECT_VALUE(qp_state, IBV_QPS_RTS, 0);
    attr.qp_state = IBV_QPS_RESET;
    check_transition(attr, 0, 0);
}

CASE(masks_and_values_are_validated) {
    CHECK(client.context = ibv_open_device(get_cm_context()->device));
    check_all_transitions();
}

CASE(masks_are_validated_on_the_cm_context) { check_all_transitions(); }

static void check_peer_attributes(void) {
    struct ibv_qp_attr client_attr = query_qp(client.qp), server_attr = query_qp(server.qp);
    EQUAL(client_attr.dest_qp_num, server.qp->qp_num);
    EQUAL(server_attr.dest_qp_num, client.qp->qp_num);
    CHECK(client_attr.sq_psn == server_attr.rq_psn && client_attr.rq_psn == server_attr.sq_psn);
    CHECK(client_attr.qp_state == IBV_QPS_RTS && server_attr.qp_state == IBV_QPS_RTS);
}

/* Moves an application's own QP to RTS, with the attributes of rdma_init_qp_attr. */
static void move_to_rts(struct endpoint *endpoint, bool has_full_masks) {
    for (int state = IBV_QPS_INIT; state <= IBV_QPS_RTS; state++) {
        struct ibv_qp_attr attr = {.qp_state = state};
        int mask;
        OK(rdma_init_qp_attr(endpoint->id, &attr, &mask));
        OK(ibv_modify_qp(endpoint->qp, &attr, has_full_masks || state == IBV_QPS_INIT ? mask : IBV_QP_STATE));
    }
}

static void connect_own_qps(bool has_full_masks) {
    struct ibv_qp_init_attr client_attr = make_qp_attributes(&client), server_attr = make_qp_attributes(&server);
    CHECK(client.qp = ibv_create_qp(client.pd, &client_attr));
    CHECK(server.qp = ibv_create_qp(server.pd, &server_attr));
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&client, rdma_get_local_addr(listener));
    OK(rdma_connect(client.id, &(struct rdma_conn_param){.qp_num = client.qp->qp_num}));
    take_request(&server, listener);
    FAILS(rdma_get_remote_ece(server.id, &(struct ibv_ece){0}), EOPNOTSUPP);
    move_to_rts(&server, has_full_masks);
    OK(rdma_accept(server.id, &(struct rdma_conn_param){.qp_num = server.qp->qp_num}));
    expect_event(server.channel, RDMA_CM_EVENT_ESTABLISHED);
    bool is_iwarp = client.context->device->transport_type == IBV_TRANSPORT_IWARP;
    expect_event(client.channel, is_iwarp ? RDMA_CM_EVENT_ESTABLISHED : RDMA_CM_EVENT_CONNECT_RESPONSE);
    move_to_rts(&client, has_full_masks);
    expect_rejection((struct ibv_qp_attr){.min_rnr_timer = 32}, IBV_QP_MIN_RNR_TIMER);
    check_peer_attributes();
    check_send_receive(&client, &server);
    check_send_receive(&server, &client);
}

CASE(attributes_from_rdma_cm_are_accepted) { connect_own_qps(true); }

CASE(iwarp_accepts_state_only_masks_for_rdma_cm) { connect_own_qps(false); }

CASE(ack_timeout_option_is_reported) {
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&client, rdma_get_local_addr(listener));
    OK(rdma_set_option(client.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){17}, 1));
    create_qp(&client);
    OK(rdma_connect(client.id, NULL));
    take_request(&server, listener);
    create_qp(&server);
    OK(rdma_set_option(server.id, RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT, &(uint8_t){9}, 1));
    OK(rdma_accept(server.id, NULL));
    expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
    EQUAL(query_qp(client.qp).timeout, 17);
    EQUAL(query_qp(server.qp).timeout, 9);
}

static void check_path(struct ibv_qp_attr attr, struct endpoint *endpoint) {
    union ibv_gid source;
    OK(ibv_query_gid(endpoint->context, 1, attr.ah_attr.grh.sgid_index, &source));
    CHECK(!memcmp(&source, &((struct sockaddr_in6 *)rdma_get_local_addr(endpoint->id))->sin6_addr, 16));
    CHECK(!memcmp(&attr.ah_attr.grh.dgid, &((struct sockaddr_in6 *)rdma_get_peer_addr(endpoint->id))->sin6_addr, 16));
    CHECK(attr.ah_attr.is_global && attr.ah_attr.port_num == 1 && attr.ah_attr.grh.hop_limit > 0);
    CHECK(attr.path_mtu == IBV_MTU_4096 && attr.port_num == 1 && attr.qp_access_flags == REMOTE_ACCESS);
    CHECK(attr.timeout > 0 && attr.min_rnr_timer > 0);
}

CASE(connection_attributes_are_reported) {
    struct rdma_cm_id *listener = listen_on(getenv("A6"));
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_RTR};
    int mask;
    resolve_route(&client, rdma_get_local_addr(listener));
    OK(rdma_set_option(client.id, RDMA_OPTION_ID, RDMA_OPTION_ID_TOS, &(uint8_t){96}, 1));
    create_qp(&client);
    OK(rdma_connect(client.id, &(struct rdma_conn_param){
        .responder_resources = 3, .initiator_depth = 5, .retry_count = 4, .rnr_retry_count = 6}));
    take_request(&server, listener);
    create_qp(&server);
    OK(rdma_init_qp_attr(server.id, &attr, &mask));
    check_path(attr, &server);
    CHECK(attr.max_dest_rd_atomic == 5 && attr.max_rd_atomic == 3);
    OK(rdma_accept(server.id, NULL));
    expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
    check_peer_attributes();
    check_path(query_qp(server.qp), &server);
    check_path(attr = query_qp(client.qp), &client);
    CHECK(attr.max_dest_rd_atomic == 3 && attr.max_rd_atomic == 5 && attr.retry_cnt == 4 && attr.rnr_retry == 6);
    EQUAL(attr.ah_attr.grh.traffic_class, 96);
}
