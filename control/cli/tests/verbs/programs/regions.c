/* Word atomicity, re-registration and the validation of binds. */
#include "common.h"

#include <stdatomic.h>

static struct endpoint initiator, target;
static atomic_bool is_done;

enum { MESSAGE_LENGTH = 8192, WORD_COUNT = MESSAGE_LENGTH / 8, ROUND_COUNT = 300 };

static void check_words(volatile uint64_t *words, int count) {
    for (int index = 0; index < count; index++) {
        uint64_t word = words[index];
        EQUAL(word, (word & 0xff) * 0x0101010101010101);
    }
}

/* Polls the words of the target's buffer, the last of a short and of a long message most often. */
static void *poll_words(void *unused) {
    volatile uint64_t *words = (uint64_t *)target.buffer;
    for (int index = 0; !is_done; index = (index + 1) % WORD_COUNT) {
        check_words(words, 1);
        check_words(words + index, 1);
        check_words(words + WORD_COUNT - 1, 1);
    }
    return NULL;
}

static void *change_words(void *unused) {
    volatile uint64_t *words = (uint64_t *)target.buffer;
    for (uint64_t value = 0; !is_done; value = ~value)
        for (int index = 0; index < WORD_COUNT; index++) words[index] = value;
    return NULL;
}

static void wait_for_success(struct endpoint *endpoint) {
    struct ibv_wc wc;
    for (double deadline = get_seconds() + 30; ibv_poll_cq(endpoint->cq, 1, &wc) == 0; usleep(50)) CHECK(get_seconds() < deadline);
    EQUAL(wc.status, IBV_WC_SUCCESS);
}

CASE(write_and_send_never_tear_polled_word) {
    pthread_t poller;
    connect_endpoints(&initiator, &target);
    OK(pthread_create(&poller, NULL, poll_words, NULL));
    for (int round = 0; round < ROUND_COUNT; round++) {
        int length = round % 2 ? MESSAGE_LENGTH : 8;
        memset(initiator.buffer, 2 * round, length);
        post_send(&initiator, build_request(IBV_WR_RDMA_WRITE, &initiator, &target, length));
        wait_for_success(&initiator);
        memset(initiator.buffer, 2 * round + 1, length);
        post_receive(&target, 0, length);
        post_send(&initiator, build_request(IBV_WR_SEND, &initiator, &target, length));
        wait_for_success(&initiator);
        wait_for_success(&target);
    }
    is_done = true;
    OK(pthread_join(poller, NULL));
}

CASE(read_never_tears_changing_word) {
    pthread_t writer;
    connect_endpoints(&initiator, &target);
    OK(pthread_create(&writer, NULL, change_words, NULL));
    for (int round = 0; round < ROUND_COUNT; round++) {
        /* Each start moves the segment boundaries to other bytes of their words. */
        int offset = round % 8;
        struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_READ, &initiator, &target, MESSAGE_LENGTH - offset);
        wr->sg_list->addr += offset;
        wr->wr.rdma.remote_addr += offset;
        post_send(&initiator, wr);
        wait_for_success(&initiator);
        check_words((uint64_t *)initiator.buffer + 1, WORD_COUNT - 1);
    }
    is_done = true;
    OK(pthread_join(writer, NULL));
}

static void expect_read(uint32_t rkey, unsigned char *source, enum ibv_wc_status status) {
    struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_READ, &initiator, &target, 100);
    wr->wr.rdma.rkey = rkey;
    wr->wr.rdma.remote_addr = (uintptr_t)source;
    memset(initiator.buffer, 0, 100);
    fill_pattern(source, 100, 3);
    post_send(&initiator, wr);
    expect_completion(&initiator, status);
    EQUAL(has_pattern(initiator.buffer, 100, 3), status == IBV_WC_SUCCESS);
}

CASE(rereg_keeps_keys_and_validates_arguments) {
    enum { TRANSLATION = IBV_REREG_MR_CHANGE_TRANSLATION, ACCESS = IBV_REREG_MR_CHANGE_ACCESS };
    connect_endpoints(&initiator, &target);
    struct ibv_mr *mr = ibv_reg_mr(target.pd, target.buffer, 100, IBV_ACCESS_REMOTE_READ);
    uint32_t rkey = mr->rkey;
    FAILS(ibv_rereg_mr(mr, TRANSLATION, NULL, target.buffer, 0, 0) == IBV_REREG_MR_ERR_INPUT, EINVAL);
    FAILS(ibv_rereg_mr(mr, TRANSLATION, NULL, NULL, 100, 0) == IBV_REREG_MR_ERR_INPUT, EINVAL);
    FAILS(ibv_rereg_mr(mr, TRANSLATION, NULL, target.buffer, 100, REMOTE_ACCESS) == IBV_REREG_MR_ERR_INPUT, EINVAL);
    FAILS(ibv_rereg_mr(mr, 1 << 10, NULL, NULL, 0, 0) == IBV_REREG_MR_ERR_INPUT, EINVAL);
    expect_read(rkey, target.buffer, IBV_WC_SUCCESS);

    struct ibv_pd *other_pd = ibv_alloc_pd(target.context);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_PD, other_pd, NULL, 0, 0));
    EQUAL(ibv_dealloc_pd(other_pd), EBUSY);
    OK(ibv_rereg_mr(mr, TRANSLATION | IBV_REREG_MR_CHANGE_PD, target.pd, target.buffer + 1000, 100, 0));
    OK(ibv_dealloc_pd(other_pd));
    CHECK(mr->rkey == rkey && mr->lkey == rkey && mr->addr == target.buffer + 1000);
    expect_read(rkey, target.buffer + 1000, IBV_WC_SUCCESS);
    expect_read(rkey, target.buffer, IBV_WC_REM_ACCESS_ERR);
    FAILS(ibv_rereg_mr(mr, ACCESS, NULL, NULL, 0, IBV_ACCESS_REMOTE_WRITE) == IBV_REREG_MR_ERR_CMD, EINVAL);
    OK(ibv_dereg_mr(mr));
}

CASE(binds_are_validated) {
    connect_endpoints(&initiator, &target);
    struct ibv_mw *type_1 = ibv_alloc_mw(target.pd, IBV_MW_TYPE_1), *type_2 = ibv_alloc_mw(target.pd, IBV_MW_TYPE_2);
    struct ibv_mw_bind_info info = {target.mr, (uintptr_t)target.buffer, 100, IBV_ACCESS_REMOTE_READ | IBV_ACCESS_ZERO_BASED};
    uint32_t rkey = type_1->rkey;
    EQUAL(ibv_bind_mw(target.qp, type_1, &(struct ibv_mw_bind){.bind_info = info}), EINVAL);
    EQUAL(type_1->rkey, rkey);

    /* The program chooses the key of a type 2 window, which may be the one in `mw->rkey`. */
    info.mw_access_flags = IBV_ACCESS_REMOTE_READ;
    struct ibv_send_wr bind = {.opcode = IBV_WR_BIND_MW, .send_flags = IBV_SEND_SIGNALED, .bind_mw = {type_2, type_2->rkey, info}};
    post_send(&target, &bind);
    expect_completion(&target, IBV_WC_SUCCESS);
    expect_read(type_2->rkey, target.buffer, IBV_WC_SUCCESS);

    bind.bind_mw.mw = ibv_alloc_mw(target.pd, IBV_MW_TYPE_2);
    bind.bind_mw.bind_info.length = 0;
    post_send(&target, &bind);
    expect_completion(&target, IBV_WC_MW_BIND_ERR);
}
