package probesite

import (
	"debug/elf"
	"maps"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

// disassembly is objdump's reading of a file: the text of each instruction, by address.
type disassembly map[uint64]string

func disassemble(t *testing.T, f *objfile.File) disassembly {
	tool := map[elf.Machine]string{elf.EM_X86_64: "x86_64", elf.EM_AARCH64: "aarch64"}[f.ELF.Machine] + "-linux-gnu-objdump"
	listing := disassembly{}
	for line := range strings.Lines(testenv.Run(t, tool, "-d", "--no-show-raw-insn", f.Path)) {
		label, text, _ := strings.Cut(strings.TrimSpace(line), ":\t")
		if addr, err := strconv.ParseUint(label, 16, 64); err == nil {
			listing[addr] = text
		}
	}
	return listing
}

func (d disassembly) before(addr uint64) string {
	for back := uint64(1); back <= maxInstBytes; back++ {
		if text, ok := d[addr-back]; ok {
			return text
		}
	}
	return ""
}

var (
	isReturn   = regexp.MustCompile(`^(repz |bnd )?ret`)
	isCall     = regexp.MustCompile(`^(addr32 |data16 |rex\.W |notrack |bnd )*(call|bl|blr)\s`)
	isJump     = regexp.MustCompile(`^(notrack |bnd )*(jmp|b|br)\s`)
	isBranch   = regexp.MustCompile(`^(j[a-z]+|loop[a-z]*|xbegin|b\.[a-z]+|[ct]bn?z)\s`)
	isEmulated = regexp.MustCompile(`^(push +%r|nop$|(j[a-z]+|call) +[0-9a-f]|(b|bl|br|blr|b\.[a-z]+|[ct]bn?z|adrp?)\s)`)
)

func sharedLibrary(machine, name string) func(testing.TB) string {
	return func(t testing.TB) string {
		if machine == "" {
			return testenv.Library(t, name)
		}
		return strings.TrimSpace(testenv.Run(t, machine+"-linux-gnu-gcc", "-print-file-name="+name))
	}
}

func staticProgram(compiler string) func(testing.TB) string {
	return func(t testing.TB) string {
		path := filepath.Join(t.TempDir(), "static")
		args := []string{"-static", "-o", path, "-xc", os.DevNull, "-Wl,--defsym=main=exit"}
		for _, name := range []string{"malloc", "calloc", "realloc", "free", "posix_memalign", "strdup", "fopen"} {
			args = append(args, "-Wl,-u,"+name)
		}
		testenv.Run(t, compiler, args...)
		return path
	}
}

func sharedMusl(t testing.TB) string {
	paths, _ := filepath.Glob("/lib/ld-musl-*.so.1")
	if len(paths) == 0 {
		testenv.Missing(t, "musl")
	}
	return paths[0]
}

var realAllocators = []struct {
	name string
	path func(testing.TB) string
	// nests is a function that calls another entry, and jumps one that may end in a jump to another.
	nests, jumps string
}{
	{"glibc-x86_64", sharedLibrary("x86_64", "libc.so.6"), "realloc", "realloc"},
	{"glibc-aarch64", sharedLibrary("aarch64", "libc.so.6"), "realloc", "realloc"},
	{"static-glibc-x86_64", staticProgram("x86_64-linux-gnu-gcc"), "realloc", "realloc"},
	{"static-glibc-aarch64", staticProgram("aarch64-linux-gnu-gcc"), "realloc", "realloc"},
	{"musl", sharedMusl, "calloc", ""},
	{"static-musl", staticProgram("musl-gcc"), "calloc", ""},
	{"jemalloc", sharedLibrary("", "libjemalloc.so.2"), "", ""},
	{"tcmalloc", sharedLibrary("", "libtcmalloc_minimal.so.4"), "posix_memalign", ""},
	{"mimalloc", sharedLibrary("", "libmimalloc.so.2"), "mi_posix_memalign", ""},
}

func TestRealAllocatorsAgainstObjdump(t *testing.T) {
	for _, real := range realAllocators {
		t.Run(real.name, func(t *testing.T) {
			f := elftest.Open(t, real.path(t))
			sites, listing := plan(t, f, nil, false), disassemble(t, f)
			if len(sites.Warnings) > 0 || len(sites.InnerReturns) > 500 {
				t.Errorf("warnings %q, and %d inner returns", sites.Warnings, len(sites.InnerReturns))
			}
			expect := func(what string, addr uint64, text string, pattern *regexp.Regexp) {
				if !pattern.MatchString(text) {
					t.Errorf("%s at %#x is %q", what, addr, text)
				}
			}
			for _, addr := range sites.Exits {
				expect("an exit", addr, listing[addr], isReturn)
			}
			for _, addr := range sites.ArgumentExits {
				expect("an argument exit", addr, listing[addr], isJump)
			}
			for _, addr := range sites.InnerReturns {
				expect("the inner call that ends", addr, listing.before(addr), isCall)
			}
			for _, name := range []string{real.nests, real.jumps} {
				if name != "" && !slices.ContainsFunc(sites.Entries, func(entry Entry) bool { return entry.Name == name }) {
					t.Errorf("%s is no entry", name)
				}
			}
			for _, entry := range sites.Entries {
				checkEntry(t, entry, sites, listing)
				within := func(addr uint64) bool { return addr-entry.Addr < entry.Size }
				if entry.Name == real.nests && !slices.ContainsFunc(sites.InnerReturns, within) {
					t.Errorf("%s has no inner call", entry.Name)
				}
				if entry.Name == real.jumps && !entry.MayJump {
					t.Errorf("%s is not known to jump", entry.Name)
				}
			}
			checkOrdinaryUsers(t, f, sites)
			checkDecoder(t, f, listing)
		})
	}
}

func checkEntry(t *testing.T, entry Entry, sites *Sites, listing disassembly) {
	if text := listing[entry.At]; text == "" || entry.Emulated != isEmulated.MatchString(text) {
		t.Errorf("%s is probed at %q, and Emulated is %v", entry.Name, text, entry.Emulated)
	}
	if strings.HasPrefix(listing[entry.At], "test ") && entry.Name == "free" {
		t.Errorf("free's probe was not moved past its test for NULL")
	}
	for addr := entry.Addr; addr < entry.Addr+entry.Size && entry.Role != allocator.Free; addr++ {
		if isReturn.MatchString(listing[addr]) && !slices.Contains(sites.Exits, addr) {
			t.Errorf("the return of %s at %#x is no exit", entry.Name, addr)
		}
	}
}

func checkOrdinaryUsers(t *testing.T, f *objfile.File, sites *Sites) {
	for _, table := range []elf.SectionType{elf.SHT_DYNSYM, elf.SHT_SYMTAB} {
		for symbol := range f.Symbols(table) {
			if name := string(symbol.Name); strings.HasSuffix(name, "strdup") || strings.Contains(name, "fopen") {
				if slices.ContainsFunc(sites.InnerReturns, func(addr uint64) bool { return addr-symbol.Addr < symbol.Size }) {
					t.Errorf("%s's call of malloc is taken for an inner one", name)
				}
			}
		}
	}
}

// checkDecoder compares the length and flow of every instruction in the file with objdump's.
func checkDecoder(t *testing.T, f *objfile.File, listing disassembly) {
	img := newImage(f, architectures[f.ELF.Machine])
	addrs, unknown := slices.Sorted(maps.Keys(listing)), 0
	for i, addr := range addrs[:len(addrs)-1] {
		in, text := img.decode(img.code(addr), addr), listing[addr]
		want := flowNext
		switch first := text[0]; {
		case in.flow == flowUnknown:
			unknown++
			continue
		case in.flow == flowTrap || !strings.ContainsRune("abcdjlnrtx", rune(first)):
		case isReturn.MatchString(text):
			want = flowReturn
		case isCall.MatchString(text):
			want = flowCall
		case isJump.MatchString(text):
			want = flowJump
		case isBranch.MatchString(text):
			want = flowBranch
		}
		// objdump lists no gap between sections, and joins fwait to the instruction after it.
		next := addrs[i+1]
		endsRight := in.end == next || in.end < next && (want != flowNext || in.isCopy && in.writes == 0 || text[0] == 'f')
		if in.flow != flowTrap && (in.flow != want || !endsRight) {
			t.Errorf("%q at %#x to %#x has flow %d and ends at %#x", text, addr, next, in.flow, in.end)
		}
	}
	if unknown > len(addrs)/1000 {
		t.Errorf("%d of %d instructions are unknown", unknown, len(addrs))
	}
}

func BenchmarkPlan(b *testing.B) {
	for _, real := range realAllocators {
		b.Run(real.name, func(b *testing.B) {
			f := elftest.Open(b, real.path(b))
			for b.Loop() {
				plan(b, f, nil, true)
			}
		})
	}
}
