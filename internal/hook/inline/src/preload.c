// Starts the library when the dynamic linker has loaded it. None of this runs when it is injected.
#include "objects.h"
#include "permissions.h"
#include "sanitizers.h"

#define OURS extern __attribute__((visibility("hidden")))

IMPORT int dl_iterate_phdr(int (*visit)(const struct loaded *, size_t, void *), void *context);
IMPORT word getauxval(word type);
IMPORT word pthread_self(void);
IMPORT char **environ;

// For each hook in turn: its name, the names that its nothrow variant may have, and an empty name.
OURS const char export_names[];
// The same order again. Every new process looks for each of them in each of its libraries.
OURS const struct export { unsigned gnu_hash, name; }
exports[];
OURS char _etext[], forward[];
extern SHARED struct hook allocprof_hooks[];
OURS struct hook hooks_end[];
extern SHARED char allocprof_enter_free[], allocprof_enter_new[];

word real_free;
SHARED word allocprof_bypassable;  // redirect_definitions has left a way past the hook

enum { AT_PAGESZ = 6, AT_HWCAP = 16, AT_RANDOM = 25, MAX_ENVIRONMENT_BYTES = 1 << 20 };

static struct object self;

static const char *next_name(const char *name) {
  while (*name++) {
  }
  return name;
}

static const char *name_of(const struct hook *hook) {
  return export_names + exports[hook - allocprof_hooks].name;
}

static struct symbol *find_export(const struct object *object, const struct hook *hook) {
  return find_hashed(object, name_of(hook), exports[hook - allocprof_hooks].gnu_hash);
}

static word address_of(const struct object *object, const struct symbol *symbol) {
  if (!symbol) return 0;
  word address = object->base + symbol->value;
  bool indirect = (symbol->info & 0xf) == STT_GNU_IFUNC;
  return indirect ? ((word(*)(word))address)(getauxval(AT_HWCAP)) : address;
}

static word resolve(const struct object *object, const char *name) {
  return address_of(object, find_symbol(object, name));
}

static bool is_bound(const struct hook *hook) { return hook->next != (word)allocprof_enter_any; }

// Gives each hook the first definition that comes after this library's own.
static int bind_hooks(const struct loaded *loaded, size_t size, void *passed_self) {
  struct object object = read_object(loaded);
  if (!allocprof_clock) allocprof_clock = resolve(&object, VDSO_CLOCK);
  const struct segment *tls = find_segment(loaded, PT_TLS);
  if (tls && CONTROL_BLOCK_STEP > 0) allocprof_tls_bytes += tls->size;
  if (loaded->base == (word)__ehdr_start) {
    self = object, *(bool *)passed_self = true;
    return 0;
  }
  if (!*(bool *)passed_self) return 0;
  if (!real_free) real_free = resolve(&object, "free");
  for (struct hook *hook = allocprof_hooks; hook < hooks_end; hook++) {
    word next = is_bound(hook) ? 0 : address_of(&object, find_export(&object, hook));
    if (!next) continue;
    const char *name = name_of(hook);
    for (const char *variant = next_name(name); *variant && !hook->nothrow_variant;
         variant = next_name(variant)) {
      hook->nothrow_variant = resolve(&object, variant);
    }
    // The C++ library's operators, and a program's own, are counted where they call malloc.
    bool wraps_malloc = after(name, "_Z") && !find_symbol(&object, "malloc");
    if (hook->size < 0 && hook->block == 0) hook->entry = (word)allocprof_enter_free;
    if (after(name, "_Zn") && !name[5]) hook->entry = (word)allocprof_enter_new;
    if (wraps_malloc || (hook->throws && !hook->nothrow_variant)) hook->entry = (word)forward;
    hook->next = next;
  }
  return 0;
}

static word parse_number(const char **text) {
  word number = 0;
  for (; '0' <= **text && **text <= '9'; ++*text) number = number * 10 + (**text - '0');
  if (**text) ++*text;
  return number;
}

