/* The calls that rdma-core has added since release 44. This needs the headers of 65 or later. */
#include "common.h"

static struct endpoint client, server;

/* Writes to `remote_address` through `mr`, and checks that the bytes arrive at mr->addr. */
static void check_remote_write(struct ibv_mr *mr, uint64_t remote_address) {
    static int seed = 100;
    CHECK(mr);
    fill_pattern(client.buffer, mr->length, ++seed);
    struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE, &client, &server, mr->length);
    wr->wr.rdma.remote_addr = remote_address;
    wr->wr.rdma.rkey = mr->rkey;
    post_send(&client, wr);
    expect_completion(&client, IBV_WC_SUCCESS);
    check_send_receive(&client, &server);
    CHECK(has_pattern(mr->addr, mr->length, seed));
    OK(ibv_dereg_mr(mr));
}

CASE(reg_mr_ex_registers_and_validates_its_mask) {
    static char target[1000];
    connect_endpoints(&client, &server);
    struct ibv_mr_init_attr attr = {.length = sizeof target, .access = ALL_ACCESS, .addr = target, .iova = 0x7000};
    attr.comp_mask = IBV_REG_MR_MASK_ADDR;
    check_remote_write(ibv_reg_mr_ex(server.pd, &attr), (uintptr_t)target);
    attr.comp_mask = IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_IOVA;
    check_remote_write(ibv_reg_mr_ex(server.pd, &attr), 0x7000);

    const struct { uint64_t mask; int expected_errno; } failures[] = {
        {0, EINVAL},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_FD_OFFSET, EINVAL},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_BUF, EINVAL},
        {IBV_REG_MR_MASK_FD | IBV_REG_MR_MASK_FD_OFFSET | IBV_REG_MR_MASK_IOVA, EOPNOTSUPP},
        {IBV_REG_MR_MASK_ADDR | IBV_REG_MR_MASK_DMAH, EOPNOTSUPP},
        {IBV_REG_MR_MASK_ADDR | 1ULL << 40, EOPNOTSUPP},
    };
    for (size_t index = 0; index < sizeof failures / sizeof *failures; index++) {
        attr.comp_mask = failures[index].mask;
        FAILS(!ibv_reg_mr_ex(server.pd, &attr), failures[index].expected_errno);
    }
}

CASE(allocated_buffer_is_registered_within_its_bounds) {
    struct ibv_buf *handle;
    connect_endpoints(&client, &server);
    char *start = ibv_alloc_buf(server.pd, 8192, &handle);
    CHECK(start && (uintptr_t)start % 4096 == 0);
    check_remote_write(ibv_reg_buf_mr(server.pd, handle, start + 192, 8000, ALL_ACCESS), (uintptr_t)start + 192);
    FAILS(!ibv_reg_buf_mr(server.pd, handle, start + 193, 8000, 0), EINVAL);
    FAILS(!ibv_reg_buf_mr(server.pd, handle, start - 1, 1, 0), EINVAL);
    FAILS(!ibv_reg_buf_mr(client.pd, handle, start, 1, 0), EINVAL);
    FAILS(ibv_export_buf_dmabuf_fd(handle) == -1, ENODATA);
    ibv_free_buf(handle);
}

CASE(unsupported_features_fail_with_eopnotsupp) {
    struct ibv_comp_cntr_caps caps = {.max_counters = 1};
    EQUAL(ibv_query_comp_cntr_caps(get_cm_context(), &caps), EOPNOTSUPP);
    EQUAL(caps.max_counters, 0);
    FAILS(!ibv_create_comp_cntr(get_cm_context(), &(struct ibv_comp_cntr_init_attr){0}), EOPNOTSUPP);
    FAILS(!ibv_alloc_dmah(get_cm_context(), &(struct ibv_dmah_init_attr){0}), EOPNOTSUPP);
}

CASE(resolved_addrinfo_is_queried_once) {
    struct rdma_cm_id *id;
    struct rdma_addrinfo *info, hints = {.ai_flags = RAI_DNS | RAI_NUMERICHOST, .ai_port_space = RDMA_PS_TCP};
    struct sockaddr_storage expected = parse_address(getenv("A"), 7471);
    struct rdma_event_channel *channels[] = {rdma_create_event_channel(), NULL};
    for (int index = 0; index < 2; index++) {
        OK(rdma_create_id(channels[index], &id, NULL, RDMA_PS_TCP));
        FAILS(rdma_query_addrinfo(id, &info), ENOENT);
        FAILS(rdma_resolve_addrinfo(id, NULL, "1", &(struct rdma_addrinfo){.ai_flags = RAI_SA}), EOPNOTSUPP);
        EQUAL(rdma_resolve_addrinfo(id, "not-numeric", "7471", &hints), -1);
        OK(rdma_resolve_addrinfo(id, getenv("A"), "7471", &hints));
        FAILS(rdma_resolve_addrinfo(id, getenv("A"), "1", &hints), EBUSY);
        if (channels[index])
            expect_event(channels[index], RDMA_CM_EVENT_ADDRINFO_RESOLVED);
        else
            EQUAL(id->event->event, RDMA_CM_EVENT_ADDRINFO_RESOLVED);
        OK(rdma_query_addrinfo(id, &info));
        OK(memcmp(info->ai_dst_addr, &expected, sizeof(struct sockaddr_in)));
        rdma_freeaddrinfo(info);
        FAILS(rdma_query_addrinfo(id, &info), ENOENT);
        OK(rdma_destroy_id(id));
    }
}

CASE(user_events_arrive_in_order) {
    struct rdma_cm_id *id = listen_on(getenv("A"));
    FAILS(rdma_write_cm_event(id, RDMA_CM_EVENT_ESTABLISHED, 0, 0), EINVAL);
    for (int index = 0; index < 3; index++)
        OK(rdma_write_cm_event(id, RDMA_CM_EVENT_USER, 100000 * (index - 1), UINT64_MAX - index));
    for (int index = 0; index < 3; index++) {
        struct rdma_cm_event *event = take_event(id->channel, RDMA_CM_EVENT_USER);
        CHECK(event->id == id && event->param.arg == UINT64_MAX - index);
        EQUAL(event->status, 100000 * (index - 1));
        OK(rdma_ack_cm_event(event));
    }
    OK(rdma_destroy_id(id));
}
