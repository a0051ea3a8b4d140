/* Registers and deregisters one page of heap memory in a loop.
 *
 * usage: register SECONDS
 */
#include <infiniband/verbs.h>
#include <string.h>
#include <unistd.h>

#include "measure.h"

static struct ibv_pd *pd;
static void *page;
static size_t page_size;

static void register_and_deregister(void)
{
    int access = IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
    struct ibv_mr *mr = ibv_reg_mr(pd, page, page_size, access);
    CHECK(mr);
    CHECK(ibv_dereg_mr(mr) == 0);
}

int main(int argc, char **argv)
{
    CHECK(argc == 2);
    struct ibv_device **devices = ibv_get_device_list(NULL);
    CHECK(devices && devices[0]);
    struct ibv_context *context = ibv_open_device(devices[0]);
    CHECK(context);
    CHECK(pd = ibv_alloc_pd(context));
    page_size = sysconf(_SC_PAGESIZE);
    CHECK(page = aligned_alloc(page_size, page_size));
    memset(page, 1, page_size);
    measure_operation(register_and_deregister, atof(argv[1]));
}
