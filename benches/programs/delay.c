/* A path with a constant delay between two new TUN interfaces, for kernels without netem.
 * usage: delay NAME NAME MICROSECONDS [BITS_PER_SECOND QUEUE_BYTES]
 * Prints "ready" once the interfaces exist.
 *
 * It accepts TSO packets, so that it needs little of the CPU that the TCP under test runs on. With
 * a rate, it is a bottleneck with a tail-drop queue instead, between TAP interfaces without offloads. */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/if_tun.h>
#include <net/if.h>
#include <poll.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <unistd.h>

#include "measure.h"

/* A virtio_net_hdr and the largest IP packet. */
enum { MAX_PACKET_LEN = 66 << 10 };

struct packet {
    struct packet *next;
    double due_time;
    ssize_t len;
    char bytes[];
};

struct queue {
    struct packet *first, **end;
    /* The time at which the bottleneck has serialized all packets. */
    double busy_until;
};

/* The bottleneck's rate in bytes per second, or 0 if there is none, and the length of its queue. */
static double byte_rate, queue_bytes;

static int open_tun(const char *name)
{
    struct ifreq request = {.ifr_flags = IFF_NO_PI | (byte_rate ? IFF_TAP : IFF_TUN | IFF_VNET_HDR)};
    int fd = open("/dev/net/tun", O_RDWR | O_NONBLOCK);

    snprintf(request.ifr_name, sizeof(request.ifr_name), "%s", name);
    CHECK(fd >= 0 && ioctl(fd, TUNSETIFF, &request) == 0);
    CHECK(byte_rate || ioctl(fd, TUNSETOFFLOAD, TUN_F_CSUM | TUN_F_TSO4) == 0);
    return fd;
}

static void enqueue_packets(struct queue *queue, int fd, double delay)
{
    static char buffer[MAX_PACKET_LEN];
    ssize_t len;

    while ((len = read(fd, buffer, sizeof(buffer))) > 0) {
        double now = get_seconds(), backlog = queue->busy_until > now ? queue->busy_until - now : 0;

        if (byte_rate && backlog * byte_rate > queue_bytes)
            continue;
        queue->busy_until = now + backlog + (byte_rate ? len / byte_rate : 0);

        struct packet *packet = malloc(sizeof(*packet) + len);

        CHECK(packet);
        *packet = (struct packet){.due_time = queue->busy_until + delay, .len = len};
        memcpy(packet->bytes, buffer, len);
        *queue->end = packet;
        queue->end = &packet->next;
    }
}

/* Returns the seconds until the next packet is due, or 1 if there is none. */
static double send_due_packets(struct queue *queue, int fd)
{
    for (struct packet *packet; (packet = queue->first); free(packet)) {
        double wait_time = packet->due_time - get_seconds();

        if (wait_time > 0)
            return wait_time;
        /* EIO means that the interface is not up yet. */
        CHECK(write(fd, packet->bytes, packet->len) == packet->len || errno == EIO);
        queue->first = packet->next;
    }
    queue->end = &queue->first;
    return 1;
}

int main(int argc, char **argv)
{
    CHECK(argc == 4 || argc == 6);
    if (argc == 6)
        byte_rate = atof(argv[4]) / 8, queue_bytes = atof(argv[5]);
    CHECK(prctl(PR_SET_TIMERSLACK, 1) == 0);
    struct pollfd fds[2] = {{open_tun(argv[1]), POLLIN}, {open_tun(argv[2]), POLLIN}};
    struct queue queues[2] = {{.end = &queues[0].first}, {.end = &queues[1].first}};
    double delay = atof(argv[3]) * 1e-6;

    puts("ready");
    fflush(stdout);
    for (;;) {
        double timeout = 0.5;

        for (int side = 0; side < 2; side++) {
            enqueue_packets(&queues[side], fds[side].fd, delay);
            double wait_time = send_due_packets(&queues[side], fds[!side].fd);
            timeout = wait_time < timeout ? wait_time : timeout;
        }
        CHECK(ppoll(fds, 2, &(struct timespec){.tv_nsec = timeout * 1e9}, NULL) >= 0);
    }
}
