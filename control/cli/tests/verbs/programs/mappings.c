/* Mappings that change under an MR. A peer's access then fails, and never reaches a later mapping. */
#include "common.h"

#include <dlfcn.h>
#include <malloc.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>
#include <sys/wait.h>

enum { PAGE = 4096, LENGTH = 64, LARGE_BLOCK = 1 << 20, READ_WRITE = PROT_READ | PROT_WRITE };

static struct endpoint initiator, target;

static unsigned char *map_pages(void *address, size_t length, int flags) {
    void *pages = mmap(address, length, READ_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | flags, -1, 0);
    CHECK(pages != MAP_FAILED);
    return pages;
}

static struct ibv_mr *register_memory(void *address, size_t length) {
    create_resources(&initiator);
    create_resources(&target);
    struct ibv_mr *mr = ibv_reg_mr(target.pd, address, length, ALL_ACCESS);
    CHECK(mr);
    return mr;
}

/* Connects a new pair of QPs, because a failed access ends a connection. */
static void reconnect(void) {
    initiator.qp = target.qp = NULL;
    initiator.cq = target.cq = NULL;
    initiator.channel = NULL;
    connect_endpoints(&initiator, &target);
}

static void post_access(enum ibv_wr_opcode opcode, struct ibv_mr *mr, uintptr_t address, int length) {
    struct ibv_send_wr *wr = build_request(opcode, &initiator, &target, length);
    wr->wr.rdma.remote_addr = address;
    wr->wr.rdma.rkey = mr->rkey;
    if (opcode == IBV_WR_RDMA_WRITE) wr->send_flags = 0;
    post_send(&initiator, wr);
}

static enum ibv_wc_status wait_for_status(struct endpoint *endpoint) {
    struct ibv_wc wc;
    for (double deadline = get_seconds() + 30; ibv_poll_cq(endpoint->cq, 1, &wc) == 0; usleep(100)) CHECK(get_seconds() < deadline);
    return wc.status;
}

static bool try_read(struct ibv_mr *mr, uintptr_t address) {
    reconnect();
    post_access(IBV_WR_RDMA_READ, mr, address, LENGTH);
    return wait_for_status(&initiator) == IBV_WC_SUCCESS;
}

/* A Read of another MR follows the Write, and completes only after it. */
static bool try_write(struct ibv_mr *mr, uintptr_t address) {
    reconnect();
    fill_pattern(initiator.buffer, LENGTH, 1);
    post_access(IBV_WR_RDMA_WRITE, mr, address, LENGTH);
    post_access(IBV_WR_RDMA_READ, target.mr, (uintptr_t)target.buffer, 1);
    return wait_for_status(&initiator) == IBV_WC_SUCCESS;
}

static void expect_usable(struct ibv_mr *mr, unsigned char *address) {
    CHECK(try_write(mr, (uintptr_t)address));
    CHECK(has_pattern(address, LENGTH, 1));
    CHECK(try_read(mr, (uintptr_t)address));
}

/* `address` belongs to a later mapping, which no kind of access may reach through `mr`. */
static void expect_revoked(struct ibv_mr *mr, unsigned char *address) {
    fill_pattern(address, LENGTH, 2);
    CHECK(!try_write(mr, (uintptr_t)address));
    CHECK(!try_read(mr, (uintptr_t)address));
    CHECK(!has_pattern(initiator.buffer, LENGTH, 2));

    reconnect();
    struct ibv_sge sge = {(uintptr_t)address, LENGTH, mr->lkey};
    struct ibv_recv_wr *bad;
    OK(ibv_post_recv(target.qp, &(struct ibv_recv_wr){.sg_list = &sge, .num_sge = 1}, &bad));
    post_send(&initiator, build_request(IBV_WR_SEND, &initiator, &target, LENGTH));
    expect_completion(&target, IBV_WC_LOC_PROT_ERR);
    CHECK(has_pattern(address, LENGTH, 2));
}

/* Maps the page of `address` again, which must be free. */
static unsigned char *map_again(uintptr_t address) {
    return map_pages((void *)(address - address % PAGE), PAGE, MAP_FIXED_NOREPLACE) + address % PAGE;
}

CASE(munmap_revokes_only_its_pages) {
    unsigned char *pages = map_pages(NULL, 4 * PAGE, 0);
    struct ibv_mr *mr = register_memory(pages, 4 * PAGE), *overlapping = register_memory(pages + PAGE, LENGTH);
    FAILS(munmap(pages + 1, PAGE) == -1, EINVAL);
    OK(munmap(pages + PAGE, PAGE));
    OK(syscall(SYS_munmap, pages + 3 * PAGE, PAGE));
    expect_revoked(mr, map_again((uintptr_t)pages + 3 * PAGE));
    CHECK(!try_write(mr, (uintptr_t)pages + PAGE));
    expect_revoked(overlapping, map_again((uintptr_t)pages + PAGE));
    CHECK(!try_write(mr, (uintptr_t)pages + PAGE - 1));
    expect_usable(mr, pages);
    expect_usable(mr, pages + 2 * PAGE);
    expect_usable(register_memory(pages + PAGE, PAGE), pages + PAGE);
    OK(ibv_dereg_mr(mr));
}

