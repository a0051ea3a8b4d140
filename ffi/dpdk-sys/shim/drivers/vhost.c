/* What the vhost driver does not report through ethdev. */

#include "shim.h"

#include <linux/virtio_net.h>

#include <rte_eth_vhost.h>
#include <rte_vhost.h>

bool rnic_vhost_accepts_tso(uint16_t port, bool ipv6)
{
	int device = rte_eth_vhost_get_vid_from_port_id(port);
	uint64_t features;

	return device >= 0 && rte_vhost_get_negotiated_features(device, &features) == 0 &&
	       features >> (ipv6 ? VIRTIO_NET_F_GUEST_TSO6 : VIRTIO_NET_F_GUEST_TSO4) & 1;
}
