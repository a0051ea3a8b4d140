/* Each limit of ibv_query_device can be reached. */
#include "common.h"

/* The SGE count for which max_qp and max_srq are specified. */
enum { TYPICAL_SGE_COUNT = 8 };

#include <sys/mman.h>
#include <sys/param.h>

static struct ibv_context *context;
static struct ibv_device_attr limits;
static struct ibv_pd *pd;

static void open_device(void) {
    CHECK(context = ibv_open_device(ibv_get_device_list(NULL)[0]));
    OK(ibv_query_device(context, &limits));
    CHECK(pd = ibv_alloc_pd(context));
}

/* The test's timeout restarts with each byte of output. */
static void report_progress(int index) {
    if (index % 256 == 0) EQUAL(write(STDOUT_FILENO, ".", 1), 1);
}

/* Evaluates `create` `count` times, and then destroys every object. */
#define CREATE_AND_DESTROY(count, create, destroy) \
    do { \
        void **objects = calloc(count, sizeof *objects); \
        CHECK(count > 0 && objects); \
        for (int index = 0; index < count; report_progress(index++)) CHECK(objects[index] = create); \
        for (int index = 0; index < count; report_progress(index++)) OK(destroy(objects[index])); \
        free(objects); \
    } while (0)

static void check_qps(int count, struct ibv_qp_cap cap) {
    struct ibv_cq *cq = ibv_create_cq(context, 1024, NULL, NULL, 0);
    struct ibv_qp_init_attr attr = {.qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .cap = cap};
    CREATE_AND_DESTROY(count, ibv_create_qp(pd, &attr), ibv_destroy_qp);
    OK(ibv_destroy_cq(cq));
}

static void check_srqs(int count, int depth, int sge_count) {
    struct ibv_srq_init_attr attr = {.attr = {depth, sge_count, 0}};
    CREATE_AND_DESTROY(count, ibv_create_srq(pd, &attr), ibv_destroy_srq);
}

static void check_max_qp(void) {
    check_qps(limits.max_qp, (struct ibv_qp_cap){128, 128, TYPICAL_SGE_COUNT, TYPICAL_SGE_COUNT, 256});
}

CASE(max_qp_is_65536) {
    open_device();
    EQUAL(limits.max_qp, 65536);
    check_max_qp();
}

/* The deepest queues come last, so they need the memory that the small ones have freed. */
CASE(queue_limits) {
    open_device();
    check_max_qp();
    CREATE_AND_DESTROY(limits.max_cq, ibv_create_cq(context, 1024, NULL, NULL, 0), ibv_destroy_cq);
    check_srqs(limits.max_srq, 256, TYPICAL_SGE_COUNT);
    check_qps(1, (struct ibv_qp_cap){limits.max_qp_wr, limits.max_qp_wr, limits.max_sge, limits.max_sge, 1024});
    CREATE_AND_DESTROY(1, ibv_create_cq(context, limits.max_cqe, NULL, NULL, 0), ibv_destroy_cq);
    check_srqs(1, limits.max_srq_wr, limits.max_srq_sge);
}

CASE(memory_limits) {
    static char byte;
    open_device();
    CREATE_AND_DESTROY(limits.max_mr, ibv_reg_mr(pd, &byte, 1, 0), ibv_dereg_mr);
    CREATE_AND_DESTROY(limits.max_mw, ibv_alloc_mw(pd, IBV_MW_TYPE_2), ibv_dealloc_mw);
    /* A program cannot map 128 TiB, so stop beyond 32 bits. Read-only pages take no memory. */
    size_t length = MIN(limits.max_mr_size, (1ULL << 32) + 4096);
    void *mapping = mmap(NULL, length, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(mapping != MAP_FAILED);
    CREATE_AND_DESTROY(1, ibv_reg_mr(pd, mapping, length, 0), ibv_dereg_mr);
    OK(ibv_dealloc_pd(pd));
    CREATE_AND_DESTROY(limits.max_pd, ibv_alloc_pd(context), ibv_dealloc_pd);
}

CASE(transfer) {
    struct endpoint client = {0}, server = {0};
    connect_endpoints(&client, &server);
    check_send_receive(&client, &server);
}
