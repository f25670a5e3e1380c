package cpython

import (
	"bytes"
	"debug/elf"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/testenv"
)

func open(t testing.TB, path string) *objfile.File {
	t.Helper()
	file, err := objfile.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

// inspectStandIn builds testdata/interpreter.c as 3.13, but for the flags.
func inspectStandIn(t *testing.T, compiler string, flags ...string) (runtimes.Build, error) {
	path := filepath.Join(t.TempDir(), "libpython3.so")
	testenv.Run(t, compiler, append([]string{"-w", "-O2", "-shared", "-fPIC", "-o", path, "testdata/interpreter.c",
		"-DVERSION=0x030d00f0", "-DFREE_THREADED=0", "-DCODE_BYTES=200", "-DUNLIKELY=0"}, flags...)...)
	return inspect(open(t, path))
}

func TestKeyIsFoundHoweverItsReaderIsCompiled(t *testing.T) {
	for _, compiler := range []string{"gcc", "aarch64-linux-gnu-gcc"} {
		for _, flags := range []string{"-DUNLIKELY=1", "-fno-plt", "-fno-semantic-interposition", "-Og -fvisibility=protected -fno-omit-frame-pointer"} {
			found, err := inspectStandIn(t, compiler, strings.Fields(flags)...)
			if b, ok := found.(*build); err != nil || !ok || b.key != b.runtime.end-8 {
				t.Errorf("%s %s: %+v, %v", compiler, flags, found, err)
			}
		}
	}
}

func TestUnknownBuildsSayWhy(t *testing.T) {
	for flag, want := range map[string]string{
		"-DVERSION=0x030f00f0": "Python 3.15, and 3.10 to 3.14 are supported",
		"-DVERSION=0x030d00b1": "a preview of Python 3.13",
		"-DFREE_THREADED=1":    "free-threaded",
		"-DCODE_BYTES=216":     "unknown layout",
		"-DPy_Version=other":   "older than 3.10",
	} {
		if found, err := inspectStandIn(t, "gcc", flag); found != nil || err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("%s: got %v, %v; want an error with %q", flag, found, err, want)
		}
	}
	if found, err := inspect(open(t, testenv.Library(t, "libc.so.6"))); found != nil || err != nil {
		t.Errorf("libc: %v, %v", found, err)
	}
}

func TestThreadDataOfEachLibrary(t *testing.T) {
	const arm = "/usr/aarch64-linux-gnu"
	for _, c := range []struct {
		library, compiler string
		runner            []string
	}{
		{testenv.Library(t, "libc.so.6"), "gcc", nil},
		{"/lib/ld-musl-x86_64.so.1", "musl-gcc", nil},
		{arm + "/lib/libc.so.6", "aarch64-linux-gnu-gcc", []string{"qemu-aarch64", "-L", arm}},
	} {
		program := filepath.Join(t.TempDir(), "specific")
		testenv.Run(t, c.compiler, "-o", program, "testdata/specific.c")
		data := threadDataOf(open(t, c.library), elf.SHT_DYNSYM)
		command := append(c.runner, program, fmt.Sprint(data.offset), map[bool]string{false: "0", true: "1"}[data.musl])
		if printed := testenv.Run(t, command[0], command[1:]...); printed != "found\n" {
			t.Errorf("%s, with %+v: %q", c.library, data, printed)
		}
	}
}

// askPython prints a line for each code object of a large module, of which 3.11 knows the answers.
func askPython(t *testing.T, expression string) (source, printed string) {
	const script = `
import argparse, types
def show(c):
    print(%s)
    for inner in c.co_consts:
        if isinstance(inner, types.CodeType): show(inner)
show(compile(open(argparse.__file__).read(), "", "exec"))`
	python := testenv.Tool(t, "/usr/bin/python3")
	return testenv.Run(t, python, "-c", "import argparse; print(open(argparse.__file__).read())"), testenv.Run(t, python, "-c", fmt.Sprintf(script, expression))
}

func TestLinesMatchPythons(t *testing.T) {
	_, printed := askPython(t, "c.co_firstlineno, c.co_linetable.hex(), *(p[0] or 0 for p in c.co_positions())")
	instructions := 0
	for line := range strings.Lines(printed) {
		var c code
		fields := strings.NewReader(line)
		fmt.Fscanf(fields, "%d %x", &c.firstLine, &c.lineTable)
		for index, want := 0, 0; ; index++ {
			if _, err := fmt.Fscan(fields, &want); err != nil {
				break
			}
			if instructions++; c.line(11, index) != want {
				t.Fatalf("instruction %d of the code at line %d: line %d, want %d", index, c.firstLine, c.line(11, index), want)
			}
		}
	}
	if instructions < 10000 {
		t.Errorf("only %d instructions were checked", instructions)
	}
}

func TestNamesFromSourceMatchPythons(t *testing.T) {
	source, printed := askPython(t, "c.co_firstlineno, c.co_name, c.co_qualname")
	lines, nested := strings.Split(source, "\n"), 0
	for line := range strings.Lines(printed) {
		var first int
		var name, want string
		if fmt.Sscan(line, &first, &name, &want); name[0] == '<' {
			continue
		}
		if got := qualifiedName(lines, name, first); got != want {
			t.Errorf("line %d: %s, want %s", first, got, want)
		}
		if got := qualifiedName(lines, "renamed", first); got != "renamed" {
			t.Errorf("line %d: a function that is no longer there is %s", first, got)
		}
		nested += strings.Count(want, ".")
	}
	if nested < 100 {
		t.Errorf("only %d scopes were checked", nested)
	}
}

// The output and the memory are both the process's to choose.
func FuzzFrames(f *testing.F) {
	found, err := inspect(open(f, testenv.Tool(f, "/usr/bin/python3")))
	if err != nil {
		f.Fatal(err)
	}
	word := func(words ...uint64) (data []byte) {
		for _, w := range words {
			data = fmt.Appendf(data, "%c\x00\x00\x00\x00\x00\x00\x00", w)
		}
		return data
	}
	whole := word(1, 2, 0, 3, 4, 5, 6, 0, 2, 2, 7, asciiState, 1, 'f', asciiState, 1, 'g', 0)
	whole[5*8+4] = 9 // the first line
	for length := 0; length <= len(whole); length += 4 {
		f.Add(whole[:length], uint8(length))
	}
	f.Add(whole, uint8(1))
	f.Fuzz(func(t *testing.T, data []byte, series uint8) {
		b := *found.(*build)
		b.layout = layouts[10+int(series)%len(layouts)]
		r, _ := b.Attach(runtimes.Process{Memory: bytes.NewReader(data), Open: func(string) (*os.File, error) { return nil, os.ErrNotExist }})
		user := runtimes.Frame{PC: 1 << 50}
		frames := r.Frames(nil, []runtimes.Frame{user}, &runtimes.Sample{Captured: data})
		if natives := slices.DeleteFunc(frames, func(f runtimes.Frame) bool { return !f.IsNative() }); !slices.Equal(natives, []runtimes.Frame{user}) {
			t.Errorf("the native frames became %v", natives)
		}
	})
}
