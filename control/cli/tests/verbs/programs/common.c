#include "common.h"

#include <netdb.h>
#include <time.h>

enum { TIMEOUT_SECONDS = 30, MAX_CASES = 64 };

static struct {
    const char *name;
    void (*run)(void);
} cases[MAX_CASES];
static int case_count;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < MAX_CASES);
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

int main(int argc, char **argv) {
    for (int i = 0; argc == 2 && i < case_count; i++) {
        if (strcmp(argv[1], cases[i].name) == 0) {
            cases[i].run();
            return 0;
        }
    }
    fail(__FILE__, __LINE__, "argv[1] is the name of a case");
}

void fail(const char *file, int line, const char *expression) {
    fprintf(stderr, "%s:%d: check failed: %s (errno: %m)\n", file, line, expression);
    _exit(1);
}

void check_equal(const char *file, int line, const char *expression, long long actual, long long expected) {
    if (actual != expected) {
        fprintf(stderr, "%s:%d: %s is %lld, expected %lld (errno: %m)\n", file, line, expression, actual, expected);
        _exit(1);
    }
}

double get_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + now.tv_nsec / 1e9;
}

bool wait_readable(int fd, int milliseconds) {
    return poll(&(struct pollfd){.fd = fd, .events = POLLIN}, 1, milliseconds) == 1;
}

struct ibv_context *get_cm_context(void) {
    struct ibv_context **list = rdma_get_devices(NULL);
    CHECK(list && list[0]);
    struct ibv_context *context = list[0];
    rdma_free_devices(list);
    return context;
}

void create_resources(struct endpoint *endpoint) {
    if (!endpoint->context) endpoint->context = get_cm_context();
    if (!endpoint->pd) CHECK(endpoint->pd = ibv_alloc_pd(endpoint->context));
    if (!endpoint->comp_channel) CHECK(endpoint->comp_channel = ibv_create_comp_channel(endpoint->context));
    if (!endpoint->cq) CHECK(endpoint->cq = ibv_create_cq(endpoint->context, 4 * DEPTH, endpoint, endpoint->comp_channel, 0));
    if (!endpoint->buffer) CHECK(endpoint->buffer = calloc(1, BUFFER_SIZE));
    if (!endpoint->mr) CHECK(endpoint->mr = ibv_reg_mr(endpoint->pd, endpoint->buffer, BUFFER_SIZE, ALL_ACCESS));
}

struct ibv_qp_init_attr make_qp_attributes(struct endpoint *endpoint) {
    create_resources(endpoint);
    return (struct ibv_qp_init_attr){
        .qp_type = IBV_QPT_RC,
        .send_cq = endpoint->cq,
        .recv_cq = endpoint->cq,
        .srq = endpoint->srq,
        .cap = {DEPTH, DEPTH, .max_send_sge = 2, .max_recv_sge = 2, .max_inline_data = 64},
    };
}

struct sockaddr_storage parse_address(const char *ip, int port) {
    struct addrinfo *info;
    struct sockaddr_storage storage = {0};
    OK(getaddrinfo(ip, NULL, &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &info));
    memcpy(&storage, info->ai_addr, info->ai_addrlen);
    freeaddrinfo(info);
    /* The port has the same offset in sockaddr_in and sockaddr_in6. */
    memcpy((char *)&storage + offsetof(struct sockaddr_in, sin_port), &(uint16_t){htons(port)}, 2);
    return storage;
}

struct rdma_cm_event *take_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(wait_readable(channel->fd, TIMEOUT_SECONDS * 1000));
    OK(rdma_get_cm_event(channel, &event));
    EQUAL(event->event, type);
    return event;
}

void expect_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type) {
    OK(rdma_ack_cm_event(take_event(channel, type)));
}

void expect_async(struct ibv_context *context, enum ibv_event_type type) {
    struct ibv_async_event event;
    CHECK(wait_readable(context->async_fd, TIMEOUT_SECONDS * 1000));
    OK(ibv_get_async_event(context, &event));
    EQUAL(event.event_type, type);
    ibv_ack_async_event(&event);
}

struct rdma_cm_id *listen_on(const char *ip) {
    struct rdma_cm_id *listener;
    struct sockaddr_storage local = parse_address(ip, 0);
    OK(rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&local));
    OK(rdma_listen(listener, 8));
    return listener;
}

