/* CQs, SRQs, device limits and unsupported features. */
#include "common.h"

static struct endpoint a, b;

static void send_byte(int flags) {
    struct ibv_send_wr *wr = build_request(IBV_WR_SEND, &a, &b, 1);
    wr->send_flags |= flags;
    post_send(&a, wr);
    expect_completion(&a, IBV_WC_SUCCESS);
}

CASE(armed_cq_raises_one_event_of_requested_kind) {
    struct ibv_cq *cq;
    void *context;
    connect_endpoints(&a, &b);
    for (int i = 0; i < 3; i++) post_receive(&b, i, 1);
    OK(ibv_req_notify_cq(b.cq, 1));
    send_byte(0);
    CHECK(!wait_readable(b.comp_channel->fd, 100));
    send_byte(IBV_SEND_SOLICITED);
    OK(ibv_get_cq_event(b.comp_channel, &cq, &context));
    CHECK(cq == b.cq && context == &b);
    ibv_ack_cq_events(cq, 1);
    send_byte(IBV_SEND_SOLICITED);
    CHECK(!wait_readable(b.comp_channel->fd, 100));
    OK(fcntl(b.comp_channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(ibv_get_cq_event(b.comp_channel, &cq, &context), EAGAIN);
    for (int i = 0; i < 3; i++) EQUAL(expect_completion(&b, IBV_WC_SUCCESS).wr_id, i);
}

CASE(resized_cq_keeps_completion_order) {
    b.cq = ibv_create_cq(get_cm_context(), 4, NULL, NULL, 0);
    connect_endpoints(&a, &b);
    for (int i = 0; i < DEPTH; i++) {
        if (i == 3) {
            usleep(100000);
            OK(ibv_resize_cq(b.cq, DEPTH));
            CHECK(b.cq->cqe >= DEPTH);
        }
        post_receive(&b, i, 1);
        send_byte(0);
    }
    /* This waits for the shard of `b`. */
    OK(ibv_query_qp(b.qp, &(struct ibv_qp_attr){0}, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    EQUAL(ibv_resize_cq(b.cq, 1), EINVAL);
    for (int i = 0; i < DEPTH; i++) EQUAL(expect_completion(&b, IBV_WC_SUCCESS).wr_id, i);
}

CASE(cq_overrun_raises_async_event) {
    b.cq = ibv_create_cq(get_cm_context(), 2, NULL, NULL, 0);
    connect_endpoints(&a, &b);
    CHECK(b.cq->cqe < DEPTH);
    for (int i = 0; i < DEPTH; i++) post_receive(&b, i, 1);
    for (int i = 0; i < DEPTH; i++) post_send(&a, build_request(IBV_WR_SEND, &a, &b, 1));
    struct ibv_async_event event;
    do OK(ibv_get_async_event(b.context, &event));
    while (event.event_type == IBV_EVENT_QP_FATAL);
    CHECK(event.event_type == IBV_EVENT_CQ_ERR && event.element.cq == b.cq);
}

CASE(extended_cq_returns_each_field) {
    struct ibv_cq_init_attr_ex cq_attributes = {.cqe = 8, .wc_flags = IBV_WC_STANDARD_FLAGS};
    struct ibv_poll_cq_attr poll_attributes = {0};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(get_cm_context(), &cq_attributes);
    b.cq = ibv_cq_ex_to_cq(cq);
    connect_endpoints(&a, &b);
    EQUAL(ibv_start_poll(cq, &poll_attributes), ENOENT);
    post_receive(&b, 7, 100);
    send_byte(0);
    while (ibv_start_poll(cq, &poll_attributes) == ENOENT) {}
    CHECK(cq->status == IBV_WC_SUCCESS && cq->wr_id == 7 && ibv_wc_read_byte_len(cq) == 1);
    CHECK(ibv_wc_read_opcode(cq) == IBV_WC_RECV && ibv_wc_read_qp_num(cq) == b.qp->qp_num);
    EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

CASE(srq_limit_event_is_raised_once) {
    struct ibv_srq_attr attributes = {.srq_limit = 3};
    create_resources(&b);
    b.srq = ibv_create_srq(b.pd, &(struct ibv_srq_init_attr){.attr = {8, 1, 0}});
    connect_endpoints(&a, &b);
    for (int i = 0; i < 4; i++) post_receive(&b, i, 1);
    OK(ibv_modify_srq(b.srq, &attributes, IBV_SRQ_LIMIT));
    send_byte(0);
    CHECK(!wait_readable(b.context->async_fd, 100));
    send_byte(0);
    expect_async(b.context, IBV_EVENT_SRQ_LIMIT_REACHED);
    send_byte(0);
    CHECK(!wait_readable(b.context->async_fd, 100));
    OK(ibv_query_srq(b.srq, &attributes));
    EQUAL(attributes.srq_limit, 0);
}

CASE(destroying_object_in_use_fails) {
    create_resources(&a);
    a.srq = ibv_create_srq(a.pd, &(struct ibv_srq_init_attr){.attr = {1, 1, 0}});
    struct ibv_qp_init_attr attributes = make_qp_attributes(&a);
    a.qp = ibv_create_qp(a.pd, &attributes);
    EQUAL(ibv_destroy_srq(a.srq), EBUSY);
    EQUAL(ibv_destroy_cq(a.cq), EBUSY);
    EQUAL(ibv_destroy_comp_channel(a.comp_channel), EBUSY);
    OK(ibv_destroy_qp(a.qp) || ibv_destroy_srq(a.srq) || ibv_destroy_cq(a.cq));
    EQUAL(ibv_dealloc_pd(a.pd), EBUSY);
    OK(ibv_destroy_comp_channel(a.comp_channel) || ibv_dereg_mr(a.mr) || ibv_dealloc_pd(a.pd));
}

CASE(parent_domain_shares_its_pd_and_counts_its_own_objects) {
    create_resources(&a);
    struct ibv_pd *pd = a.pd;
    struct ibv_td *td = ibv_alloc_td(a.context, &(struct ibv_td_init_attr){0});
    FAILS(!ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.td = td}), EINVAL);
    CHECK(a.pd = ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.pd = pd, .td = td}));
    /* The QP is in the parent domain, and its MR in the PD. */
    connect_endpoints(&a, &b);
    check_send_receive(&a, &b);
    CHECK(a.qp->pd == a.pd);
    EQUAL(ibv_dealloc_pd(a.pd), EBUSY);
    EQUAL(ibv_dealloc_td(td), EBUSY);
    rdma_destroy_qp(a.id);
    OK(ibv_dealloc_pd(a.pd) || ibv_dealloc_td(td));
    CHECK(a.pd = ibv_alloc_parent_domain(a.context, &(struct ibv_parent_domain_init_attr){.pd = pd}));
    OK(ibv_dereg_mr(a.mr));
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_dealloc_pd(a.pd) || ibv_dealloc_pd(pd));
}

