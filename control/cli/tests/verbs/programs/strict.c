/* What `rnic exec --strict` rejects. */
#include "common.h"

static struct endpoint a, b;

CASE(send_without_receive) {
    connect_endpoints(&a, &b);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    CHECK(wait_readable(b.channel->fd, 5000));
    expect_event(b.channel, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(read_into_mr_without_remote_write) {
    connect_endpoints(&a, &b);
    post_send(&a, build_request(IBV_WR_RDMA_READ, &a, &b, 8));
    expect_completion(&a, IBV_WC_SUCCESS);
    a.mr = ibv_reg_mr(a.pd, a.buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE);
    post_send(&a, build_request(IBV_WR_RDMA_READ, &a, &b, 8));
    expect_completion(&a, IBV_WC_LOC_PROT_ERR);
}

CASE(opcodes_unsupported_by_iwarp_adapters) {
    struct ibv_send_wr *bad;
    connect_endpoints(&a, &b);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_SEND_WITH_IMM, &a, &b, 8), &bad), EINVAL);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_RDMA_WRITE_WITH_IMM, &a, &b, 8), &bad), EINVAL);
    EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_ATOMIC_FETCH_AND_ADD, &a, &b, 8), &bad), EINVAL);
    check_send_receive(&a, &b);
}
