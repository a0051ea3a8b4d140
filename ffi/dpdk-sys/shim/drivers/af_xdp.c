/* Interposers for the af_xdp driver. */

#include "shim.h"

#include <fcntl.h>
#include <linux/ethtool.h>
#include <linux/sockios.h>
#include <net/if.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/socket.h>
#include <unistd.h>

#include <xdp/xsk.h>

int rnic_af_xdp_xsk_socket__create(struct xsk_socket **xsk, const char *interface, __u32 queue,
				   struct xsk_umem *umem, struct xsk_ring_cons *rx,
				   struct xsk_ring_prod *tx, const struct xsk_socket_config *config)
{
	int status, attempts_left = 100;

	/* The kernel releases a queue asynchronously after its last socket is closed. */
	while ((status = xsk_socket__create(xsk, interface, queue, umem, rx, tx, config)) == -EBUSY &&
	       --attempts_left)
		usleep(10000);
	if (status == 0)
		fcntl(rnic_record_queue_fd(xsk_socket__fd(*xsk)), F_SETFD, FD_CLOEXEC);
	return status;
}

/* Neither xsk_socket__delete nor the driver closes the socket, which prevents binding its queue
 * again. Replace it with a placeholder, so that its number is not reused if the driver does
 * close it. */
void rnic_af_xdp_xsk_socket__delete(struct xsk_socket *xsk)
{
	int fd = xsk_socket__fd(xsk), placeholder_fd = eventfd(0, EFD_CLOEXEC);

	xsk_socket__delete(xsk);
	dup3(placeholder_fd, fd, O_CLOEXEC);
	close(placeholder_fd);
}

/* The driver counts only combined channels, and a veth has only separate RX and TX channels. */
int rnic_af_xdp_ioctl(int fd, unsigned long request, struct ifreq *interface)
{
	int status = ioctl(fd, request, interface);

	if (status == 0 && request == SIOCETHTOOL) {
		struct ethtool_channels *channels = (void *)interface->ifr_data;

		channels->max_combined += channels->max_rx;
		channels->combined_count += channels->rx_count;
	}
	return status;
}

unsigned rnic_af_xdp_get_queue_count(const char *name)
{
	struct ethtool_channels channels = { .cmd = ETHTOOL_GCHANNELS };
	struct ifreq interface = { .ifr_data = (void *)&channels };
	int fd = socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0);

	snprintf(interface.ifr_name, sizeof(interface.ifr_name), "%s", name);
	rnic_af_xdp_ioctl(fd, SIOCETHTOOL, &interface);
	close(fd);
	return RTE_MAX(channels.combined_count, 1u);
}

/* The driver's burst function would block for up to a second. */
int rnic_af_xdp_poll(struct pollfd *fds, nfds_t count, int timeout __rte_unused)
{
	return poll(fds, count, 0);
}
