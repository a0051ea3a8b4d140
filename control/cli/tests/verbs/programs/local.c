/* Connections between programs of one RNIC. Each peer is a child process with a session of its own. */
#include <signal.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/prctl.h>
#include <sys/wait.h>

#include "common.h"

struct peer {
    pid_t pid;
    /* This process's end of the connection, and of a socket pair. */
    struct endpoint endpoint;
    int socket;
    /* The other process's buffer and rkey, for build_request. */
    struct endpoint remote;
    struct ibv_mr remote_mr;
};

static void signal_peer(struct peer *peer) { EQUAL(write(peer->socket, "", 1), 1); }

/* Blocks outside the verbs library. */
static void wait_for_signal(struct peer *peer) {
    CHECK(wait_readable(peer->socket, 30000));
    EQUAL(read(peer->socket, &(char){0}, 1), 1);
}

static void exchange_buffers(struct peer *peer) {
    struct ibv_mr *mr = peer->endpoint.mr;
    EQUAL(write(peer->socket, mr, sizeof *mr), sizeof *mr);
    EQUAL(read(peer->socket, &peer->remote_mr, sizeof *mr), sizeof *mr);
    peer->remote = (struct endpoint){.buffer = peer->remote_mr.addr, .mr = &peer->remote_mr};
}

static void connect_to(struct endpoint *endpoint, struct sockaddr *address) {
    resolve_route(endpoint, address);
    create_qp(endpoint);
    OK(rdma_connect(endpoint->id, &(struct rdma_conn_param){.responder_resources = 4, .initiator_depth = 4}));
    expect_event(endpoint->channel, RDMA_CM_EVENT_ESTABLISHED);
}

static void accept_from(struct endpoint *endpoint, struct rdma_cm_id *listener) {
    take_request(endpoint, listener);
    create_qp(endpoint);
    OK(rdma_accept(endpoint->id, &(struct rdma_conn_param){.responder_resources = 4, .initiator_depth = 4}));
    expect_event(endpoint->channel, RDMA_CM_EVENT_ESTABLISHED);
}

/* Forks a child that connects to this process, calls `run` and exits without any cleanup. */
static void start_peer(struct peer *peer, void (*run)(struct peer *)) {
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    struct sockaddr_storage address = listener->route.addr.src_storage;
    int sockets[2];
    OK(socketpair(AF_UNIX, SOCK_STREAM, 0, sockets));
    CHECK((peer->pid = fork()) >= 0);
    if (peer->pid == 0) {
        struct peer parent = {.socket = sockets[1]};
        OK(prctl(PR_SET_PDEATHSIG, SIGKILL));
        connect_to(&parent.endpoint, (struct sockaddr *)&address);
        exchange_buffers(&parent);
        run(&parent);
        _exit(0);
    }
    OK(close(sockets[1]));
    peer->socket = sockets[0];
    accept_from(&peer->endpoint, listener);
    OK(rdma_destroy_id(listener));
    exchange_buffers(peer);
}

static int wait_for_peer(struct peer *peer, int options) {
    int status;
    EQUAL(waitpid(peer->pid, &status, options), peer->pid);
    return status;
}

static void post_request(struct peer *peer, enum ibv_wr_opcode opcode, int length) {
    struct ibv_send_wr *wr = build_request(opcode, &peer->endpoint, &peer->remote, length);
    if (opcode == IBV_WR_ATOMIC_FETCH_AND_ADD) wr->wr.atomic.compare_add = 1;
    post_send(&peer->endpoint, wr);
}

static void run_request(struct peer *peer, enum ibv_wr_opcode opcode, int length) {
    post_request(peer, opcode, length);
    expect_completion(&peer->endpoint, IBV_WC_SUCCESS);
}

/* Polls for long enough that the progress thread leaves the connection to this thread. */
static void busy_poll(struct peer *peer) {
    struct ibv_wc wc;
    for (double end_time = get_seconds() + 0.002; get_seconds() < end_time;)
        EQUAL(ibv_poll_cq(peer->endpoint.cq, 1, &wc), 0);
}

static void wait_without_calls(struct peer *parent) { for (;;) pause(); }

static void check_write_and_read(struct peer *peer, int length, int seed) {
    fill_pattern(peer->endpoint.buffer, length, seed);
    run_request(peer, IBV_WR_RDMA_WRITE, length);
    memset(peer->endpoint.buffer, 0, length);
    run_request(peer, IBV_WR_RDMA_READ, length);
    CHECK(has_pattern(peer->endpoint.buffer, length, seed));
}

