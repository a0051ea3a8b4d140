/* Work requests on connections that rdma_cm has established. */
#include "common.h"

static struct endpoint a, b;

CASE(sends_wait_for_late_receives) {
    connect_endpoints(&a, &b);
    for (int i = 0; i < DEPTH; i++) {
        struct ibv_send_wr *wr = build_request(IBV_WR_SEND, &a, &b, 16);
        wr->send_flags |= IBV_SEND_INLINE;
        fill_pattern(a.buffer, 16, i);
        post_send(&a, wr);
    }
    expect_no_completion(&b);
    for (int i = 0; i < DEPTH; i++) {
        post_receive(&b, 0, 16);
        expect_completion(&b, IBV_WC_SUCCESS);
        CHECK(has_pattern(b.buffer, 16, i));
    }
}

CASE(read_sink_needs_only_local_write_and_grants_no_remote_access) {
    connect_endpoints(&a, &b);
    CHECK(a.mr = ibv_reg_mr(a.pd, a.buffer, BUFFER_SIZE, IBV_ACCESS_LOCAL_WRITE));
    fill_pattern(b.buffer, BUFFER_SIZE, 1);
    post_send(&a, build_request(IBV_WR_RDMA_READ, &a, &b, BUFFER_SIZE));
    EQUAL(expect_completion(&a, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_READ);
    fill_pattern(b.buffer, BUFFER_SIZE, 2);
    post_send(&b, build_request(IBV_WR_RDMA_WRITE, &b, &a, 64));
    expect_event(a.channel, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(has_pattern(a.buffer, BUFFER_SIZE, 1));
}

CASE(write_with_immediate_consumes_one_receive_after_placement) {
    connect_endpoints(&a, &b);
    for (int length = 4096; length >= 0; length -= 4096) {
        struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE_WITH_IMM, &a, &b, length);
        wr->imm_data = htonl(0x12345678 + length);
        fill_pattern(a.buffer, length, 1);
        post_receive(&b, 8192, 0);
        post_send(&a, wr);
        struct ibv_wc wc = expect_completion(&b, IBV_WC_SUCCESS);
        CHECK(wc.opcode == IBV_WC_RECV_RDMA_WITH_IMM && wc.wc_flags & IBV_WC_WITH_IMM);
        EQUAL(ntohl(wc.imm_data), 0x12345678 + length);
        EQUAL(wc.byte_len, length);
        CHECK(has_pattern(b.buffer, length, 1));
        EQUAL(expect_completion(&a, IBV_WC_SUCCESS).opcode, IBV_WC_RDMA_WRITE);
    }
    expect_no_completion(&b);
}

static uint64_t run_atomic(enum ibv_wr_opcode opcode, uint64_t compare_add, uint64_t swap) {
    struct ibv_send_wr *wr = build_request(opcode, &a, &b, 8);
    wr->wr.atomic.compare_add = compare_add;
    wr->wr.atomic.swap = swap;
    post_send(&a, wr);
    expect_completion(&a, IBV_WC_SUCCESS);
    return *(uint64_t *)a.buffer;
}

CASE(atomics_return_the_old_value) {
    connect_endpoints(&a, &b);
    *(uint64_t *)b.buffer = 0xffffffff;
    EQUAL(run_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 2, 0), 0xffffffff);
    EQUAL(run_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 5, 6), 0x100000001);
    EQUAL(run_atomic(IBV_WR_ATOMIC_CMP_AND_SWP, 0x100000001, 7), 0x100000001);
    EQUAL(*(uint64_t *)b.buffer, 7);
}

CASE(sge_lists_gather_and_scatter_stack_memory) {
    unsigned char from[64], to[64];
    connect_endpoints(&a, &b);
    struct ibv_mr *source = ibv_reg_mr(a.pd, from, 64, 0);
    struct ibv_mr *sink = ibv_reg_mr(b.pd, to, 64, IBV_ACCESS_LOCAL_WRITE);
    for (int inlined = 0; inlined < 2; inlined++) {
        struct ibv_sge out[] = {{(uintptr_t)from, 9, source->lkey}, {(uintptr_t)from + 9, 55, source->lkey}};
        struct ibv_sge in[] = {{(uintptr_t)to + 32, 32, sink->lkey}, {(uintptr_t)to, 32, sink->lkey}};
        struct ibv_recv_wr *bad;
        OK(ibv_post_recv(b.qp, &(struct ibv_recv_wr){.sg_list = in, .num_sge = 2}, &bad));
        fill_pattern(from, 64, inlined);
        post_send(&a, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .sg_list = out, .num_sge = 2,
                                       .send_flags = inlined ? IBV_SEND_INLINE : 0});
        EQUAL(expect_completion(&b, IBV_WC_SUCCESS).byte_len, 64);
        CHECK(!memcmp(to + 32, from, 32) && !memcmp(to, from + 32, 32));
    }
    expect_no_completion(&a);
}

