/* Wrappers of the burst functions, mbuf fields and offload flags, which DPDK provides only as
 * inline functions and macros. */

#include "shim.h"

#include <rte_ip.h>
#include <rte_tcp.h>

int rnic_configure_port(uint16_t port, uint16_t queue_count, uint16_t mtu,
			struct rnic_offloads *offloads)
{
	const uint64_t tcp_flows = RTE_ETH_RSS_NONFRAG_IPV4_TCP | RTE_ETH_RSS_NONFRAG_IPV6_TCP;
	const uint64_t rx_checksums = RTE_ETH_RX_OFFLOAD_IPV4_CKSUM | RTE_ETH_RX_OFFLOAD_TCP_CKSUM;
	const uint64_t lro = RTE_ETH_RX_OFFLOAD_TCP_LRO | RTE_ETH_RX_OFFLOAD_SCATTER;
	struct rte_eth_conf conf = { .rxmode.mtu = mtu };
	struct rte_eth_dev_info info;
	int status = rte_eth_dev_info_get(port, &info);

	if (status < 0)
		return status;
	offloads->rx_checksum &= !!(info.rx_offload_capa & RTE_ETH_RX_OFFLOAD_TCP_CKSUM);
	offloads->tx_checksum &= !!(info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_CKSUM);
	offloads->rss &= queue_count > 1 && (info.flow_type_rss_offloads & tcp_flows) == tcp_flows;
	offloads->lro &= offloads->rx_checksum && (info.rx_offload_capa & lro) == lro;
	offloads->gather &= offloads->tx_checksum && info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_MULTI_SEGS;
	offloads->tso &= offloads->gather && info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_TCP_TSO;
	offloads->tx_ip_checksum &= offloads->tso && info.tx_offload_capa & RTE_ETH_TX_OFFLOAD_IPV4_CKSUM;
	conf.rxmode.offloads = (offloads->rx_checksum ? info.rx_offload_capa & rx_checksums : 0) |
			       (offloads->lro ? lro : 0);
	conf.txmode.offloads = (offloads->tx_checksum ? RTE_ETH_TX_OFFLOAD_TCP_CKSUM : 0) |
			       (offloads->gather ? RTE_ETH_TX_OFFLOAD_MULTI_SEGS : 0) |
			       (offloads->tso ? RTE_ETH_TX_OFFLOAD_TCP_TSO : 0) |
			       (offloads->tx_ip_checksum ? RTE_ETH_TX_OFFLOAD_IPV4_CKSUM : 0);
	if (offloads->rss) {
		conf.rxmode.mq_mode = RTE_ETH_MQ_RX_RSS;
		conf.rx_adv_conf.rss_conf.rss_hf = tcp_flows;
	}
	return rte_eth_dev_configure(port, queue_count, queue_count, &conf);
}

int rnic_set_up_tx_queue(uint16_t port, uint16_t queue, uint16_t ring_size, unsigned socket,
			 uint16_t free_threshold)
{
	const struct rte_eth_txconf conf = { .tx_free_thresh = free_threshold };

	if (free_threshold && rte_eth_tx_queue_setup(port, queue, ring_size, socket, &conf) == 0)
		return 0;
	return rte_eth_tx_queue_setup(port, queue, ring_size, socket, NULL);
}

static enum rnic_checksum get_checksum_status(const struct rte_mbuf *mbuf)
{
	uint64_t ip = mbuf->ol_flags & RTE_MBUF_F_RX_IP_CKSUM_MASK;
	uint64_t l4 = mbuf->ol_flags & RTE_MBUF_F_RX_L4_CKSUM_MASK;

	if (ip == RTE_MBUF_F_RX_IP_CKSUM_BAD || l4 == RTE_MBUF_F_RX_L4_CKSUM_BAD)
		return RNIC_CHECKSUM_BAD;
	/* CKSUM_NONE means that the checksum field is incomplete, but the data's integrity is
	 * verified. */
	return l4 == RTE_MBUF_F_RX_L4_CKSUM_UNKNOWN ? RNIC_CHECKSUM_UNKNOWN : RNIC_CHECKSUM_GOOD;
}

uint16_t rnic_rx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs,
		       struct rnic_frame *frames, uint16_t max_count)
{
	uint16_t count = rte_eth_rx_burst(port, queue, mbufs, max_count);

	for (uint16_t i = 0; i < count; i++) {
		const struct rte_mbuf *mbuf = mbufs[i];

		frames[i].data = mbuf->nb_segs == 1 ? rte_pktmbuf_mtod(mbuf, uint8_t *) : NULL;
		frames[i].len = mbuf->pkt_len;
		frames[i].checksum = get_checksum_status(mbuf);
	}
	return count;
}