enum { ROUND_COUNT = 50 };

static void check_announced_writes(struct peer *parent) {
    for (int round = 0; round < ROUND_COUNT; round++) {
        busy_poll(parent);
        signal_peer(parent);
        wait_for_signal(parent);
        CHECK(has_pattern(parent->endpoint.buffer, 1 + round * 9001, round));
    }
}

CASE(completed_write_is_placed_at_a_target_that_has_stopped_polling) {
    struct peer peer = {0};
    start_peer(&peer, check_announced_writes);
    for (int round = 0; round < ROUND_COUNT; round++) {
        wait_for_signal(&peer);
        fill_pattern(peer.endpoint.buffer, 1 + round * 9001, round);
        run_request(&peer, IBV_WR_RDMA_WRITE, 1 + round * 9001);
        signal_peer(&peer);
    }
    OK(wait_for_peer(&peer, 0));
}

static void receive_burst(struct peer *parent) {
    for (int index = 0; index < DEPTH; index++) post_receive(&parent->endpoint, 0, BUFFER_SIZE);
    for (int index = 0; index < DEPTH; index++) expect_completion(&parent->endpoint, IBV_WC_SUCCESS);
    CHECK(has_pattern(parent->endpoint.buffer, BUFFER_SIZE, 1));
}

CASE(posted_requests_leave_without_a_further_call) {
    struct peer peer = {0};
    start_peer(&peer, receive_burst);
    fill_pattern(peer.endpoint.buffer, BUFFER_SIZE, 1);
    busy_poll(&peer);
    for (int index = 1; index <= DEPTH; index++) post_request(&peer, IBV_WR_SEND, index < DEPTH ? 64 : BUFFER_SIZE);
    OK(wait_for_peer(&peer, 0));
}

enum { BURST_COUNT = 200, BURST_LENGTH = 50, WRITE_SIZE = 8, STREAM_SIZE = BURST_COUNT * BURST_LENGTH * WRITE_SIZE };

static void wait_for_stream(struct peer *parent) {
    double deadline = get_seconds() + 30;
    for (; !has_pattern(parent->endpoint.buffer, STREAM_SIZE, 1); usleep(1000)) CHECK(get_seconds() < deadline);
}

static void post_stream(struct peer *peer) {
    fill_pattern(peer->endpoint.buffer, STREAM_SIZE, 1);
    for (int index = 0; index < BURST_COUNT * BURST_LENGTH; index++) {
        if (index > 0 && index % BURST_LENGTH == 0) expect_completion(&peer->endpoint, IBV_WC_SUCCESS);
        struct ibv_send_wr *wr = build_request(IBV_WR_RDMA_WRITE, &peer->endpoint, &peer->remote, WRITE_SIZE);
        wr->sg_list->addr += index * WRITE_SIZE;
        wr->wr.rdma.remote_addr += index * WRITE_SIZE;
        wr->send_flags = (index + 1) % BURST_LENGTH == 0 ? IBV_SEND_SIGNALED : 0;
        post_send(&peer->endpoint, wr);
    }
}

CASE(end_of_a_batched_stream_leaves_without_a_further_call) {
    struct peer peer = {0};
    start_peer(&peer, wait_for_stream);
    post_stream(&peer);
    OK(wait_for_peer(&peer, 0));
}

static void post_stream_and_exit(struct peer *parent) {
    post_stream(parent);
    exit(0);
}

CASE(end_of_a_batched_stream_leaves_at_exit) {
    struct peer peer = {0};
    start_peer(&peer, post_stream_and_exit);
    wait_for_stream(&peer);
    OK(wait_for_peer(&peer, 0));
}

static void receive_one(struct peer *parent) {
    post_receive(&parent->endpoint, 0, 64);
    busy_poll(parent);
    signal_peer(parent);
    expect_completion(&parent->endpoint, IBV_WC_SUCCESS);
}

CASE(send_succeeds_if_the_receiver_exits_at_once) {
    for (int round = 0; round < 5; round++) {
        struct peer peer = {0};
        start_peer(&peer, receive_one);
        wait_for_signal(&peer);
        post_request(&peer, IBV_WR_SEND, 64);
        OK(wait_for_peer(&peer, 0));
        expect_completion(&peer.endpoint, IBV_WC_SUCCESS);
    }
}

