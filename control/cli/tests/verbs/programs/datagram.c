/* UD QPs, address handles, multicast and RDMA_PS_UDP. */
#include "common.h"

#include <sys/resource.h>

enum { QKEY = 0x12345678, GRH_SIZE = sizeof(struct ibv_grh), RECEIVE_OFFSET = 8192, MULTICAST_QPN = 0xffffff };

static void move_to_rts(struct ibv_qp *qp) {
    struct ibv_qp_attr attr = {.qp_state = IBV_QPS_INIT, .port_num = 1, .qkey = QKEY};
    EQUAL(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT), EINVAL);
    OK(ibv_modify_qp(qp, &attr, IBV_QP_STATE | IBV_QP_PKEY_INDEX | IBV_QP_PORT | IBV_QP_QKEY));
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTR}, IBV_QP_STATE));
    OK(ibv_modify_qp(qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_RTS}, IBV_QP_STATE | IBV_QP_SQ_PSN));
}

static void create_ud_qp(struct endpoint *endpoint) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    attributes.qp_type = IBV_QPT_UD;
    CHECK(endpoint->qp = ibv_create_qp(endpoint->pd, &attributes));
    move_to_rts(endpoint->qp);
}

static struct ibv_ah_attr make_ah_attributes(struct endpoint *endpoint, int gid_index) {
    struct ibv_ah_attr attr = {.is_global = 1, .port_num = 1, .grh.sgid_index = gid_index};
    OK(ibv_query_gid(endpoint->context, 1, gid_index, &attr.grh.dgid));
    return attr;
}

static void post_datagram(struct endpoint *from, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey, int length) {
    struct ibv_send_wr *wr = build_request(IBV_WR_SEND_WITH_IMM, from, from, length);
    fill_pattern(from->buffer, length, length);
    wr->imm_data = htonl(length);
    wr->wr.ud.ah = ah;
    wr->wr.ud.remote_qpn = qp_num;
    wr->wr.ud.remote_qkey = qkey;
    post_send(from, wr);
}

static struct ibv_wc expect_datagram(struct endpoint *to, struct endpoint *from, int length) {
    struct ibv_wc wc = expect_completion(to, IBV_WC_SUCCESS);
    EQUAL(wc.opcode, IBV_WC_RECV);
    EQUAL(wc.wc_flags, IBV_WC_GRH | IBV_WC_WITH_IMM);
    EQUAL(wc.byte_len, GRH_SIZE + length);
    EQUAL(wc.src_qp, from->qp->qp_num);
    EQUAL(ntohl(wc.imm_data), length);
    CHECK(has_pattern(to->buffer + RECEIVE_OFFSET + GRH_SIZE, length, length));
    return wc;
}

static struct ibv_wc exchange(struct endpoint *from, struct endpoint *to, struct ibv_ah *ah, uint32_t qp_num, uint32_t qkey, int length) {
    post_receive(to, RECEIVE_OFFSET, GRH_SIZE + length);
    post_datagram(from, ah, qp_num, qkey, length);
    expect_completion(from, IBV_WC_SUCCESS);
    return expect_datagram(to, from, length);
}

CASE(reply_reaches_the_sender_through_an_ah_from_the_completion) {
    struct endpoint client = {0}, server = {0};
    create_ud_qp(&client);
    create_ud_qp(&server);
    for (int gid_index = 0; gid_index < 2; gid_index++) {
        struct ibv_ah_attr attr = make_ah_attributes(&client, gid_index), reply_attr;
        attr.grh.traffic_class = 0x68;
        struct ibv_ah *ah = ibv_create_ah(client.pd, &attr);
        CHECK(ah);
        struct ibv_wc wc = exchange(&client, &server, ah, server.qp->qp_num, QKEY, 1024);
        struct ibv_grh *grh = (struct ibv_grh *)(server.buffer + RECEIVE_OFFSET);
        OK(memcmp(&grh->sgid, &attr.grh.dgid, sizeof grh->sgid));
        OK(ibv_init_ah_from_wc(server.context, 1, &wc, grh, &reply_attr));
        EQUAL(reply_attr.grh.sgid_index, gid_index);
        EQUAL(reply_attr.grh.traffic_class, 0x68);
        CHECK(ah = ibv_create_ah_from_wc(server.pd, &wc, grh, 1));
        exchange(&server, &client, ah, wc.src_qp, QKEY, 0);
    }
}

