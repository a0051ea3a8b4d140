/* Functions for what Rust cannot call directly: DPDK's inline functions and macros, and the
 * state that the interposers (see build.rs) record. */
#pragma once

#include <stdbool.h>
#include <sys/uio.h>

#include <rte_config.h>
#include <rte_dev.h>
#include <rte_eal.h>
#include <rte_errno.h>
#include <rte_ethdev.h>

/* ethdev.c */

enum rnic_checksum { RNIC_CHECKSUM_UNKNOWN, RNIC_CHECKSUM_GOOD, RNIC_CHECKSUM_BAD };

struct rnic_frame {
	/* NULL if the frame spans more than one mbuf: see `rnic_mbuf_linearize`. */
	uint8_t *data;
	uint32_t len;
	enum rnic_checksum checksum;
};

struct rnic_offloads {
	bool rx_checksum;
	bool tx_checksum;
	bool rss;
	/* The members below depend on the checksum offload of their direction. */
	bool lro;
	/* Transmission of chained mbufs. */
	bool gather;
	/* Depends on `gather`. */
	bool tso;
	/* The IPv4 header checksums of TSO segments. Depends on `tso`. */
	bool tx_ip_checksum;
};

/* The maximum length of one mbuf in a chain. ixgbe's descriptors hold 15.5 KiB, and other NICs' more. */
enum { RNIC_MAX_SEGMENT_LEN = 15 << 10 };

/* Configures `port` with the requested `offloads` that it supports, and clears the others. */
int rnic_configure_port(uint16_t port, uint16_t queue_count, uint16_t mtu,
			struct rnic_offloads *offloads);
/* Sets up a TX queue with `free_threshold` as its tx_free_thresh, or with the driver's default if
 * that is zero or is rejected. */
int rnic_set_up_tx_queue(uint16_t port, uint16_t queue, uint16_t ring_size, unsigned socket,
			 uint16_t free_threshold);
/* Receives up to `max_count` mbufs, and describes each in `frames`. */
uint16_t rnic_rx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs,
		       struct rnic_frame *frames, uint16_t max_count);
uint16_t rnic_tx_burst(uint16_t port, uint16_t queue, struct rte_mbuf **mbufs, uint16_t count);
/* Returns an empty mbuf and stores its data address in `data`, or returns NULL. */
struct rte_mbuf *rnic_mbuf_alloc(struct rte_mempool *pool, uint8_t **data);
/* Like `rnic_mbuf_alloc`, with no headroom. */
struct rte_mbuf *rnic_mbuf_alloc_whole(struct rte_mempool *pool, uint8_t **data);
/* Copies all bytes of the chain `mbuf` to `output`. */
void rnic_mbuf_linearize(const struct rte_mbuf *mbuf, uint8_t *output);
/* Chains `len` bytes at `offset` in `buffer` to `head`, in indirect mbufs from `pool`. Returns false
 * if the pool runs out. */
bool rnic_mbuf_attach_tail(struct rte_mbuf *head, struct rte_mempool *pool, struct rte_mbuf *buffer,
			   uint16_t offset, uint16_t len);
void rnic_mbuf_set_len(struct rte_mbuf *mbuf, uint16_t len);
/* Requests TCP checksum offload, and segmentation if `segment_size` is nonzero. The L2, L3 and
 * TCP headers must be within the first mbuf. */
void rnic_mbuf_offload_tcp(struct rte_mbuf *mbuf, uint8_t l2_len, uint8_t l3_len, bool ipv6,
			   uint16_t segment_size, bool has_ip_checksum_offload);
/* Calls rte_eth_tx_prepare after `rnic_mbuf_offload_tcp`. If the driver rejects a checksum offload
 * on a single mbuf, computes the checksum instead. Returns whether `mbuf` can be transmitted. */
bool rnic_mbuf_prepare(uint16_t port, uint16_t queue, struct rte_mbuf *mbuf);
void rnic_mbufs_free(struct rte_mbuf **mbufs, unsigned count);

/* pool.c */

/* Creates a LIFO pool that is thread-safe only if `shared`. Without `dma`, the objects are contiguous
 * from a page boundary. Returns NULL on failure. */
struct rte_mempool *rnic_pool_create(const char *name, unsigned count, uint16_t data_room,
				     int socket, bool dma, bool shared);
/* Returns the number of free mbufs. Safe to call from any thread. */
unsigned rnic_pool_get_free_count(const struct rte_mempool *pool);

/* libc.c */

/* Redirects the logs of DPDK, libxdp and libbpf to `write`. */
void rnic_set_log_callback(void (*write)(const uint8_t *text, size_t len));

/* queue_fds.c */

/* Records `fd`, unless it is negative, as the next queue's descriptor. Returns `fd`. */
int rnic_record_queue_fd(int fd);
/* Returns the descriptor of `queue` of the af_packet, af_xdp or tap port that the calling thread
 * set up, or -1. */
int rnic_get_queue_fd(unsigned queue, unsigned queue_count);

/* drivers/af_xdp.c */

/* Returns the number of RX queues of the kernel interface `name`. */
unsigned rnic_af_xdp_get_queue_count(const char *name);

/* drivers/af_packet.c */

/* Sends and frees mbufs until `socket` would block, and returns their number. That includes
 * frames that the kernel rejected, which are also added to `error_count`. `tail` replaces the
 * last bytes of the last frame. */
uint16_t rnic_af_packet_send(int socket, struct rte_mbuf **mbufs, uint16_t count,
			     struct iovec tail, uint16_t *error_count);
/* Returns the frames dropped on a full RX ring since the previous call. */
unsigned rnic_af_packet_take_drop_count(int socket);

/* drivers/vhost.c */

/* Returns whether the peer of `port` has negotiated the reception of TSO packets. */
bool rnic_vhost_accepts_tso(uint16_t port, bool ipv6);

/* drivers/memif.c. These functions refer to the memif port that the calling thread probed. */

enum { RNIC_MEMIF_MAX_SOCKETS = 16, RNIC_MAX_QUEUES = 64 };

struct rnic_memif_ring {
	/* NULL if the ring is not in region 0. */
	uint8_t *header;
	/* Region 0, or NULL if the link has other regions too. */
	uint8_t *only_region;
	size_t region_len;
	/* The address of slot 0's buffer and the distance to slot 1's. */
	uintptr_t first_buffer;
	uint32_t stride;
	/* The eventfd that the producer signals, unless the header's flags mask it. */
	int interrupt_fd;
	uint16_t slot_count;
	bool to_server;
};

/* Sets the number of rings in each direction that a server advertises in its HELLO. */
void rnic_memif_set_queue_count(uint16_t queue_count);
/* Stores the sockets that have a registered callback in `sockets`, and returns their number. */
unsigned rnic_memif_get_sockets(int sockets[RNIC_MEMIF_MAX_SOCKETS]);
/* Runs the driver's callback for a readable `socket`. The callback may unmap the rings. */
void rnic_memif_handle_socket(int socket);
/* Closes the sockets that the driver left open. */
void rnic_memif_close_sockets(void);
/* Returns the number of queues that both ends have. Valid while the link is up. */
uint16_t rnic_memif_get_queue_count(void);
/* Returns the RX or TX ring of `queue`, which must be less than that number. */
struct rnic_memif_ring rnic_memif_get_ring(uint16_t queue, bool is_rx);
