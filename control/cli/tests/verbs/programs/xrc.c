/* XRC domains, SRQs and QPs. */
#include <sys/wait.h>

#include "transitions.h"

/* `target` has the receive QP. Each of `sinks` has an SRQ and its own PD, and they share a CQ. */
static struct endpoint initiator, target, sinks[2];
static struct ibv_xrcd *xrcd;

static struct ibv_xrcd *open_xrcd(int fd, int oflags) {
    struct ibv_xrcd_init_attr attr = {IBV_XRCD_INIT_ATTR_FD | IBV_XRCD_INIT_ATTR_OFLAGS, fd, oflags};
    return ibv_open_xrcd(get_cm_context(), &attr);
}

static void create_srq(struct endpoint *sink, struct ibv_xrcd *domain) {
    sink->cq = target.cq;
    create_resources(sink);
    struct ibv_srq_init_attr_ex attr = {
        .attr = {2, 1}, .srq_type = IBV_SRQT_XRC, .pd = sink->pd, .xrcd = domain, .cq = sink->cq,
        .comp_mask = IBV_SRQ_INIT_ATTR_TYPE | IBV_SRQ_INIT_ATTR_PD | IBV_SRQ_INIT_ATTR_XRCD | IBV_SRQ_INIT_ATTR_CQ};
    CHECK(sink->srq = ibv_create_srq_ex(sink->context, &attr));
}

static void connect_xrc_qps(void) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(&initiator);
    attributes.qp_type = IBV_QPT_XRC_SEND;
    attributes.recv_cq = NULL;
    CHECK(initiator.qp = ibv_create_qp(initiator.pd, &attributes));
    if (!xrcd) CHECK(xrcd = open_xrcd(-1, O_CREAT));
    struct ibv_qp_init_attr_ex attr = {.qp_type = IBV_QPT_XRC_RECV, .comp_mask = IBV_QP_INIT_ATTR_XRCD, .xrcd = xrcd};
    CHECK(target.qp = ibv_create_qp_ex(get_cm_context(), &attr));
    connect_qps(&initiator, &target);
}

static struct ibv_send_wr *build_xrc_request(enum ibv_wr_opcode opcode, struct endpoint *sink, int length) {
    struct ibv_send_wr *wr = build_request(opcode, &initiator, sink, length);
    OK(ibv_get_srq_num(sink->srq, &wr->qp_type.xrc.remote_srqn));
    return wr;
}

static void run_request(struct ibv_send_wr *wr, enum ibv_wc_status status) {
    post_send(&initiator, wr);
    expect_completion(&initiator, status);
}

static int try_post_receive(struct endpoint *sink) {
    return ibv_post_srq_recv(sink->srq, &(struct ibv_recv_wr){0}, &(struct ibv_recv_wr *){0});
}

CASE(each_request_uses_its_srq_and_that_pd) {
    connect_xrc_qps();
    for (int i = 0; i < 2; i++) create_srq(&sinks[i], xrcd);
    /* The Sends find no receives at first, and are retransmitted. */
    fill_pattern(initiator.buffer, 70000, 1);
    for (int i = 0; i < 4; i++) post_send(&initiator, build_xrc_request(IBV_WR_SEND, &sinks[i % 2], 70000 - i));
    expect_no_completion(&initiator);
    for (int i = 3; i >= 0; i--) post_receive(&sinks[i % 2], 100000 * (3 - i), 70000);
    for (int i = 0; i < 4; i++) {
        struct ibv_wc wc = expect_completion(&target, IBV_WC_SUCCESS);
        CHECK(wc.qp_num == target.qp->qp_num && wc.byte_len == 70000 - i && wc.wr_id == 100000 * (i ^ 1));
        CHECK(has_pattern(sinks[i % 2].buffer + wc.wr_id, wc.byte_len, 1));
        expect_completion(&initiator, IBV_WC_SUCCESS);
    }

    /* A long Read is in progress when a request for the other PD follows. */
    fill_pattern(sinks[0].buffer, BUFFER_SIZE, 2);
    post_send(&initiator, build_xrc_request(IBV_WR_RDMA_READ, &sinks[0], BUFFER_SIZE));
    run_request(build_xrc_request(IBV_WR_RDMA_WRITE, &sinks[1], BUFFER_SIZE), IBV_WC_SUCCESS);
    expect_completion(&initiator, IBV_WC_SUCCESS);
    CHECK(has_pattern(sinks[1].buffer, BUFFER_SIZE, 2));
    uint64_t word = *(uint64_t *)sinks[0].buffer;
    struct ibv_send_wr *wr = build_xrc_request(IBV_WR_ATOMIC_FETCH_AND_ADD, &sinks[0], 8);
    wr->wr.atomic.compare_add = 5;
    run_request(wr, IBV_WC_SUCCESS);
    EQUAL(*(uint64_t *)sinks[0].buffer, word + 5);

    wr = build_xrc_request(IBV_WR_RDMA_WRITE, &sinks[0], 8);
    OK(ibv_get_srq_num(sinks[1].srq, &wr->qp_type.xrc.remote_srqn));
    run_request(wr, IBV_WC_REM_ACCESS_ERR);
}

