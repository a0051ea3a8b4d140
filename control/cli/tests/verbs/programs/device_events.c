/* Events of the whole device. Each case prints "waiting" when the test should cause the next one. */
#include "common.h"

#include <sys/prctl.h>

static struct endpoint client, server;

static void print_line(const char *line) {
    puts(line);
    fflush(stdout);
}

static void *wait_for_request(void *listener) {
    struct rdma_cm_id *id;
    FAILS(rdma_get_request(listener, &id), ENODEV);
    return NULL;
}

static void *connect_synchronously(void *id) {
    FAILS(rdma_connect(id, NULL), ENODEV);
    return NULL;
}

static void *wait_for_cq_event(void *channel) {
    struct ibv_cq *cq;
    void *context;
    FAILS(ibv_get_cq_event(channel, &cq, &context), ENODEV);
    return NULL;
}

static void expect_one_removal(struct rdma_cm_id *id) {
    struct rdma_cm_event *event = take_event(id->channel, RDMA_CM_EVENT_DEVICE_REMOVAL);
    CHECK(event->id == id);
    EQUAL(event->status, 0);
    OK(rdma_ack_cm_event(event));
    CHECK(!wait_readable(id->channel->fd, 0));
    OK(fcntl(id->channel->fd, F_SETFL, O_NONBLOCK));
    FAILS(rdma_get_cm_event(id->channel, &event), EAGAIN);
}

static void check_device_removal(void (*wait_for_failure)(void)) {
    connect_endpoints(&client, &server);
    struct ibv_context *contexts[] = {client.context, ibv_open_device(client.context->device)};
    struct rdma_cm_id *wildcard_listener = listen_on("0.0.0.0"), *unbound, *synchronous_listener;
    OK(rdma_create_id(rdma_create_event_channel(), &unbound, NULL, RDMA_PS_TCP));

    /* Two threads on each blocking call that has a channel to itself, and one in rdma_connect. */
    pthread_t threads[5];
    struct sockaddr_storage local = parse_address(getenv("A"), 0);
    struct ibv_comp_channel *idle_channel = ibv_create_comp_channel(client.context);
    OK(rdma_create_id(NULL, &synchronous_listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(synchronous_listener, (struct sockaddr *)&local));
    OK(rdma_listen(synchronous_listener, 1));
    for (int index = 0; index < 2; index++) {
        OK(pthread_create(&threads[index], NULL, wait_for_request, synchronous_listener));
        OK(pthread_create(&threads[2 + index], NULL, wait_for_cq_event, idle_channel));
    }
    struct endpoint connecting = {0}, unanswered = {0};
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&connecting, rdma_get_local_addr(listener));
    create_qp(&connecting);
    OK(rdma_migrate_id(connecting.id, NULL));
    OK(pthread_create(&threads[4], NULL, connect_synchronously, connecting.id));
    take_request(&unanswered, listener);
    OK(rdma_migrate_id(unanswered.id, rdma_create_event_channel()));

    print_line("waiting");
    wait_for_failure();
    for (int index = 0; index < 2; index++) {
        struct ibv_async_event event;
        expect_async(contexts[index], IBV_EVENT_DEVICE_FATAL);
        CHECK(!wait_readable(contexts[index]->async_fd, 0));
        FAILS(ibv_get_async_event(contexts[index], &event), ENODEV);
    }
    for (int index = 0; index < 5; index++) OK(pthread_join(threads[index], NULL));
    struct rdma_cm_id *ids[] = {client.id, server.id, wildcard_listener, listener, unanswered.id};
    for (int index = 0; index < 5; index++) expect_one_removal(ids[index]);
    CHECK(!wait_readable(unbound->channel->fd, 0));
    CHECK(!wait_readable(idle_channel->fd, 0));

    struct ibv_port_attr port;
    OK(ibv_query_port(client.context, 1, &port));
    EQUAL(port.state, IBV_PORT_DOWN);
    FAILS(!ibv_alloc_pd(client.context), ENODEV);
    rdma_destroy_qp(client.id);
    OK(rdma_destroy_id(client.id));
    OK(ibv_destroy_cq(client.cq));
    OK(ibv_dereg_mr(client.mr));
    OK(ibv_close_device(contexts[1]));
}

static void wait_for_async_event(void) { CHECK(wait_readable(client.context->async_fd, 30000)); }

CASE(removal_while_sleeping) { check_device_removal(wait_for_async_event); }

/* Under this name, the thread makes no other call that reads the clock. */
static void poll_until_async_event(void) {
    struct ibv_wc wc;
    OK(prctl(PR_SET_NAME, "poller"));
    while (!wait_readable(client.context->async_fd, 0)) CHECK(ibv_poll_cq(client.cq, 1, &wc) <= 0);
}

CASE(removal_while_polling) { check_device_removal(poll_until_async_event); }

static struct ibv_port_attr query_port(struct ibv_context *context) {
    struct ibv_port_attr port;
    OK(ibv_query_port(context, 1, &port));
    return port;
}

static void expect_port_event(struct ibv_context *context, enum ibv_event_type type, enum ibv_port_state state) {
    struct ibv_async_event event;
    OK(ibv_get_async_event(context, &event));
    EQUAL(event.event_type, type);
    EQUAL(event.element.port_num, 1);
    ibv_ack_async_event(&event);
    EQUAL(query_port(context).state, state);
}

CASE(link_is_lost_and_regained) {
    enum { PHYS_STATE_LINK_UP = 5 };
    struct ibv_context *contexts[] = {get_cm_context(), ibv_open_device(get_cm_context()->device)};
    EQUAL(query_port(contexts[0]).state, IBV_PORT_ACTIVE);
    print_line("waiting for the link");
    while (query_port(contexts[0]).phys_state != PHYS_STATE_LINK_UP) usleep(10000);
    print_line("waiting for PORT_ERR");
    for (int index = 0; index < 2; index++) expect_port_event(contexts[index], IBV_EVENT_PORT_ERR, IBV_PORT_DOWN);
    print_line("waiting for PORT_ACTIVE");
    for (int index = 0; index < 2; index++) expect_port_event(contexts[index], IBV_EVENT_PORT_ACTIVE, IBV_PORT_ACTIVE);
    CHECK(!wait_readable(contexts[0]->async_fd, 0));
}

CASE(port_is_active) { EQUAL(query_port(get_cm_context()).state, IBV_PORT_ACTIVE); }

CASE(port_is_down) { EQUAL(query_port(get_cm_context()).state, IBV_PORT_DOWN); }