void resolve_route(struct endpoint *endpoint, struct sockaddr *to) {
    if (!endpoint->channel) CHECK(endpoint->channel = rdma_create_event_channel());
    OK(rdma_create_id(endpoint->channel, &endpoint->id, endpoint, RDMA_PS_TCP));
    OK(rdma_resolve_addr(endpoint->id, NULL, to, 2000));
    expect_event(endpoint->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    OK(rdma_resolve_route(endpoint->id, 2000));
    expect_event(endpoint->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
}

void create_qp(struct endpoint *endpoint) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    OK(rdma_create_qp(endpoint->id, endpoint->pd, &attributes));
    endpoint->qp = endpoint->id->qp;
}

void take_request(struct endpoint *endpoint, struct rdma_cm_id *listener) {
    struct rdma_cm_event *event = take_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    CHECK(event->listen_id == listener);
    endpoint->id = event->id;
    endpoint->channel = listener->channel;
    OK(rdma_ack_cm_event(event));
}

/* An endpoint that already has a QP is connected by its qp_num. */
static struct rdma_conn_param make_conn_param(struct endpoint *endpoint) {
    if (!endpoint->qp) create_qp(endpoint);
    return (struct rdma_conn_param){
        .responder_resources = 4, .initiator_depth = 4, .qp_num = endpoint->qp->qp_num};
}

void connect_through(struct rdma_cm_id *listener, struct endpoint *client, struct endpoint *server) {
    resolve_route(client, rdma_get_local_addr(listener));
    struct rdma_conn_param connect_param = make_conn_param(client);
    OK(rdma_connect(client->id, &connect_param));
    take_request(server, listener);
    struct rdma_conn_param accept_param = make_conn_param(server);
    OK(rdma_accept(server->id, &accept_param));
    if (!client->id->qp && client->id->verbs->device->transport_type == IBV_TRANSPORT_IB) {
        expect_event(client->channel, RDMA_CM_EVENT_CONNECT_RESPONSE);
        OK(rdma_establish(client->id));
    } else {
        expect_event(client->channel, RDMA_CM_EVENT_ESTABLISHED);
    }
    expect_event(server->channel, RDMA_CM_EVENT_ESTABLISHED);
}

void connect_endpoints(struct endpoint *client, struct endpoint *server) {
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    connect_through(listener, client, server);
    OK(rdma_destroy_id(listener));
}

struct ibv_send_wr *build_request(enum ibv_wr_opcode opcode, struct endpoint *from, struct endpoint *to, int length) {
    static _Thread_local struct ibv_sge sge;
    static _Thread_local struct ibv_send_wr wr;
    sge = (struct ibv_sge){(uintptr_t)from->buffer, length, from->mr->lkey};
    wr = (struct ibv_send_wr){
        .opcode = opcode, .sg_list = &sge, .num_sge = length > 0, .send_flags = IBV_SEND_SIGNALED};
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD || opcode == IBV_WR_ATOMIC_CMP_AND_SWP) {
        wr.wr.atomic.remote_addr = (uintptr_t)to->buffer;
        wr.wr.atomic.rkey = to->mr->rkey;
    } else {
        wr.wr.rdma.remote_addr = (uintptr_t)to->buffer;
        wr.wr.rdma.rkey = to->mr->rkey;
    }
    return &wr;
}

void post_send(struct endpoint *endpoint, struct ibv_send_wr *wr) {
    struct ibv_send_wr *bad;
    OK(ibv_post_send(endpoint->qp, wr, &bad));
}

void post_receive(struct endpoint *endpoint, int offset, int length) {
    struct ibv_sge sge = {(uintptr_t)endpoint->buffer + offset, length, endpoint->mr->lkey};
    struct ibv_recv_wr *bad, wr = {.wr_id = offset, .sg_list = &sge, .num_sge = 1};
    OK(endpoint->srq ? ibv_post_srq_recv(endpoint->srq, &wr, &bad) : ibv_post_recv(endpoint->qp, &wr, &bad));
}

struct ibv_wc expect_completion(struct endpoint *endpoint, enum ibv_wc_status status) {
    struct ibv_wc wc;
    int count;
    for (double start_time = get_seconds(); (count = ibv_poll_cq(endpoint->cq, 1, &wc)) == 0;)
        CHECK(get_seconds() < start_time + TIMEOUT_SECONDS);
    EQUAL(count, 1);
    EQUAL(wc.status, status);
    return wc;
}

void expect_no_completion(struct endpoint *endpoint) {
    struct ibv_wc wc;
    usleep(100000);
    EQUAL(ibv_poll_cq(endpoint->cq, 1, &wc), 0);
}

static unsigned char get_pattern_byte(int index, int seed) { return 1 + (index + seed * 7) % 251; }

void fill_pattern(unsigned char *bytes, int length, int seed) {
    for (int index = 0; index < length; index++) bytes[index] = get_pattern_byte(index, seed);
}

bool has_pattern(const unsigned char *bytes, int length, int seed) {
    for (int index = 0; index < length; index++)
        if (bytes[index] != get_pattern_byte(index, seed)) return false;
    return true;
}

void check_send_receive(struct endpoint *from, struct endpoint *to) {
    static _Thread_local int seed;
    fill_pattern(from->buffer, 5000, ++seed);
    post_receive(to, 0, BUFFER_SIZE);
    post_send(from, build_request(IBV_WR_SEND, from, to, 5000));
    struct ibv_wc wc = expect_completion(to, IBV_WC_SUCCESS);
    CHECK(wc.opcode == IBV_WC_RECV && wc.byte_len == 5000 && wc.qp_num == to->qp->qp_num);
    CHECK(has_pattern(to->buffer, 5000, seed));
    EQUAL(expect_completion(from, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
}
