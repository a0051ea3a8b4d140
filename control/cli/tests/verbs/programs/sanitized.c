/* Cases for the sanitizers and valgrind. */
#include "common.h"

enum { THREAD_COUNT = 3, ROUNDS = 15, LENGTH = 300 };

static struct endpoint client, server;
static int *results[THREAD_COUNT * ROUNDS];

/* Its receiver frees each result, which only the post and the completion order after its store. */
static void *send_messages(void *argument) {
    for (int round = 0; round < ROUNDS; round++) {
        int index = (intptr_t)argument * ROUNDS + round;
        CHECK(results[index] = malloc(sizeof(int)));
        *results[index] = index;
        struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_IMM, &client, &server, 64);
        wr->send_flags |= IBV_SEND_INLINE;
        wr->imm_data = index;
        post_send(&client, wr);
        OK(ibv_dereg_mr(ibv_reg_mr(client.pd, client.buffer, 4096, 0)));
    }
    return NULL;
}

static void destroy_endpoint(struct endpoint *endpoint) {
    rdma_destroy_qp(endpoint->id);
    OK(ibv_dereg_mr(endpoint->mr));
    OK(ibv_destroy_cq(endpoint->cq));
    OK(ibv_destroy_comp_channel(endpoint->comp_channel));
    OK(ibv_dealloc_pd(endpoint->pd));
    OK(rdma_destroy_id(endpoint->id));
    rdma_destroy_event_channel(endpoint->channel);
    free(endpoint->buffer);
    *endpoint = (struct endpoint){0};
}

CASE(correct_threads) {
    pthread_t threads[THREAD_COUNT];
    connect_endpoints(&client, &server);
    check_send_receive(&client, &server);
    for (int index = 0; index < THREAD_COUNT * ROUNDS; index++) post_receive(&server, 64 * index, 64);
    for (intptr_t index = 0; index < THREAD_COUNT; index++)
        OK(pthread_create(&threads[index], NULL, send_messages, (void *)index));
    for (int count = 0; count < THREAD_COUNT * ROUNDS; count++) {
        int index = expect_completion(&server, IBV_WC_SUCCESS).imm_data;
        EQUAL(*results[index], index);
        free(results[index]);
        expect_completion(&client, IBV_WC_SUCCESS);
    }
    for (int index = 0; index < THREAD_COUNT; index++) OK(pthread_join(threads[index], NULL));
    OK(rdma_disconnect(client.id));
    expect_event(client.channel, RDMA_CM_EVENT_DISCONNECTED);
    destroy_endpoint(&client);
    destroy_endpoint(&server);
}

static void *increment_counter(void *counter) {
    ++*(int *)counter;
    return NULL;
}

CASE(own_data_race) {
    static int counter;
    pthread_t thread;
    get_cm_context();
    OK(pthread_create(&thread, NULL, increment_counter, &counter));
    usleep(10000);
    increment_counter(&counter);
    OK(pthread_join(thread, NULL));
}

static struct ibv_mr *register_new_block(struct endpoint *endpoint, int access) {
    struct ibv_mr *mr = ibv_reg_mr(endpoint->pd, malloc(LENGTH), LENGTH, IBV_ACCESS_LOCAL_WRITE | access);
    CHECK(mr);
    return mr;
}

static void post_write_to(struct ibv_mr *target) {
    struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE, &client, &server, LENGTH);
    wr->wr.rdma.remote_addr = (uintptr_t)target->addr;
    wr->wr.rdma.rkey = target->rkey;
    post_send(&client, wr);
}

CASE(write_into_freed_memory) {
    connect_endpoints(&client, &server);
    struct ibv_mr *freed = register_new_block(&server, IBV_ACCESS_REMOTE_WRITE);
    struct ibv_mr *neighbor = register_new_block(&server, IBV_ACCESS_REMOTE_WRITE);
    free(freed->addr);
    post_write_to(neighbor);
    expect_completion(&client, IBV_WC_SUCCESS);
    free(neighbor->addr);
    post_write_to(freed);
    expect_completion(&client, IBV_WC_REM_ACCESS_ERR);
}

/* Memcheck's leak check reads every page of every mapping. */
static void check_shared_mappings_are_small(void) {
    FILE *maps = fopen("/proc/self/maps", "r");
    unsigned long start, end, count = 0;
    for (char line[512]; fgets(line, sizeof line, maps);) {
        if (!strstr(line, "memfd:rnic") || sscanf(line, "%lx-%lx", &start, &end) != 2) continue;
        CHECK(end - start < 256 << 20);
        count++;
    }
    CHECK(count > 0);
    fclose(maps);
}

/* Each comparison uses bytes of an uninitialized block that only the RNIC has stored. */
CASE(received_bytes_are_defined) {
    struct ibv_recv_wr *bad;
    connect_endpoints(&client, &server);
    check_shared_mappings_are_small();
    fill_pattern(client.buffer, LENGTH, 1);

    struct ibv_mr *mr = register_new_block(&server, 0);
    struct ibv_sge sge = {(uintptr_t)mr->addr, LENGTH, mr->lkey};
    OK(ibv_post_recv(server.qp, &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, &bad));
    post_send(&client, build_request(IBV_WR_SEND, &client, &server, LENGTH));
    expect_completion(&server, IBV_WC_SUCCESS);
    expect_completion(&client, IBV_WC_SUCCESS);
    CHECK(has_pattern(mr->addr, LENGTH, 1));

    mr = register_new_block(&server, 0);
    struct ibv_send_wr *read = build_request(IBV_WR_RDMA_READ, &server, &client, LENGTH);
    *read->sg_list = (struct ibv_sge){(uintptr_t)mr->addr, LENGTH, mr->lkey};
    post_send(&server, read);
    expect_completion(&server, IBV_WC_SUCCESS);
    CHECK(has_pattern(mr->addr, LENGTH, 1));

    mr = register_new_block(&server, IBV_ACCESS_REMOTE_WRITE);
    post_write_to(mr);
    expect_completion(&client, IBV_WC_SUCCESS);
    CHECK(has_pattern(mr->addr, LENGTH, 1));
}
