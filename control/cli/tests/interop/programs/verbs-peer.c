// The client and the server of an RDMA exchange that checks every byte. It runs unchanged on siw and on rnic.
//
// usage: verbs-peer serve ADDRESS CONNECTIONS
//        verbs-peer transfer|bulk|churn|rejected|overrun ADDRESS [CONNECTIONS]
//
// The server behaves as rnic's built-in target does: it advertises a scratch buffer in its private
// data, and echoes Sends.

#include <endian.h>
#include <err.h>
#include <errno.h>
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define PORT "7471"
#define SCRATCH_SIZE (1 << 20)
#define RECEIVE_SIZE (64 << 10)
#define REQUIRE(condition) \
    do { if (!(condition)) err(1, "line %d: %s", __LINE__, #condition); } while (0)

static const char REJECT_REQUEST[] = "reject me", REJECT_REASON[] = "go away";

struct __attribute__((packed)) buffer_info {
    uint32_t stag;
    uint64_t offset, length;
};

// No peer may write to `guard`, which follows the scratch buffer.
static struct {
    uint8_t receives[2][RECEIVE_SIZE], out[SCRATCH_SIZE], scratch[SCRATCH_SIZE], guard[64];
} memory;

static struct rdma_cm_id *create_endpoint(const char *address, int flags) {
    struct rdma_addrinfo hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP}, *address_info;
    struct ibv_qp_init_attr qp_attr = {.cap = {4, 4, 1, 1, 0}, .sq_sig_all = 1};
    struct rdma_cm_id *id;
    REQUIRE(!rdma_getaddrinfo(address, PORT, &hints, &address_info));
    REQUIRE(!rdma_create_ep(&id, address_info, NULL, &qp_attr));
    rdma_freeaddrinfo(address_info);
    return id;
}

static struct ibv_mr *register_memory(struct rdma_cm_id *id, void *start, size_t length) {
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE;
    struct ibv_mr *mr = ibv_reg_mr(id->pd, start, length, access);
    REQUIRE(mr);
    return mr;
}

static struct rdma_conn_param make_conn_param(const void *data, size_t length) {
    return (struct rdma_conn_param){.private_data = data, .private_data_len = length,
                                    .responder_resources = 4, .initiator_depth = 4};
}

static int wait_for_send(struct rdma_cm_id *id) {
    struct ibv_wc wc;
    REQUIRE(rdma_get_send_comp(id, &wc) == 1);
    return wc.status == IBV_WC_SUCCESS;
}

static void serve_connection(struct rdma_cm_id *id) {
    struct ibv_mr *receives = register_memory(id, memory.receives, sizeof memory.receives);
    struct ibv_mr *scratch = register_memory(id, memory.scratch, SCRATCH_SIZE);
    for (int i = 0; i < 2; i++)
        REQUIRE(!rdma_post_recv(id, memory.receives[i], memory.receives[i], RECEIVE_SIZE, receives));
    struct buffer_info buffer_info = {htobe32(scratch->rkey), htobe64((uintptr_t)scratch->addr), htobe64(SCRATCH_SIZE)};
    struct rdma_conn_param reply = make_conn_param(&buffer_info, sizeof buffer_info);
    REQUIRE(!rdma_accept(id, &reply));

    struct ibv_wc wc;
    while (rdma_get_recv_comp(id, &wc) == 1 && wc.status == IBV_WC_SUCCESS) {
        void *message = (void *)wc.wr_id;
        REQUIRE(!rdma_post_send(id, NULL, message, wc.byte_len, receives, 0));
        // The client checks the echo. If it disconnects at once, siw may flush a transmitted Send.
        wait_for_send(id);
        // This fails if the peer has disconnected, and the other receive is then flushed.
        rdma_post_recv(id, message, message, RECEIVE_SIZE, receives);
    }
    REQUIRE(wc.status == IBV_WC_WR_FLUSH_ERR);
    for (size_t i = 0; i < sizeof memory.guard; i++) REQUIRE(memory.guard[i] == 0);
    rdma_disconnect(id);
    REQUIRE(!rdma_dereg_mr(receives) && !rdma_dereg_mr(scratch));
}

static void serve(const char *address, int connections) {
    struct rdma_cm_id *listener = create_endpoint(address, RAI_PASSIVE), *id;
    REQUIRE(!rdma_listen(listener, 8));
    puts("listening"), fflush(stdout);
    while (connections--) {
        REQUIRE(!rdma_get_request(listener, &id));
        struct rdma_conn_param *request = &id->event->param.conn;
        if (request->private_data_len >= sizeof REJECT_REQUEST &&
            !memcmp(request->private_data, REJECT_REQUEST, sizeof REJECT_REQUEST))
            REQUIRE(!rdma_reject(id, REJECT_REASON, sizeof REJECT_REASON));
        else
            serve_connection(id);
        rdma_destroy_ep(id);
    }
    rdma_destroy_ep(listener);
}

struct client {
    struct rdma_cm_id *id;
    struct ibv_mr *mr;
    uint32_t stag;
    uint64_t offset;
};

static struct client connect_client(const char *address, size_t mr_length) {
    struct rdma_cm_id *id = create_endpoint(address, 0);
    struct ibv_mr *mr = register_memory(id, &memory, mr_length);
    struct rdma_conn_param request = make_conn_param(NULL, 0);
    REQUIRE(!rdma_connect(id, &request));
    REQUIRE(id->event->param.conn.private_data_len >= sizeof(struct buffer_info));
    const struct buffer_info *buffer_info = id->event->param.conn.private_data;
    REQUIRE(be64toh(buffer_info->length) == SCRATCH_SIZE);
    return (struct client){id, mr, be32toh(buffer_info->stag), be64toh(buffer_info->offset)};
}

static void disconnect_client(struct client c) {
    rdma_disconnect(c.id);
    REQUIRE(!rdma_dereg_mr(c.mr));
    rdma_destroy_ep(c.id);
}

static void fill_random(uint8_t *bytes, size_t length) {
    static uint32_t state = 1;
    for (size_t i = 0; i < length; i++) bytes[i] = (state = state * 1664525 + 1013904223) >> 24;
}

static void check_send(struct client c, size_t size) {
    uint8_t *out = memory.receives[0], *in = memory.receives[1];
    struct ibv_wc wc;
    fill_random(out, size);
    REQUIRE(!rdma_post_recv(c.id, NULL, in, RECEIVE_SIZE, c.mr));
    REQUIRE(!rdma_post_send(c.id, NULL, out, size, c.mr, 0) && wait_for_send(c.id));
    REQUIRE(rdma_get_recv_comp(c.id, &wc) == 1 && wc.status == IBV_WC_SUCCESS);
    REQUIRE(wc.byte_len == size && !memcmp(in, out, size));
}

// The Write and the Read end at the scratch buffer's last byte.
static void check_write_and_read(struct client c, size_t size) {
    uint64_t remote_addr = c.offset + SCRATCH_SIZE - size;
    fill_random(memory.out, size);
    REQUIRE(!rdma_post_write(c.id, NULL, memory.out, size, c.mr, 0, remote_addr, c.stag));
    REQUIRE(!rdma_post_read(c.id, NULL, memory.scratch, size, c.mr, 0, remote_addr, c.stag));
    REQUIRE(wait_for_send(c.id) && wait_for_send(c.id) && !memcmp(memory.scratch, memory.out, size));
}

static void run_transfer(const char *address) {
    static const size_t sizes[] = {1, 2, 3, 4, 61, 1423, 1424, 1425, 1429, 8900, 10001, RECEIVE_SIZE};
    struct client c = connect_client(address, sizeof memory);
    for (size_t i = 0; i < sizeof sizes / sizeof *sizes; i++)
        check_send(c, sizes[i]), check_write_and_read(c, sizes[i]);
    check_write_and_read(c, SCRATCH_SIZE);
    disconnect_client(c);
}

// Sizes vary, so that FPDUs end at every alignment.
static void run_bulk(const char *address) {
    struct client c = connect_client(address, sizeof memory);
    for (size_t i = 0; i < 24; i++)
        check_send(c, RECEIVE_SIZE - i), check_write_and_read(c, SCRATCH_SIZE / 4 - 1001 * i);
    disconnect_client(c);
}

static void run_churn(const char *address, int connections) {
    while (connections--) {
        struct client c = connect_client(address, sizeof memory.receives);
        check_send(c, 64);
        disconnect_client(c);
    }
}

static void run_rejected(const char *address) {
    struct rdma_cm_id *id = create_endpoint(address, 0);
    struct rdma_conn_param request = make_conn_param(REJECT_REQUEST, sizeof REJECT_REQUEST);
    REQUIRE(rdma_connect(id, &request) && errno == ECONNREFUSED);
    REQUIRE(id->event && id->event->event == RDMA_CM_EVENT_REJECTED);
    struct rdma_conn_param *reply = &id->event->param.conn;
    REQUIRE(reply->private_data_len >= sizeof REJECT_REASON);
    REQUIRE(!memcmp(reply->private_data, REJECT_REASON, sizeof REJECT_REASON));
    rdma_destroy_ep(id);
}

// The server's Terminate ends the connection, which flushes our receive.
static void run_overrun(const char *address) {
    struct client c = connect_client(address, sizeof memory);
    struct ibv_wc wc;
    // siw never reports a connection as established if its first FPDU causes a Terminate.
    check_send(c, 1);
    fill_random(memory.out, 8);
    REQUIRE(!rdma_post_recv(c.id, NULL, memory.receives[0], RECEIVE_SIZE, c.mr));
    REQUIRE(!rdma_post_write(c.id, NULL, memory.out, 8, c.mr, 0, c.offset + SCRATCH_SIZE - 5, c.stag));
    REQUIRE(rdma_get_recv_comp(c.id, &wc) == 1 && wc.status != IBV_WC_SUCCESS);
    disconnect_client(c);
}

int main(int argc, char **argv) {
    REQUIRE(argc >= 3);
    const char *role = argv[1], *address = argv[2];
    int connections = argc > 3 ? atoi(argv[3]) : 1;
    if (!strcmp(role, "serve")) serve(address, connections);
    else if (!strcmp(role, "transfer")) run_transfer(address);
    else if (!strcmp(role, "bulk")) run_bulk(address);
    else if (!strcmp(role, "churn")) run_churn(address, connections);
    else if (!strcmp(role, "rejected")) run_rejected(address);
    else if (!strcmp(role, "overrun")) run_overrun(address);
    else errx(2, "no role named %s", role);
}
