/* Helpers for the test programs. Each program defines cases, and runs the one that its argument names.
 * Both endpoints of a connection are in the same process, on the address in $A. */
#pragma once

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CHECK(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))
#define OK(call) EQUAL(call, 0)
#define EQUAL(actual, expected) check_equal(__FILE__, __LINE__, #actual, (long long)(actual), (long long)(expected))
#define FAILS(failed, error) (errno = 0, CHECK(failed), EQUAL(errno, error))

#define CASE(name) \
    static void name(void); \
    __attribute__((constructor)) static void add_##name(void) { add_case(#name, name); } \
    static void name(void)

enum {
    BUFFER_SIZE = 1 << 20,
    DEPTH = 64,
    REMOTE_ACCESS = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_ATOMIC,
    ALL_ACCESS = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND | REMOTE_ACCESS,
};

/* One endpoint of a connection. The helpers create the fields that are null, and keep the others. */
struct endpoint {
    struct rdma_event_channel *channel;
    struct rdma_cm_id *id;
    struct ibv_context *context;
    struct ibv_pd *pd;
    struct ibv_comp_channel *comp_channel;
    struct ibv_cq *cq;
    struct ibv_srq *srq;
    struct ibv_qp *qp;
    struct ibv_mr *mr;
    unsigned char *buffer;
};

_Noreturn void fail(const char *file, int line, const char *expression);
void check_equal(const char *file, int line, const char *expression, long long actual, long long expected);
void add_case(const char *name, void (*run)(void));
double get_seconds(void);
bool wait_readable(int fd, int milliseconds);

/* Returns the context that rdma_cm uses. */
struct ibv_context *get_cm_context(void);
/* Creates the context, PD, completion channel, CQ, buffer and MR of `endpoint`. */
void create_resources(struct endpoint *endpoint);
struct ibv_qp_init_attr make_qp_attributes(struct endpoint *endpoint);

struct sockaddr_storage parse_address(const char *ip, int port);
/* Takes the next event, which must be of this type. The caller acknowledges it. */
struct rdma_cm_event *take_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type);
void expect_event(struct rdma_event_channel *channel, enum rdma_cm_event_type type);
void expect_async(struct ibv_context *context, enum ibv_event_type type);
struct rdma_cm_id *listen_on(const char *ip);
/* Creates the CM id of `endpoint`, and resolves the address and route of `to`. */
void resolve_route(struct endpoint *endpoint, struct sockaddr *to);
void create_qp(struct endpoint *endpoint);
/* Stores the id of the listener's next connection request in `endpoint`. */
void take_request(struct endpoint *endpoint, struct rdma_cm_id *listener);
void connect_through(struct rdma_cm_id *listener, struct endpoint *client, struct endpoint *server);
void connect_endpoints(struct endpoint *client, struct endpoint *server);

/* Returns a signaled work request for the first `length` bytes of each buffer, valid until this thread's next call. */
struct ibv_send_wr *build_request(enum ibv_wr_opcode opcode, struct endpoint *from, struct endpoint *to, int length);
void post_send(struct endpoint *endpoint, struct ibv_send_wr *wr);
/* Posts a receive, whose wr_id is its offset. */
void post_receive(struct endpoint *endpoint, int offset, int length);
struct ibv_wc expect_completion(struct endpoint *endpoint, enum ibv_wc_status status);
void expect_no_completion(struct endpoint *endpoint);
void fill_pattern(unsigned char *bytes, int length, int seed);
bool has_pattern(const unsigned char *bytes, int length, int seed);
/* Sends a message, and checks that it is received intact. */
void check_send_receive(struct endpoint *from, struct endpoint *to);
