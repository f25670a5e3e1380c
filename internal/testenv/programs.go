package testenv

import (
	"bufio"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
)

// Library returns the path of a shared library that the test requires, such as "libjemalloc.so.2".
func Library(t testing.TB, name string) string {
	t.Helper()
	path := strings.TrimSpace(Run(t, "gcc", "-print-file-name="+name))
	if !filepath.IsAbs(path) {
		Missing(t, name)
	}
	return path
}

// Copy copies a file into a folder, as an executable, and returns the copy's path.
func Copy(t testing.TB, file, folder string) string {
	t.Helper()
	copied := filepath.Join(folder, filepath.Base(file))
	// In another process: a fork here while the copy is open would make it "text file busy".
	Run(t, "sh", "-c", `mkdir -p "$0" && rm -f "$2" && cp "$1" "$2" && chmod 755 "$2"`, folder, file, copied)
	return copied
}

// Build compiles a C or C++ program, optimised and without frame pointers, against its own copies
// of the C and C++ libraries. Probes attach by file, so none on it can reach another process.
// A flag that names a shared library, such as "libjemalloc.so.2", links a copy of that too.
func Build(t testing.TB, source string, flags ...string) string {
	t.Helper()
	folder, compiler := t.TempDir(), "gcc"
	Copy(t, Library(t, "libc.so.6"), folder)
	if filepath.Ext(source) == ".cc" {
		compiler = "g++"
		Copy(t, Library(t, "libstdc++.so.6"), folder)
	}
	args := []string{"-Wl,--disable-new-dtags,-rpath," + folder}
	for _, flag := range flags {
		if strings.HasPrefix(flag, "lib") {
			args = append(args, "-Wl,--no-as-needed", Copy(t, Library(t, flag), folder))
		} else {
			args = append(args, flag)
		}
	}
	return compile(t, compiler, source, folder, args)
}

// BuildMusl is Build for a C program on its own copy of musl.
func BuildMusl(t testing.TB, source string, flags ...string) string {
	t.Helper()
	Tool(t, "musl-gcc")
	machine := map[string]string{"amd64": "x86_64", "arm64": "aarch64"}[runtime.GOARCH]
	folder := t.TempDir()
	loader := Copy(t, "/lib/ld-musl-"+machine+".so.1", folder)
	return compile(t, "musl-gcc", source, folder, append(flags, "-Wl,--dynamic-linker="+loader))
}

func compile(t testing.TB, compiler, source, folder string, flags []string) string {
	t.Helper()
	binary := filepath.Join(folder, strings.TrimSuffix(filepath.Base(source), filepath.Ext(source)))
	Run(t, compiler, append([]string{"-O2", "-g", "-Wall", "-Werror", "-fomit-frame-pointer", "-fno-builtin",
		"-pthread", "-o", binary, source}, flags...)...)
	return binary
}

// Program is a running test program that prints a word at each checkpoint, and then waits for a
// line on its standard input.
type Program struct {
	*exec.Cmd
	t      testing.TB
	input  io.Writer
	output *bufio.Scanner
}

// StartProgram starts cmd and waits until it prints "ready".
func StartProgram(t testing.TB, cmd *exec.Cmd) *Program {
	t.Helper()
	input, err := cmd.StdinPipe()
	if err != nil {
		t.Fatal(err)
	}
	output, err := cmd.StdoutPipe()
	if err != nil {
		t.Fatal(err)
	}
	if cmd.Stderr == nil {
		cmd.Stderr = os.Stderr
	}
	Start(t, cmd)
	program := &Program{cmd, t, input, bufio.NewScanner(output)}
	program.Await("ready")
	return program
}

// Resume lets the program go on from its checkpoint.
func (p *Program) Resume() { io.WriteString(p.input, "\n") }

// Advance lets the program run to the checkpoint word, and returns what it printed on the way.
func (p *Program) Advance(word string) string {
	p.t.Helper()
	p.Resume()
	return p.Await(word)
}

// Await returns what the program prints before the line word.
func (p *Program) Await(word string) string {
	p.t.Helper()
	var printed strings.Builder
	for p.output.Scan() {
		if p.output.Text() == word {
			return printed.String()
		}
		printed.WriteString(p.output.Text() + "\n")
	}
	p.t.Fatalf("%s ended before %q: %v\n%s", p.Path, word, p.Wait(), &printed)
	return ""
}
