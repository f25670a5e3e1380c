// For each line of input, gives several parts of the C library work that allocates.
#define _GNU_SOURCE
#include <regex.h>
#include <search.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static int compare(const void *a, const void *b) { return strcmp(a, b); }

__attribute__((noinline)) static void index_words(void **tree, int page) {
  char *text, *line = NULL, *copy;
  size_t length, room = 0;
  FILE *stream = open_memstream(&text, &length);
  for (int i = 0; i < 200; i++) fprintf(stream, "word %d on page %d\n", i, page);
  fclose(stream);

  regex_t pattern;
  regcomp(&pattern, "^word [0-9]*7 on (page|leaf)", REG_EXTENDED | REG_NOSUB);
  stream = fmemopen(text, length, "r");
  while (getline(&line, &room, stream) > 0)
    if (regexec(&pattern, line, 0, NULL, 0) == 0 && asprintf(&copy, "found: %s", line) > 0)
      tsearch(copy, tree, compare);
  fclose(stream);
  regfree(&pattern);
  free(line);
  free(text);
}

int main(void) {
  setlinebuf(stdout);
  puts("ready");
  for (void *tree = NULL; getchar() == '\n'; puts("done"))
    for (int page = 0; page < 2000; page++) index_words(&tree, page);
}