CASE(invalid_requests_are_rejected) {
    struct endpoint endpoint = {0};
    create_ud_qp(&endpoint);
    struct ibv_ah_attr attr = make_ah_attributes(&endpoint, 0);
    FAILS(!ibv_create_ah(endpoint.pd, &(struct ibv_ah_attr){.port_num = 1}), EINVAL);
    FAILS(!ibv_create_ah(endpoint.pd, &(struct ibv_ah_attr){.is_global = 1, .port_num = 2, .grh = attr.grh}), EINVAL);

    struct ibv_pd *pd = ibv_alloc_pd(endpoint.context);
    struct ibv_ah *ah = ibv_create_ah(pd, &attr);
    EQUAL(ibv_dealloc_pd(pd), EBUSY);
    OK(ibv_destroy_ah(ah));
    OK(ibv_dealloc_pd(pd));

    struct ibv_send_wr *bad_wr;
    EQUAL(ibv_post_send(endpoint.qp, &(struct ibv_send_wr){.opcode = IBV_WR_SEND}, &bad_wr), EINVAL);
    EQUAL(ibv_post_send(endpoint.qp, build_request(IBV_WR_RDMA_WRITE, &endpoint, &endpoint, 8), &bad_wr), EINVAL);
    EQUAL(ibv_attach_mcast(endpoint.qp, &attr.grh.dgid, 0), EINVAL);
}

CASE(local_error_halts_only_the_send_queue) {
    struct endpoint endpoint = {0}, peer = {0};
    create_ud_qp(&endpoint);
    create_ud_qp(&peer);
    struct ibv_ah_attr ah_attr = make_ah_attributes(&endpoint, 0);
    struct ibv_ah *ah = ibv_create_ah(endpoint.pd, &ah_attr), *peer_ah = ibv_create_ah(peer.pd, &ah_attr);
    struct ibv_port_attr port;
    OK(ibv_query_port(endpoint.context, 1, &port));
    post_receive(&endpoint, RECEIVE_OFFSET, 8192);
    post_datagram(&endpoint, ah, peer.qp->qp_num, QKEY, (128 << port.active_mtu) + 1);
    expect_completion(&endpoint, IBV_WC_LOC_LEN_ERR);
    struct ibv_qp_attr attr;
    OK(ibv_query_qp(endpoint.qp, &attr, IBV_QP_STATE, &(struct ibv_qp_init_attr){0}));
    EQUAL(attr.qp_state, IBV_QPS_SQE);

    post_datagram(&peer, peer_ah, endpoint.qp->qp_num, QKEY, 10);
    expect_completion(&peer, IBV_WC_SUCCESS);
    expect_datagram(&endpoint, &peer, 10);

    /* A request that is posted in SQE is flushed, even if the move to RTS follows at once. */
    post_datagram(&endpoint, ah, peer.qp->qp_num, QKEY, 20);
    attr.qp_state = IBV_QPS_RTS;
    OK(ibv_modify_qp(endpoint.qp, &attr, IBV_QP_STATE | IBV_QP_CUR_STATE));
    expect_completion(&endpoint, IBV_WC_WR_FLUSH_ERR);
    exchange(&endpoint, &peer, ah, peer.qp->qp_num, QKEY, 30);

    post_receive(&endpoint, RECEIVE_OFFSET, 8192);
    OK(ibv_modify_qp(endpoint.qp, &(struct ibv_qp_attr){.qp_state = IBV_QPS_ERR}, IBV_QP_STATE));
    expect_completion(&endpoint, IBV_WC_WR_FLUSH_ERR);
    post_receive(&endpoint, RECEIVE_OFFSET, 8192);
    expect_completion(&endpoint, IBV_WC_WR_FLUSH_ERR);
}

