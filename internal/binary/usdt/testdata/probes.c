// Emits probe notes in the format of sys/sdt.h, leaving the compiler to print the operands.
#define PROBE(name, semaphore, args, ...)                       \
  __asm__ volatile(".globl site_" name "\nsite_" name           \
                   ": nop\n"                                    \
                   ".pushsection .note.stapsdt,\"\",\"note\"\n" \
                   ".balign 4\n"                                \
                   ".4byte 8, 2f - 1f, 3\n"                     \
                   ".asciz \"stapsdt\"\n"                       \
                   "1: .8byte site_" name ", base, " semaphore  \
                   "\n"                                         \
                   ".asciz \"shop\", \"" name "\", \"" args     \
                   "\"\n"                                       \
                   "2: .balign 4\n"                             \
                   ".popsection" ::__VA_ARGS__)

__asm__(".pushsection .stapsdt.base,\"a\"\nbase: .space 1\n.popsection");

unsigned short enabled;

void bare(void) { PROBE("bare", "0", ""); }

void mixed(long *fields, int count) {
  PROBE("mixed", "enabled", "8@%0 -4@%1 -8@%2 -4@%3", "r"(fields), "r"(count), "m"(fields[3]),
        "n"(-7));
}

void indexed(long *fields, long i) { PROBE("indexed", "0", "8@%0", "m"(fields[i])); }
