/* A preloaded library that makes a thread of the RNIC panic: Rust's `Instant::now` panics if
 * clock_gettime fails. Once the file `panic` exists, one call fails, in a thread named $PANIC_THREAD. */
#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    char name[16];
    prctl(PR_GET_NAME, name);
    if (strcmp(name, getenv("PANIC_THREAD")) == 0 && unlink("panic") == 0) {
        errno = EINVAL;
        return -1;
    }
    return syscall(SYS_clock_gettime, clock, time);
}
