/* Interposers for the tap driver. */

#include "shim.h"

#include <fcntl.h>
#include <signal.h>

int rnic_tap_open64(const char *path, int flags, ...)
{
	return rnic_record_queue_fd(open64(path, flags | O_CLOEXEC, 0));
}

/* The driver searches for an unused real-time signal, to be raised for every frame. If all
 * appear to be in use, it polls instead. */
int rnic_tap_sigaction(int signal __rte_unused, const struct sigaction *action __rte_unused,
		       struct sigaction *current)
{
	if (current)
		*current = (struct sigaction){ .sa_handler = SIG_IGN };
	return 0;
}