CASE(polling_frees_the_slot_and_destroying_removes_the_cqes) {
    connect_xrc_qps();
    for (int i = 0; i < 2; i++) create_srq(&sinks[i], xrcd);
    for (int i = 0; i < 4; i++) {
        post_receive(&sinks[i % 2], i, 1);
        run_request(build_xrc_request(IBV_WR_SEND, &sinks[i % 2], 1), IBV_WC_SUCCESS);
    }
    EQUAL(try_post_receive(&sinks[0]), ENOMEM);
    EQUAL(expect_completion(&target, IBV_WC_SUCCESS).wr_id, 0);
    EQUAL(try_post_receive(&sinks[1]), ENOMEM);
    OK(try_post_receive(&sinks[0]));

    struct ibv_send_wr *wr = build_xrc_request(IBV_WR_SEND, &sinks[1], 1);
    OK(ibv_destroy_srq(sinks[1].srq));
    struct ibv_wc wc = expect_completion(&target, IBV_WC_SUCCESS);
    CHECK(wc.wr_id == 2 && wc.qp_num == target.qp->qp_num);
    OK(try_post_receive(&sinks[0]));
    EQUAL(ibv_poll_cq(target.cq, 1, &wc), 0);
    run_request(wr, IBV_WC_REM_INV_REQ_ERR);

    OK(ibv_destroy_qp(target.qp));
    EQUAL(ibv_close_xrcd(xrcd), EBUSY);
    EQUAL(ibv_destroy_cq(target.cq), EBUSY);
    OK(ibv_destroy_srq(sinks[0].srq) || ibv_close_xrcd(xrcd) || ibv_destroy_cq(target.cq));
}

CASE(file_identifies_the_domain) {
    int fd = open("domain", O_RDONLY | O_CREAT, 0600);
    FAILS(!open_xrcd(fd, 0), EAGAIN);
    CHECK(xrcd = open_xrcd(fd, O_CREAT | O_EXCL));
    FAILS(!open_xrcd(fd, O_CREAT | O_EXCL), EINVAL);
    connect_xrc_qps();
    create_srq(&sinks[0], open_xrcd(open("domain", O_RDONLY), 0));
    create_srq(&sinks[1], open_xrcd(-1, O_CREAT));
    run_request(build_xrc_request(IBV_WR_RDMA_WRITE, &sinks[0], 8), IBV_WC_SUCCESS);
    run_request(build_xrc_request(IBV_WR_RDMA_WRITE, &sinks[1], 8), IBV_WC_REM_INV_REQ_ERR);
}

/* Runs `run` in a child process, which has a session of its own. */
static void run_in_child(void (*run)(int fd), int fd) {
    int status;
    pid_t child = fork();
    if (child == 0) {
        run(fd);
        _exit(0);
    }
    EQUAL(waitpid(child, &status, 0), child);
    OK(status);
}

static void expect_sharing_errors(int fd) {
    FAILS(!open_xrcd(fd, O_CREAT | O_EXCL), EINVAL);
    FAILS(!open_xrcd(fd, 0), EOPNOTSUPP);
    struct ibv_qp_open_attr attr = {
        .comp_mask = IBV_QP_OPEN_ATTR_NUM | IBV_QP_OPEN_ATTR_XRCD | IBV_QP_OPEN_ATTR_TYPE,
        .qp_num = target.qp->qp_num, .xrcd = open_xrcd(fd, O_CREAT), .qp_type = IBV_QPT_XRC_RECV};
    CHECK(attr.xrcd);
    FAILS(!ibv_open_qp(get_cm_context(), &attr), EOPNOTSUPP);
    OK(ibv_close_xrcd(attr.xrcd));
}

static void expect_unused_file(int fd) {
    FAILS(!open_xrcd(fd, 0), EAGAIN);
    CHECK(open_xrcd(fd, O_CREAT | O_EXCL));
}

CASE(sharing_between_processes_fails) {
    int fd = open("domain", O_RDONLY | O_CREAT, 0600);
    CHECK(xrcd = open_xrcd(fd, O_CREAT | O_EXCL));
    connect_xrc_qps();
    run_in_child(expect_sharing_errors, fd);
    OK(ibv_destroy_qp(target.qp) || ibv_close_xrcd(xrcd));
    run_in_child(expect_unused_file, fd);
}
