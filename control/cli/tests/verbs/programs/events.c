/* Event descriptors: readiness, edges, blocking calls and descriptor usage. */
#include "common.h"

#include <dirent.h>
#include <signal.h>
#include <sys/epoll.h>
#include <sys/select.h>
#include <sys/time.h>
#include <sys/wait.h>

enum { EVENT_COUNT = 4, TIMEOUT_MS = 30000 };

static struct endpoint client, server;
static short poll_events = POLLIN | POLLOUT | POLLPRI;

/* One kind of descriptor. `raise_event` creates an object with one queued event. */
struct event_source {
    int fd;
    void *(*raise_event)(void);
    int (*take_event)(void);
    int (*destroy_object)(void *);
};

static void assert_readiness(int fd, bool expected) {
    struct pollfd entry = {fd, poll_events};
    EQUAL(poll(&entry, 1, 0), expected);
    EQUAL(entry.revents, expected ? POLLIN : 0);
    fd_set descriptors;
    FD_ZERO(&descriptors);
    FD_SET(fd, &descriptors);
    EQUAL(select(fd + 1, &descriptors, NULL, NULL, &(struct timeval){0}), expected);
}

static void check_descriptor(struct event_source source) {
    struct epoll_event ready;
    int edge = epoll_create1(0), level = epoll_create1(0);
    OK(epoll_ctl(edge, EPOLL_CTL_ADD, source.fd, &(struct epoll_event){.events = EPOLLIN | EPOLLET}));
    OK(epoll_ctl(level, EPOLL_CTL_ADD, source.fd, &(struct epoll_event){.events = EPOLLIN}));
    EQUAL(fcntl(source.fd, F_GETFL) & O_NONBLOCK, 0);
    OK(fcntl(source.fd, F_SETFL, O_NONBLOCK));
    assert_readiness(source.fd, false);

    /* Each event is one edge, although the earlier ones are unread. */
    void *objects[EVENT_COUNT];
    for (int index = 0; index < EVENT_COUNT; index++) {
        objects[index] = source.raise_event();
        EQUAL(epoll_wait(edge, &ready, 1, TIMEOUT_MS), 1);
        EQUAL(epoll_wait(edge, &ready, 1, 0), 0);
    }
    for (int index = 0; index < EVENT_COUNT; index++) {
        assert_readiness(source.fd, true);
        EQUAL(epoll_wait(level, &ready, 1, 0), 1);
        OK(source.take_event());
        EQUAL(epoll_wait(edge, &ready, 1, 0), 0);
    }
    assert_readiness(source.fd, false);
    EQUAL(epoll_wait(level, &ready, 1, 0), 0);
    FAILS(source.take_event(), EAGAIN);

    for (int index = 0; index < 2; index++) {
        objects[index] = source.raise_event();
        EQUAL(epoll_wait(edge, &ready, 1, TIMEOUT_MS), 1);
    }
    OK(source.destroy_object(objects[0]));
    assert_readiness(source.fd, true);
    OK(source.destroy_object(objects[1]));
    assert_readiness(source.fd, false);
    FAILS(source.take_event(), EAGAIN);
}

static void *raise_cm_event(void) {
    struct rdma_cm_id *id;
    struct sockaddr_storage remote = parse_address(getenv("A"), 7000);
    OK(rdma_create_id(client.channel, &id, NULL, RDMA_PS_TCP));
    OK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&remote, 2000));
    return id;
}

static int take_cm_event(void) {
    struct rdma_cm_event *event;
    return rdma_get_cm_event(client.channel, &event) ?: rdma_ack_cm_event(event);
}

static int destroy_id(void *id) { return rdma_destroy_id(id); }

CASE(cm_channel_signals_each_event) {
    CHECK(client.channel = rdma_create_event_channel());
    check_descriptor((struct event_source){client.channel->fd, raise_cm_event, take_cm_event, destroy_id});
}

/* Run with timerfd_create failing. The library then uses an eventfd, which is always writable. */
CASE(eventfd_fallback_signals_each_event) {
    struct pollfd entry = {rdma_create_event_channel()->fd, POLLOUT};
    EQUAL(poll(&entry, 1, 0), 1);
    poll_events = POLLIN;
    cm_channel_signals_each_event();
}

