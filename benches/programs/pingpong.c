/* Sends a message between two MPI ranks and back in a loop. Rank 0 prints the result.
 *
 * usage: pingpong SIZE SECONDS
 */
#include <mpi.h>

#include "measure.h"

enum { CONTINUE_TAG, STOP_TAG };

static int element_count;
static long *buffer;

/* Rank 1 increments the last element, which shows that the whole message arrived. */
static void exchange_message(void)
{
    long expected = buffer[element_count - 1] + 1;
    MPI_Send(buffer, element_count, MPI_LONG, 1, CONTINUE_TAG, MPI_COMM_WORLD);
    MPI_Recv(buffer, element_count, MPI_LONG, 1, CONTINUE_TAG, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    CHECK(buffer[element_count - 1] == expected);
}

static void echo_messages(void)
{
    for (;;) {
        MPI_Status status;
        MPI_Recv(buffer, element_count, MPI_LONG, 0, MPI_ANY_TAG, MPI_COMM_WORLD, &status);
        if (status.MPI_TAG == STOP_TAG)
            return;
        buffer[element_count - 1]++;
        MPI_Send(buffer, element_count, MPI_LONG, 0, CONTINUE_TAG, MPI_COMM_WORLD);
    }
}

int main(int argc, char **argv)
{
    int rank;
    MPI_Init(&argc, &argv);
    CHECK(argc == 3);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    element_count = atoi(argv[1]) / sizeof(long);
    CHECK(element_count >= 1);
    CHECK(buffer = calloc(element_count, sizeof(long)));
    if (rank == 0) {
        /* The first exchange creates the connection. */
        exchange_message();
        measure_operation(exchange_message, atof(argv[2]));
        MPI_Send(NULL, 0, MPI_LONG, 1, STOP_TAG, MPI_COMM_WORLD);
    } else {
        echo_messages();
    }
    MPI_Finalize();
}
