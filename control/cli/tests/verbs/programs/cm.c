/* The connection manager (rdma_cm). */
#include "common.h"

#include <rdma/rdma_verbs.h>
#include <signal.h>
#include <sys/epoll.h>

static struct endpoint client, server;

/* Starts a connection, and leaves its request pending at the server. */
static void start_connect(void) {
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&client, rdma_get_local_addr(listener));
    create_qp(&client);
    OK(rdma_connect(client.id, NULL));
    take_request(&server, listener);
    create_qp(&server);
}

CASE(passive_side_can_send_first) {
    start_connect();
    post_receive(&client, 100, 8);
    post_receive(&server, 0, 8);
    OK(rdma_accept(server.id, NULL));
    expect_event(server.channel, RDMA_CM_EVENT_ESTABLISHED);
    fill_pattern(server.buffer, 8, 1);
    post_send(&server, build_request(IBV_WR_SEND, &server, &client, 8));
    EQUAL(expect_completion(&client, IBV_WC_SUCCESS).wr_id, 100);
    CHECK(has_pattern(client.buffer + 100, 8, 1));
    EQUAL(expect_completion(&server, IBV_WC_SUCCESS).opcode, IBV_WC_SEND);
    expect_no_completion(&server);
    expect_no_completion(&client);
}

CASE(accept_after_five_seconds_succeeds) {
    start_connect();
    sleep(5);
    OK(rdma_accept(server.id, NULL));
    expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
    expect_event(server.channel, RDMA_CM_EVENT_ESTABLISHED);
    check_send_receive(&client, &server);
}

CASE(accept_after_timeout_fails_once_on_each_side) {
    struct rdma_cm_event *event;
    start_connect();
    OK(rdma_get_cm_event(client.channel, &event));
    CHECK(event->event != RDMA_CM_EVENT_ESTABLISHED && event->status < 0);
    usleep(200000);
    if (rdma_accept(server.id, NULL) == 0 || wait_readable(server.channel->fd, 0)) {
        OK(rdma_get_cm_event(server.channel, &event));
        CHECK(event->event != RDMA_CM_EVENT_ESTABLISHED && event->status < 0);
    }
    CHECK(!wait_readable(client.channel->fd, 200) && !wait_readable(server.channel->fd, 0));
}

CASE(request_and_reject_carry_private_data) {
    unsigned char data[255];
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    resolve_route(&client, rdma_get_local_addr(listener));
    create_qp(&client);
    fill_pattern(data, sizeof data, 1);
    OK(rdma_connect(client.id, &(struct rdma_conn_param){data, sizeof data, 3, .initiator_depth = 5}));

    struct rdma_cm_event *event = take_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    EQUAL(event->param.conn.private_data_len, sizeof data);
    CHECK(has_pattern(event->param.conn.private_data, sizeof data, 1));
    EQUAL(event->param.conn.responder_resources, 5);
    EQUAL(event->param.conn.initiator_depth, 3);
    OK(rdma_reject(event->id, "busy", 5));
    OK(rdma_destroy_id(event->id));
    OK(rdma_ack_cm_event(event));

    event = take_event(client.channel, RDMA_CM_EVENT_REJECTED);
    OK(strcmp(event->param.conn.private_data, "busy"));
}

CASE(port_is_in_use_until_listener_is_destroyed) {
    struct rdma_cm_id *second, *listener = listen_on(getenv("A"));
    struct sockaddr_storage listen_address = listener->route.addr.src_storage;
    OK(rdma_create_id(NULL, &second, NULL, RDMA_PS_TCP));
    FAILS(rdma_bind_addr(second, (struct sockaddr *)&listen_address) || rdma_listen(second, 1), EADDRINUSE);
    OK(rdma_destroy_id(listener));
    resolve_route(&client, (struct sockaddr *)&listen_address);
    create_qp(&client);
    OK(rdma_connect(client.id, NULL));
    EQUAL(take_event(client.channel, RDMA_CM_EVENT_REJECTED)->status, -ECONNREFUSED);
}

CASE(off_link_address_fails_bind_and_resolve) {
    struct rdma_cm_id *id;
    struct sockaddr_storage off_link_address = parse_address("2001:db8:1::9", 7000);
    OK(rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP));
    FAILS(rdma_bind_addr(id, (struct sockaddr *)&off_link_address), EADDRNOTAVAIL);
    EQUAL(rdma_resolve_addr(id, NULL, (struct sockaddr *)&off_link_address, 100), -1);
    EQUAL(id->event->event, RDMA_CM_EVENT_ADDR_ERROR);
}

CASE(ipv4_and_ipv6_connect_and_report_addresses) {
    const char *addresses[] = {getenv("A"), getenv("A6"), "127.0.0.1", "::1"};
    for (int i = 0; i < 4; i++) {
        struct endpoint client = {0}, server = {0};
        struct rdma_cm_id *listener = listen_on(addresses[i]);
        connect_through(listener, &client, &server);
        check_send_receive(&client, &server);
        size_t size = sizeof(struct sockaddr_in6);
        CHECK(rdma_get_src_port(client.id) != 0);
        OK(memcmp(rdma_get_local_addr(client.id), rdma_get_peer_addr(server.id), size));
        OK(memcmp(rdma_get_peer_addr(client.id), rdma_get_local_addr(listener), size));
    }
}

CASE(channel_supports_epoll_and_nonblocking_mode) {
    struct rdma_cm_event *event;
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    connect_endpoints(&client, &server);
    OK(fcntl(server.channel->fd, F_SETFL, O_NONBLOCK));
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, server.channel->fd, &ready));
    FAILS(rdma_get_cm_event(server.channel, &event), EAGAIN);
    EQUAL(epoll_wait(epoll, &ready, 1, 50), 0);
    OK(rdma_disconnect(client.id));
    EQUAL(epoll_wait(epoll, &ready, 1, 30000), 1);
    expect_event(server.channel, RDMA_CM_EVENT_DISCONNECTED);
    CHECK(!wait_readable(server.channel->fd, 50));
}