/* Returns a QP in the error state that has a CQ of its own. */
static struct ibv_qp *create_failed_qp(struct ibv_srq *srq) {
    struct endpoint endpoint = client;
    endpoint.cq = NULL;
    endpoint.srq = srq;
    struct ibv_qp_init_attr init_attr = make_qp_attributes(&endpoint);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1};
    CHECK(endpoint.qp = ibv_create_qp(endpoint.pd, &init_attr));
    OK(ibv_modify_qp(endpoint.qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_ACCESS_FLAGS));
    if (!srq) {
        OK(ibv_req_notify_cq(endpoint.cq, 0));
        post_receive(&endpoint, 0, 1);
    }
    attr.qp_state = IBV_QPS_ERR;
    OK(ibv_modify_qp(endpoint.qp, &attr, IBV_QP_STATE));
    return endpoint.qp;
}

static int destroy_qp_and_cq(void *qp) {
    struct ibv_cq *cq = ((struct ibv_qp *)qp)->recv_cq;
    return ibv_destroy_qp(qp) ?: ibv_destroy_cq(cq);
}

static void *raise_cq_event(void) { return create_failed_qp(NULL); }

static int take_cq_event(void) {
    struct ibv_cq *cq;
    void *context;
    if (ibv_get_cq_event(client.comp_channel, &cq, &context)) return -1;
    ibv_ack_cq_events(cq, 1);
    return 0;
}

CASE(completion_channel_signals_each_event) {
    create_resources(&client);
    check_descriptor((struct event_source){client.comp_channel->fd, raise_cq_event, take_cq_event, destroy_qp_and_cq});
}

static void *raise_async_event(void) { return create_failed_qp(client.srq); }

static int take_async_event(void) {
    struct ibv_async_event event;
    if (ibv_get_async_event(client.context, &event)) return -1;
    EQUAL(event.event_type, IBV_EVENT_QP_LAST_WQE_REACHED);
    ibv_ack_async_event(&event);
    return 0;
}

CASE(async_fd_signals_each_event) {
    create_resources(&client);
    CHECK(client.srq = ibv_create_srq(client.pd, &(struct ibv_srq_init_attr){.attr = {4, 1}}));
    check_descriptor(
        (struct event_source){client.context->async_fd, raise_async_event, take_async_event, destroy_qp_and_cq});
}

static int count_descriptors(void) {
    DIR *directory = opendir("/proc/self/fd");
    int count = 0;
    while (readdir(directory)) count++;
    closedir(directory);
    return count;
}

static void *take_one_cm_event(void *unused) {
    OK(take_cm_event());
    return unused;
}

CASE(each_channel_uses_one_descriptor) {
    struct ibv_context *shared = get_cm_context(), *context;
    struct ibv_comp_channel *channel;
    int initial_count = count_descriptors();
    CHECK(context = ibv_open_device(shared->device));
    EQUAL(count_descriptors(), initial_count + 1);
    CHECK(channel = ibv_create_comp_channel(context));
    EQUAL(count_descriptors(), initial_count + 2);
    CHECK(client.channel = rdma_create_event_channel());
    EQUAL(count_descriptors(), initial_count + 3);

    /* A cancelled waiter must not keep the descriptor open. */
    pthread_t thread;
    OK(pthread_create(&thread, NULL, take_one_cm_event, NULL));
    usleep(50000);
    OK(pthread_cancel(thread));
    OK(pthread_join(thread, NULL));
    rdma_destroy_event_channel(client.channel);
    OK(ibv_destroy_comp_channel(channel));
    OK(ibv_close_device(context));
    EQUAL(count_descriptors(), initial_count);
}

static void ignore_signal(int signal) { (void)signal; }

CASE(blocked_threads_restart_after_signals_and_take_one_event_each) {
    pthread_t threads[EVENT_COUNT];
    CHECK(client.channel = rdma_create_event_channel());
    OK(sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore_signal, .sa_flags = SA_RESTART}, NULL));
    for (int index = 0; index < EVENT_COUNT; index++) OK(pthread_create(&threads[index], NULL, take_one_cm_event, NULL));
    usleep(50000);
    for (int index = 0; index < EVENT_COUNT; index++) OK(pthread_kill(threads[index], SIGUSR1));
    usleep(50000);
    for (int index = 0; index < EVENT_COUNT; index++) raise_cm_event();
    for (int index = 0; index < EVENT_COUNT; index++) OK(pthread_join(threads[index], NULL));
    assert_readiness(client.channel->fd, false);
}