CASE(post_list_stops_at_first_request_over_capacity) {
    struct ibv_recv_wr *bad, list[DEPTH * 4] = {0};
    struct ibv_qp_init_attr granted;
    connect_endpoints(&a, &b);
    OK(ibv_query_qp(a.qp, &(struct ibv_qp_attr){0}, IBV_QP_CAP, &granted));
    for (int i = 1; i < DEPTH * 4; i++) list[i - 1].next = &list[i];
    EQUAL(ibv_post_recv(a.qp, list, &bad), ENOMEM);
    EQUAL(bad - list, granted.cap.max_recv_wr);
}

static void check_limit(struct ibv_qp_init_attr *attributes, uint32_t *field, uint32_t limit) {
    uint32_t before = *field;
    *field = limit + 1;
    FAILS(!ibv_create_qp(a.pd, attributes), EINVAL);
    *field = limit;
    struct ibv_qp *qp = ibv_create_qp(a.pd, attributes);
    CHECK(qp && *field == limit);
    OK(ibv_destroy_qp(qp));
    *field = before;
}

CASE(reported_limits_are_enforced) {
    struct ibv_device_attr limits;
    struct ibv_qp_init_attr qp = make_qp_attributes(&a);
    OK(ibv_query_device(a.context, &limits));
    /* A locally administered unicast OUI. */
    EQUAL(limits.vendor_id >> 16, 2);
    check_limit(&qp, &qp.cap.max_send_wr, limits.max_qp_wr);
    check_limit(&qp, &qp.cap.max_recv_wr, limits.max_qp_wr);
    check_limit(&qp, &qp.cap.max_send_sge, limits.max_sge);
    check_limit(&qp, &qp.cap.max_recv_sge, limits.max_sge);
    check_limit(&qp, &qp.cap.max_inline_data, 1024);
    FAILS(!ibv_create_cq(a.context, limits.max_cqe + 1, NULL, NULL, 0), EINVAL);
    CHECK(ibv_create_cq(a.context, limits.max_cqe, NULL, NULL, 0));
    struct ibv_srq_init_attr srq = {.attr = {limits.max_srq_wr + 1, limits.max_srq_sge, 0}};
    FAILS(!ibv_create_srq(a.pd, &srq), EINVAL);
    srq.attr.max_wr--;
    CHECK(ibv_create_srq(a.pd, &srq));
}

CASE(unsupported_features_are_rejected) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(&a);
    struct rdma_cm_id *id;
    attributes.qp_type = IBV_QPT_RAW_PACKET;
    FAILS(!ibv_create_qp(a.pd, &attributes), EOPNOTSUPP);
    FAILS(rdma_create_id(NULL, &id, NULL, RDMA_PS_IPOIB), EOPNOTSUPP);
}
