/* The device's files in /sys/class and /dev/infiniband. */
#include <dirent.h>
#include <endian.h>
#include <limits.h>
#include <net/if.h>
#include <sys/stat.h>

#include "common.h"

/* What programs that were built for glibc 2.32 or older call in place of stat. */
int old_stat(int version, const char *path, struct stat *status);
__asm__(".symver old_stat, __xstat@GLIBC_2.2.5");

CASE(paths_are_visible_through_each_call) {
    struct ibv_device *device = ibv_get_device_list(NULL)[0];
    char node[PATH_MAX], resolved[PATH_MAX];
    struct stat status;
    struct statx extended;
    snprintf(node, sizeof node, "/dev/infiniband/%s", device->dev_name);
    OK(access(node, R_OK | W_OK));
    CHECK(!stat(node, &status) && S_ISCHR(status.st_mode));
    CHECK(!lstat(node, &status) && S_ISCHR(status.st_mode));
    CHECK(!old_stat(1, node, &status) && S_ISCHR(status.st_mode));
    CHECK(!fstatat(AT_FDCWD, device->dev_path, &status, 0) && S_ISDIR(status.st_mode));
    CHECK(!statx(AT_FDCWD, device->ibdev_path, 0, STATX_TYPE, &extended) && S_ISDIR(extended.stx_mode));

    struct dirent **entries;
    EQUAL(scandir("/sys//class/./infiniband/", &entries, NULL, alphasort), 3);
    OK(strcmp(entries[2]->d_name, device->name));
    CHECK(fgets(resolved, sizeof resolved, fopen("/sys/class/infiniband_verbs/uverbs0/ibdev", "r")));
    OK(strcmp(resolved, "rnic0\n"));

    OK(strcmp(realpath(device->ibdev_path, resolved), device->ibdev_path));
    OK(strcmp(realpath("/sys/class/infiniband/rnic0/../..", NULL), "/sys/class"));
    OK(strcmp(realpath("/dev/infiniband/../../proc/self/root", resolved), "/"));
    OK(access("/dev/infiniband/../zero", F_OK));
    FAILS(!realpath("/sys/class/infiniband/rnic1", resolved), ENOENT);
    FAILS(open("/sys/class/infiniband/rnic0/ports/2/state", O_RDONLY) < 0, ENOENT);
}

/* libibverbs exports it, but declares it in a private header. */
int ibv_read_sysfs_file(const char *directory, const char *name, char *text, size_t size);

static const char *read_file(struct ibv_device *device, const char *name) {
    static char text[64];
    CHECK(ibv_read_sysfs_file(device->ibdev_path, name, text, sizeof text) > 0);
    return text;
}

CASE(contents_agree_with_queries) {
    struct ibv_context *context = get_cm_context();
    struct ibv_device *device = context->device;
    struct ibv_port_attr port;
    unsigned long groups[4];
    OK(ibv_query_port(context, 1, &port));
    EQUAL(strtol(read_file(device, "ports/1/state"), NULL, 10), port.state);
    EQUAL(strtol(read_file(device, "ports/1/phys_state"), NULL, 10), port.phys_state);
    EQUAL(strtol(read_file(device, "ports/1/lid"), NULL, 16), port.lid);
    EQUAL(strtol(read_file(device, "ports/1/cap_mask"), NULL, 16), port.port_cap_flags);
    EQUAL(strtol(read_file(device, "node_type"), NULL, 10), device->node_type);
    EQUAL(sscanf(read_file(device, "node_guid"), "%lx:%lx:%lx:%lx", groups, groups + 1, groups + 2, groups + 3), 4);
    EQUAL(groups[0] << 48 | groups[1] << 32 | groups[2] << 16 | groups[3], be64toh(ibv_get_device_guid(device)));

    struct ibv_gid_entry entry;
    OK(ibv_query_gid_ex(context, 1, 0, &entry, 0));
    EQUAL(entry.ndev_ifindex, if_nametoindex(read_file(device, "ports/1/gid_attrs/ndevs/0")));

    /* Two addresses are followed by empty entries. */
    union ibv_gid gid;
    EQUAL(port.gid_tbl_len, 4);
    OK(ibv_query_gid(context, 1, 3, &gid));
    CHECK(!gid.global.subnet_prefix && !gid.global.interface_id);
    CHECK(strstr(read_file(device, "ports/1/gids/3"), "0000:0000:0000:0000:0000:0000:0000:0000"));
    EQUAL(ibv_query_gid_ex(context, 1, 3, &entry, 0), ENODATA);
    EQUAL(ibv_query_gid_ex(context, 1, 4, &entry, 0), EINVAL);
}