CASE(work_waits_for_a_stopped_peer) {
    struct peer stopped = {0}, other = {0};
    start_peer(&stopped, wait_without_calls);
    start_peer(&other, wait_without_calls);
    OK(kill(stopped.pid, SIGSTOP));
    CHECK(WIFSTOPPED(wait_for_peer(&stopped, WUNTRACED)));
    post_request(&stopped, IBV_WR_RDMA_WRITE, BUFFER_SIZE);
    check_write_and_read(&other, BUFFER_SIZE, 1);
    expect_no_completion(&stopped.endpoint);
    OK(kill(stopped.pid, SIGCONT));
    expect_completion(&stopped.endpoint, IBV_WC_SUCCESS);
    check_write_and_read(&stopped, BUFFER_SIZE, 2);
}

CASE(write_that_a_killed_peer_never_placed_fails) {
    struct peer peer = {0};
    struct ibv_wc wc;
    start_peer(&peer, wait_without_calls);
    check_write_and_read(&peer, 64, 1);
    OK(kill(peer.pid, SIGSTOP));
    CHECK(WIFSTOPPED(wait_for_peer(&peer, WUNTRACED)));
    post_request(&peer, IBV_WR_RDMA_WRITE, 64);
    OK(kill(peer.pid, SIGKILL));
    expect_event(peer.endpoint.channel, RDMA_CM_EVENT_DISCONNECTED);
    EQUAL(ibv_poll_cq(peer.endpoint.cq, 1, &wc), 1);
    EQUAL(wc.status, IBV_WC_WR_FLUSH_ERR);
}

/* The server sends without waiting for its own event. */
CASE(established_event_precedes_the_initiators_first_completion) {
    struct endpoint client = {0}, server = {0};
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    for (int round = 0; round < ROUND_COUNT; round++) {
        resolve_route(&client, rdma_get_local_addr(listener));
        create_qp(&client);
        post_receive(&client, 0, 64);
        OK(rdma_connect(client.id, &(struct rdma_conn_param){0}));
        take_request(&server, listener);
        create_qp(&server);
        OK(rdma_accept(server.id, &(struct rdma_conn_param){0}));
        post_send(&server, build_request(IBV_WR_SEND, &server, &client, 64));
        expect_completion(&client, IBV_WC_SUCCESS);
        CHECK(wait_readable(client.channel->fd, 0));
        expect_event(client.channel, RDMA_CM_EVENT_ESTABLISHED);
        expect_event(server.channel, RDMA_CM_EVENT_ESTABLISHED);
        expect_completion(&server, IBV_WC_SUCCESS);
    }
}

static void write_forever(struct peer *parent) {
    for (;;) run_request(parent, IBV_WR_RDMA_WRITE, 100001);
}

CASE(killed_peer_ends_only_its_connection) {
    struct peer other = {0};
    start_peer(&other, wait_without_calls);
    for (int round = 0; round < 10; round++) {
        struct peer killed = {0};
        start_peer(&killed, write_forever);
        post_receive(&killed.endpoint, 0, 64);
        usleep(round * 300);
        OK(kill(killed.pid, SIGKILL));
        wait_for_peer(&killed, 0);
        expect_event(killed.endpoint.channel, RDMA_CM_EVENT_DISCONNECTED);
        expect_completion(&killed.endpoint, IBV_WC_WR_FLUSH_ERR);
        check_write_and_read(&other, 100001, round);
    }
}

/* The length of a segment of rings, whose headers fill its first 64 KiB. */
enum { SEGMENT_LENGTH = (64 << 10) + (16 << 20) };

static void overwrite_ring_headers(struct peer *parent) {
    FILE *maps = fopen("/proc/self/maps", "r");
    char line[512], *segment = NULL, *start, *end;
    /* The parent's segments were inherited, and have higher addresses. */
    while (!segment && fgets(line, sizeof line, maps))
        if (sscanf(line, "%p-%p", &start, &end) == 2 && end - start == SEGMENT_LENGTH) segment = start;
    CHECK(segment);
    memset(segment, 0x5a, 64 << 10);
    signal_peer(parent);
    wait_without_calls(parent);
}