// Returns the value of ALLOCPROF_INLINE, or null.
static char *find_settings(char **variables) {
  for (; variables && *variables; variables++) {
    const char *value = after(*variables, "ALLOCPROF_INLINE=");
    if (value) return (char *)value;
  }
  return NULL;
}

// The variable holds numbers with a colon between them.
static void read_settings(char **variables) {
  const char *value = find_settings(variables);
  if (!value) return;
  word *fields[] = {&allocprof_interval,       &allocprof_period,       &allocprof_socket,
                    &allocprof_socket_file,    &allocprof_owner,        &allocprof_segments,
                    &allocprof_sends_maps,     &allocprof_slow_clock,   &allocprof_token,
                    &allocprof_attach_timeout, &allocprof_filter_count, &allocprof_allowed};
  for (word i = 0; i < sizeof fields / sizeof *fields; i++) *fields[i] = parse_number(&value);
  // Unlike a forked child, a new program cannot know of filters if /proc does not list them.
  if (count_filters() > allocprof_filter_count) allocprof_allowed = 0;
  allocprof_seed = now(CLOCK_MONOTONIC_COARSE) ^ (word)&value;
  open_first_ring();
  STORE(allocprof_epoch, allocprof_epoch + (1UL << EPOCH_SHIFT));
}

// The last two fields of the variable have two digits each, so that they can be changed in place.
void export_permissions(word permissions) {
  char *value = real_free ? find_settings(environ) : NULL;  // an injected library has no imports
  word count = LOAD(allocprof_filter_count), length = value ? next_name(value) - value - 1 : 0;
  if (length < 6 || count > 99) return;
  char *fields = value + length - 6;
  if (fields[0] != ':' || fields[3] != ':') return;
  fields[4] = '0' + permissions / 10, fields[5] = '0' + permissions % 10;
  fields[1] = '0' + count / 10, fields[2] = '0' + count % 10;
}

// The environment follows the arguments at the top of the main stack, unless it has been changed.
static word stack_top(char **variables) {
  word random_bytes = getauxval(AT_RANDOM), top = (word)variables;
  return random_bytes - top < MAX_ENVIRONMENT_BYTES ? top : random_bytes & -8;
}

static word initial_load_count;

static int count_loads(const struct loaded *loaded, size_t size, void *count) {
  *(word *)count = loaded->load_count;
  return 1;
}

static void start_with(char **variables) {
  bool passed_self = false;
  dl_iterate_phdr(bind_hooks, &passed_self);
  allocprof_stack_top = stack_top(variables);
  if (pthread_self) pthread_offset = thread_pointer() - pthread_self();
  dl_iterate_phdr(count_loads, &initial_load_count);
  if (allocprof_clock) read_settings(variables);
  STORE(allocprof_state, READY);
}

void start(void) { start_with(environ); }

static bool protect(word start, word end, int access) {
  start &= -getauxval(AT_PAGESZ);
  return system_call(MPROTECT, start, end - start, access, 0) == 0;
}

// Returns the protection that the dynamic linker has left on an address of a loaded object.
static int access_at(const struct loaded *loaded, word at) {
  const struct segment *home = segment_at(loaded, at), *relro = find_segment(loaded, PT_GNU_RELRO);
  word page = -getauxval(AT_PAGESZ), relro_start = relro ? loaded->base + relro->address : 0;
  if (!home || (relro && (relro_start & page) <= at && at < ((relro_start + relro->size) & page))) {
    return PROT_READ;
  }
  return PROT_READ | (home->flags & PF_W ? PROT_WRITE : 0) | (home->flags & PF_X ? PROT_EXEC : 0);
}

// The library exports the functions of every allocator, but must not seem to have those that the
// process lacks: programs test for them, and a library loaded later may bring its own.
static void hide_unbound_exports(void) {
  word start = (word)self.symbols, end = (word)self.strings;
  if (!protect(start, end, PROT_READ | PROT_WRITE)) return;
  for (const struct hook *hook = allocprof_hooks; hook < hooks_end; hook++) {
    struct symbol *symbol = is_bound(hook) ? NULL : find_export(&self, hook);
    if (symbol) symbol->value = symbol->section = 0;
  }
  protect(start, end, PROT_READ);
}