static void create_qp_with_sges(struct endpoint *endpoint, int sge_count) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    attributes.cap.max_send_sge = attributes.cap.max_recv_sge = sge_count;
    OK(rdma_create_qp(endpoint->id, endpoint->pd, &attributes));
    endpoint->qp = endpoint->id->qp;
}

/* Each list takes 100 bytes from every 200, and the receiver's is in reverse order. */
CASE(every_sge_count_up_to_max_sge_works) {
    struct ibv_device_attr limits;
    OK(ibv_query_device(get_cm_context(), &limits));
    EQUAL(limits.max_sge, 32);
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&a, rdma_get_local_addr(listener));
    create_qp_with_sges(&a, limits.max_sge);
    OK(rdma_connect(a.id, NULL));
    take_request(&b, listener);
    create_qp_with_sges(&b, limits.max_sge);
    OK(rdma_accept(b.id, NULL));
    expect_event(a.channel, RDMA_CM_EVENT_ESTABLISHED);
    for (int count = 1; count <= limits.max_sge; count++) {
        struct ibv_sge sources[count], sinks[count];
        for (int i = 0; i < count; i++) {
            sources[i] = (struct ibv_sge){(uintptr_t)a.buffer + 200 * i, 100, a.mr->lkey};
            sinks[count - 1 - i] = (struct ibv_sge){(uintptr_t)b.buffer + 200 * i, 100, b.mr->lkey};
            fill_pattern(a.buffer + 200 * i, 100, count + i);
        }
        struct ibv_recv_wr *bad;
        OK(ibv_post_recv(b.qp, &(struct ibv_recv_wr){.sg_list = sinks, .num_sge = count}, &bad));
        post_send(&a, &(struct ibv_send_wr){.opcode = IBV_WR_SEND, .sg_list = sources, .num_sge = count,
                                            .send_flags = IBV_SEND_SIGNALED});
        EQUAL(expect_completion(&b, IBV_WC_SUCCESS).byte_len, 100 * count);
        expect_completion(&a, IBV_WC_SUCCESS);
        for (int i = 0; i < count; i++)
            CHECK(has_pattern(b.buffer + 200 * (count - 1 - i), 100, count + i) && !b.buffer[200 * i + 100]);
    }
}

static void expect_read(uint32_t rkey, uint64_t address, enum ibv_wc_status status) {
    struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_READ, &a, &b, 100);
    wr->wr.rdma.rkey = rkey;
    wr->wr.rdma.remote_addr = address;
    memset(a.buffer, 0, 100);
    fill_pattern(b.buffer, 100, 1);
    post_send(&a, wr);
    expect_completion(&a, status);
    EQUAL(has_pattern(a.buffer, 100, 1), status == IBV_WC_SUCCESS);
}

static struct ibv_mw_bind_info make_bind_info(void) {
    return (struct ibv_mw_bind_info){b.mr, (uintptr_t)b.buffer, 100, IBV_ACCESS_REMOTE_READ};
}

CASE(type_1_mw_grants_only_its_range) {
    connect_endpoints(&a, &b);
    struct ibv_mw *window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_1);
    OK(ibv_bind_mw(b.qp, window, &(struct ibv_mw_bind){1, IBV_SEND_SIGNALED, make_bind_info()}));
    EQUAL(expect_completion(&b, IBV_WC_SUCCESS).opcode, IBV_WC_BIND_MW);
    EQUAL(ibv_dereg_mr(b.mr), EBUSY);
    expect_read(window->rkey, (uintptr_t)b.buffer, IBV_WC_SUCCESS);
    expect_read(window->rkey, (uintptr_t)b.buffer + 1, IBV_WC_REM_ACCESS_ERR);
    OK(ibv_dealloc_mw(window));
    OK(ibv_dereg_mr(b.mr));
}

