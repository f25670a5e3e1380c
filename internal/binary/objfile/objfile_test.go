package objfile

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// library links assembly into a small shared library, and returns its path.
func library(t testing.TB, assembly string, flags ...string) string {
	source, path := filepath.Join(t.TempDir(), "a.s"), filepath.Join(t.TempDir(), "a.so")
	os.WriteFile(source, []byte(assembly+"\n.section .note.GNU-stack\n"), 0o600)
	testenv.Run(t, "gcc", append(flags, "-shared", "-nostdlib", "-Wl,-z,noseparate-code,-z,norelro", "-o", path, source)...)
	return path
}

const threeFunctions = ".globl one, two, three; one: nop; two: nop; three: nop"

func contentsOf(t testing.TB, path string) []byte {
	image, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	return image
}

func parse(t testing.TB, image []byte) *File {
	t.Helper()
	file, err := Parse(bytes.NewReader(image), int64(len(image)), "image")
	if err != nil {
		t.Fatal(err)
	}
	return file
}

func listed(file *File, kind elf.SectionType) (list []string) {
	for symbol := range file.Symbols(kind) {
		list = append(list, fmt.Sprint(string(symbol.Name), " ", symbol.Addr, symbol.Size, symbol.Defined))
	}
	return list
}

func wantLikeStandardLibrary(t *testing.T, got []string, read func() ([]elf.Symbol, error)) {
	t.Helper()
	symbols, err := read()
	want := []string{" 0 0 false"}
	for _, s := range symbols {
		want = append(want, fmt.Sprint(s.Name[:min(len(s.Name), maxNameBytes)], " ", s.Value, s.Size, s.Section != elf.SHN_UNDEF))
	}
	if err != nil || !slices.Equal(got, want) {
		t.Errorf("got %d symbols that differ from the %d of debug/elf: %v", len(got), len(want), err)
	}
}

func allocatedBy(work func()) uint64 {
	var before, after runtime.MemStats
	runtime.ReadMemStats(&before)
	work()
	runtime.ReadMemStats(&after)
	return after.TotalAlloc - before.TotalAlloc
}

func TestHugeStringTable(t *testing.T) {
	var assembly strings.Builder
	for i := 0; assembly.Len() < 2*wholeStringBytes; i++ {
		fmt.Fprintf(&assembly, "f%d%s: nop\n", i, strings.Repeat("x", i*37%(maxNameBytes+1000)))
	}
	file := parse(t, contentsOf(t, library(t, assembly.String())))
	wantLikeStandardLibrary(t, listed(file, elf.SHT_SYMTAB), file.ELF.Symbols)
	if n := allocatedBy(func() {
		for range file.Symbols(elf.SHT_SYMTAB) {
		}
	}); n > 1<<20 {
		t.Errorf("allocated %d bytes", n)
	}
}

func TestDamagedSectionHeadersKeepDynamicSymbols(t *testing.T) {
	const shoffAt, shnumAt, shstrndxAt = 0x28, 0x3c, 0x3e
	damages := map[string]func(image []byte) []byte{
		"cut off":      func(b []byte) []byte { return b[:len(b)-70] },
		"far away":     func(b []byte) []byte { b[shoffAt+7] = 0xff; return b },
		"too many":     func(b []byte) []byte { b[shnumAt] = 0; return b },
		"no such name": func(b []byte) []byte { b[shstrndxAt] = 1; return b },
		"huge names": func(b []byte) []byte {
			names := binary.LittleEndian.Uint64(b[shoffAt:]) + 64*uint64(b[shstrndxAt])
			b[names+32+3] = 0x7f
			return b
		},
	}
	for _, path := range []string{
		testenv.Library(t, "libc.so.6"),
		library(t, threeFunctions, "-Wl,--build-id,--hash-style=gnu"),
		library(t, threeFunctions, "-Wl,--build-id,--hash-style=sysv"),
	} {
		intact := parse(t, contentsOf(t, path))
		for name, damage := range damages {
			file := parse(t, damage(contentsOf(t, path)))
			if intact.Damage != nil || file.Damage == nil || file.BuildID == "" || file.BuildID != intact.BuildID {
				t.Errorf("%s, %s: damage %v, build ID %q", path, name, file.Damage, file.BuildID)
			}
			wantLikeStandardLibrary(t, listed(file, elf.SHT_DYNSYM), intact.ELF.DynamicSymbols)
		}
	}
}

func TestAddressesAndIdentity(t *testing.T) {
	image := contentsOf(t, library(t, `.data; .ascii "payload"`, "-Wl,--build-id=none"))
	file := parse(t, image)
	data := file.ELF.Section(".data")
	addr, _ := file.Addr(data.Offset)
	offset, _ := file.Offset(data.Addr)
	if addr != data.Addr || offset != data.Offset || addr == offset || string(file.ReadAddr(addr, 1<<40)) != "payload" {
		t.Errorf("address %#x, offset %#x, contents %q", addr, offset, file.ReadAddr(addr, 1<<40))
	}
	if _, ok := file.Addr(uint64(file.Size)); ok {
		t.Error("the end of the file has an address")
	}
	if _, err := file.Section(".data", 6); err == nil {
		t.Error("read a section over the limit")
	}
	if other := parse(t, bytes.Replace(image, []byte("payload"), []byte("PAYLOAD"), 1)); file.BuildID != "" || other.ID == file.ID {
		t.Errorf("build ID %q, IDs %q and %q", file.BuildID, file.ID, other.ID)
	}
	image[elf.EI_CLASS] = byte(elf.ELFCLASS32)
	if _, err := Parse(bytes.NewReader(image), file.Size, "image"); !errors.Is(err, ErrClass) {
		t.Errorf("a 32-bit file: %v", err)
	}
}

func FuzzParse(f *testing.F) {
	path := library(f, threeFunctions, "-Wl,--build-id,--hash-style=gnu")
	image := contentsOf(f, path)
	f.Add(image[:len(image)-1])
	testenv.Run(f, "xz", "--keep", path)
	testenv.Run(f, "objcopy", "--add-section", ".gnu_debugdata="+path+".xz", path)
	f.Add(contentsOf(f, path))
	f.Fuzz(func(t *testing.T, image []byte) {
		file, err := Parse(bytes.NewReader(image), int64(len(image)), "image")
		if err != nil {
			return
		}
		for _, kind := range []elf.SectionType{elf.SHT_SYMTAB, elf.SHT_DYNSYM} {
			table, _ := file.SymbolTable(kind)
			var index uint64
			for symbol := range file.Symbols(kind) {
				if at := table.At(index); !bytes.Equal(at.Name, symbol.Name) || at.Addr != symbol.Addr {
					t.Fatalf("symbol %d is %v in order and %v by index", index, symbol, at)
				}
				file.ReadAddr(symbol.Addr, symbol.Size)
				index++
			}
		}
		for _, section := range file.ELF.Sections {
			file.Section(section.Name, 1<<20)
		}
		if contents, size, _ := file.MiniDebugInfo(); contents != nil {
			if n, _ := io.Copy(io.Discard, contents); n > size {
				t.Errorf("unpacked %d bytes of %d", n, size)
			}
		}
	})
}
