package allocator

import (
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

func compile(t *testing.T, compiler, language, source string, flags ...string) *objfile.File {
	t.Helper()
	folder := t.TempDir()
	input, output := filepath.Join(folder, "source."+language), filepath.Join(folder, "built")
	if err := os.WriteFile(input, []byte(source), 0o644); err != nil {
		t.Fatal(err)
	}
	testenv.Run(t, compiler, append([]string{"-w", "-fno-builtin", "-o", output, input}, flags...)...)
	return elftest.Open(t, output)
}

// defining builds a library that has functions of these names, and nothing else.
func defining(t *testing.T, extraSource string, names ...string) *objfile.File {
	t.Helper()
	for i, name := range names {
		extraSource += fmt.Sprintf("\nint f%d(void) __asm__(%q); int f%[1]d(void) { return %[1]d; }", i, name)
	}
	return compile(t, "gcc", "c", extraSource, "-shared", "-nostdlib")
}

func address(t *testing.T, f *objfile.File, name string) uint64 {
	t.Helper()
	for _, table := range []elf.SectionType{elf.SHT_DYNSYM, elf.SHT_SYMTAB} {
		for symbol := range f.Symbols(table) {
			if symbol.Defined && string(symbol.Name) == name {
				return symbol.Addr
			}
		}
	}
	t.Fatalf("%s does not define %s", f.Path, name)
	return 0
}

// expect checks an allocator's name, and that it has each of the declared functions as declared.
func expect(t *testing.T, f *objfile.File, extra []Function, name, declared string) *Allocator {
	t.Helper()
	found := Find(f, extra)
	if found == nil || found.Name != name {
		t.Fatalf("%s holds %+v, want %s", f.Path, found, name)
	}
	for _, want := range parse(t, declared) {
		addr := address(t, f, want.Name)
		at := slices.IndexFunc(found.Functions, func(got Function) bool { return got.Addr == addr })
		if at < 0 {
			t.Errorf("%s lacks %s", name, want.Name)
			continue
		}
		got := found.Functions[at]
		want.Pooled = strings.HasPrefix(want.Name, "pool_")
		if want.Name, want.Addr, want.Size = got.Name, got.Addr, got.Size; got != want {
			t.Errorf("%s has %+v, want %+v", name, got, want)
		}
	}
	return found
}

func parse(t *testing.T, list string) []Function {
	t.Helper()
	functions, err := ParseFunctions(list)
	if err != nil {
		t.Fatal(err)
	}
	return functions
}

const (
	basics      = "malloc=malloc, calloc=calloc, realloc=realloc, free=free, posix_memalign=posix_memalign, aligned_alloc(_,size),"
	cxx         = "new=_Znwm, new=_ZnamRKSt9nothrow_t, new=_ZnwmSt11align_val_t, free=_ZdlPvm, free=_ZdaPvSt11align_val_t,"
	callsBasics = `#include <stdlib.h>
		int main() { void *p; posix_memalign(&p, 64, 1); free(realloc(calloc(1, 1), 9)); return malloc(1) == aligned_alloc(8, 8); }`
)

func TestCPythonsOwnMimallocIsLeftAlone(t *testing.T) {
	if found := Find(defining(t, "long _PyRuntime = 1;", "mi_malloc", "mi_free"), nil); found != nil {
		t.Errorf("found %+v", found)
	}
	expect(t, defining(t, "long _PyRuntime = 1;", "mi_malloc", "mi_free", "malloc", "free"), nil, "mimalloc", "malloc=malloc, malloc=mi_malloc")
}

func TestSharedAllocators(t *testing.T) {
	for library, want := range map[string][2]string{
		"libc.so.6":                {"glibc", "malloc=pvalloc"},
		"libjemalloc.so.2":         {"jemalloc", cxx + "malloc=mallocx, realloc=rallocx, xallocx=xallocx, free=sdallocx"},
		"libtcmalloc_minimal.so.4": {"tcmalloc", cxx + "malloc=tc_malloc_skip_new_handler"},
		"libmimalloc.so.2":         {"mimalloc", cxx + "mi_heap_calloc(_,count,size), realloc=reallocarray(ptr,count,size)"},
	} {
		t.Run(library, func(t *testing.T) {
			expect(t, elftest.Open(t, testenv.Library(t, library)), nil, want[0], basics+want[1])
		})
	}
	t.Run("musl", func(t *testing.T) {
		program := compile(t, "musl-gcc", "c", callsBasics)
		interpreter, _ := program.Section(".interp", 4096)
		expect(t, elftest.Open(t, strings.TrimRight(string(interpreter), "\x00")), nil, "musl", basics)
	})
}

func TestLinkedInAllocators(t *testing.T) {
	expect(t, compile(t, "musl-gcc", "c", callsBasics, "-static"), nil, "musl", basics)
	expect(t, compile(t, "aarch64-linux-gnu-gcc", "c", callsBasics, "-static"), nil, "glibc", basics)

	program := compile(t, "g++", "cc", callsBasics+"\nint *global = new int;", "-static")
	operatorNew := address(t, program, "_Znwm")
	if slices.ContainsFunc(expect(t, program, nil, "glibc", basics).Functions, func(f Function) bool { return f.Addr == operatorNew }) {
		t.Error("libstdc++'s operator new, which calls malloc, is listed")
	}

	expect(t, defining(t, "", "je_malloc", "je_free"), nil, "jemalloc", "malloc=je_malloc, free=je_free")
	expect(t, defining(t, "static void _rjem_sdallocx(void) {}", "_rjem_mallocx", "_int_malloc", "malloc"), nil,
		"jemalloc+glibc", "malloc=_rjem_mallocx, free=_rjem_sdallocx, malloc=malloc")
}

func TestNewerFunctions(t *testing.T) {
	for name, declared := range map[string]string{
		"mimalloc": `free=mi_free, mi_theap_malloc(_,size), mi_theap_calloc(_,count,size), realloc=mi_theap_realloc(_,ptr,size),
			malloc=mi_umalloc, calloc=mi_ucalloc, realloc=mi_urealloc, free=mi_ufree, free=mi_free_small`,
		"tcmalloc": `malloc=tc_malloc, new=__size_returning_new, new=__size_returning_new_aligned_hot_cold, new=__alloc_token_0__Znwm,
			posix_memalign=__alloc_token_1_posix_memalign, calloc=__alloc_token_77_calloc, new=__alloc_token_77___size_returning_new`,
		"jemalloc": "malloc=db_je_mallocx, free=db_je_sdallocx, malloc=db_je_malloc, realloc=db_je_realloc, free=db_je_free",
	} {
		var names []string
		for _, function := range parse(t, declared) {
			names = append(names, function.Name)
		}
		f := defining(t, "", names...)
		expect(t, f, nil, name, declared)
		if own := OwnCode(f, nil); len(own) != 1 || own[0].End <= address(t, f, names[len(names)-1]) {
			t.Errorf("%s: its own code is %x, want all of its functions", name, own)
		}
	}
}

func TestUnknownAllocatorIsNamedAfterItsFile(t *testing.T) {
	f := defining(t, `void _Znwm(void) __attribute__((alias("malloc")));`, "malloc", "free", "_ZnwmPv")
	if found := expect(t, f, nil, "built", "new=malloc, free=free"); len(found.Functions) != 2 {
		t.Errorf("aliases are not merged, or placement new is listed: %+v", found.Functions)
	}
}

func TestLargeSymbolTable(t *testing.T) {
	// The linker stores "malloc" as the tail of "not_malloc".
	names := []string{"not_malloc", "malloc", "free"}
	for i := range 16 {
		names = append(names, fmt.Sprint(strings.Repeat("x", minSiftedBytes/15), i))
	}
	if found := expect(t, defining(t, "", names...), nil, "built", "malloc=malloc, free=free"); len(found.Functions) != 2 {
		t.Errorf("found %+v", found.Functions)
	}
}

func TestNotAllocators(t *testing.T) {
	const hookNote = `__asm__(".pushsection .note.stapsdt,\"\",\"note\"; .4byte 8, 40, 3; .asciz \"stapsdt\"; .8byte 1, 0, 0;"
		".asciz \"allocprof\", \"free\", \"\"; .popsection");`
	for name, f := range map[string]*objfile.File{
		"libstdc++":           elftest.Open(t, testenv.Library(t, "libstdc++.so.6")),
		"ld.so":               defining(t, "int _rtld_global = 1;", "malloc", "free"),
		"the inline hook":     defining(t, hookNote, "malloc", "free"),
		"a mere prefix":       defining(t, "", "db_malloc", "db_free", "db_mallocx", "other_dallocx"),
		"a lone free":         defining(t, "int malloc = 1;", "free"),
		"a program with PLTs": compile(t, "gcc", "c", callsBasics+"\nvoid *f(int i) { return i ? (void *)malloc : free; }", "-fno-pie", "-no-pie"),
	} {
		if found := Find(f, nil); found != nil {
			t.Errorf("%s is taken for %+v", name, found)
		}
	}
}

func TestExtraFunctions(t *testing.T) {
	const declared = "pool_get(_,size), free=pool_put"
	extra := parse(t, declared+", malloc=absent")
	expect(t, defining(t, "", "pool_get", "pool_put"), extra, "built", declared)
	throwing := compile(t, "g++", "cc", `extern "C" { void pool_get() { throw 1; } void pool_put() {} }`, "-shared", "-fPIC")
	expect(t, throwing, extra, "built", "new=pool_get(_,size), free=pool_put")
	expect(t, defining(t, "", "malloc", "free"), parse(t, "malloc(_,size)"), "built", "malloc(_,size), free=free")
}

func TestOwnCode(t *testing.T) {
	own := []string{
		"malloc", "_Znam", "_ZdlPvm", "_Znwm.cold", "pool_get", "__rust_alloc", "__rdl_realloc", "__rg_alloc_zeroed",
		"_RNvCs691rhTbG0Ee_7___rustc12___rust_alloc", "_RNvCs691rhTbG0Ee_7___rustc11___rdl_alloc",
	}
	others := []string{"strdup", "_ZnwmPv", "__rust_alloc_error_handler", "_RNvCs691rhTbG0Ee_4shop12___rust_alloc"}
	f := defining(t, "", slices.Concat(others[:2], own, others[2:])...)
	ranges := OwnCode(f, parse(t, "malloc=pool_get"))
	for _, name := range slices.Concat(own, others) {
		addr := address(t, f, name)
		if got := slices.ContainsFunc(ranges, func(r Range) bool { return r.Start <= addr && addr < r.End }); got != slices.Contains(own, name) {
			t.Errorf("%s is own code: %v", name, got)
		}
	}
}

func BenchmarkFind(b *testing.B) {
	f := elftest.Open(b, testenv.Library(b, "libstdc++.so.6"))
	for b.Loop() {
		Find(f, nil)
	}
}