CASE(send_with_invalidate_invalidates_type_2_mw) {
    connect_endpoints(&a, &b);
    struct ibv_mw *window = ibv_alloc_mw(b.pd, IBV_MW_TYPE_2);
    uint32_t rkey = ibv_inc_rkey(window->rkey);
    post_send(&b, &(struct ibv_send_wr){.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED,
                                   .bind_mw = {window, rkey, make_bind_info()}});
    expect_completion(&b, IBV_WC_SUCCESS);
    expect_read(rkey, (uintptr_t)b.buffer, IBV_WC_SUCCESS);

    struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_INV, &a, &b, 1);
    wr->invalidate_rkey = rkey;
    post_receive(&b, 0, 1);
    post_send(&a, wr);
    struct ibv_wc wc = expect_completion(&b, IBV_WC_SUCCESS);
    CHECK(wc.wc_flags & IBV_WC_WITH_INV && wc.invalidated_rkey == rkey);
    expect_completion(&a, IBV_WC_SUCCESS);
    expect_read(rkey, (uintptr_t)b.buffer, IBV_WC_REM_ACCESS_ERR);
}

CASE(mr_uses_latest_iova_and_access_flags) {
    connect_endpoints(&a, &b);
    struct ibv_mr *mr = ibv_reg_mr_iova(b.pd, b.buffer, 100, 0x7000, IBV_ACCESS_REMOTE_READ);
    expect_read(mr->rkey, 0x7000, IBV_WC_SUCCESS);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, IBV_ACCESS_LOCAL_WRITE));
    expect_read(mr->rkey, 0x7000, IBV_WC_REM_ACCESS_ERR);
}

static void build_send(struct ibv_qp_ex *qp, uint64_t wr_id, int length) {
    qp->wr_id = wr_id;
    qp->wr_flags = IBV_SEND_SIGNALED;
    ibv_wr_send(qp);
    ibv_wr_set_inline_data(qp, a.buffer, length);
}

CASE(batch_is_posted_atomically) {
    struct ibv_qp_init_attr base_attributes = make_qp_attributes(&a);
    CHECK(a.qp = ibv_create_qp_ex(a.context, &(struct ibv_qp_init_attr_ex){
        .qp_type = IBV_QPT_RC, .send_cq = a.cq, .recv_cq = a.cq, .cap = base_attributes.cap, .pd = a.pd,
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS,
        .send_ops_flags = IBV_QP_EX_WITH_SEND | IBV_QP_EX_WITH_RDMA_WRITE | IBV_QP_EX_WITH_RDMA_READ}));
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(a.qp);
    connect_endpoints(&a, &b);
    post_receive(&b, 4096, 64);
    fill_pattern(a.buffer, 4096, 1);

    ibv_wr_start(qp);
    build_send(qp, 1, 1);
    ibv_wr_abort(qp);
    ibv_wr_start(qp);
    build_send(qp, 2, 2);
    build_send(qp, 3, 4096);
    EQUAL(ibv_wr_complete(qp), EINVAL);
    ibv_wr_start(qp);
    build_send(qp, 2, 2);
    ibv_wr_rdma_read(qp, b.mr->rkey, (uintptr_t)b.buffer);
    ibv_wr_set_inline_data(qp, a.buffer, 8);
    EQUAL(ibv_wr_complete(qp), EINVAL);

    ibv_wr_start(qp);
    qp->wr_flags = 0;
    ibv_wr_rdma_write(qp, b.mr->rkey, (uintptr_t)b.buffer);
    ibv_wr_set_sge(qp, a.mr->lkey, (uintptr_t)a.buffer, 4096);
    build_send(qp, 4, 40);
    OK(ibv_wr_complete(qp));
    EQUAL(expect_completion(&a, IBV_WC_SUCCESS).wr_id, 4);
    EQUAL(expect_completion(&b, IBV_WC_SUCCESS).byte_len, 40);
    CHECK(has_pattern(b.buffer, 4096, 1) && has_pattern(b.buffer + 4096, 40, 1));
}

enum { THREADS = 4, ADDS_PER_THREAD = 2000 };

/* Each thread keeps one request outstanding, and may poll any thread's completion. */
static void *run_fetch_adds(void *unused) {
    for (int i = 0; i < ADDS_PER_THREAD; i++) run_atomic(IBV_WR_ATOMIC_FETCH_AND_ADD, 1, 0);
    return unused;
}

CASE(threads_share_qp_and_cq) {
    pthread_t threads[THREADS];
    connect_endpoints(&a, &b);
    for (int i = 0; i < THREADS; i++) OK(pthread_create(&threads[i], NULL, run_fetch_adds, NULL));
    for (int i = 0; i < THREADS; i++) OK(pthread_join(threads[i], NULL));
    EQUAL(*(uint64_t *)b.buffer, THREADS * ADDS_PER_THREAD);
    expect_no_completion(&a);
}
