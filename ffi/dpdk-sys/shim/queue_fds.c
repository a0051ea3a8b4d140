/* Records the file descriptor of each af_packet, af_xdp or tap queue, which ethdev does not expose. */

#include "shim.h"

/* Drivers open the queues' descriptors in queue order, after any that they use for other
 * purposes. */
static __thread int queue_fds[RNIC_MAX_QUEUES];
static __thread unsigned queue_fd_count;

int rnic_record_queue_fd(int fd)
{
	if (fd >= 0)
		queue_fds[queue_fd_count++ % RNIC_MAX_QUEUES] = fd;
	return fd;
}

int rnic_get_queue_fd(unsigned queue, unsigned queue_count)
{
	return queue_fd_count < queue_count ? -1 : queue_fds[(queue_fd_count - queue_count + queue) % RNIC_MAX_QUEUES];
}
