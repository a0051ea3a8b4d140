/* When work queue slots become free, and what destroying or resetting a QP does to its CQEs. */
#include "common.h"

#include <stdatomic.h>

static struct endpoint a, b;

static int try_post_send(struct ibv_qp *qp, uint64_t wr_id, int flags) {
    struct ibv_send_wr *bad, wr = {.wr_id = wr_id, .opcode = IBV_WR_SEND, .send_flags = flags};
    return ibv_post_send(qp, &wr, &bad);
}

static int try_post_receive(struct endpoint *endpoint, uint64_t wr_id) {
    struct ibv_recv_wr *bad, wr = {.wr_id = wr_id};
    return endpoint->srq ? ibv_post_srq_recv(endpoint->srq, &wr, &bad) : ibv_post_recv(endpoint->qp, &wr, &bad);
}

/* Posts receives until ENOMEM, and returns how many were accepted. */
static int fill_receive_queue(struct endpoint *endpoint) {
    int count = 0, error;
    while (!(error = try_post_receive(endpoint, count))) CHECK(++count <= DEPTH);
    EQUAL(error, ENOMEM);
    return count;
}

/* Returns once the peer has processed all earlier work of `from`. The CQ of `from` must be empty. */
static void wait_for_peer(struct endpoint *from, struct endpoint *to) {
    post_send(from, build_request(IBV_WR_RDMA_READ, from, to, 1));
    EQUAL(expect_completion(from, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
}

/* Leaves `count` receive CQEs in the CQ of `b`. */
static void deliver_sends(int count) {
    for (int i = 0; i < count; i++) {
        OK(try_post_send(a.qp, i, IBV_SEND_SIGNALED));
        expect_completion(&a, IBV_WC_SUCCESS);
    }
    wait_for_peer(&a, &b);
}

static void set_qp_state(struct ibv_qp *qp, enum ibv_qp_state state) {
    int mask = state == IBV_QPS_INIT ? IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS : 0;
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = state, .port_num = 1}, IBV_QP_STATE | mask));
}

/* Flushes `count` receives of a QP in RESET. Their CQEs are in the CQ on return. */
static void flush_receives(struct ibv_qp *qp, uint64_t wr_id, int count) {
    set_qp_state(qp, IBV_QPS_INIT);
    for (int i = 0; i < count; i++) OK(try_post_receive(&(struct endpoint){.qp = qp}, wr_id));
    set_qp_state(qp, IBV_QPS_ERR);
}

/* Creates a QP that has `count` flush CQEs in the CQ of `a`. */
static struct ibv_qp *create_flushed_qp(uint64_t wr_id, int count) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(&a);
    struct ibv_qp *qp = ibv_create_qp(a.pd, &attributes);
    CHECK(qp);
    flush_receives(qp, wr_id, count);
    return qp;
}

static void expect_flushes(uint64_t wr_id, int count) {
    for (int i = 0; i < count; i++) EQUAL(expect_completion(&a, IBV_WC_WR_FLUSH_ERR).wr_id, wr_id);
}

static void expect_empty_cq(struct endpoint *endpoint) { EQUAL(ibv_poll_cq(endpoint->cq, 1, &(struct ibv_wc){0}), 0); }

static void create_srq(struct endpoint *endpoint) {
    create_resources(endpoint);
    CHECK(endpoint->srq = ibv_create_srq(endpoint->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}));
}

CASE(send_slots_are_freed_by_polling) {
    connect_endpoints(&a, &b);
    EQUAL(fill_receive_queue(&b), DEPTH);
    /* Every fourth Send is signaled. */
    for (int i = 0; i < DEPTH; i++) OK(try_post_send(a.qp, i, i % 4 == 3 ? IBV_SEND_SIGNALED : 0));
    for (int i = 0; i < DEPTH; i++) expect_completion(&b, IBV_WC_SUCCESS);
    EQUAL(fill_receive_queue(&b), DEPTH);
    EQUAL(try_post_send(a.qp, 0, 0), ENOMEM);
    for (int polled = 3; polled < DEPTH; polled += 4) {
        EQUAL(expect_completion(&a, IBV_WC_SUCCESS).wr_id, polled);
        for (int i = 0; i < 4; i++) OK(try_post_send(a.qp, 0, 0));
        EQUAL(try_post_send(a.qp, 0, 0), ENOMEM);
    }
    /* A send queue of unsignaled WQEs stays full. */
    for (int i = 0; i < DEPTH; i++) expect_completion(&b, IBV_WC_SUCCESS);
    expect_empty_cq(&a);
    EQUAL(try_post_send(a.qp, 0, 0), ENOMEM);
}

