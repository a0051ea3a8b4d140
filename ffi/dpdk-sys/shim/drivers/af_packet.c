/* Interposers for the af_packet driver, and a replacement for its TX path.
 *
 * The driver's TX ring costs two more copies than send(2), and cannot request checksum or
 * segmentation offload. So the driver creates the sockets and receives, but gets no TX ring:
 * each frame is sent from its mbuf, preceded by a virtio_net_hdr. */

#include "shim.h"

#include <linux/if_packet.h>
#include <linux/virtio_net.h>
#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <rte_tcp.h>

enum { BATCH_SIZE = 32 };

int rnic_af_packet_bind(int fd, const struct sockaddr *address, socklen_t len)
{
	return bind(rnic_record_queue_fd(fd), address, len);
}

int rnic_af_packet_setsockopt(int fd, int level, int option, const void *value, socklen_t len)
{
	static const int enabled = 1;

	/* With the qdisc bypassed, the kernel does not apply GSO for an interface without TSO. */
	if (option == PACKET_TX_RING || option == PACKET_QDISC_BYPASS)
		return 0;
	if (option == PACKET_RX_RING && setsockopt(fd, level, PACKET_VNET_HDR, &enabled, sizeof(enabled)) < 0)
		return -1;
	return setsockopt(fd, level, option, value, len);
}

/* The driver maps the RX and TX rings in one call, and later unmaps that length, so the TX half
 * stays reserved. The kernel never pages a ring out, so MAP_LOCKED would only consume
 * RLIMIT_MEMLOCK. */
void *rnic_af_packet_mmap64(void *address, size_t len, int protection, int flags, int fd, off64_t offset)
{
	void *rings = mmap64(address, len, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	if (rings == MAP_FAILED ||
	    mmap64(rings, len / 2, protection, (flags & ~MAP_LOCKED) | MAP_FIXED, fd, offset) == rings)
		return rings;
	munmap(rings, len);
	return MAP_FAILED;
}

/* The driver sets and clears promiscuous mode with SIOCSIFFLAGS, and rte_eth_dev_start always does
 * one or the other. That ioctl needs CAP_NET_ADMIN, overwrites the administrator's setting, and
 * outlives a killed process. A packet socket membership needs no capability, is reference-counted,
 * and ends when the socket closes. */
int rnic_af_packet_ioctl(int fd, unsigned long request, struct ifreq *interface)
{
	struct packet_mreq membership = { .mr_type = PACKET_MR_PROMISC };
	int option;

	if (request != SIOCSIFFLAGS)
		return ioctl(fd, request, interface);
	option = interface->ifr_flags & IFF_PROMISC ? PACKET_ADD_MEMBERSHIP : PACKET_DROP_MEMBERSHIP;
	membership.mr_ifindex = if_nametoindex(interface->ifr_name);
	/* The last queue's socket. One membership covers the whole interface. */
	return setsockopt(rnic_get_queue_fd(0, 1), SOL_PACKET, option, &membership,
			  sizeof(membership));
}

/* Writes the header into the mbuf's headroom. */
static struct iovec prepend_virtio_header(struct rte_mbuf *mbuf)
{
	struct virtio_net_hdr *header = rte_pktmbuf_mtod(mbuf, struct virtio_net_hdr *) - 1;

	*header = (struct virtio_net_hdr){ 0 };
	if (mbuf->ol_flags & RTE_MBUF_F_TX_TCP_CKSUM) {
		header->flags = VIRTIO_NET_HDR_F_NEEDS_CSUM;
		header->csum_start = mbuf->l2_len + mbuf->l3_len;
		header->csum_offset = offsetof(struct rte_tcp_hdr, cksum);
		header->hdr_len = header->csum_start + mbuf->l4_len;
		if (mbuf->tso_segsz && mbuf->data_len > header->hdr_len + mbuf->tso_segsz) {
			header->gso_size = mbuf->tso_segsz;
			header->gso_type = mbuf->ol_flags & RTE_MBUF_F_TX_IPV6 ? VIRTIO_NET_HDR_GSO_TCPV6 :
										 VIRTIO_NET_HDR_GSO_TCPV4;
		}
	}
	return (struct iovec){ header, sizeof(*header) + mbuf->data_len };
}

/* Returns the number of leading mbufs that were sent, or -1 if the first failed. */
static int send_batch(int socket, struct rte_mbuf **mbufs, unsigned count, struct iovec tail)
{
	struct mmsghdr messages[BATCH_SIZE];
	struct iovec frames[BATCH_SIZE + 1];

	for (unsigned i = 0; i < count; i++) {
		frames[i] = prepend_virtio_header(mbufs[i]);
		messages[i].msg_hdr = (struct msghdr){ .msg_iov = &frames[i], .msg_iovlen = 1 };
	}
	if (tail.iov_len) {
		frames[count - 1].iov_len -= tail.iov_len;
		frames[count] = tail;
		messages[count - 1].msg_hdr.msg_iovlen = 2;
	} else if (count == 1) {
		return send(socket, frames->iov_base, frames->iov_len, MSG_DONTWAIT) < 0 ? -1 : 1;
	}
	return sendmmsg(socket, messages, count, MSG_DONTWAIT);
}

uint16_t rnic_af_packet_send(int socket, struct rte_mbuf **mbufs, uint16_t count,
			     struct iovec tail, uint16_t *error_count)
{
	uint16_t consumed_count = 0;

	while (consumed_count < count) {
		int sent = count - consumed_count > BATCH_SIZE ?
				   send_batch(socket, mbufs + consumed_count, BATCH_SIZE, (struct iovec){ 0 }) :
				   send_batch(socket, mbufs + consumed_count, count - consumed_count, tail);

		if (sent < 0 && errno == EAGAIN)
			break;
		*error_count += sent < 0;
		consumed_count += sent < 0 ? 1 : sent;
	}
	rte_pktmbuf_free_bulk(mbufs, consumed_count);
	return consumed_count;
}

unsigned rnic_af_packet_take_drop_count(int socket)
{
	struct tpacket_stats stats = { 0 };
	socklen_t len = sizeof(stats);

	getsockopt(socket, SOL_PACKET, PACKET_STATISTICS, &stats, &len);
	return stats.tp_drops;
}