static void *wait_forever(void *channel) {
    struct rdma_cm_event *event;
    rdma_get_cm_event(channel, &event);
    return NULL;
}

static void ignore_signal(int signal) { (void)signal; }

CASE(signal_or_cancellation_interrupts_get_cm_event) {
    struct rdma_cm_event *event;
    struct rdma_event_channel *channel = rdma_create_event_channel();
    OK(sigaction(SIGALRM, &(struct sigaction){.sa_handler = ignore_signal}, NULL));
    ualarm(50000, 50000);
    FAILS(rdma_get_cm_event(channel, &event), EINTR);
    ualarm(0, 0);

    pthread_t thread;
    void *result;
    OK(pthread_create(&thread, NULL, wait_forever, channel));
    usleep(50000);
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, &result));
    CHECK(result == PTHREAD_CANCELED);
    rdma_destroy_event_channel(channel);
}

CASE(migrate_id_moves_pending_events) {
    struct rdma_event_channel *other = rdma_create_event_channel();
    connect_endpoints(&client, &server);
    OK(rdma_disconnect(client.id));
    CHECK(wait_readable(server.channel->fd, 30000));
    OK(rdma_migrate_id(server.id, other));
    CHECK(!wait_readable(server.channel->fd, 0));
    expect_event(other, RDMA_CM_EVENT_DISCONNECTED);
}

CASE(application_created_qps_connect) {
    struct ibv_qp_init_attr client_attributes = make_qp_attributes(&client), server_attributes = make_qp_attributes(&server);
    CHECK(client.qp = ibv_create_qp(client.pd, &client_attributes));
    CHECK(server.qp = ibv_create_qp(server.pd, &server_attributes));
    connect_endpoints(&client, &server);
    CHECK(!client.id->qp && !server.id->qp);
    check_send_receive(&client, &server);
    check_send_receive(&server, &client);
}

CASE(disconnect_delivers_sent_data_and_flushes_receives) {
    connect_endpoints(&client, &server);
    post_receive(&server, 0, BUFFER_SIZE);
    post_receive(&server, 1, 1);
    fill_pattern(client.buffer, BUFFER_SIZE, 1);
    post_send(&client, build_request(IBV_WR_SEND, &client, &server, BUFFER_SIZE));
    expect_completion(&client, IBV_WC_SUCCESS);
    OK(rdma_disconnect(client.id));
    expect_event(server.channel, RDMA_CM_EVENT_DISCONNECTED);
    expect_event(client.channel, RDMA_CM_EVENT_DISCONNECTED);
    expect_completion(&server, IBV_WC_SUCCESS);
    CHECK(has_pattern(server.buffer, BUFFER_SIZE, 1));
    EQUAL(expect_completion(&server, IBV_WC_WR_FLUSH_ERR).wr_id, 1);
    post_receive(&server, 2, 1);
    EQUAL(expect_completion(&server, IBV_WC_WR_FLUSH_ERR).wr_id, 2);
}

CASE(thousand_teardowns_on_shared_queue_leak_nothing) {
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    create_resources(&server);
    server.srq = ibv_create_srq(server.pd, &(struct ibv_srq_init_attr){.attr = {4, 1, 0}});
    int first_free = -1;
    for (int round = 0; round < 1000; round++) {
        connect_through(listener, &client, &server);
        OK(rdma_disconnect(client.id));
        expect_event(server.channel, RDMA_CM_EVENT_DISCONNECTED);
        OK(rdma_disconnect(server.id));
        expect_async(server.context, IBV_EVENT_QP_LAST_WQE_REACHED);
        expect_event(client.channel, RDMA_CM_EVENT_DISCONNECTED);
        CHECK(!wait_readable(server.context->async_fd, 0) && !wait_readable(server.channel->fd, 0));
        rdma_destroy_ep(client.id);
        rdma_destroy_ep(server.id);
        client.qp = server.qp = NULL;
        int free = dup(0);
        close(free);
        if (round == 0) first_free = free;
        EQUAL(free, first_free);
    }
    OK(ibv_destroy_srq(server.srq));
    OK(ibv_destroy_cq(server.cq));
    OK(ibv_dereg_mr(server.mr));
    OK(ibv_dealloc_pd(server.pd));
}

CASE(ipv6_only_listener_leaves_ipv4_port_free) {
    struct rdma_cm_id *ipv6_id, *ipv4_id;
    struct sockaddr_storage any6 = parse_address("::", 7000), any4 = parse_address("0.0.0.0", 7000);
    int on = 1;
    OK(rdma_create_id(NULL, &ipv6_id, NULL, RDMA_PS_TCP) || rdma_create_id(NULL, &ipv4_id, NULL, RDMA_PS_TCP));
    OK(rdma_set_option(ipv6_id, RDMA_OPTION_ID, RDMA_OPTION_ID_AFONLY, &on, sizeof on));
    OK(rdma_bind_addr(ipv6_id, (struct sockaddr *)&any6) || rdma_bind_addr(ipv4_id, (struct sockaddr *)&any4));
}

CASE(remote_access_can_be_revoked_on_connected_qp) {
    struct endpoint client = {0}, server = {0};
    connect_endpoints(&client, &server);
    OK(ibv_modify_qp(server.qp, &(struct ibv_qp_attr){.qp_access_flags = 0}, IBV_QP_ACCESS_FLAGS));
    post_send(&client, build_request(IBV_WR_RDMA_READ, &client, &server, 8));
    expect_completion(&client, IBV_WC_REM_ACCESS_ERR);
}
