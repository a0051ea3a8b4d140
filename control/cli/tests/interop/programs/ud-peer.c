// Sends or receives single datagrams, without polling and without a side channel.
//
// usage: ud-peer receive [GROUP]            prints its QP number, and then each datagram
//        ud-peer send ADDRESS QPN TEXT

#include <arpa/inet.h>
#include <err.h>
#include <infiniband/verbs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define QKEY 0x11111111
#define REQUIRE(condition) \
    do { if (!(condition)) err(1, "line %d: %s", __LINE__, #condition); } while (0)

static struct {
    struct ibv_grh grh;
    char text[1024];
} buffers[8];
#define DEPTH (sizeof buffers / sizeof *buffers)

static union ibv_gid parse_gid(const char *address) {
    union ibv_gid gid = {.raw = {[10] = 0xff, 0xff}};
    REQUIRE(inet_pton(AF_INET, address, gid.raw + 12) || inet_pton(AF_INET6, address, gid.raw));
    return gid;
}

static struct ibv_qp *create_qp(struct ibv_pd *pd) {
    struct ibv_comp_channel *channel = ibv_create_comp_channel(pd->context);
    struct ibv_cq *cq = ibv_create_cq(pd->context, DEPTH, NULL, channel, 0);
    struct ibv_qp_init_attr init = {.send_cq = cq, .recv_cq = cq, .cap = {1, DEPTH, 1, 1, 0}, .qp_type = IBV_QPT_UD};
    struct ibv_qp *qp = ibv_create_qp(pd, &init);
    REQUIRE(qp);
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    attr.qp_state = IBV_QPS_RTR;
    REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE));
    attr.qp_state = IBV_QPS_RTS;
    REQUIRE(!ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_SQ_PSN));
    return qp;
}

static struct ibv_wc wait_for_completion(struct ibv_cq *cq) {
    struct ibv_wc wc;
    void *context;
    REQUIRE(!ibv_req_notify_cq(cq, 0));
    while (ibv_poll_cq(cq, 1, &wc) == 0) {
        REQUIRE(!ibv_get_cq_event(cq->channel, &cq, &context));
        REQUIRE(!ibv_req_notify_cq(cq, 0));
    }
    REQUIRE(wc.status == IBV_WC_SUCCESS);
    return wc;
}

static void print_datagrams(struct ibv_qp *qp, uint32_t lkey) {
    for (size_t index = 0; index < DEPTH; index++) {
        struct ibv_sge sge = {(uintptr_t)&buffers[index], sizeof *buffers, lkey};
        struct ibv_recv_wr wr = {.wr_id = index, .sg_list = &sge, .num_sge = 1}, *bad_wr;
        REQUIRE(!ibv_post_recv(qp, &wr, &bad_wr));
    }
    printf("%u is ready\n", qp->qp_num);
    for (;;) {
        struct ibv_wc wc = wait_for_completion(qp->recv_cq);
        char source[INET6_ADDRSTRLEN];
        inet_ntop(AF_INET6, &buffers[wc.wr_id].grh.sgid, source, sizeof source);
        printf("%.*s from %s\n", (int)(wc.byte_len - sizeof(struct ibv_grh)), buffers[wc.wr_id].text, source);
    }
}

static void send_datagram(struct ibv_qp *qp, uint32_t lkey, union ibv_gid gid, uint32_t qpn, const char *text) {
    struct ibv_ah_attr path = {.grh = {.dgid = gid, .hop_limit = 1}, .is_global = 1, .port_num = 1};
    struct ibv_ah *ah = ibv_create_ah(qp->pd, &path);
    REQUIRE(ah);
    struct ibv_sge sge = {(uintptr_t)buffers->text, snprintf(buffers->text, sizeof buffers->text, "%s", text), lkey};
    struct ibv_send_wr *bad_wr, wr = {
        .sg_list = &sge, .num_sge = 1, .opcode = IBV_WR_SEND, .send_flags = IBV_SEND_SIGNALED, .wr.ud = {ah, qpn, QKEY},
    };
    REQUIRE(!ibv_post_send(qp, &wr, &bad_wr));
    wait_for_completion(qp->send_cq);
}

int main(int argc, char **argv) {
    setlinebuf(stdout);
    REQUIRE(argc >= 2);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    struct ibv_context *context = devices && *devices ? ibv_open_device(*devices) : NULL;
    REQUIRE(context);
    struct ibv_pd *pd = ibv_alloc_pd(context);
    struct ibv_mr *mr = ibv_reg_mr(pd, buffers, sizeof buffers, IBV_ACCESS_LOCAL_WRITE);
    REQUIRE(mr);
    struct ibv_qp *qp = create_qp(pd);
    if (!strcmp(argv[1], "send")) {
        REQUIRE(argc == 5);
        send_datagram(qp, mr->lkey, parse_gid(argv[2]), strtoul(argv[3], NULL, 0), argv[4]);
        return 0;
    }
    if (argc > 2) {
        union ibv_gid group = parse_gid(argv[2]);
        REQUIRE(!ibv_attach_mcast(qp, &group, 0));
    }
    print_datagrams(qp, mr->lkey);
}
