/* Connects with rdma_cm on 127.0.0.1, exchanges one Send and its echo, and closes, in a loop.
 * Each connection has a new id and QP. The PD, CQ and MR are reused.
 *
 * usage: connect PORT SIZE            the server, which runs until killed
 *        connect PORT SIZE SECONDS    the client
 */
#include <arpa/inet.h>
#include <rdma/rdma_cma.h>
#include <rdma/rdma_verbs.h>
#include <stdbool.h>
#include <string.h>

#include "measure.h"

#define RESOLVE_TIMEOUT_MS 2000

static struct sockaddr_in server_address;
static struct rdma_event_channel *channel;
static struct ibv_pd *pd;
static struct ibv_cq *cq;
static struct ibv_mr *mr;
static size_t message_size;
static char *receive_buffer, *send_buffer;
static struct rdma_conn_param parameters = {.retry_count = 7, .rnr_retry_count = 7};

static void create_shared_resources(struct ibv_context *context)
{
    CHECK(pd = ibv_alloc_pd(context));
    CHECK(cq = ibv_create_cq(context, 16, NULL, NULL, 0));
    CHECK(receive_buffer = calloc(2, message_size));
    send_buffer = receive_buffer + message_size;
    CHECK(mr = ibv_reg_mr(pd, receive_buffer, 2 * message_size, IBV_ACCESS_LOCAL_WRITE));
}

/* Creates the QP of `id`, and posts its one receive. */
static void create_qp(struct rdma_cm_id *id)
{
    if (!pd)
        create_shared_resources(id->verbs);
    struct ibv_qp_init_attr attributes = {
        .send_cq = cq,
        .recv_cq = cq,
        .cap = {.max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1},
        .qp_type = IBV_QPT_RC,
    };
    CHECK(rdma_create_qp(id, pd, &attributes) == 0);
    CHECK(rdma_post_recv(id, NULL, receive_buffer, message_size, mr) == 0);
}

static void close_connection(struct rdma_cm_id *id)
{
    rdma_destroy_qp(id);
    CHECK(rdma_destroy_id(id) == 0);
}

static struct ibv_wc poll_completion(void)
{
    struct ibv_wc completion;
    int count;
    while ((count = ibv_poll_cq(cq, 1, &completion)) == 0) {}
    CHECK(count == 1);
    return completion;
}

/* Returns the type of the next event, which it acknowledges, and stores the event's id in `id`. */
static enum rdma_cm_event_type wait_for_event(struct rdma_cm_id **id)
{
    struct rdma_cm_event *event;
    CHECK(rdma_get_cm_event(channel, &event) == 0);
    enum rdma_cm_event_type type = event->event;
    *id = event->id;
    CHECK(rdma_ack_cm_event(event) == 0);
    return type;
}

static void echo_message(struct rdma_cm_id *id)
{
    CHECK(poll_completion().status == IBV_WC_SUCCESS);
    memcpy(send_buffer, receive_buffer, message_size);
    CHECK(rdma_post_send(id, NULL, send_buffer, message_size, mr, IBV_SEND_SIGNALED) == 0);
    /* The client may close before it acknowledges the echo. */
    enum ibv_wc_status status = poll_completion().status;
    CHECK(status == IBV_WC_SUCCESS || status == IBV_WC_WR_FLUSH_ERR);
}

static void run_server(void)
{
    struct rdma_cm_id *listener, *id;
    CHECK(rdma_create_id(channel, &listener, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_bind_addr(listener, (struct sockaddr *)&server_address) == 0);
    CHECK(rdma_listen(listener, 16) == 0);
    puts("ready");
    fflush(stdout);
    while (true) {
        enum rdma_cm_event_type type = wait_for_event(&id);
        if (type == RDMA_CM_EVENT_CONNECT_REQUEST) {
            create_qp(id);
            CHECK(rdma_accept(id, &parameters) == 0);
        } else if (type == RDMA_CM_EVENT_ESTABLISHED) {
            echo_message(id);
        } else {
            CHECK(type == RDMA_CM_EVENT_DISCONNECTED);
            close_connection(id);
        }
    }
}

static void connect_send_and_close(void)
{
    static unsigned char sequence_number;
    struct rdma_cm_id *id;
    CHECK(rdma_create_id(channel, &id, NULL, RDMA_PS_TCP) == 0);
    CHECK(rdma_resolve_addr(id, NULL, (struct sockaddr *)&server_address, RESOLVE_TIMEOUT_MS) == 0);
    CHECK(wait_for_event(&id) == RDMA_CM_EVENT_ADDR_RESOLVED);
    CHECK(rdma_resolve_route(id, RESOLVE_TIMEOUT_MS) == 0);
    CHECK(wait_for_event(&id) == RDMA_CM_EVENT_ROUTE_RESOLVED);
    create_qp(id);
    CHECK(rdma_connect(id, &parameters) == 0);
    CHECK(wait_for_event(&id) == RDMA_CM_EVENT_ESTABLISHED);

    memset(send_buffer, ++sequence_number, message_size);
    CHECK(rdma_post_send(id, NULL, send_buffer, message_size, mr, IBV_SEND_SIGNALED) == 0);
    for (int count = 0; count < 2; count++)
        CHECK(poll_completion().status == IBV_WC_SUCCESS);
    CHECK(memcmp(receive_buffer, send_buffer, message_size) == 0);

    /* Like close(2) on a socket, this does not wait for RDMA_CM_EVENT_DISCONNECTED. */
    CHECK(rdma_disconnect(id) == 0);
    close_connection(id);
}

int main(int argc, char **argv)
{
    CHECK(argc == 3 || argc == 4);
    server_address.sin_family = AF_INET;
    server_address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    server_address.sin_port = htons(atoi(argv[1]));
    message_size = atoi(argv[2]);
    CHECK(channel = rdma_create_event_channel());
    if (argc == 3)
        run_server();
    else
        measure_operation(connect_send_and_close, atof(argv[3]));
}
