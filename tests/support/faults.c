/* Preloaded into the command under test, to make its own system calls go wrong.
 *
 * FAULT_NO_MMAP        files with a name cannot be mapped
 * FAULT_NO_LOCKS       every flock succeeds, as between hosts that each have locks of their own
 * FAULT_KILL_AT=N      the process is killed before its Nth change to the disk
 * FAULT_FULL_AT=N      the disk is full from that change on
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static int refused(void) {
    static atomic_int changes;
    const char *kill_at = getenv("FAULT_KILL_AT"), *full_at = getenv("FAULT_FULL_AT");
    int change = kill_at || full_at ? ++changes : 0;
    if (kill_at && change >= atoi(kill_at)) raise(SIGKILL);
    if (!full_at || change < atoi(full_at)) return 0;
    errno = ENOSPC;
    return 1;
}

ssize_t write(int fd, const void *bytes, size_t len) {
    return fd > 2 && refused() ? -1 : REAL(write)(fd, bytes, len);
}

ssize_t pwrite64(int fd, const void *bytes, size_t len, off64_t at) {
    return refused() ? -1 : REAL(pwrite64)(fd, bytes, len, at);
}

int flock(int fd, int how) { return getenv("FAULT_NO_LOCKS") ? 0 : REAL(flock)(fd, how); }

int fsync(int fd) { return refused() ? -1 : REAL(fsync)(fd); }

int rename(const char *from, const char *to) { return refused() ? -1 : REAL(rename)(from, to); }

int unlink(const char *path) {
    refused(); /* A full disk still lets files go. */
    return REAL(unlink)(path);
}

void *mmap64(void *start, size_t len, int protection, int flags, int fd, off64_t at) {
    struct stat file;
    if (fd >= 0 && getenv("FAULT_NO_MMAP") && fstat(fd, &file) == 0 && file.st_nlink > 0) {
        errno = ENODEV;
        return MAP_FAILED;
    }
    return REAL(mmap64)(start, len, protection, flags, fd, at);
}

void *mmap(void *start, size_t len, int protection, int flags, int fd, off_t at) {
    return mmap64(start, len, protection, flags, fd, at);
}
