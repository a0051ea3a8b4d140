/* One end of an rdma_cm connection, for the tests of connections on the kernel's TCP.
 *
 *   socket-peer receive ADDRESS COUNT SIZE [srq] [stop|stop-at-accept|late]
 *   socket-peer send ADDRESS COUNT SIZE [kill|idle]
 *
 * The sender posts COUNT Sends of SIZE bytes, and the receiver checks each byte. Both print "done N"
 * with the number of successful completions, and exit without disconnecting.
 *
 *   stop            Stops with SIGSTOP after the first message
 *   stop-at-accept  Stops with SIGSTOP as soon as rdma_accept has returned
 *   late            Posts no receive until the peer has disconnected
 *   kill            Ends with SIGKILL after its last completion
 *   idle            Then waits for the disconnect event
 */
#include <netdb.h>
#include <rdma/rdma_cma.h>
#include <signal.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) \
    ((condition) ? (void)0 : (fprintf(stderr, "line %d: %s failed: %m\n", __LINE__, #condition), exit(1)))

enum { DEPTH = 16 };

static struct rdma_event_channel *channel;
static struct rdma_cm_id *id;
static struct ibv_comp_channel *comp_channel;
static struct ibv_cq *cq;
static struct ibv_srq *srq;
static struct ibv_mr *mr;
static size_t message_count, message_len;
static char **options;

static bool has_option(const char *name) {
    for (char **option = options; *option; option++)
        if (strcmp(*option, name) == 0) return true;
    return false;
}

static struct rdma_cm_id *expect_event(enum rdma_cm_event_type type) {
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event) == 0);
    if (event->event != type) {
        fprintf(stderr, "got %s, expected %s\n", rdma_event_str(event->event), rdma_event_str(type));
        exit(1);
    }
    struct rdma_cm_id *source = event->id;
    rdma_ack_cm_event(event);
    return source;
}

static void create_qp(void) {
    struct ibv_pd *pd = ibv_alloc_pd(id->verbs);
    CHECK(pd && (comp_channel = ibv_create_comp_channel(id->verbs)));
    CHECK(cq = ibv_create_cq(id->verbs, 2 * DEPTH, NULL, comp_channel, 0));
    CHECK(mr = ibv_reg_mr(pd, malloc(DEPTH * message_len), DEPTH * message_len, IBV_ACCESS_LOCAL_WRITE));
    if (has_option("srq")) CHECK(srq = ibv_create_srq(pd, &(struct ibv_srq_init_attr){.attr = {DEPTH, 1, 0}}));
    struct ibv_qp_init_attr attributes = {
        .qp_type = IBV_QPT_RC, .send_cq = cq, .recv_cq = cq, .srq = srq, .cap = {DEPTH, DEPTH, 1, 1, 0}, .sq_sig_all = 1};
    CHECK(rdma_create_qp(id, pd, &attributes) == 0);
}

static struct ibv_sge get_slot(size_t index) {
    return (struct ibv_sge){(uintptr_t)mr->addr + index % DEPTH * message_len, message_len, mr->lkey};
}

static unsigned char get_pattern_byte(size_t index, size_t offset) {
    return (index * 31 + offset) % 251;
}

/* Returns false if the completion has an error status. */
static bool wait_for_completion(struct ibv_wc *wc) {
    while (ibv_poll_cq(cq, 1, wc) == 0) {
        CHECK(ibv_req_notify_cq(cq, 0) == 0);
        if (ibv_poll_cq(cq, 1, wc) == 1) break;
        struct ibv_cq *event_cq;
        void *context;
        CHECK(ibv_get_cq_event(comp_channel, &event_cq, &context) == 0);
        ibv_ack_cq_events(cq, 1);
    }
    return wc->status == IBV_WC_SUCCESS;
}

static void post_receive(size_t index) {
    struct ibv_sge sge = get_slot(index);
    struct ibv_recv_wr *bad, wr = {.sg_list = &sge, .num_sge = 1};
    CHECK((srq ? ibv_post_srq_recv(srq, &wr, &bad) : ibv_post_recv(id->qp, &wr, &bad)) == 0);
}

static void stop_process(void) {
    printf("stopping %d\n", getpid());
    raise(SIGSTOP);
}

static void run_receiver(struct sockaddr *address) {
    CHECK(rdma_bind_addr(id, address) == 0 && rdma_listen(id, 1) == 0);
    printf("listening %d\n", getpid());
    id = expect_event(RDMA_CM_EVENT_CONNECT_REQUEST);
    create_qp();
    for (size_t index = 0; index < DEPTH && !has_option("late"); index++) post_receive(index);
    CHECK(rdma_accept(id, &(struct rdma_conn_param){.rnr_retry_count = 7}) == 0);
    if (has_option("stop-at-accept")) stop_process();
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    if (has_option("late")) {
        expect_event(RDMA_CM_EVENT_DISCONNECTED);
        for (size_t index = 0; index < DEPTH; index++) post_receive(index);
    }
    size_t index = 0;
    for (struct ibv_wc wc; index < message_count && wait_for_completion(&wc); index++) {
        const unsigned char *bytes = (void *)get_slot(index).addr;
        CHECK(wc.byte_len == message_len);
        for (size_t offset = 0; offset < message_len; offset++) CHECK(bytes[offset] == get_pattern_byte(index, offset));
        if (index + DEPTH < message_count) post_receive(index);
        if (index == 0 && has_option("stop")) stop_process();
    }
    printf("done %zu\n", index);
}

static void post_send(size_t index) {
    struct ibv_sge sge = get_slot(index);
    for (size_t offset = 0; offset < message_len; offset++) ((unsigned char *)sge.addr)[offset] = get_pattern_byte(index, offset);
    struct ibv_send_wr *bad, wr = {.opcode = IBV_WR_SEND, .sg_list = &sge, .num_sge = 1};
    CHECK(ibv_post_send(id->qp, &wr, &bad) == 0);
}

static void run_sender(struct sockaddr *address) {
    CHECK(rdma_resolve_addr(id, NULL, address, 2000) == 0);
    expect_event(RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(rdma_resolve_route(id, 2000) == 0);
    expect_event(RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp();
    CHECK(rdma_connect(id, &(struct rdma_conn_param){.rnr_retry_count = 7}) == 0);
    expect_event(RDMA_CM_EVENT_ESTABLISHED);
    printf("connected %d\n", getpid());
    size_t posted_count = 0, completed_count = 0;
    for (struct ibv_wc wc; completed_count < message_count; completed_count++) {
        while (posted_count < message_count && posted_count < completed_count + DEPTH) post_send(posted_count++);
        if (!wait_for_completion(&wc)) break;
    }
    printf("done %zu\n", completed_count);
    if (has_option("kill")) raise(SIGKILL);
    if (has_option("idle")) expect_event(RDMA_CM_EVENT_DISCONNECTED);
}

int main(int argc, char **argv) {
    struct addrinfo *address;
    setvbuf(stdout, NULL, _IOLBF, 0);
    CHECK(argc >= 5 && getaddrinfo(argv[2], "7000", &(struct addrinfo){.ai_flags = AI_NUMERICHOST}, &address) == 0);
    message_count = atol(argv[3]), message_len = atol(argv[4]), options = &argv[5];
    CHECK((channel = rdma_create_event_channel()) && rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    (strcmp(argv[1], "send") == 0 ? run_sender : run_receiver)(address->ai_addr);
    return 0;
}