CASE(cq_resize_counts_the_first_datagrams) {
    struct endpoint endpoint = {0};
    create_ud_qp(&endpoint);
    struct ibv_ah_attr attr = make_ah_attributes(&endpoint, 0);
    struct ibv_ah *ah = ibv_create_ah(endpoint.pd, &attr);
    for (int i = 0; i < 2; i++) post_datagram(&endpoint, ah, endpoint.qp->qp_num, QKEY, 1);
    EQUAL(ibv_resize_cq(endpoint.cq, 1), EINVAL);
}

CASE(extended_qp_sends_to_an_srq_and_wakes_its_channel) {
    struct endpoint client = {0}, server = {0};
    create_resources(&client);
    create_resources(&server);
    CHECK(server.srq = ibv_create_srq(server.pd, &(struct ibv_srq_init_attr){.attr = {.max_wr = 4, .max_sge = 2}}));
    create_ud_qp(&server);
    struct ibv_qp_init_attr_ex attributes = {
        .qp_type = IBV_QPT_UD, .send_cq = client.cq, .recv_cq = client.cq, .cap = {1, 1, 1, 1, .max_inline_data = 200},
        .comp_mask = IBV_QP_INIT_ATTR_PD | IBV_QP_INIT_ATTR_SEND_OPS_FLAGS, .pd = client.pd,
        .send_ops_flags = IBV_QP_EX_WITH_SEND_WITH_IMM,
    };
    CHECK(client.qp = ibv_create_qp_ex(client.context, &attributes));
    move_to_rts(client.qp);

    int length = attributes.cap.max_inline_data;
    struct ibv_sge sges[] = {
        {(uintptr_t)server.buffer, GRH_SIZE, server.mr->lkey},
        {(uintptr_t)server.buffer + RECEIVE_OFFSET + GRH_SIZE, length, server.mr->lkey},
    };
    OK(ibv_post_srq_recv(server.srq, &(struct ibv_recv_wr){.sg_list = sges, .num_sge = 2}, &(struct ibv_recv_wr *){0}));
    OK(ibv_req_notify_cq(server.cq, 1));

    struct ibv_ah_attr attr = make_ah_attributes(&client, 0);
    struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(client.qp);
    fill_pattern(client.buffer, length, length);
    ibv_wr_start(qp);
    qp->wr_flags = IBV_SEND_SOLICITED;
    ibv_wr_send_imm(qp, htonl(length));
    ibv_wr_set_ud_addr(qp, ibv_create_ah(client.pd, &attr), server.qp->qp_num, QKEY);
    ibv_wr_set_inline_data(qp, client.buffer, length);
    OK(ibv_wr_complete(qp));
    CHECK(wait_readable(server.comp_channel->fd, 30000));
    expect_datagram(&server, &client, length);
}

static void create_cm_qp(struct endpoint *endpoint) {
    struct ibv_qp_init_attr attributes = make_qp_attributes(endpoint);
    attributes.qp_type = IBV_QPT_UD;
    OK(rdma_create_qp(endpoint->id, endpoint->pd, &attributes));
    endpoint->qp = endpoint->id->qp;
}

static void resolve_udp_address(struct endpoint *endpoint, struct sockaddr *to) {
    CHECK(endpoint->channel = rdma_create_event_channel());
    OK(rdma_create_id(endpoint->channel, &endpoint->id, NULL, RDMA_PS_UDP));
    OK(rdma_resolve_addr(endpoint->id, NULL, to, 2000));
    expect_event(endpoint->channel, RDMA_CM_EVENT_ADDR_RESOLVED);
    create_cm_qp(endpoint);
}

static struct rdma_cm_id *send_request(struct endpoint *client, struct rdma_cm_id *listener) {
    resolve_udp_address(client, rdma_get_local_addr(listener));
    OK(rdma_resolve_route(client->id, 2000));
    expect_event(client->channel, RDMA_CM_EVENT_ROUTE_RESOLVED);
    FAILS(rdma_connect(client->id, &(struct rdma_conn_param){.private_data = client->buffer, .private_data_len = 181}), EINVAL);
    OK(rdma_connect(client->id, &(struct rdma_conn_param){.private_data = "request", .private_data_len = 8}));
    struct rdma_cm_event *event = take_event(listener->channel, RDMA_CM_EVENT_CONNECT_REQUEST);
    struct rdma_cm_id *id = event->id;
    OK(strcmp(event->param.ud.private_data, "request"));
    EQUAL(id->ps, RDMA_PS_UDP);
    OK(rdma_ack_cm_event(event));
    return id;
}

