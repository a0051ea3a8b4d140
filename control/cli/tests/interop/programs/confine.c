// Runs a program under a seccomp filter that denies what Docker's default profile denies on x86-64
// to a process without capabilities.
//
// usage: confine PROGRAM [ARGUMENT...]

#define _GNU_SOURCE
#include <err.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sched.h>
#include <stddef.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
#define FAIL_IF(test, value, error) \
    BPF_JUMP(BPF_JMP | (test) | BPF_K, value, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | (error))
#define DENY(name) FAIL_IF(BPF_JEQ, SYS_##name, EPERM)
#define DENY_IF_FIRST_ARGUMENT(name, test, value) \
    BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_##name, 0, 4), LOAD(args[0]), FAIL_IF(test, value, EPERM), LOAD(nr)

#define NAMESPACE_FLAGS \
    (CLONE_NEWNS | CLONE_NEWCGROUP | CLONE_NEWUTS | CLONE_NEWIPC | CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET)

static struct sock_filter filter[] = {
    LOAD(nr),
    FAIL_IF(BPF_JGT, SYS_futex_waitv, ENOSYS),
    FAIL_IF(BPF_JEQ, SYS_clone3, ENOSYS),
    DENY_IF_FIRST_ARGUMENT(clone, BPF_JSET, NAMESPACE_FLAGS),
    DENY_IF_FIRST_ARGUMENT(socket, BPF_JEQ, AF_VSOCK),
    DENY(io_uring_setup), DENY(io_uring_enter), DENY(io_uring_register), DENY(userfaultfd),
    DENY(bpf), DENY(perf_event_open), DENY(kcmp), DENY(pidfd_getfd), DENY(process_madvise), DENY(personality),
    DENY(mbind), DENY(get_mempolicy), DENY(set_mempolicy), DENY(migrate_pages), DENY(move_pages),
    DENY(unshare), DENY(setns), DENY(chroot), DENY(pivot_root), DENY(sethostname), DENY(setdomainname),
    DENY(mount), DENY(umount2), DENY(mount_setattr), DENY(move_mount), DENY(open_tree), DENY(open_by_handle_at),
    DENY(fsopen), DENY(fsconfig), DENY(fsmount), DENY(fspick), DENY(fanotify_init), DENY(lookup_dcookie),
    DENY(quotactl), DENY(quotactl_fd), DENY(swapon), DENY(swapoff), DENY(sysfs), DENY(ustat), DENY(uselib),
    DENY(add_key), DENY(request_key), DENY(keyctl), DENY(acct), DENY(syslog), DENY(vhangup),
    DENY(init_module), DENY(finit_module), DENY(delete_module), DENY(kexec_load), DENY(kexec_file_load),
    DENY(reboot), DENY(iopl), DENY(ioperm), DENY(settimeofday), DENY(clock_settime),
    BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
};

int main(int argc, char **argv) {
    struct sock_fprog program = {sizeof filter / sizeof *filter, filter};
    if (argc < 2) errx(2, "usage: confine PROGRAM [ARGUMENT...]");
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program))
        err(1, "cannot install the filter");
    if (syscall(SYS_io_uring_setup, 0, NULL) != -1 || errno != EPERM) errx(1, "the filter permits io_uring");
    execvp(argv[1], argv + 1);
    err(1, "%s", argv[1]);
}
