/* The state transitions of QPs that are connected without rdma_cm. */
#pragma once

#include "common.h"

/* The attributes for the next transitions. */
static struct ibv_qp_attr qp_attr = {
    .qp_access_flags = REMOTE_ACCESS, .port_num = 1, .path_mtu = IBV_MTU_1024,
    .max_rd_atomic = 4, .max_dest_rd_atomic = 4,
    .min_rnr_timer = 12, .rnr_retry = 7, .timeout = 14, .retry_cnt = 7,
    .ah_attr = {.is_global = 1, .port_num = 1, .grh.hop_limit = 1},
};

static inline void modify_state(struct endpoint *endpoint, enum ibv_qp_state state, int mask) {
    qp_attr.qp_state = state;
    OK(ibv_modify_qp(endpoint->qp, &qp_attr, IBV_QP_STATE | mask));
}

/* Creates an RC QP if `endpoint` has none. */
static inline void move_to_init(struct endpoint *endpoint) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    if (!endpoint->qp) CHECK(endpoint->qp = ibv_create_qp(endpoint->pd, &attributes));
    modify_state(endpoint, IBV_QPS_INIT, IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS);
}

static inline void move_to_rtr(struct endpoint *endpoint, struct endpoint *peer) {
    int reliable = endpoint->qp->qp_type == IBV_QPT_UC ? 0 : IBV_QP_MAX_DEST_RD_ATOMIC | IBV_QP_MIN_RNR_TIMER;
    if (qp_attr.ah_attr.is_global) OK(ibv_query_gid(endpoint->context, 1, 0, &qp_attr.ah_attr.grh.dgid));
    qp_attr.dest_qp_num = peer->qp->qp_num;
    modify_state(endpoint, IBV_QPS_RTR, IBV_QP_AV | IBV_QP_PATH_MTU | IBV_QP_DEST_QPN | IBV_QP_RQ_PSN | reliable);
}

static inline void move_to_rts(struct endpoint *endpoint, struct endpoint *peer) {
    int reliable = IBV_QP_MAX_QP_RD_ATOMIC | IBV_QP_RETRY_CNT | IBV_QP_RNR_RETRY | IBV_QP_TIMEOUT;
    move_to_rtr(endpoint, peer);
    modify_state(endpoint, IBV_QPS_RTS, IBV_QP_SQ_PSN | (endpoint->qp->qp_type == IBV_QPT_UC ? 0 : reliable));
}

static inline void connect_qps(struct endpoint *one, struct endpoint *other) {
    move_to_init(one);
    move_to_init(other);
    move_to_rts(one, other);
    move_to_rts(other, one);
}

static inline enum ibv_qp_state query_state(struct endpoint *endpoint) {
    struct ibv_qp_attr attributes;
    OK(ibv_query_qp(endpoint->qp, &attributes, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    return attributes.qp_state;
}