CASE(program_that_stops_polling_gets_events_in_epoll) {
    struct epoll_event ready = {.events = EPOLLIN | EPOLLET};
    int epoll = epoll_create1(0);
    connect_endpoints(&client, &server);
    OK(epoll_ctl(epoll, EPOLL_CTL_ADD, server.comp_channel->fd, &ready));
    for (int round = 0; round < 20; round++) {
        struct ibv_wc wc;
        post_receive(&server, 0, BUFFER_SIZE);
        OK(ibv_req_notify_cq(server.cq, 0));
        /* With an embedded RNIC, this takes the shard from the progress thread. */
        EQUAL(ibv_poll_cq(server.cq, 1, &wc), 0);
        post_send(&client, build_request(IBV_WR_SEND, &client, &server, BUFFER_SIZE));
        EQUAL(epoll_wait(epoll, &ready, 1, TIMEOUT_MS), 1);
        expect_completion(&server, IBV_WC_SUCCESS);
        expect_completion(&client, IBV_WC_SUCCESS);
    }
}

static int loop_fd;

static int wait_in_poll(int timeout_ms) { return poll(&(struct pollfd){loop_fd, POLLIN}, 1, timeout_ms); }
static int wait_in_epoll(int timeout_ms) { return epoll_wait(loop_fd, &(struct epoll_event){0}, 1, timeout_ms); }
static int wait_in_epoll_pwait(int timeout_ms) { return epoll_pwait(loop_fd, &(struct epoll_event){0}, 1, timeout_ms, NULL); }

static void *arm_and_wait_forever(void *wait) {
    OK(ibv_req_notify_cq(server.cq, 0));
    ((int (*)(int))wait)(-1);
    return NULL;
}

/* The library intercepts these waits in a thread that has armed a CQ. */
CASE(intercepted_waits_keep_their_semantics) {
    int (*waits[])(int) = {wait_in_poll, wait_in_epoll, wait_in_epoll_pwait};
    int pipe_fds[2];
    connect_endpoints(&client, &server);
    OK(pipe(pipe_fds));
    loop_fd = epoll_create1(0);
    OK(epoll_ctl(loop_fd, EPOLL_CTL_ADD, pipe_fds[0], &(struct epoll_event){.events = EPOLLIN | EPOLLET}));
    OK(epoll_ctl(loop_fd, EPOLL_CTL_ADD, server.comp_channel->fd, &(struct epoll_event){.events = EPOLLIN}));
    for (int index = 0; index < 3; index++) {
        OK(ibv_req_notify_cq(server.cq, 0));
        EQUAL(write(pipe_fds[1], "x", 1), 1);
        EQUAL(waits[index](TIMEOUT_MS), 1);
        EQUAL(read(pipe_fds[0], &(char){0}, 1), 1);
        FAILS(epoll_wait(-1, &(struct epoll_event){0}, 1, TIMEOUT_MS) == -1, EBADF);

        double start = get_seconds();
        EQUAL(waits[index](20), 0);
        CHECK(get_seconds() - start >= 0.02);

        pthread_t thread;
        void *result;
        OK(pthread_create(&thread, NULL, arm_and_wait_forever, waits[index]));
        OK(pthread_cancel(thread));
        OK(pthread_join(thread, &result));
        CHECK(result == PTHREAD_CANCELED);

        struct ibv_cq *cq;
        post_receive(&server, 0, 64);
        OK(ibv_req_notify_cq(server.cq, 0));
        post_send(&client, build_request(IBV_WR_SEND, &client, &server, 64));
        EQUAL(waits[index](TIMEOUT_MS), 1);
        OK(ibv_get_cq_event(server.comp_channel, &cq, &result));
        ibv_ack_cq_events(cq, 1);
        expect_completion(&server, IBV_WC_SUCCESS);
        expect_completion(&client, IBV_WC_SUCCESS);
    }
}

static void exit_on_signal(int signal_number) { exit(0); }

/* An empty poll holds the shard's lock for most of its duration. */
CASE(signal_handler_can_exit_during_a_poll) {
    for (int round = 0; round < 2; round++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            connect_endpoints(&client, &server);
            signal(SIGALRM, exit_on_signal);
            OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 20000}}, NULL));
            for (struct ibv_wc wc;;) EQUAL(ibv_poll_cq(server.cq, 1, &wc), 0);
        }
        EQUAL(waitpid(child, &status, 0), child);
        OK(status);
    }
}

/* With an embedded RNIC, `exit` runs the shard, so the handler must not find it locked. */
CASE(signal_handler_can_exit_during_an_intercepted_wait) {
    for (int round = 0; round < 8; round++) {
        int status;
        pid_t child = fork();
        if (child == 0) {
            connect_endpoints(&client, &server);
            loop_fd = server.comp_channel->fd;
            OK(ibv_req_notify_cq(server.cq, 0));
            signal(SIGALRM, exit_on_signal);
            OK(setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {0, 10 + 5 * round}}, NULL));
            wait_in_poll(-1);
            _exit(1);
        }
        EQUAL(waitpid(child, &status, 0), child);
        OK(status);
    }
}
