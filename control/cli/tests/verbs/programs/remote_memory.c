/* A connection between a program that is attached to `rnic run` and an embedded peer. Both processes run
 * the same case. The attached one has the dataplane's PID in $DATAPLANE_PID. */
#include <sys/mman.h>

#include "common.h"

enum { CHUNK_SIZE = 64 << 10, SMALL_SIZE = 64, PAGE_SIZE = 4096 };

static struct endpoint self, peer;
static bool is_attached;
static int input_fd, output_fd;

/* Sends `length` bytes to the other process, and replaces them with those that it sends. */
static void exchange_bytes(void *bytes, int length) {
    EQUAL(write(output_fd, bytes, length), length);
    CHECK(wait_readable(input_fd, 30000));
    EQUAL(read(input_fd, bytes, length), length);
}

static void wait_for_peer(void) { exchange_bytes(&(char){0}, 1); }

static void connect_to_peer(void) {
    is_attached = getenv("DATAPLANE_PID");
    CHECK((input_fd = open(is_attached ? "to_attached" : "to_embedded", O_RDWR)) >= 0);
    CHECK((output_fd = open(is_attached ? "to_embedded" : "to_attached", O_RDWR)) >= 0);
    self.buffer = mmap(NULL, BUFFER_SIZE, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(self.buffer != MAP_FAILED);
    struct rdma_cm_id *listener = is_attached ? listen_on(getenv("A")) : NULL;
    int port = listener ? ntohs(rdma_get_src_port(listener)) : 0;
    exchange_bytes(&port, sizeof port);
    struct sockaddr_storage address = parse_address(getenv("A"), port);
    if (is_attached) take_request(&self, listener);
    else resolve_route(&self, (struct sockaddr *)&address);
    create_qp(&self);
    struct rdma_conn_param param = {.responder_resources = 4, .initiator_depth = 4};
    OK(is_attached ? rdma_accept(self.id, &param) : rdma_connect(self.id, &param));
    expect_event(self.channel, RDMA_CM_EVENT_ESTABLISHED);
    static struct ibv_mr peer_mr;
    peer_mr = *self.mr;
    exchange_bytes(&peer_mr, sizeof peer_mr);
    peer = (struct endpoint){.mr = &peer_mr, .buffer = peer_mr.addr};
}

/* Posts a request between `offset` in this process's buffer and the same offset in the peer's. */
static void post_request(enum ibv_wr_opcode opcode, int offset, int length, int flags) {
    struct ibv_send_wr *wr = build_request(opcode, &self, &peer, length);
    wr->sg_list->addr += offset;
    wr->wr.rdma.remote_addr += offset;
    wr->send_flags |= flags;
    post_send(&self, wr);
}

static void execute_request(enum ibv_wr_opcode opcode, int offset, int length) {
    post_request(opcode, offset, length, 0);
    expect_completion(&self, IBV_WC_SUCCESS);
}

/* Transfers `length` bytes at `offset` to the attached process if `is_inbound`, or else from it, and
 * checks them and the adjacent bytes. */
static void check_transfer(enum ibv_wr_opcode opcode, bool is_inbound, int offset, int length) {
    static int seed;
    bool is_sink = is_attached == is_inbound;
    bool is_requester = is_sink == (opcode == IBV_WR_RDMA_READ);
    seed++;
    memset(self.buffer, is_sink ? 0 : 0xff, offset + length + 8);
    if (!is_sink) fill_pattern(self.buffer + offset, length, seed);
    if (is_sink && opcode != IBV_WR_RDMA_READ) post_receive(&self, offset, length);
    wait_for_peer();
    if (is_requester) execute_request(opcode, offset, length);
    else if (is_sink) EQUAL(expect_completion(&self, IBV_WC_SUCCESS).byte_len, length);
    if (is_sink) {
        CHECK(has_pattern(self.buffer + offset, length, seed));
        CHECK(self.buffer[offset - 1] == 0 && self.buffer[offset + length] == 0);
    }
    wait_for_peer();
}

static const enum ibv_wr_opcode OPCODES[] = {IBV_WR_SEND, IBV_WR_RDMA_WRITE_WITH_IMM, IBV_WR_RDMA_READ};

/* Returns the dataplane's total of read system calls. It busy-polls, so it reads only program memory. */
static long long get_read_call_count(void) {
    char path[64];
    long long call_count;
    if (!is_attached) return 0;
    snprintf(path, sizeof path, "/proc/%s/io", getenv("DATAPLANE_PID"));
    FILE *file = fopen(path, "r");
    CHECK(file);
    EQUAL(fscanf(file, "rchar: %*d wchar: %*d syscr: %lld", &call_count), 1);
    fclose(file);
    return call_count;
}

/* Makes `count` outbound transfers, and returns the dataplane's system calls on the attached process's memory. */
static long long count_memory_reads(enum ibv_wr_opcode opcode, int length, int count) {
    long long initial_count = get_read_call_count();
    for (int index = 0; index < count; index++) check_transfer(opcode, false, PAGE_SIZE, length);
    return get_read_call_count() - initial_count;
}

/* The first small payload makes the dataplane request copies of later ones. */
static void enable_payload_copies(void) { check_transfer(IBV_WR_SEND, false, PAGE_SIZE, SMALL_SIZE); }

CASE(memory_system_calls_are_coalesced) {
    connect_to_peer();
    enable_payload_copies();
    EQUAL(count_memory_reads(IBV_WR_SEND, SMALL_SIZE, 20), 0);
    EQUAL(count_memory_reads(IBV_WR_RDMA_WRITE_WITH_IMM, SMALL_SIZE, 20), 0);
    for (int index = 0; index < 3; index++) {
        EQUAL(count_memory_reads(OPCODES[index], CHUNK_SIZE, 32), is_attached ? 32 : 0);
        EQUAL(count_memory_reads(OPCODES[index], 8 * CHUNK_SIZE, 8), is_attached ? 64 : 0);
    }
}

CASE(unaligned_transfers_are_intact) {
    const int lengths[] = {1, 7, SMALL_SIZE, 72, 73, 1500, 5003, CHUNK_SIZE - 1, CHUNK_SIZE + 9, 3 * CHUNK_SIZE + 5};
    connect_to_peer();
    for (int index = 0; index < 3; index++)
        for (int length_index = 0; length_index < 10; length_index++)
            for (int is_inbound = 0; is_inbound < 2; is_inbound++)
                check_transfer(OPCODES[index], is_inbound, PAGE_SIZE - (index + length_index) % 8, lengths[length_index]);
}

CASE(sends_behind_fence_carry_read_result) {
    connect_to_peer();
    enable_payload_copies();
    if (is_attached) {
        wait_for_peer();
        post_request(IBV_WR_RDMA_READ, 0, SMALL_SIZE, 0);
        post_request(IBV_WR_SEND, 0, SMALL_SIZE, IBV_SEND_FENCE);
        post_request(IBV_WR_SEND, 0, SMALL_SIZE, 0);
        for (int index = 0; index < 3; index++) expect_completion(&self, IBV_WC_SUCCESS);
    } else {
        fill_pattern(self.buffer, SMALL_SIZE, 9);
        for (int index = 1; index <= 2; index++) post_receive(&self, index * PAGE_SIZE, SMALL_SIZE);
        wait_for_peer();
        for (int index = 1; index <= 2; index++)
            CHECK(has_pattern(self.buffer + expect_completion(&self, IBV_WC_SUCCESS).wr_id, SMALL_SIZE, 9));
    }
    wait_for_peer();
}

static void expect_small_send_to_fail(void) {
    if (is_attached) {
        post_request(IBV_WR_SEND, 0, SMALL_SIZE, 0);
        expect_completion(&self, IBV_WC_LOC_PROT_ERR);
    } else {
        post_receive(&self, 0, SMALL_SIZE);
        expect_completion(&self, IBV_WC_WR_FLUSH_ERR);
    }
    wait_for_peer();
}

CASE(small_send_from_protected_page_fails) {
    connect_to_peer();
    enable_payload_copies();
    if (is_attached) OK(mprotect(self.buffer, PAGE_SIZE, PROT_NONE));
    expect_small_send_to_fail();
}

CASE(small_send_with_invalid_lkey_fails) {
    connect_to_peer();
    enable_payload_copies();
    if (is_attached) self.mr->lkey ^= 1;
    expect_small_send_to_fail();
}
