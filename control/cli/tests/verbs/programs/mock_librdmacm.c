/* A librdmacm of a future release, with two calls that rnic does not know. */
#include <stdlib.h>

int rdma_getaddrinfo(void) { abort(); }
void rdma_freeaddrinfo(void) { abort(); }

/* Follows a private pointer of the id, which is null in rnic's ids. */
int rdma_future_call(int **id) { return *id[0] + 1; }

const char *rdma_future_str(void) { return "future"; }
