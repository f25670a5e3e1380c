package unwind

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"sort"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

// toolchain builds and runs programs for one machine.
type toolchain struct {
	machine  elf.Machine
	compiler string
	emulator []string
}

var (
	hostMachine = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]

	gcc   = toolchain{hostMachine, "gcc", nil}
	gxx   = toolchain{hostMachine, "g++", nil}
	clang = toolchain{hostMachine, "clang-19", nil}
	musl  = toolchain{hostMachine, "musl-gcc", nil}
	arm64 = toolchain{elf.EM_AARCH64, "aarch64-linux-gnu-gcc", []string{"qemu-aarch64", "-L", "/usr/aarch64-linux-gnu"}}
)

func (c toolchain) build(t testing.TB, source string, flags ...string) string {
	output := filepath.Join(t.TempDir(), "built")
	testenv.Run(t, c.compiler, append([]string{"-O2", "-Wall", "-Werror", "-fomit-frame-pointer", "-fno-builtin",
		"-pthread", "-o", output, filepath.Join("testdata", source)}, flags...)...)
	return output
}

// run returns the recordings that a program makes, by name.
func (c toolchain) run(t testing.TB, command ...string) map[string]*recording {
	folder := t.TempDir()
	if c.emulator != nil {
		testenv.Tool(t, c.emulator[0])
	}
	testenv.Run(t, "env", append(append([]string{"-C", folder}, c.emulator...), command...)...)
	entries, err := os.ReadDir(folder)
	if err != nil {
		t.Fatal(err)
	}
	recordings, tables := map[string]*recording{}, map[string]*Table{}
	for _, entry := range entries {
		recordings[entry.Name()] = readRecording(t, filepath.Join(folder, entry.Name()), tables)
	}
	return recordings
}

type mapping struct {
	start, end, offset uint64
	table              *Table
}

// recording is what testdata/record.h writes. It is the Space of its own stack.
type recording struct {
	regs     Registers
	stack    []byte
	mappings []mapping
}

func readRecording(t testing.TB, path string, tables map[string]*Table) *recording {
	data, err := os.ReadFile(path)
	if err != nil {
		t.Fatal(err)
	}
	r := &recording{}
	n, err := binary.Decode(data, binary.LittleEndian, &r.regs)
	if err != nil {
		t.Fatal(err)
	}
	length, rest := binary.LittleEndian.Uint64(data[n:]), data[n+8:]
	r.stack = rest[:length]
	for line := range strings.Lines(string(rest[length:])) {
		var m mapping
		var access, ignored, file string
		fmt.Sscanf(line, "%x-%x %s %x %s %s %s", &m.start, &m.end, &access, &m.offset, &ignored, &ignored, &file)
		if !strings.Contains(access, "x") {
			continue
		}
		if filepath.IsAbs(file) && tables[file] == nil {
			tables[file] = NewTable(openFile(t, file))
		}
		m.table = tables[file]
		r.mappings = append(r.mappings, m)
	}
	return r
}

func openFile(t testing.TB, path string) *objfile.File {
	f, err := objfile.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

func (r *recording) Code(pc uint64) (*Table, uint64, bool) {
	i := sort.Search(len(r.mappings), func(i int) bool { return pc < r.mappings[i].end })
	if i == len(r.mappings) || pc < r.mappings[i].start {
		return nil, 0, false
	}
	return r.mappings[i].table, pc - r.mappings[i].start + r.mappings[i].offset, true
}

func newUnwinder(t testing.TB, machine elf.Machine) *Unwinder {
	u, err := New(machine)
	if err != nil {
		t.Fatal(err)
	}
	return u
}

func (r *recording) walk(u *Unwinder) ([]uint64, bool) { return u.Walk(&r.regs, true, r.stack, r, nil) }

// name gives the functions of our own programs by name, and others as "lib:" and their names.
func (r *recording) name(pc uint64) (name string) {
	table, offset, _ := r.Code(pc)
	if table == nil {
		return "jit"
	}
	if filepath.Base(table.file.Path) != "built" {
		name = "lib:"
	}
	addr, _ := table.file.Addr(offset)
	for _, kind := range []elf.SectionType{elf.SHT_SYMTAB, elf.SHT_DYNSYM} {
		for symbol := range table.file.Symbols(kind) {
			if symbol.Type == elf.STT_FUNC && addr-symbol.Addr < symbol.Size {
				whole, _, _ := bytes.Cut(symbol.Name, []byte(".")) // GCC's name.cold and name.part.0
				return name + string(whole)
			}
		}
	}
	return name + "?"
}

// expect compares a stack with a regular expression for its names, each followed by a space. In it
// "~ " stands for the C library's frames, and the last word is "end" or "truncated".
func expect(t *testing.T, u *Unwinder, recordings map[string]*recording, scene, library, want string) {
	t.Helper()
	r := recordings[scene]
	if r == nil {
		t.Errorf("%s was not recorded", scene)
		return
	}
	pcs, complete := r.walk(u)
	var got strings.Builder
	for _, pc := range pcs {
		got.WriteString(r.name(pc) + " ")
	}
	got.WriteString(map[bool]string{true: "end", false: "truncated"}[complete])
	if !regexp.MustCompile("^" + strings.ReplaceAll(want, "~ ", "("+library+" )+") + "$").MatchString(got.String()) {
		t.Errorf("%s:\n got %s\nwant %s", scene, &got, want)
	}
}
