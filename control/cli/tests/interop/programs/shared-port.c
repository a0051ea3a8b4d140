// Uses port 6379 for each protocol: its first mention binds, and its last one listens.
//
// usage: shared-port (tcp|rdma)...

#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <string.h>

int main(int argc, char **argv) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(6379)};
    struct rdma_cm_id *id = NULL;
    int fd = -1, is_enabled = 1;
    for (int index = 1; index < argc; index++) {
        bool is_last = true;
        for (int later = index + 1; later < argc; later++) is_last &= strcmp(argv[index], argv[later]) != 0;
        if (!strcmp(argv[index], "tcp")) {
            if (fd < 0) {
                fd = socket(AF_INET, SOCK_STREAM, 0);
                setsockopt(fd, SOL_SOCKET, SO_REUSEADDR, &is_enabled, sizeof is_enabled);
                if (bind(fd, (void *)&address, sizeof address)) err(1, "bind");
            }
            if (is_last && listen(fd, 1)) err(1, "listen");
        } else {
            if (!id && (rdma_create_id(NULL, &id, NULL, RDMA_PS_TCP) || rdma_bind_addr(id, (void *)&address)))
                err(1, "rdma_bind_addr");
            if (is_last && rdma_listen(id, 1)) err(1, "rdma_listen");
        }
    }
}
