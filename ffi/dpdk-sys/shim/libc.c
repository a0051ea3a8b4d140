/* Interposers for DPDK's calls to the C library. DPDK assumes that it owns the process, but it
 * runs inside applications, whose state it must not change. */

#include "shim.h"

#include <fcntl.h>
#include <stdarg.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/timerfd.h>
#include <unistd.h>

#include <bpf/libbpf.h>
#include <xdp/libxdp.h>

/* Every descriptor is close-on-exec. One inherited by a child program would keep a link up after
 * this process exits. */

int rnic_libc_open64(const char *path, int flags, ...)
{
	va_list arguments;
	mode_t mode;

	va_start(arguments, flags);
	mode = flags & O_CREAT ? va_arg(arguments, mode_t) : 0;
	va_end(arguments);
	return open64(path, flags | O_CLOEXEC, mode);
}

int rnic_libc_socket(int domain, int type, int protocol)
{
	return socket(domain, type | SOCK_CLOEXEC, protocol);
}

int rnic_libc_dup(int fd)
{
	return fcntl(fd, F_DUPFD_CLOEXEC, 0);
}

int rnic_libc_pipe(int fds[2])
{
	return pipe2(fds, O_CLOEXEC);
}

int rnic_libc_eventfd(unsigned value, int flags)
{
	return eventfd(value, flags | EFD_CLOEXEC);
}

int rnic_libc_epoll_create(int size __rte_unused)
{
	return epoll_create1(EPOLL_CLOEXEC);
}

int rnic_libc_timerfd_create(int clock, int flags)
{
	return timerfd_create(clock, flags | TFD_CLOEXEC);
}

int rnic_libc_memfd_create(const char *name, unsigned flags)
{
	return memfd_create(name, flags | MFD_CLOEXEC);
}

/* EAL creates a runtime directory even with --no-shconf or --in-memory. */
int rnic_libc_mkdir(const char *path __rte_unused, mode_t mode __rte_unused)
{
	return 0;
}

/* Preserves the application's syslog identity. */
void rnic_libc_openlog(const char *name __rte_unused, int options __rte_unused,
		       int facility __rte_unused)
{
}

/* EAL calibrates the TSC over a 100 ms sleep. It measures the actual duration, and uses the
 * result only for delays in drivers, so 2 ms is enough. */
int rnic_libc_nanosleep(const struct timespec *time, struct timespec *remaining)
{
	static const struct timespec calibration_time = { .tv_nsec = 2000000 };

	return nanosleep(rte_get_tsc_hz() == 0 ? &calibration_time : time, remaining);
}

static ssize_t write_log(void *cookie, const char *text, size_t len)
{
	void (*write)(const uint8_t *, size_t) = cookie;

	write((const uint8_t *)text, len);
	return len;
}

static int log_libbpf(enum libbpf_print_level level, const char *format, va_list arguments)
{
	return rte_vlog(level == LIBBPF_WARN ? RTE_LOG_WARNING : RTE_LOG_DEBUG, RTE_LOGTYPE_PMD,
			format, arguments);
}

static int log_libxdp(enum libxdp_print_level level, const char *format, va_list arguments)
{
	return log_libbpf(level == LIBXDP_WARN ? LIBBPF_WARN : LIBBPF_DEBUG, format, arguments);
}

void rnic_set_log_callback(void (*write)(const uint8_t *text, size_t len))
{
	rte_openlog_stream(fopencookie(write, "w", (cookie_io_functions_t){ .write = write_log }));
	libbpf_set_print(log_libbpf);
	libxdp_set_print(log_libxdp);
}
