// Usage: syscall_filter DEFAULT_ERRNO RULE... -- COMMAND...
//
// Runs a command under a seccomp filter. A rule is NUMBER:ARGUMENT:MASK:VALUE:ERRNO, and matches
// that system call if the argument with that index, masked, equals VALUE. The first matching rule
// applies. An errno of 0 allows the call.
#include <err.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

static struct sock_filter program[BPF_MAXINSNS];
static unsigned short length;

static void emit(unsigned short code, unsigned value, unsigned char skip_if_false) {
  if (length == BPF_MAXINSNS) errx(125, "too many rules");
  program[length++] = (struct sock_filter){code, 0, skip_if_false, value};
}

static void emit_result(unsigned error) {
  emit(BPF_RET | BPF_K, error ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_ALLOW, 0);
}

int main(int argc, char **argv) {
  int index = 2;
  for (; index < argc && strcmp(argv[index], "--"); index++) {
    unsigned number, argument, mask, value, error;
    if (sscanf(argv[index], "%u:%u:%u:%u:%u", &number, &argument, &mask, &value, &error) != 5)
      errx(125, "malformed rule %s", argv[index]);
    emit(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr), 0);
    emit(BPF_JMP | BPF_JEQ | BPF_K, number, 4);
    emit(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * argument, 0);
    emit(BPF_ALU | BPF_AND | BPF_K, mask, 0);
    emit(BPF_JMP | BPF_JEQ | BPF_K, value, 1);
    emit_result(error);
  }
  if (index + 1 >= argc) errx(125, "no command");
  emit_result(atoi(argv[1]));
  if (prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &(struct sock_fprog){length, program}))
    err(125, "install the filter");
  execv(argv[index + 1], argv + index + 1);
  err(127, "%s", argv[index + 1]);
}
