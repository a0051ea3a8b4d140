/* Interposers for the memif driver's control channel.
 *
 * The driver normally runs that channel on EAL's interrupt thread, where it unmaps the rings
 * while other threads poll them, and it never unregisters its listener. Here its callbacks are
 * only recorded, and the port's thread runs them while the queues are paused.
 *
 * The driver does not expose the negotiated ring count or the ring addresses either, so they are
 * read from the control messages, in the layout of memif protocol 2.0. */

#include "shim.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <rte_interrupts.h>

enum { HELLO = 2, ADD_REGION = 4, ADD_RING = 5, MESSAGE_SIZE = 128, RING_TO_SERVER = 1 };

struct __rte_packed hello {
	uint16_t type;
	uint8_t name[32];
	uint16_t min_version, max_version, max_region, last_ring_to_client, last_ring_to_server;
};

struct __rte_packed add_region {
	uint16_t type, index;
};

struct __rte_packed add_ring {
	uint16_t type, flags, index, region;
	uint32_t offset;
	uint8_t log2_slots;
};

/* The header and first descriptors of a ring in shared memory. */
struct ring_layout {
	uint8_t header[128];
	struct {
		uint16_t flags, region;
		uint32_t length, offset, metadata;
	} slots[2];
};

struct callback {
	const struct rte_intr_handle *handle;
	int fd;
	rte_intr_callback_fn handler;
	void *argument;
	/* Set when the handler has requested its own unregistration. */
	rte_intr_unregister_callback_fn release;
};

struct ring {
	struct add_ring message;
	int interrupt_fd;
};

static __thread struct callback callbacks[RNIC_MEMIF_MAX_SOCKETS];
static __thread struct callback *running_callback;
static __thread uint16_t local_queue_count;
static __thread uint8_t *first_region;
static __thread size_t first_region_len;
static __thread bool has_other_regions;
/* Indexed by `is_rx`. */
static __thread struct ring rings[2][RNIC_MAX_QUEUES];
static __thread uint16_t ring_counts[2];

static struct callback *find_callback(const struct rte_intr_handle *handle)
{
	for (unsigned i = 0; i < RTE_DIM(callbacks); i++)
		if (callbacks[i].handle == handle)
			return &callbacks[i];
	return NULL;
}

int rnic_memif_rte_intr_callback_register(const struct rte_intr_handle *handle,
					  rte_intr_callback_fn handler, void *argument)
{
	struct callback *callback = find_callback(NULL);

	if (!callback)
		return -ENOSPC;
	*callback = (struct callback){ handle, rte_intr_fd_get(handle), handler, argument, NULL };
	return 0;
}

int rnic_memif_rte_intr_callback_unregister(const struct rte_intr_handle *handle,
					    rte_intr_callback_fn handler __rte_unused,
					    void *argument __rte_unused)
{
	struct callback *callback = find_callback(handle);

	if (!callback)
		return -ENOENT;
	if (callback == running_callback)
		return -EAGAIN;
	callback->handle = NULL;
	return 1;
}

int rnic_memif_rte_intr_callback_unregister_pending(const struct rte_intr_handle *handle,
						    rte_intr_callback_fn handler __rte_unused,
						    void *argument __rte_unused,
						    rte_intr_unregister_callback_fn release)
{
	struct callback *callback = find_callback(handle);

	if (!callback)
		return -ENOENT;
	callback->release = release;
	return 1;
}

unsigned rnic_memif_get_sockets(int sockets[RNIC_MEMIF_MAX_SOCKETS])
{
	unsigned count = 0;

	for (unsigned i = 0; i < RTE_DIM(callbacks); i++)
		if (callbacks[i].handle)
			sockets[count++] = callbacks[i].fd;
	return count;
}

void rnic_memif_handle_socket(int socket)
{
	for (struct callback *callback = callbacks; callback < callbacks + RTE_DIM(callbacks); callback++) {
		if (!callback->handle || callback->fd != socket)
			continue;
		running_callback = callback;
		callback->handler(callback->argument);
		running_callback = NULL;
		if (callback->release) {
			callback->release((struct rte_intr_handle *)callback->handle, callback->argument);
			callback->handle = NULL;
		}
		return;
	}
}

void rnic_memif_close_sockets(void)
{
	for (unsigned i = 0; i < RTE_DIM(callbacks); i++) {
		if (callbacks[i].handle)
			close(callbacks[i].fd);
		callbacks[i].handle = NULL;
	}
}

/* A peer gets access to this process's memory, so only the same user may connect: bind gives the
 * file the socket's mode. The socket is non-blocking so that a stopped peer cannot block the
 * thread. */
