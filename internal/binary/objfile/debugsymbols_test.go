package objfile

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// hiddenFunctions is two local functions with unwind information, 64 instructions in all.
func hiddenFunctions(first int) string {
	const function = ".type %[1]s, %%function; %[1]s: .cfi_startproc; .rept %[2]d; nop; .endr; .cfi_endproc; .size %[1]s, .-%[1]s\n"
	return fmt.Sprintf(function, "first", first) + fmt.Sprintf(function, "second", 64-first)
}

func TestSymbolsOfADebugFile(t *testing.T) {
	const id, otherID, noID = "-Wl,--build-id=0x0123456789", "-Wl,--build-id=0x9876543210", "-Wl,--build-id=none"
	const byID = DebugFolder + "/.build-id/01/23456789.debug"
	for _, c := range []struct {
		name, id, debugID, debugCode, place string
		want                                int
	}{
		{"by build ID", id, id, hiddenFunctions(16), byID, 2},
		{"by link", id, id, hiddenFunctions(16), "/lib/.debug/a.debug", 2},
		{"by checksum", noID, "", "", "/lib/a.debug", 2},
		{"other checksum", noID, noID, hiddenFunctions(16) + "third:", "/lib/a.debug", 0},
		{"other build ID", id, otherID, hiddenFunctions(16), byID, 0},
		{"same ID, more code", id, id, hiddenFunctions(16) + "nop", byID, 0},
		{"same ID, functions moved", id, id, hiddenFunctions(24), byID, 0},
	} {
		t.Run(c.name, func(t *testing.T) {
			t.Parallel()
			path, root, debug := library(t, hiddenFunctions(16), c.id), t.TempDir(), filepath.Join(t.TempDir(), "a.debug")
			testenv.Run(t, "objcopy", "--only-keep-debug", path, debug)
			testenv.Run(t, "objcopy", "--strip-all", "--add-gnu-debuglink="+debug, path)
			if c.debugCode != "" {
				testenv.Run(t, "objcopy", "--only-keep-debug", library(t, c.debugCode, c.debugID), debug)
			}
			testenv.Run(t, "install", "-D", debug, root+c.place)
			file, err := Open(path)
			if err != nil {
				t.Fatal(err)
			}
			file.Path, file.Root = "/lib/a.so", func(path string) (*os.File, error) { return os.Open(root + path) }
			found := 0
			for range file.Functions() {
				found++
			}
			if found != c.want {
				t.Errorf("got %d functions, want %d", found, c.want)
			}
			for symbol := range file.WithoutDebugFile().Functions() {
				t.Errorf("got %s without the debug file", symbol.Name)
			}
			file.Close()
			if file.SymbolFile().OS().Close() == nil {
				t.Error("the debug file is still open")
			}
		})
	}
}
