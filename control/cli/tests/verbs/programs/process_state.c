/* The library's effect on the process: threads, affinity, signals, CPU time, fork and dlopen. */
#include "common.h"

#include <dirent.h>
#include <dlfcn.h>
#include <sched.h>
#include <signal.h>
#include <sys/wait.h>
#include <time.h>

static struct endpoint a, b;

static int count_entries(const char *path) {
    DIR *directory = opendir(path);
    int count = 0;
    for (struct dirent *entry; (entry = readdir(directory));) count += entry->d_name[0] != '.';
    closedir(directory);
    return count;
}

struct process_state {
    cpu_set_t cpus;
    bool blocked[32];
    void (*handlers[32])(int);
};

static void get_process_state(struct process_state *state) {
    sigset_t mask;
    memset(state, 0, sizeof *state);
    OK(sched_getaffinity(0, sizeof state->cpus, &state->cpus));
    OK(pthread_sigmask(SIG_BLOCK, NULL, &mask));
    for (int signal = 1; signal < 32; signal++) {
        struct sigaction action;
        OK(sigaction(signal, NULL, &action));
        state->blocked[signal] = sigismember(&mask, signal);
        state->handlers[signal] = action.sa_handler;
    }
}

CASE(threads_start_lazily_and_affinity_and_signals_are_unchanged) {
    struct process_state before, after;
    EQUAL(count_entries("/proc/self/task"), 1);
    get_process_state(&before);
    connect_endpoints(&a, &b);
    check_send_receive(&a, &b);
    get_process_state(&after);
    OK(memcmp(&before, &after, sizeof before));

    /* This signal would terminate the process if another thread received it. */
    sigset_t one;
    sigemptyset(&one);
    sigaddset(&one, SIGUSR1);
    OK(pthread_sigmask(SIG_BLOCK, &one, NULL));
    OK(kill(getpid(), SIGUSR1));
    usleep(50000);
    EQUAL(sigwaitinfo(&one, NULL), SIGUSR1);
}

CASE(write_is_placed_while_program_polls_memory) {
    connect_endpoints(&a, &b);
    for (int round = 1; round <= 20; round++) {
        fill_pattern(a.buffer, BUFFER_SIZE, round);
        post_send(&a, build_request(IBV_WR_RDMA_WRITE, &a, &b, BUFFER_SIZE));
        while (__atomic_load_n(&b.buffer[BUFFER_SIZE - 1], __ATOMIC_ACQUIRE) != a.buffer[BUFFER_SIZE - 1]) {}
        CHECK(has_pattern(b.buffer, BUFFER_SIZE, round));
        expect_completion(&a, IBV_WC_SUCCESS);
    }
}

CASE(blocked_program_uses_little_cpu) {
    connect_endpoints(&a, &b);
    check_send_receive(&a, &b);
    OK(ibv_req_notify_cq(b.cq, 0));
    sleep(1);
    clock_t before = clock();
    CHECK(!wait_readable(b.comp_channel->fd, 2000));
    CHECK(clock() - before < CLOCKS_PER_SEC / 5);
}

CASE(fork_and_system_preserve_connections) {
    int status;
    connect_endpoints(&a, &b);
    check_send_receive(&a, &b);
    OK(system("true"));
    check_send_receive(&a, &b);
    if (fork() == 0) {
        memset(b.buffer, 0, BUFFER_SIZE);
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    check_send_receive(&a, &b);

    /* Cleanup in a child must not affect its parent's objects. */
    if (fork() == 0) {
        struct ibv_send_wr *bad;
        struct ibv_wc done;
        EQUAL(ibv_post_send(a.qp, build_request(IBV_WR_SEND, &a, &b, 8), &bad), ENODEV);
        CHECK(ibv_poll_cq(a.cq, 1, &done) < 0);
        rdma_disconnect(a.id);
        rdma_destroy_ep(a.id);
        ibv_dereg_mr(a.mr);
        exit(0);
    }
    CHECK(wait(&status) > 0 && status == 0);
    check_send_receive(&a, &b);
    check_send_receive(&b, &a);
}

CASE(dlopen_of_rdma_core_returns_rnic_library) {
    void *verbs = dlopen("libibverbs.so.1", RTLD_NOW), *manager = dlopen("librdmacm.so.1", RTLD_NOW);
    struct ibv_device **(*unversioned)(int *) = dlsym(verbs, "ibv_get_device_list");
    struct ibv_device **(*versioned)(int *) = dlvsym(verbs, "ibv_get_device_list", "IBVERBS_1.1");
    OK(strcmp(unversioned(NULL)[0]->name, "rnic0"));
    CHECK(unversioned == versioned && dlsym(verbs, "ibv_wc_status_str"));
    CHECK(dlsym(manager, "rdma_create_id") == rdma_create_id && dlsym(manager, "rsocket"));
}

/* The test runs this under strace, and counts the lines between the two getppid calls. */
CASE(ten_thousand_exchanges_between_markers) {
    connect_endpoints(&a, &b);
    for (int i = 0; i < 1000; i++) check_send_receive(&a, &b);
    getppid();
    for (int i = 0; i < 10000; i++) check_send_receive(&a, &b);
    getppid();
}
