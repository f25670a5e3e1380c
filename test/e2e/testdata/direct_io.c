// direct_io FILE: reads FILE with O_DIRECT through each system call, into memory that was never
// touched, and prints "resident SITE KIND BYTES" for each. FILE has at least 4 MiB.
#include "expect.h"
#include <fcntl.h>
#include <linux/aio_abi.h>
#include <linux/io_uring.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/uio.h>

enum { SIZE = 4 * MIB, PAGE = 4096, PARTS = 16, PART_SIZE = SIZE / PARTS };
static int fd;
static char *buffer;
static struct iovec vector[PARTS];

static void require(long condition, const char *operation) {
  if (!condition) perror(operation), abort();
}

static char *map_region(size_t size, int flags) {
  char *region = mmap(0, size, PROT_READ | PROT_WRITE, MAP_ANONYMOUS | flags, -1, 0);
  require(region != MAP_FAILED, "mmap");
  madvise(region, size, MADV_NOHUGEPAGE);
  return region;
}

// The vector's parts are in descending order, with a gap after each.
static void set_buffer(char *region) {
  buffer = region;
  for (int i = 0; i < PARTS; i++)
    vector[i] = (struct iovec){region + 2 * (PARTS - 1 - i) * PART_SIZE, PART_SIZE};
  lseek(fd, 0, SEEK_SET);
}

static void submit_and_wait(struct iocb *requests, int count) {
  aio_context_t context = 0;
  struct iocb *pointers[PARTS];
  struct io_event events[PARTS];
  for (int i = 0; i < count; i++) pointers[i] = &requests[i];
  require(!syscall(SYS_io_setup, PARTS, &context), "io_setup");
  require(syscall(SYS_io_submit, context, count, pointers) == count, "io_submit");
  require(syscall(SYS_io_getevents, context, count, count, events, 0) == count, "io_getevents");
  require(events[0].res == SIZE / count, "asynchronous read");
}

NAMED void by_read(void) { require(read(fd, buffer, SIZE) == SIZE, "read"); }
NAMED void by_pread(void) {
  for (long offset = 0; offset < SIZE; offset += 4 * PAGE)
    require(pread(fd, buffer + offset, 4 * PAGE, offset) == 4 * PAGE, "pread");
}
NAMED void by_readv(void) { require(readv(fd, vector, PARTS) == SIZE, "readv"); }
NAMED void by_preadv(void) { require(preadv(fd, vector, PARTS, 0) == SIZE, "preadv"); }
NAMED void by_preadv2(void) { require(preadv2(fd, vector, PARTS, 0, 0) == SIZE, "preadv2"); }
NAMED void by_io_submit(void) {
  struct iocb requests[PARTS];
  for (int i = 0; i < PARTS; i++)
    requests[i] = (struct iocb){
        .aio_fildes = fd, .aio_buf = (long)vector[i].iov_base, .aio_nbytes = PART_SIZE};
  submit_and_wait(requests, PARTS);
}
NAMED void by_io_submit_vector(void) {
  submit_and_wait(&(struct iocb){.aio_lio_opcode = IOCB_CMD_PREADV,
                                 .aio_fildes = fd,
                                 .aio_buf = (long)vector,
                                 .aio_nbytes = PARTS},
                  1);
}
NAMED void by_io_uring_register(void) {
  int ring = syscall(SYS_io_uring_setup, 1, &(struct io_uring_params){});
  require(!syscall(SYS_io_uring_register, ring, IORING_REGISTER_BUFFERS, vector, PARTS),
          "io_uring_register");
}

#define DEFINE_CALLER(site, callee) \
  NAMED void site(void) { callee(), use(0); }
DEFINE_CALLER(into_private, by_preadv)
DEFINE_CALLER(into_shared, by_preadv)
DEFINE_CALLER(into_remapped, by_preadv)
DEFINE_CALLER(into_old, by_preadv)

#define RUN(site, region, kind, bytes) \
  set_buffer(region), site(), dprintf(STDOUT_FILENO, "resident %s %s %d\n", #site, kind, bytes)
#define RUN_PRIVATE(site) RUN(site, map_region(2 * SIZE, MAP_PRIVATE), "anon", SIZE)

int main(int argc, char **argv) {
  fd = open(argv[1], O_RDONLY | O_DIRECT);
  require(fd >= 0, argv[1]);
  char *old = memset(map_region(2 * SIZE, MAP_PRIVATE), 1, 2 * SIZE);
  char *remapped = mremap(memset(map_region(PAGE, MAP_PRIVATE), 1, PAGE), PAGE, 2 * SIZE,
                          MREMAP_MAYMOVE | MREMAP_FIXED, map_region(2 * SIZE, MAP_PRIVATE));
  stop_at("ready");
  RUN_PRIVATE(by_read), RUN_PRIVATE(by_pread), RUN_PRIVATE(by_readv), RUN_PRIVATE(into_private);
  RUN_PRIVATE(by_preadv2), RUN_PRIVATE(by_io_submit), RUN_PRIVATE(by_io_submit_vector);
  RUN_PRIVATE(by_io_uring_register);
  RUN(into_shared, map_region(2 * SIZE, MAP_SHARED), "shared", SIZE);
  RUN(into_remapped, remapped, "anon", SIZE);
  RUN(into_old, old, "anon", 0);
  stop_at("done");
}
