// Usage: mappings KIND SIZE_MIB resident|unmapped [PATH]
//
// Keeps the only pointers to 30 blocks in the middle of a sparse mapping, and leaks one more block.
// "unmapped" then drops the mapping's page table entries, which a forked child also lacks.
#include "common.h"

#include <err.h>
#include <fcntl.h>
#include <linux/perf_event.h>
#include <sys/mman.h>
#include <sys/shm.h>
#include <sys/syscall.h>

enum { BLOCK_COUNT = 30, READ_WRITE = PROT_READ | PROT_WRITE };

static char *map_shared(int fd, size_t size) {
  return mmap(NULL, size, READ_WRITE, MAP_SHARED, fd, 0);
}

static int resize_file(int fd, size_t size) {
  if (ftruncate(fd, size)) err(1, "ftruncate");
  return fd;
}

static char *create_mapping(const char *kind, size_t size, const char *path) {
  int anonymous = MAP_ANONYMOUS | MAP_NORESERVE;
  if (!strcmp(kind, "anonymous"))
    return mmap(NULL, size, READ_WRITE, MAP_SHARED | anonymous, -1, 0);
  if (!strcmp(kind, "protected"))
    return mmap(NULL, size, READ_WRITE, MAP_PRIVATE | anonymous, -1, 0);
  if (!strcmp(kind, "sysv")) {
    int id = shmget(IPC_PRIVATE, size, SHM_NORESERVE | 0600);
    char *segment = shmat(id, NULL, 0);
    shmctl(id, IPC_RMID, NULL);
    return segment;
  }
  if (!strcmp(kind, "file"))
    return map_shared(resize_file(open(path, O_RDWR | O_CREAT, 0600), size), size);
  // Three views of a memfd, as ZGC has. The other kinds are the memfd's name.
  int fd = resize_file(memfd_create(kind, 0), size);
  for (int i = 0; i < 2; i++) map_shared(fd, size)[size / 2] = 0;
  return map_shared(fd, size);
}

static void map_device(void) {
  struct perf_event_attr event = {
      .size = sizeof event, .type = PERF_TYPE_SOFTWARE, .config = PERF_COUNT_SW_DUMMY};
  if (map_shared(syscall(SYS_perf_event_open, &event, 0, -1, -1, 0), getpagesize()) == MAP_FAILED)
    err(1, "map a perf event");
}

static NOINLINE void fill_mapping(char **argv) {
  size_t size = atol(argv[2]) * MIB;
  char *mapping = create_mapping(argv[1], size, argv[4]);
  if (mapping == MAP_FAILED) err(1, "map %s", argv[1]);
  madvise(mapping, size, MADV_NOHUGEPAGE);
  for (int i = 0; i < BLOCK_COUNT; i++) ((void **)(mapping + size / 2))[i] = calloc(1, 1000);
  opaque(calloc(1, 5000));
  if (!strcmp(argv[1], "device")) map_device();
  if (!strcmp(argv[1], "protected")) mprotect(mapping, size, PROT_NONE);
  if (!strcmp(argv[3], "unmapped")) madvise(mapping, size, MADV_DONTNEED);
}

int main(int argc, char **argv) {
  fill_mapping(argv);
  checkpoint("ready");
}
