/* Calls MPI_Allreduce in a loop, and verifies each sum. Rank 0 prints the result.
 *
 * usage: allreduce SIZE SECONDS
 */
#include <mpi.h>

#include "measure.h"

static int rank, rank_count, element_count;
static long *input, *output;

/* Returns the number of calls. Element 0 counts the ranks for which `seconds` have elapsed, so all
 * ranks stop after the same call. */
static long reduce_for(double seconds)
{
    double deadline = get_seconds() + seconds;
    long call_count = 0;
    do {
        input[0] = get_seconds() >= deadline;
        input[1] = rank + call_count;
        MPI_Allreduce(input, output, element_count, MPI_LONG, MPI_SUM, MPI_COMM_WORLD);
        CHECK(output[1] == rank_count * (rank_count - 1) / 2 + rank_count * call_count);
        call_count++;
    } while (output[0] == 0);
    return call_count;
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    CHECK(argc == 3);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &rank_count);
    element_count = atoi(argv[1]) / sizeof(long);
    CHECK(element_count >= 2);
    CHECK(input = calloc(element_count, sizeof(long)));
    CHECK(output = calloc(element_count, sizeof(long)));
    double seconds = atof(argv[2]);

    /* The first call of the warm-up also creates the connections. */
    reduce_for(seconds * WARMUP_FRACTION);
    MPI_Barrier(MPI_COMM_WORLD);
    double start = get_seconds();
    long call_count = reduce_for(seconds);
    if (rank == 0)
        print_result(call_count, get_seconds() - start);
    MPI_Finalize();
}
