/* Queries an RNIC for many connections through Linux's own MAD layer, which runs RMPP in the kernel.
 *
 * usage: mad-peer IPV6-ADDRESS REQUEST      Prints the response.
 *
 * Linux matches a response by the GID in its GRH, which a packet over IPv4 does not have. */
#include <arpa/inet.h>
#include <endian.h>
#include <err.h>
#include <infiniband/umad.h>
#include <infiniband/umad_types.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CLASS = 0x3c, GET = 0x01, GET_MULTI = 0x14, NODE = 0x10, CONNECTIONS = 0x12, HEADER_LENGTH = 40, BUFFER_SIZE = 1 << 20 };
/* rxe's table has the link-local address first, then the IPv4 one, and then the global IPv6 one. */
enum { GID_INDEX = 2, NEEDS_COOKIE = 0x0100, RMPP_ACTIVE = 1 };

static uint8_t oui[3] = {0x02, 0x72, 0x6e};
static ib_mad_addr_t address = {.grh_present = 1, .gid_index = GID_INDEX, .hop_limit = 64};
static int port, agent;

/* Sends the MAD in `packet`, overwrites it with the response, and returns its length. */
static int send_and_receive(struct ib_user_mad *packet, int length) {
    packet->addr = address;
    if (umad_send(port, agent, packet, length, 2000, 10) < 0) err(1, "umad_send");
    length = BUFFER_SIZE;
    if (umad_recv(port, packet, &length, 60000) < 0) err(1, "umad_recv");
    if (umad_status(packet)) errx(1, "the request failed: %s", strerror(umad_status(packet)));
    return length;
}

int main(int argc, char **argv) {
    if (argc != 3 || inet_pton(AF_INET6, argv[1], address.gid) != 1) errx(2, "usage: mad-peer ADDRESS REQUEST");
    address.qpn = htonl(1);
    address.qkey = htonl(UMAD_QKEY);
    if ((port = umad_open_port("rxe0", 1)) < 0) errx(1, "umad_open_port");
    if ((agent = umad_register_oui(port, CLASS, UMAD_RMPP_VERSION, oui, NULL)) < 0) errx(1, "umad_register_oui");

    struct ib_user_mad *packet = umad_alloc(1, umad_size() + BUFFER_SIZE);
    struct umad_vendor_packet *mad = umad_get_mad(packet);
    mad->mad_hdr = (struct umad_hdr){.base_version = 1, .mgmt_class = CLASS, .class_version = 1, .method = GET,
                                     .tid = htobe64(1), .attr_id = htons(NODE)};
    memcpy(mad->oui, oui, sizeof oui);
    send_and_receive(packet, sizeof *mad);
    if (ntohs(mad->mad_hdr.status) != NEEDS_COOKIE) errx(1, "expected a cookie challenge, got status %#x", ntohs(mad->mad_hdr.status));

    /* The request reuses the response's header, which holds the cookie. */
    mad->mad_hdr.method = GET_MULTI;
    mad->mad_hdr.status = 0;
    mad->mad_hdr.tid = htobe64(2);
    mad->mad_hdr.attr_id = htons(CONNECTIONS);
    mad->rmpp_hdr.rmpp_rtime_flags = RMPP_ACTIVE;
    char *data = (char *)mad + HEADER_LENGTH;
    memcpy(data, argv[2], strlen(argv[2]));
    int length = send_and_receive(packet, HEADER_LENGTH + strlen(argv[2]));
    fwrite(data, 1, length - HEADER_LENGTH, stdout);
    return mad->mad_hdr.status != 0;
}