static void check_receive_slots(void) {
    connect_endpoints(&a, &b);
    EQUAL(fill_receive_queue(&b), DEPTH);
    deliver_sends(5);
    EQUAL(fill_receive_queue(&b), 0);
    for (int i = 0; i < 5; i++) {
        expect_completion(&b, IBV_WC_SUCCESS);
        EQUAL(fill_receive_queue(&b), 1);
    }
}

CASE(receive_slots_are_freed_by_polling) { check_receive_slots(); }

CASE(srq_slots_are_freed_by_polling) {
    create_srq(&b);
    check_receive_slots();
}

CASE(flushes_cannot_overflow_a_cq_sized_for_its_queues) {
    a.cq = ibv_create_cq(get_cm_context(), 2 * DEPTH, NULL, NULL, 0);
    connect_endpoints(&a, &b);
    set_qp_state(a.qp, IBV_QPS_ERR);
    for (int round = 0; round < 3; round++) {
        EQUAL(fill_receive_queue(&a), DEPTH);
        for (int i = 0; i < DEPTH; i++) OK(try_post_send(a.qp, i, 0));
        /* This returns after the shard has flushed both queues. */
        set_qp_state(a.qp, IBV_QPS_ERR);
        EQUAL(fill_receive_queue(&a), 0);
        EQUAL(try_post_send(a.qp, 0, 0), ENOMEM);
        for (int i = 0; i < 2 * DEPTH; i++) expect_completion(&a, IBV_WC_WR_FLUSH_ERR);
        expect_empty_cq(&a);
    }
}

CASE(destroy_removes_cqes_from_both_cqs) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(&a);
    attributes.send_cq = ibv_create_cq(a.context, DEPTH, NULL, NULL, 0);
    CHECK(a.qp = ibv_create_qp(a.pd, &attributes));
    connect_endpoints(&a, &b);
    OK(try_post_receive(&a, 1) || try_post_receive(&b, 2) || try_post_send(a.qp, 3, IBV_SEND_SIGNALED));
    set_qp_state(a.qp, IBV_QPS_ERR);
    OK(ibv_destroy_qp(a.qp));
    expect_empty_cq(&a);
    expect_empty_cq(&(struct endpoint){.cq = attributes.send_cq});
}

CASE(destroy_frees_cq_slots_and_keeps_other_cqes_in_order) {
    a.cq = ibv_create_cq(get_cm_context(), DEPTH, NULL, NULL, 0);
    for (int i = 0; i < DEPTH / 2; i++) {
        struct ibv_qp *destroyed = create_flushed_qp(DEPTH, DEPTH / 2);
        create_flushed_qp(i, 1);
        OK(ibv_destroy_qp(destroyed));
    }
    for (int i = 0; i < DEPTH / 2; i++) expect_flushes(i, 1);
    expect_empty_cq(&a);
}

CASE(reset_removes_earlier_cqes_and_frees_slots) {
    create_flushed_qp(1, DEPTH);
    create_flushed_qp(2, DEPTH);
    struct ibv_qp *qp = create_flushed_qp(3, DEPTH);
    for (int i = 0; i < DEPTH; i++) OK(try_post_send(qp, 3, 0));
    set_qp_state(qp, IBV_QPS_RESET);
    flush_receives(qp, 4, DEPTH);
    /* Destroying another QP must not remove the CQEs from after the reset. */
    OK(ibv_destroy_qp(create_flushed_qp(5, 1)));
    for (int i = 0; i < DEPTH; i++) OK(try_post_send(qp, 4, 0));
    expect_flushes(1, DEPTH);
    expect_flushes(2, DEPTH);
    expect_flushes(4, 2 * DEPTH);
    expect_empty_cq(&a);
}

