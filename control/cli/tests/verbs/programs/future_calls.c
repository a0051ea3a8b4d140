/* Calls that bind to rdma-core's definitions, as those of a future release will. */
#include "common.h"

#include <dlfcn.h>

/* Returns libibverbs's own definition of `name`. Unlike dlopen, dlmopen is not redirected. */
#define REAL(name) ((typeof(&name))find_real_function(#name))

static void *find_real_function(const char *name) {
    void *library = dlmopen(LM_ID_BASE, "libibverbs.so.1", RTLD_NOW);
    CHECK(library);
    void *function = dlsym(library, name);
    CHECK(function && function != dlsym(RTLD_DEFAULT, name));
    return function;
}

CASE(unknown_libibverbs_calls_fail) {
    struct endpoint client = {0}, server = {0};
    connect_endpoints(&client, &server);
    FAILS(!REAL(ibv_alloc_pd)(client.context), EOPNOTSUPP);
    FAILS(!REAL(ibv_reg_mr_iova2)(client.pd, client.buffer, 1, 0, 0), EOPNOTSUPP);
    EQUAL(REAL(ibv_resize_cq)(client.cq, 1000), EOPNOTSUPP);
    EQUAL(REAL(ibv_query_ece)(client.qp, &(struct ibv_ece){0}), EOPNOTSUPP);
    check_send_receive(&client, &server);
}

CASE(unknown_librdmacm_call_fails) {
    int (*future_call)(struct rdma_cm_id *) = dlsym(RTLD_DEFAULT, "rdma_future_call");
    const char *(*future_str)(void) = dlsym(RTLD_DEFAULT, "rdma_future_str");
    struct rdma_cm_id *id;
    CHECK(future_call && future_str);
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    FAILS(future_call(id) == -1, EOPNOTSUPP);
    OK(strcmp(future_str(), "future"));
    OK(rdma_destroy_id(id));
}
