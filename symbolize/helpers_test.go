package symbolize

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

// The frames at the call of malloc in store.c, with and without DWARF.
var (
	storeFrames = []string{"reserve", "grow", "hidden"}
	storeSymbol = []string{"hidden"}
)

// build runs a compiler, given with its flags, on a file of testdata.
func build(t testing.TB, source, command string) string {
	t.Helper()
	program := filepath.Join(t.TempDir(), "program")
	words := strings.Fields(command)
	source, _ = filepath.Abs(filepath.Join("testdata", source))
	testenv.Run(t, words[0], append(words[1:], "-o", program, source)...)
	return program
}

func buildStore(t testing.TB, flags string) string {
	return build(t, "store.c", "gcc -O2 -g -Wall -Werror "+flags)
}

// split returns a stripped copy of a program and its debug file, each in a folder of its own.
func split(t testing.TB, program string) (stripped, debug string) {
	stripped, debug = filepath.Join(t.TempDir(), "program"), filepath.Join(t.TempDir(), "program.debug")
	testenv.Run(t, "objcopy", "--only-keep-debug", program, debug)
	testenv.Run(t, "objcopy", "--strip-all", "--add-gnu-debuglink="+debug, program, stripped)
	return stripped, debug
}

func openELF(t testing.TB, path string) *objfile.File {
	t.Helper()
	file, err := objfile.Open(path)
	must(t, err)
	t.Cleanup(func() { file.Close() })
	return file
}

func newSymbolizer(t testing.TB, urls ...string) *Symbolizer {
	s := New(Options{DebuginfodURLs: urls, CacheDir: t.TempDir()})
	t.Cleanup(s.Close)
	return s
}

// add adds a file as a target whose root is the given folder would, and returns its key.
func add(t testing.TB, s *Symbolizer, path, root string) string {
	file := openELF(t, path)
	added := File{Key: file.ID, Path: path, Contents: file, Size: file.Size}
	if root != "" {
		added.Path = "/bin/program"
		added.Open = func(path string) (*os.File, error) { return os.Open(filepath.Join(root, path)) }
	}
	s.Add(added)
	return file.ID
}

// callOf returns the file offset of a program's first call of a library function.
func callOf(t testing.TB, program, callee string) uint64 {
	t.Helper()
	call := regexp.MustCompile(`(?m)^ *([0-9a-f]+):\s+(call|bl)\s.*<` + callee + `@`)
	match := call.FindStringSubmatch(testenv.Run(t, "objdump", "-d", "--no-show-raw-insn", program))
	if match == nil {
		t.Fatalf("%s does not call %s", program, callee)
	}
	addr, _ := strconv.ParseUint(match[1], 16, 64)
	offset, _ := openELF(t, program).Offset(addr)
	return offset
}

func functions(lines []Line) (names []string) {
	for _, line := range lines {
		names = append(names, line.Function)
	}
	return names
}

func wantFunctions(t testing.TB, lines []Line, want ...string) {
	t.Helper()
	if got := functions(lines); !slices.Equal(got, want) {
		t.Errorf("got functions %q, want %q", got, want)
	}
}

// wantProblem requires one problem that mentions text, or none if text is empty.
func wantProblem(t testing.TB, s *Symbolizer, text string) {
	t.Helper()
	problems := s.Status().Problems
	if len(problems) != min(len(text), 1) || text != "" && !strings.Contains(problems[0].Err.Error(), text) {
		t.Errorf("got problems %v, want %q", problems, text)
	}
}

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func install(t testing.TB, file, path string) { testenv.Run(t, "install", "-D", file, path) }