// Returns the export, of that name or glibc's alias for it, that forwards to an object's
// definition.
static word export_for(const struct object *object, const struct symbol *symbol) {
  if (!symbol) return 0;
  const char *defined = object->strings + symbol->name;
  for (const struct hook *hook = allocprof_hooks; hook < hooks_end; hook++) {
    if (hook->next != object->base + symbol->value) continue;
    const char *name = name_of(hook), *alias = after(name, "__libc_");
    if (equal(name, defined) || (alias && equal(alias, defined))) {
      return self.base + find_export(&self, hook)->value;
    }
  }
  return 0;
}

// A library that is loaded with RTLD_DEEPBIND, and dlsym on an allocator's own handle, look past
// this library. So the allocator's table of symbols has to lead here too, or frees would be missed.
// Behind a wrapper or another allocator, glibc's functions are still reached by their other names.
static int redirect_definitions(const struct loaded *loaded, size_t size, void *passed_self) {
  struct object object = read_object(loaded);
  if (loaded->base == self.base) return *(bool *)passed_self = true, 0;
  if (!*(bool *)passed_self || !find_symbol(&object, "free")) return 0;
  if (find_symbol(&object, "_rtld_global")) return 0;  // an old ld.so's allocator, for its start
  if (!export_for(&object, find_symbol(&object, "free"))) {
    // Its blocks are apart from those of a whole allocator in front of it, but not a wrapper's.
    bool replaced = find_symbol(&self, "mallocx") || find_symbol(&self, "tc_malloc") ||
                    find_symbol(&self, "mi_free");
    allocprof_bypassable |= !replaced && find_symbol(&object, "__libc_free");
    return 0;
  }
  word start = (word)object.symbols, end = start;
  int access = access_at(loaded, start);
  for (const struct hook *hook = allocprof_hooks; hook < hooks_end; hook++) {
    struct symbol *theirs = find_export(&object, hook);
    word ours = export_for(&object, theirs);
    if (!ours) continue;
    if (end < (word)(theirs + 1)) {
      end = (word)(theirs + 1);
      if (!protect(start, end, access | PROT_WRITE)) {
        allocprof_bypassable = true;
        break;
      }
    }
    theirs->value = ours - object.base;
  }
  protect(start, end, access);
  return 0;
}

// Weak references were bound before the exports could be hidden.
static int clear_weak_references(const struct loaded *loaded, size_t size, void *unused) {
  struct object object = read_object(loaded);
  const struct relocation *relocations = dynamic_pointer(loaded, DT_RELA);
  word count = dynamic_value(loaded, DT_RELASZ) / sizeof *relocations;
  for (word i = dynamic_value(loaded, DT_RELACOUNT); i < count; i++) {
    const struct symbol *symbol = &object.symbols[relocations[i].symbol];
    if (symbol->section || symbol->info >> 4 != STB_WEAK) continue;
    word at = loaded->base + relocations[i].address, *slot = (word *)at;
    if (*slot < self.base || *slot >= (word)_etext) continue;
    if (find_symbol(&self, object.strings + symbol->name)) continue;
    int access = access_at(loaded, at);
    if (!protect(at, at + sizeof *slot, access | PROT_WRITE)) continue;
    *slot = 0;
    protect(at, at + sizeof *slot, access);
  }
  return 0;
}

// glibc runs this before libc has set environ, and passes the arguments; musl does neither.
__attribute__((constructor)) static void construct(int argc, char **argv, char **variables) {
  if (!environ && !allocprof_interval) {
    step_aside_for_sanitizer(argv, variables);
    start_with(variables);
  } else if (allocprof_state == LOADING) {
    start();
  }
  hide_unbound_exports();
  bool passed_self = false;
  dl_iterate_phdr(redirect_definitions, &passed_self);
  dl_iterate_phdr(clear_weak_references, NULL);
}

__attribute__((destructor)) static void destruct(void) {
  if (!LOAD(allocprof_sends_maps)) return;
  word load_count = 0;
  dl_iterate_phdr(count_loads, &load_count);
  send_final_maps(load_count != initial_load_count);
}