CASE(fixed_mmap_revokes_replaced_pages) {
    unsigned char *pages = map_pages(NULL, PAGE, 0);
    struct ibv_mr *mr = register_memory(pages, PAGE);
    expect_revoked(mr, map_pages(pages, PAGE, MAP_FIXED));
    FAILS(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_ACCESS, NULL, NULL, 0, ALL_ACCESS) == IBV_REREG_MR_ERR_CMD, EFAULT);
    expect_revoked(mr, pages);
    OK(ibv_rereg_mr(mr, IBV_REREG_MR_CHANGE_TRANSLATION, NULL, pages, PAGE, 0));
    expect_usable(mr, pages);
}

CASE(mremap_revokes_moved_or_truncated_pages) {
    unsigned char *pages = map_pages(NULL, 4 * PAGE, 0);
    struct ibv_mr *mr = register_memory(pages, 3 * PAGE);
    CHECK(mremap(pages, 3 * PAGE, 2 * PAGE, 0) == pages);
    CHECK(mremap(pages, 2 * PAGE, 3 * PAGE, MREMAP_MAYMOVE) == pages);
    expect_usable(mr, pages);
    expect_revoked(mr, pages + 2 * PAGE);
    unsigned char *moved = mremap(pages, 3 * PAGE, 8 * PAGE, MREMAP_MAYMOVE);
    CHECK(moved != MAP_FAILED && moved != pages);
    expect_revoked(mr, map_again((uintptr_t)pages));

    mr = register_memory(pages, PAGE);
    CHECK(mremap(moved, PAGE, PAGE, MREMAP_MAYMOVE | MREMAP_FIXED, pages) == pages);
    expect_revoked(mr, pages);
}

CASE(mprotect_restricts_access_until_reverted) {
    unsigned char *pages = map_pages(NULL, 2 * PAGE, 0);
    struct ibv_mr *mr = register_memory(pages, 2 * PAGE);
    OK(mprotect(pages, PAGE, PROT_NONE));
    CHECK(!try_read(mr, (uintptr_t)pages));
    expect_usable(mr, pages + PAGE);
    OK(mprotect(pages, PAGE, PROT_READ));
    CHECK(try_read(mr, (uintptr_t)pages));
    CHECK(!try_write(mr, (uintptr_t)pages));
    EQUAL(pages[0], 0);
    OK(mprotect(pages, PAGE, READ_WRITE));
    expect_usable(mr, pages);
    FAILS(mprotect(pages, PAGE, PROT_GROWSUP | PROT_GROWSDOWN) == -1, EINVAL);
    expect_usable(mr, pages);
}

