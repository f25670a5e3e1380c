package debuginfo

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

// The symbolize package checks this one against llvm-symbolizer. These tests give it bad input.

var sectionNames = []string{"info", "abbrev", "line", "aranges", "str", "line_str", "str_offsets", "addr", "ranges", "rnglists"}

// separator parts the sections in a fuzzer's input, so that each can grow and shrink.
var separator = []byte("\nSECTION\n")

func dataOf(t *testing.T, joined []byte) *Data {
	headers := &elf.File{}
	contents := bytes.SplitN(joined, separator, len(sectionNames))
	var offset uint64
	for i, data := range contents {
		size := uint64(len(data))
		headers.Sections = append(headers.Sections, &elf.Section{SectionHeader: elf.SectionHeader{
			Name: ".debug_" + sectionNames[i], Offset: offset, Size: size, FileSize: size,
		}})
		offset += size
	}
	image := slices.Concat([]byte(elf.ELFMAG+"\x02\x01\x01"), make([]byte, 13), []byte{1}, make([]byte, 43))
	for _, s := range headers.Sections {
		s.Offset += uint64(len(image))
	}
	image = append(image, slices.Concat(contents...)...)
	file, err := objfile.Parse(bytes.NewReader(image), int64(len(image)), "image")
	if err != nil {
		t.Fatal(err)
	}
	file.ELF = headers
	store := spill.NewStore(os.TempDir())
	t.Cleanup(store.Close)
	return New(file, store.NewArena(), NewCache(1<<20))
}

// compiled returns the joined sections of a small C++ library, and the address of its code.
func compiled(t testing.TB, compiler, version string) (joined []byte, addr uint64) {
	source, library := filepath.Join(t.TempDir(), "a.cc"), filepath.Join(t.TempDir(), "a.so")
	os.WriteFile(source, []byte(`void g(int);
		namespace n { static void inner(int i) { g(i); if (i == 3) __builtin_trap(); g(2); } }
		void outer(int i) { n::inner(i + 1); g(3); } void other() { g(4); }`), 0o600)
	testenv.Run(t, compiler, "-O2", version, "-ffunction-sections", "-shared", "-nostdlib", "-fPIC", "-o", library, source)
	file, err := objfile.Open(library)
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	var sections [][]byte
	for _, name := range sectionNames {
		data, _ := file.Section(".debug_"+name, 1<<20)
		sections = append(sections, data)
	}
	for symbol := range file.Symbols(elf.SHT_SYMTAB) {
		if string(symbol.Name) == "_Z5outeri" {
			addr = symbol.Addr + symbol.Size/4
		}
	}
	return bytes.Join(sections, separator), addr
}

func FuzzLookup(f *testing.F) {
	for _, compiler := range []string{"gcc", "clang-19"} {
		for _, version := range []string{"-gdwarf-4", "-gdwarf-5"} {
			joined, addr := compiled(f, compiler, version)
			f.Add(joined, addr)
		}
	}
	f.Fuzz(func(t *testing.T, joined []byte, addr uint64) {
		d := dataOf(t, joined)
		d.SetSupplement(d.main.file)
		if frames, _ := d.Lookup(addr); len(frames) > maxInlineDepth+1 {
			t.Errorf("%d frames", len(frames))
		}
	})
}

func TestBrokenUnitDoesNotAffectTheOthers(t *testing.T) {
	joined, addr := compiled(t, "clang-19", "-gdwarf-5")
	want, err := dataOf(t, joined).Lookup(addr)
	if err != nil || len(want) == 0 {
		t.Fatal(want, err)
	}
	got, err := dataOf(t, append([]byte("\x04\x00\x00\x00junk"), joined...)).Lookup(addr)
	if !errors.Is(err, errMalformed) || fmt.Sprint(got) != fmt.Sprint(want) {
		t.Errorf("got %v, %v, want %v and an error", got, err, want)
	}
}

// Every function has the same long list of empty ranges: 10 GB of reading, from 1 MB.
func TestQuadraticFileIsGivenUp(t *testing.T) {
	const functions, listBytes = 10000, 1 << 20
	abbrevs := []byte{
		1, 0x11, 1, 0x11, byte(formAddr), 0x12, byte(formData1), 0, 0, // a unit with an address and a size
		2, 0x2e, 0, 0x55, byte(formSecOffset), 0, 0, 0, // a function with ranges
	}
	body := slices.Concat([]byte{4, 0, 0, 0, 0, 0, 8, 1, 0x10, 0, 0, 0, 0, 0, 0, 0, 1}, bytes.Repeat([]byte{2, 0, 0, 0, 0}, functions))
	sections := make([][]byte, len(sectionNames))
	sections[0], sections[1] = append([]byte{byte(len(body)), byte(len(body) >> 8), 0, 0}, body...), abbrevs
	sections[slices.Index(sectionNames, "ranges")] = append(bytes.Repeat([]byte{1}, listBytes), make([]byte, 16)...)
	if frames, err := dataOf(t, bytes.Join(sections, separator)).Lookup(0x10); !errors.Is(err, errOverBudget) {
		t.Errorf("got %v, %v", frames, err)
	}
}