int rnic_memif_socket(int domain, int type, int protocol)
{
	int fd = socket(domain, type | SOCK_CLOEXEC | SOCK_NONBLOCK, protocol);

	if (fd >= 0 && fchmod(fd, S_IRUSR | S_IWUSR) < 0) {
		close(fd);
		return -1;
	}
	return fd;
}

int rnic_memif_accept(int listener, struct sockaddr *address, socklen_t *len)
{
	return accept4(listener, address, len, SOCK_CLOEXEC | SOCK_NONBLOCK);
}

static int get_passed_fd(struct msghdr *header)
{
	for (struct cmsghdr *cmsg = CMSG_FIRSTHDR(header); cmsg; cmsg = CMSG_NXTHDR(header, cmsg))
		if (cmsg->cmsg_level == SOL_SOCKET && cmsg->cmsg_type == SCM_RIGHTS)
			return *(int *)CMSG_DATA(cmsg);
	return -1;
}

/* Records an ADD_REGION or ADD_RING message. Clients send those, so `is_server` is true for a
 * received one. */
static void record_message(struct msghdr *header, bool is_server)
{
	const struct add_ring *ring = header->msg_iov->iov_base;
	const struct add_region *region = header->msg_iov->iov_base;
	bool is_rx = !!(ring->flags & RING_TO_SERVER) == is_server;

	if (region->type == ADD_REGION)
		has_other_regions = region->index > 0;
	if (ring->type == ADD_RING && ring->index == ring_counts[is_rx] &&
	    ring->index < RNIC_MAX_QUEUES)
		rings[is_rx][ring_counts[is_rx]++] =
			(struct ring){ *ring, get_passed_fd(header) };
}

void rnic_memif_set_queue_count(uint16_t queue_count)
{
	local_queue_count = queue_count;
}

ssize_t rnic_memif_sendmsg(int fd, struct msghdr *header, int flags)
{
	struct hello *hello = header->msg_iov->iov_base;
	ssize_t sent;

	/* The driver advertises 256 rings, then disconnects a client that adds more than are
	 * configured. */
	if (hello->type == HELLO)
		hello->last_ring_to_client = hello->last_ring_to_server = local_queue_count - 1;
	record_message(header, false);
	sent = sendmsg(fd, header, flags | MSG_NOSIGNAL);
	/* If sending HELLO fails, the driver frees a channel whose callback is still registered.
	 * Report success, so that it detects the closed socket on its next read. */
	return hello->type == HELLO ? MESSAGE_SIZE : sent;
}

ssize_t rnic_memif_recvmsg(int fd, struct msghdr *header, int flags)
{
	const struct add_region *start = header->msg_iov->iov_base;
	ssize_t received = recvmsg(fd, header, flags | MSG_CMSG_CLOEXEC);

	if (received != MESSAGE_SIZE)
		return received;
	/* A new link starts with HELLO for a client, and with region 0 for a server. In both
	 * cases the next mmap is of region 0. */
	if (start->type == HELLO || (start->type == ADD_REGION && start->index == 0)) {
		first_region = NULL;
		ring_counts[0] = ring_counts[1] = 0;
	}
	record_message(header, true);
	return received;
}

void *rnic_memif_mmap64(void *address, size_t len, int protection, int flags, int fd, off64_t offset)
{
	void *mapped = mmap64(address, len, protection, flags, fd, offset);

	if (!first_region) {
		first_region = mapped;
		first_region_len = len;
	}
	return mapped;
}

uint16_t rnic_memif_get_queue_count(void)
{
	return RTE_MIN(ring_counts[0], ring_counts[1]);
}

struct rnic_memif_ring rnic_memif_get_ring(uint16_t queue, bool is_rx)
{
	const struct ring *ring = &rings[is_rx][queue];
	struct ring_layout *start = (void *)(first_region + ring->message.offset);
	unsigned slot_count = 1u << (ring->message.log2_slots & 15);
	size_t len = sizeof(*start) + (RTE_MAX(slot_count, 2u) - 2) * sizeof(start->slots[0]);

	if (ring->message.region != 0 || ring->message.offset + len > first_region_len)
		return (struct rnic_memif_ring){ .interrupt_fd = -1 };
	return (struct rnic_memif_ring){
		.header = start->header,
		.only_region = has_other_regions ? NULL : first_region,
		.region_len = first_region_len,
		.first_buffer = (uintptr_t)first_region + start->slots[0].offset,
		.stride = start->slots[1].offset - start->slots[0].offset,
		.interrupt_fd = ring->interrupt_fd,
		.slot_count = slot_count,
		.to_server = ring->message.flags & RING_TO_SERVER,
	};
}