CASE(garbage_in_a_ring_ends_only_its_connection) {
    struct peer faulty = {0}, other = {0};
    start_peer(&faulty, overwrite_ring_headers);
    start_peer(&other, wait_without_calls);
    wait_for_signal(&faulty);
    post_request(&faulty, IBV_WR_RDMA_WRITE, BUFFER_SIZE);
    expect_event(faulty.endpoint.channel, RDMA_CM_EVENT_DISCONNECTED);
    check_write_and_read(&other, BUFFER_SIZE, 1);
}

enum { ATOMIC_COUNT = 3000 };

static void add_remotely(struct peer *parent) {
    for (int index = 0; index < ATOMIC_COUNT; index++) run_request(parent, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
}

CASE(atomics_are_atomic_against_the_owners_cpu) {
    struct peer peer = {0};
    uint64_t own_count = 0;
    int status;
    start_peer(&peer, add_remotely);
    uint64_t *word = (uint64_t *)peer.endpoint.buffer;
    while (waitpid(peer.pid, &status, WNOHANG) == 0)
        for (int index = 0; index < 10000; index++, own_count++) __atomic_fetch_add(word, 1, __ATOMIC_RELAXED);
    OK(status);
    EQUAL(*word, own_count + ATOMIC_COUNT);
}

CASE(undumpable_program_without_proc_connects_locally) {
    struct peer peer = {0};
    OK(unshare(CLONE_NEWNS));
    OK(mount("none", "/proc", "tmpfs", 0, NULL));
    OK(prctl(PR_SET_DUMPABLE, 0));
    start_peer(&peer, wait_without_calls);
    check_write_and_read(&peer, BUFFER_SIZE, 1);
}

CASE(program_connects_locally_after_chroot) {
    struct peer peer = {0};
    OK(chroot("."));
    OK(unsetenv("RNIC_RUNTIME_DIR"));
    start_peer(&peer, wait_without_calls);
    check_write_and_read(&peer, BUFFER_SIZE, 1);
}

static long get_pss_kib(pid_t pid) {
    char path[64], line[256];
    long pss_kib = -1;
    snprintf(path, sizeof path, "/proc/%d/smaps_rollup", pid);
    FILE *file = fopen(path, "r");
    CHECK(file);
    while (fgets(line, sizeof line, file)) sscanf(line, "Pss: %ld", &pss_kib);
    OK(fclose(file));
    return pss_kib;
}

/* Both ends are in this process, so its growth and the dataplane's are the whole cost. */
CASE(idle_connections_take_under_32_kib) {
    int count = atoi(getenv("CONNECTION_COUNT")), dataplane = atoi(getenv("DATAPLANE_PID"));
    struct endpoint client = {0}, server = {0};
    struct rdma_cm_id *listener = listen_on(getenv("A"));
    connect_through(listener, &client, &server);
    fill_pattern(client.buffer, BUFFER_SIZE, 1);
    fill_pattern(server.buffer, BUFFER_SIZE, 2);
    long initial_kib = get_pss_kib(getpid()) + get_pss_kib(dataplane), kib_per_connection;
    for (int index = 0; index < count; index++) {
        client.qp = server.qp = NULL;
        connect_through(listener, &client, &server);
        post_send(&client, build_request(IBV_WR_RDMA_WRITE, &client, &server, 100000));
        expect_completion(&client, IBV_WC_SUCCESS);
        check_send_receive(&server, &client);
    }
    double end_time = get_seconds() + 20;
    do {
        usleep(200000);
        kib_per_connection = (get_pss_kib(getpid()) + get_pss_kib(dataplane) - initial_kib) / count;
    } while (kib_per_connection >= 32 && get_seconds() < end_time);
    fprintf(stderr, "%ld KiB for each connection\n", kib_per_connection);
    CHECK(kib_per_connection < 32);
}

/* The two cases below run on different RNICs. The server also has a local peer. */
enum { MIXED_PORT = 7000, MIXED_COUNT = 500, WINDOW_OFFSET = 4096, RECEIVE_OFFSET = 8192 };

/* Each message is one increment of the server's first word, and one numbered Send. */
static void send_mixed_messages(struct peer *server) {
    for (uint64_t index = 0; index < MIXED_COUNT; index++) {
        run_request(server, IBV_WR_ATOMIC_FETCH_AND_ADD, 8);
        memcpy(server->endpoint.buffer, &index, 8);
        run_request(server, IBV_WR_SEND, 8);
    }
}

static void run_local_sender(struct peer *server) {
    wait_for_signal(server);
    send_mixed_messages(server);
    wait_without_calls(server);
}

CASE(serve_local_and_remote_peers) {
    struct peer local = {0};
    struct endpoint *shared = &local.endpoint;
    create_resources(shared);
    CHECK(shared->srq = ibv_create_srq(shared->pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1}}));
    for (int index = 0; index < DEPTH; index++) post_receive(shared, RECEIVE_OFFSET + 8 * index, 8);
    start_peer(&local, run_local_sender);

    /* The local QP binds a type 1 MW for the remote peer: first before its connection, then after. */
    struct ibv_mw *mw = ibv_alloc_mw(shared->pd, IBV_MW_TYPE_1);
    struct ibv_mw_bind bind = {
        .send_flags = IBV_SEND_SIGNALED,
        .bind_info = {shared->mr, (uintptr_t)shared->buffer + WINDOW_OFFSET, 64, IBV_ACCESS_REMOTE_WRITE}};
    OK(ibv_bind_mw(shared->qp, mw, &bind));
    expect_completion(shared, IBV_WC_SUCCESS);

    struct rdma_cm_id *listener;
    struct sockaddr_storage address = parse_address(getenv("A"), MIXED_PORT);
    OK(rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_TCP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&address));
    OK(rdma_listen(listener, 1));
    fprintf(stderr, "awaiting the remote peer\n");
    struct endpoint remote = *shared;
    accept_from(&remote, listener);
    for (int seed = 1; seed <= 2; seed++) {
        struct ibv_mr *keys = (struct ibv_mr *)(shared->buffer + 1024);
        keys[0] = *shared->mr;
        keys[1] = (struct ibv_mr){.addr = shared->buffer + WINDOW_OFFSET, .rkey = mw->rkey};
        struct ibv_send_wr *wr = build_request(IBV_WR_SEND, &remote, &remote, 2 * sizeof *keys);
        wr->sg_list->addr = (uintptr_t)keys;
        post_send(&remote, wr);
        for (int index = 0; index < 2; index++) {
            struct ibv_wc wc = expect_completion(shared, IBV_WC_SUCCESS);
            if (wc.opcode == IBV_WC_RECV) post_receive(shared, wc.wr_id, 8);
        }
        CHECK(has_pattern(shared->buffer + WINDOW_OFFSET, 64, seed));
        OK(ibv_bind_mw(shared->qp, mw, &bind));
        expect_completion(shared, IBV_WC_SUCCESS);
    }

    struct ibv_send_wr *start = build_request(IBV_WR_SEND, &remote, &remote, 0);
    start->send_flags = 0;
    post_send(&remote, start);
    signal_peer(&local);
    uint64_t counts[2] = {0};
    for (int total = 0; total < 2 * MIXED_COUNT; total++) {
        struct ibv_wc wc = expect_completion(shared, IBV_WC_SUCCESS);
        EQUAL(*(uint64_t *)(shared->buffer + wc.wr_id), counts[wc.qp_num == remote.qp->qp_num]++);
        post_receive(shared, wc.wr_id, 8);
        if (total % 200 == 100) OK(ibv_resize_cq(shared->cq, 2 * shared->cq->cqe));
    }
    EQUAL(counts[0], MIXED_COUNT);
    EQUAL(*(uint64_t *)shared->buffer, 2 * MIXED_COUNT);
}

CASE(act_as_remote_peer) {
    struct peer server = {0};
    struct endpoint *endpoint = &server.endpoint;
    struct sockaddr_storage address = parse_address(getenv("A"), MIXED_PORT);
    struct ibv_mr keys[2];
    connect_to(endpoint, (struct sockaddr *)&address);
    for (int seed = 1; seed <= 2; seed++) {
        post_receive(endpoint, 0, sizeof keys);
        expect_completion(endpoint, IBV_WC_SUCCESS);
        memcpy(keys, endpoint->buffer, sizeof keys);
        server.remote = (struct endpoint){.buffer = keys[1].addr, .mr = &keys[1]};
        fill_pattern(endpoint->buffer, 64, seed);
        run_request(&server, IBV_WR_RDMA_WRITE, 64);
        run_request(&server, IBV_WR_SEND, 0);
    }
    post_receive(endpoint, 0, 0);
    expect_completion(endpoint, IBV_WC_SUCCESS);
    server.remote = (struct endpoint){.buffer = keys[0].addr, .mr = &keys[0]};
    send_mixed_messages(&server);
}