CASE(destroy_removes_cqes_from_a_resized_extended_cq) {
    struct ibv_poll_cq_attr poll_attributes = {0};
    struct ibv_cq_ex *cq = ibv_create_cq_ex(get_cm_context(), &(struct ibv_cq_init_attr_ex){.cqe = 4});
    a.cq = ibv_cq_ex_to_cq(cq);
    create_flushed_qp(1, 1);
    struct ibv_qp *qp = create_flushed_qp(2, 2);
    OK(ibv_resize_cq(a.cq, DEPTH));
    for (int i = 0; i < 8; i++) OK(try_post_send(qp, 2, 0));
    set_qp_state(qp, IBV_QPS_ERR);
    create_flushed_qp(3, 1);
    OK(ibv_destroy_qp(qp));
    OK(ibv_start_poll(cq, &poll_attributes));
    EQUAL(cq->wr_id, 1);
    OK(ibv_next_poll(cq));
    EQUAL(cq->wr_id, 3);
    EQUAL(ibv_next_poll(cq), ENOENT);
    ibv_end_poll(cq);
}

CASE(destroy_frees_srq_slots) {
    create_srq(&b);
    connect_endpoints(&a, &b);
    EQUAL(fill_receive_queue(&b), DEPTH);
    deliver_sends(5);
    expect_completion(&b, IBV_WC_SUCCESS);
    rdma_destroy_qp(b.id);
    expect_empty_cq(&b);
    EQUAL(fill_receive_queue(&b), 5);
}

CASE(destroy_frees_the_srq_slot_of_a_partly_received_message) {
    enum { LENGTH = 64 << 20 };
    struct ibv_recv_wr *bad;
    create_srq(&b);
    a.pd = b.pd;
    connect_endpoints(&a, &b);
    struct ibv_mr *mr = ibv_reg_mr(b.pd, calloc(2, LENGTH), 2 * LENGTH, IBV_ACCESS_LOCAL_WRITE);
    CHECK(mr);
    struct ibv_sge source = {(uintptr_t)mr->addr, LENGTH, mr->lkey};
    struct ibv_sge sink = {source.addr + LENGTH, LENGTH, mr->lkey};
    OK(ibv_post_srq_recv(b.srq, &(struct ibv_recv_wr){.sg_list = &sink, .num_sge = 1}, &bad));
    OK(ibv_modify_srq(b.srq, &(struct ibv_srq_attr){.srq_limit = 1}, IBV_SRQ_LIMIT));
    post_send(&a, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .sg_list = &source, .num_sge = 1});
    /* The first segment raises this event. */
    expect_async(b.context, IBV_EVENT_SRQ_LIMIT_REACHED);
    rdma_destroy_qp(b.id);
    EQUAL(fill_receive_queue(&b), DEPTH);
}

enum { ITERATION_COUNT = 300 };
/* The QPs of all iterations below this one have been destroyed. */
static atomic_int live_iteration;

static void *poll_until_done(void *unused) {
    for (int live; (live = live_iteration) < ITERATION_COUNT; usleep(50)) {
        struct ibv_wc wc;
        int count = ibv_poll_cq(a.cq, 1, &wc);
        CHECK(count == 0 || (count == 1 && wc.wr_id >= live));
    }
    return NULL;
}

CASE(concurrent_pollers_get_no_cqe_of_a_destroyed_qp) {
    pthread_t pollers[2];
    create_resources(&a);
    for (int i = 0; i < 2; i++) OK(pthread_create(&pollers[i], NULL, poll_until_done, NULL));
    for (; live_iteration < ITERATION_COUNT; live_iteration++)
        OK(ibv_destroy_qp(create_flushed_qp(live_iteration, DEPTH)));
    for (int i = 0; i < 2; i++) OK(pthread_join(pollers[i], NULL));
}

static void *acknowledge_async_events(void *context) {
    for (struct ibv_async_event event;; ibv_ack_async_event(&event)) OK(ibv_get_async_event(context, &event));
    return NULL;
}

/* The other thread is handling the QP's IBV_EVENT_QP_LAST_WQE_REACHED during the teardown. */
CASE(teardown_succeeds_while_another_thread_handles_events) {
    pthread_t reader;
    create_resources(&a);
    OK(pthread_create(&reader, NULL, acknowledge_async_events, a.context));
    for (int i = 0; i < ITERATION_COUNT; i++) {
        CHECK(a.pd = ibv_alloc_pd(a.context));
        CHECK(a.cq = ibv_create_cq(a.context, 1, NULL, NULL, 0));
        create_srq(&a);
        OK(ibv_destroy_qp(create_flushed_qp(0, 0)));
        OK(ibv_destroy_srq(a.srq));
        OK(ibv_destroy_cq(a.cq));
        OK(ibv_dealloc_pd(a.pd));
    }
}
