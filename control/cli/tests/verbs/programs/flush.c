/* The flush of outstanding work when the dataplane, whose process id is $DATAPLANE_PID, is killed. */
#include "common.h"

#include <signal.h>

CASE(killed_dataplane) {
    struct endpoint a = {0}, b = {0};
    struct ibv_cq *cq;
    void *context;
    connect_endpoints(&a, &b);
    post_receive(&b, 1, 1);
    post_receive(&b, 2, 1);
    post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    expect_completion(&a, IBV_WC_SUCCESS);
    /* Once this Read completes, the CQE of receive 1 is in the CQ. */
    post_send(&a, build_request(IBV_WR_RDMA_READ, &a, &b, 1));
    expect_completion(&a, IBV_WC_SUCCESS);
    OK(ibv_req_notify_cq(b.cq, 0));

    OK(kill(atoi(getenv("DATAPLANE_PID")), SIGKILL));
    OK(ibv_get_cq_event(b.comp_channel, &cq, &context));
    CHECK(cq == b.cq);
    ibv_ack_cq_events(cq, 1);
    EQUAL(expect_completion(&b, IBV_WC_SUCCESS).wr_id, 1);
    EQUAL(expect_completion(&b, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
    expect_no_completion(&b);

    post_send(&a, &(struct ibv_send_wr){.wr_id = 3, .opcode = IBV_WR_SEND});
    struct ibv_wc wc = expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
    CHECK(wc.wr_id == 3 && wc.qp_num == a.qp->qp_num);
    post_receive(&b, 4, 1);
    OK(ibv_destroy_qp(b.qp));
    expect_no_completion(&b);
    OK(ibv_destroy_cq(b.cq) || ibv_destroy_comp_channel(b.comp_channel));
    OK(ibv_dereg_mr(b.mr) || ibv_dealloc_pd(b.pd));
}