CASE(madvise_revokes_private_pages_only) {
    unsigned char *private = map_pages(NULL, PAGE, 0);
    unsigned char *shared = mmap(NULL, PAGE, READ_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    struct ibv_mr *private_mr = register_memory(private, PAGE), *shared_mr = register_memory(shared, PAGE);
    OK(madvise(private, PAGE, MADV_DONTNEED));
    OK(madvise(shared, PAGE, MADV_DONTNEED));
    expect_revoked(private_mr, private);
    expect_usable(shared_mr, shared);
}

CASE(shmdt_revokes_segment) {
    int id = shmget(IPC_PRIVATE, 2 * PAGE, 0600);
    unsigned char *segment = shmat(id, NULL, 0);
    OK(shmctl(id, IPC_RMID, NULL));
    struct ibv_mr *mr = register_memory(segment + PAGE, PAGE);
    OK(shmdt(segment));
    expect_revoked(mr, map_again((uintptr_t)segment + PAGE));
}

CASE(free_and_realloc_revoke_mapped_block) {
    mallopt(M_MMAP_THRESHOLD, LARGE_BLOCK / 2);
    for (int is_realloc = 0; is_realloc < 2; is_realloc++) {
        unsigned char *block = malloc(64 * LARGE_BLOCK);
        volatile uintptr_t address = (uintptr_t)block + LARGE_BLOCK;
        struct ibv_mr *mr = register_memory((void *)address, PAGE);
        if (is_realloc) CHECK(realloc(block, LARGE_BLOCK / 2));
        else free(block);
        expect_revoked(mr, map_again(address));
    }
}

/* A registration cache keeps using the MR of a freed block whose pages are still mapped. */
CASE(free_keeps_heap_pages_until_trimmed) {
    reconnect();
    mallopt(M_MMAP_THRESHOLD, 32 * LARGE_BLOCK);
    mallopt(M_TRIM_THRESHOLD, 64 * LARGE_BLOCK);
    unsigned char *volatile anchor = malloc(8 * LARGE_BLOCK), *block = malloc(16 * LARGE_BLOCK);
    volatile uintptr_t address = (uintptr_t)block + 15 * LARGE_BLOCK;
    /* Later allocations come from here, and so do not lie above the block. */
    free(anchor);
    struct ibv_mr *mr = register_memory((void *)address, PAGE);
    free(block);
    expect_usable(mr, (void *)address);
    malloc_trim(0);
    CHECK((uintptr_t)sbrk(0) < address);
    expect_revoked(mr, map_again(address));
}

CASE(dlclose_revokes_library_data) {
    OK(system("echo 'char data[1 << 16];' | cc -shared -x c -o library.so -"));
    void *library = dlopen("./library.so", RTLD_NOW);
    CHECK(library);
    uintptr_t address = (uintptr_t)dlsym(library, "data") + 2 * PAGE;
    struct ibv_mr *mr = register_memory((void *)address, LENGTH);
    OK(dlclose(library));
    expect_revoked(mr, map_again(address));
}

CASE(munmap_in_child_leaves_parent_mr_valid) {
    unsigned char *pages = map_pages(NULL, PAGE, 0);
    struct ibv_mr *mr = register_memory(pages, PAGE);
    int status;
    if (fork() == 0) _exit(munmap(pages, PAGE));
    if (_Fork() == 0) _exit(munmap(pages, PAGE));
    for (int child = 0; child < 2; child++) CHECK(wait(&status) > 0 && status == 0);
    expect_usable(mr, pages);
}

/* The target replaces a mapping while Writes stream into it. */
CASE(replaced_mapping_stays_clean_under_traffic) {
    unsigned char *pages = map_pages(NULL, BUFFER_SIZE, 0);
    for (int round = 0; round < 20; round++) {
        struct ibv_mr *mr = register_memory(pages, BUFFER_SIZE);
        reconnect();
        memset(initiator.buffer, 0xff, BUFFER_SIZE);
        for (int index = 0; index < 16; index++) post_access(IBV_WR_RDMA_WRITE, mr, (uintptr_t)pages, BUFFER_SIZE);
        post_access(IBV_WR_RDMA_READ, target.mr, (uintptr_t)target.buffer, 1);
        for (double deadline = get_seconds() + 30; !*(volatile unsigned char *)(pages + round * PAGE);) CHECK(get_seconds() < deadline);
        map_pages(pages, BUFFER_SIZE, MAP_FIXED);
        wait_for_status(&initiator);
        OK(ibv_dereg_mr(mr));
        CHECK(!memchr(pages, 0xff, BUFFER_SIZE));
    }
}

/* For a build with a sanitizer, whose allocator unmaps a large block when it leaves the quarantine. */
CASE(free_revokes_sanitizer_block) {
    unsigned char *block = malloc(LARGE_BLOCK);
    struct ibv_mr *mr = register_memory(block, LARGE_BLOCK);
    expect_usable(mr, block);
    free(block);
    CHECK(!try_write(mr, (uintptr_t)mr->addr));
}

static atomic_int ucx_event_count;

static void count_ucx_event(int type, void *event, void *argument) { ucx_event_count++; }

/* UCX patches the entries of libc's functions. Both its hooks and ours must see a `free`. */
static void check_free_with_ucx(void) {
    enum { UCM_EVENT_VM_UNMAPPED = 1 << 17 };
    void *library = dlopen("libucs.so.0", RTLD_NOW | RTLD_GLOBAL);
    CHECK(library);
    int (*set_event_handler)(int, int, void *, void *) = dlsym(library, "ucm_set_event_handler");
    OK((signed char)set_event_handler(UCM_EVENT_VM_UNMAPPED, 1000, count_ucx_event, NULL));
    unsigned char *block = malloc(64 * LARGE_BLOCK);
    volatile uintptr_t address = (uintptr_t)block + LARGE_BLOCK;
    struct ibv_mr *mr = register_memory((void *)address, PAGE);
    ucx_event_count = 0;
    free(block);
    CHECK(ucx_event_count > 0);
    expect_revoked(mr, map_again(address));
    munmap_revokes_only_its_pages();
}

CASE(hooks_work_when_ucx_patches_first) { check_free_with_ucx(); }

CASE(hooks_work_when_ucx_patches_last) {
    create_resources(&target);
    check_free_with_ucx();
}
