/* Error handling, the clock and the output format of the benchmark programs. */
#pragma once

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

/* Exits with status 1 unless `condition` holds. */
#define CHECK(condition)                                                                           \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "%s:%d: expected %s (errno %d)\n", __FILE__, __LINE__, #condition,     \
                    errno);                                                                        \
            exit(1);                                                                               \
        }                                                                                          \
    } while (0)

/* The duration of the warm-up, as a fraction of the measured duration. */
#define WARMUP_FRACTION 0.1

static inline double get_seconds(void)
{
    struct timespec now;
    CHECK(clock_gettime(CLOCK_MONOTONIC, &now) == 0);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

/* Prints the JSON that `parse_operation_count` in peers/parsers.py reads. */
static inline void print_result(long operation_count, double seconds)
{
    printf("{\"ops\": %ld, \"seconds\": %.9f}\n", operation_count, seconds);
}

/* Calls `operation` during a warm-up, then for `seconds`, and prints the result of the latter. */
static inline void measure_operation(void (*operation)(void), double seconds)
{
    double start = get_seconds(), elapsed;
    do
        operation();
    while (get_seconds() - start < seconds * WARMUP_FRACTION);

    long operation_count = 0;
    start = get_seconds();
    do {
        operation();
        operation_count++;
    } while ((elapsed = get_seconds() - start) < seconds);
    print_result(operation_count, elapsed);
}