uint16_t rnic_tx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count)
{
	return rte_eth_tx_burst(port, queue, mbufs, count);
}

struct rte_mbuf *rnic_mbuf_alloc(struct rte_mempool *pool, uint8_t **data)
{
	struct rte_mbuf *mbuf = rte_pktmbuf_alloc(pool);

	if (mbuf)
		*data = rte_pktmbuf_mtod(mbuf, uint8_t *);
	return mbuf;
}

struct rte_mbuf *rnic_mbuf_alloc_whole(struct rte_mempool *pool, uint8_t **data)
{
	struct rte_mbuf *mbuf = rte_pktmbuf_alloc(pool);

	if (mbuf)
		*data = mbuf->buf_addr;
	return mbuf;
}

void rnic_mbuf_linearize(const struct rte_mbuf *mbuf, uint8_t *output)
{
	for (size_t remaining = mbuf->pkt_len; mbuf; mbuf = mbuf->next) {
		size_t len = RTE_MIN(remaining, mbuf->data_len);

		output = mempcpy(output, rte_pktmbuf_mtod(mbuf, void *), len);
		remaining -= len;
	}
}

bool rnic_mbuf_attach_tail(struct rte_mbuf *head, struct rte_mempool *pool, struct rte_mbuf *buffer,
			   uint16_t offset, uint16_t len)
{
	for (struct rte_mbuf *last = head; len > 0; last = last->next) {
		struct rte_mbuf *segment = rte_pktmbuf_alloc(pool);

		if (!segment)
			return false;
		rte_pktmbuf_attach(segment, buffer);
		segment->data_off = offset;
		segment->data_len = RTE_MIN(len, RNIC_MAX_SEGMENT_LEN);
		offset += segment->data_len;
		len -= segment->data_len;
		last->next = segment;
		head->nb_segs++;
		head->pkt_len += segment->data_len;
	}
	return true;
}

void rnic_mbuf_set_len(struct rte_mbuf *mbuf, uint16_t len)
{
	mbuf->pkt_len = mbuf->data_len = len;
}

void rnic_mbuf_offload_tcp(struct rte_mbuf *mbuf, uint8_t l2_len, uint8_t l3_len, bool ipv6,
			   uint16_t segment_size, bool has_ip_checksum_offload)
{
	void *ip = rte_pktmbuf_mtod_offset(mbuf, void *, l2_len);
	struct rte_tcp_hdr *tcp = RTE_PTR_ADD(ip, l3_len);

	mbuf->l2_len = l2_len;
	mbuf->l3_len = l3_len;
	mbuf->l4_len = (tcp->data_off >> 4) * 4;
	mbuf->tso_segsz = segment_size;
	mbuf->ol_flags = RTE_MBUF_F_TX_TCP_CKSUM | (ipv6 ? RTE_MBUF_F_TX_IPV6 : RTE_MBUF_F_TX_IPV4);
	if (segment_size)
		mbuf->ol_flags |= RTE_MBUF_F_TX_TCP_SEG |
				  (has_ip_checksum_offload && !ipv6 ? RTE_MBUF_F_TX_IP_CKSUM : 0);
	/* The pseudo-header checksum, as Linux expects it. A driver that needs another form replaces
	 * it in rte_eth_tx_prepare. */
	tcp->cksum = ipv6 ? rte_ipv6_phdr_cksum(ip, 0) : rte_ipv4_phdr_cksum(ip, 0);
}

bool rnic_mbuf_prepare(uint16_t port, uint16_t queue, struct rte_mbuf *mbuf)
{
	void *ip = rte_pktmbuf_mtod_offset(mbuf, void *, mbuf->l2_len);
	struct rte_tcp_hdr *tcp = RTE_PTR_ADD(ip, mbuf->l3_len);

	if (likely(rte_eth_tx_prepare(port, queue, &mbuf, 1) == 1))
		return true;
	if (mbuf->nb_segs > 1 || mbuf->ol_flags & RTE_MBUF_F_TX_TCP_SEG)
		return false;
	/* ena, for example, reports checksum offload even if it has none for IPv6. */
	tcp->cksum = 0;
	tcp->cksum = mbuf->ol_flags & RTE_MBUF_F_TX_IPV6 ? rte_ipv6_udptcp_cksum(ip, tcp) :
							  rte_ipv4_udptcp_cksum(ip, tcp);
	mbuf->ol_flags = 0;
	return true;
}

void rnic_mbufs_free(struct rte_mbuf **mbufs, unsigned count)
{
	rte_pktmbuf_free_bulk(mbufs, count);
}
