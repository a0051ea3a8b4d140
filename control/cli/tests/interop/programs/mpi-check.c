// Point-to-point, collective and one-sided calls, from a few bytes to 2 MiB, with every value checked.

#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_COUNT (1 << 18)

static int rank, rank_count;
static long *send_buffer, *receive_buffer;

static long make_value(int from, int to, long index) { return (index * 64 + from) * 64 + to + 1; }

static void assert_element(const char *call, long index, long expected) {
    if (receive_buffer[index] == expected) return;
    fprintf(stderr, "rank %d, %s: [%ld] is %ld, expected %ld\n", rank, call, index, receive_buffer[index], expected);
    MPI_Abort(MPI_COMM_WORLD, 1);
}

static void check_sendrecv(int count) {
    int next = (rank + 1) % rank_count, previous = (rank + rank_count - 1) % rank_count;
    for (int i = 0; i < count; i++) send_buffer[i] = make_value(rank, next, i), receive_buffer[i] = 0;
    MPI_Sendrecv(send_buffer, count, MPI_LONG, next, 0, receive_buffer, count, MPI_LONG, previous, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < count; i++) assert_element("sendrecv", i, make_value(previous, rank, i));
}

static void check_bcast(int count) {
    for (int root = 0; root < rank_count; root++) {
        for (int i = 0; i < count; i++) receive_buffer[i] = rank == root ? make_value(root, 0, i) : 0;
        MPI_Bcast(receive_buffer, count, MPI_LONG, root, MPI_COMM_WORLD);
        for (int i = 0; i < count; i++) assert_element("bcast", i, make_value(root, 0, i));
    }
}

static void check_allreduce(int count) {
    for (int i = 0; i < count; i++) send_buffer[i] = make_value(rank, 0, i), receive_buffer[i] = 0;
    MPI_Allreduce(send_buffer, receive_buffer, count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
    for (int i = 0; i < count; i++) {
        long sum = 0;
        for (int from = 0; from < rank_count; from++) sum += make_value(from, 0, i);
        assert_element("allreduce", i, sum);
    }
}

static void check_alltoall(int count) {
    for (int i = 0; i < count * rank_count; i++) send_buffer[i] = make_value(rank, i / count, i % count), receive_buffer[i] = 0;
    MPI_Alltoall(send_buffer, count, MPI_LONG, receive_buffer, count, MPI_LONG, MPI_COMM_WORLD);
    for (int i = 0; i < count * rank_count; i++) assert_element("alltoall", i, make_value(i / count, rank, i % count));
}

// Each rank writes its successor's window, and reads it back. All add to a counter in the window of rank 0.
static void check_one_sided(void) {
    int next = (rank + 1) % rank_count, previous = (rank + rank_count - 1) % rank_count;
    long *base, addend = rank + 1, old_value;
    MPI_Win window;
    MPI_Win_allocate((MAX_COUNT + 1) * sizeof *base, sizeof *base, MPI_INFO_NULL, MPI_COMM_WORLD, &base, &window);
    base[MAX_COUNT] = 0;
    for (int count = 1; count <= MAX_COUNT; count *= 64) {
        for (int i = 0; i < count; i++) send_buffer[i] = make_value(rank, next, i + count);
        MPI_Win_fence(0, window);
        MPI_Put(send_buffer, count, MPI_LONG, next, 0, count, MPI_LONG, window);
        MPI_Win_fence(0, window);
        memcpy(receive_buffer, base, count * sizeof *base);
        for (int i = 0; i < count; i++) assert_element("put", i, make_value(previous, rank, i + count));
        MPI_Get(receive_buffer, count, MPI_LONG, next, 0, count, MPI_LONG, window);
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window);
        for (int i = 0; i < count; i++) assert_element("get", i, make_value(rank, next, i + count));
    }
    MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, window);
    MPI_Fetch_and_op(&addend, &old_value, MPI_LONG, 0, MAX_COUNT, MPI_SUM, window);
    MPI_Win_flush(0, window);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Get(receive_buffer, 1, MPI_LONG, 0, MAX_COUNT, 1, MPI_LONG, window);
    MPI_Win_unlock(0, window);
    assert_element("fetch_and_op", 0, rank_count * (rank_count + 1) / 2);
    MPI_Win_free(&window);
}

// The ranks of one machine can still share memory explicitly.
static void check_shared_window(void) {
    MPI_Comm machine;
    MPI_Win window;
    MPI_Aint size;
    long *base;
    int unit, local_rank;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine);
    MPI_Comm_rank(machine, &local_rank);
    MPI_Win_allocate_shared(sizeof *base, sizeof *base, MPI_INFO_NULL, machine, &base, &window);
    *base = local_rank + 1;
    MPI_Win_fence(0, window);
    MPI_Win_shared_query(window, 0, &size, &unit, &base);
    receive_buffer[0] = *base;
    assert_element("shared window", 0, 1);
    MPI_Win_free(&window);
    MPI_Comm_free(&machine);
}

int main(int argc, char **argv) {
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    send_buffer = calloc((size_t)MAX_COUNT * rank_count, sizeof *send_buffer), receive_buffer = calloc((size_t)MAX_COUNT * rank_count, sizeof *receive_buffer);
    if (!send_buffer || !receive_buffer) MPI_Abort(MPI_COMM_WORLD, 1);
    check_one_sided(), check_shared_window();
    for (int count = 1; count <= MAX_COUNT; count *= 64)
        check_sendrecv(count), check_bcast(count), check_allreduce(count), check_alltoall(count);
    MPI_Barrier(MPI_COMM_WORLD);
    printf("rank %d of %d verified\n", rank, rank_count);
    MPI_Finalize();
}