CASE(udp_port_space_resolves_the_qp_or_reports_a_rejection) {
    struct endpoint client = {0}, rejected_client = {0}, server = {0};
    struct rdma_cm_id *listener;
    struct sockaddr_storage local = parse_address(getenv("A6"), 0);
    OK(rdma_create_id(rdma_create_event_channel(), &listener, NULL, RDMA_PS_UDP));
    OK(rdma_bind_addr(listener, (struct sockaddr *)&local));
    OK(rdma_listen(listener, 1));

    server.id = send_request(&client, listener);
    create_cm_qp(&server);
    OK(rdma_accept(server.id, &(struct rdma_conn_param){.private_data = "reply", .private_data_len = 6}));
    struct rdma_ud_param *param = &take_event(client.channel, RDMA_CM_EVENT_ESTABLISHED)->param.ud;
    OK(strcmp(param->private_data, "reply"));
    EQUAL(param->qkey, RDMA_UDP_QKEY);
    exchange(&client, &server, ibv_create_ah(client.pd, &param->ah_attr), param->qp_num, param->qkey, 100);

    OK(rdma_reject(send_request(&rejected_client, listener), "busy", 5));
    struct rdma_cm_event *event = take_event(rejected_client.channel, RDMA_CM_EVENT_UNREACHABLE);
    EQUAL(event->status, 2);
    OK(strcmp(event->param.ud.private_data, "busy"));
}

CASE(multicast_join_attaches_the_qp_unless_it_is_send_only) {
    struct endpoint sender = {0}, member = {0};
    struct sockaddr_storage storage = parse_address("233.252.0.1", 0);
    struct sockaddr *group = (struct sockaddr *)&storage;
    resolve_udp_address(&sender, group);
    resolve_udp_address(&member, group);
    OK(rdma_join_multicast(member.id, group, &member));
    CHECK(take_event(member.channel, RDMA_CM_EVENT_MULTICAST_JOIN)->param.ud.private_data == &member);
    struct rdma_cm_join_mc_attr_ex join = {
        RDMA_CM_JOIN_MC_ATTR_ADDRESS | RDMA_CM_JOIN_MC_ATTR_JOIN_FLAGS, RDMA_MC_JOIN_FLAG_SENDONLY_FULLMEMBER, group};
    OK(rdma_join_multicast_ex(sender.id, &join, NULL));
    struct rdma_ud_param *param = &take_event(sender.channel, RDMA_CM_EVENT_MULTICAST_JOIN)->param.ud;
    EQUAL(param->qp_num, MULTICAST_QPN);

    exchange(&sender, &member, ibv_create_ah(sender.pd, &param->ah_attr), param->qp_num, param->qkey, 33);
    EQUAL(ibv_detach_mcast(sender.qp, &param->ah_attr.grh.dgid, 0), EINVAL);
    EQUAL(ibv_destroy_qp(member.qp), EBUSY);
    OK(rdma_leave_multicast(member.id, group));
    FAILS(rdma_leave_multicast(member.id, group), EADDRNOTAVAIL);
    OK(ibv_destroy_qp(member.qp));
}

/* Only for an attached program, which needs descriptors for its ring to the dataplane. */
CASE(first_ud_qp_fails_without_descriptors_and_can_be_retried) {
    struct endpoint endpoint = {0};
    struct ibv_qp_init_attr attributes = make_qp_attributes(&endpoint);
    CHECK(ibv_create_qp(endpoint.pd, &attributes));
    attributes.qp_type = IBV_QPT_UD;
    struct rlimit limit;
    OK(getrlimit(RLIMIT_NOFILE, &limit));
    OK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){3, limit.rlim_max}));
    FAILS(!ibv_create_qp(endpoint.pd, &attributes), ENOMEM);
    OK(setrlimit(RLIMIT_NOFILE, &limit));
    multicast_join_attaches_the_qp_unless_it_is_send_only();
}
