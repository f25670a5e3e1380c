// Package elftest opens and fuzzes ELF files for the tests of the packages that analyse allocators.
package elftest

import (
	"bytes"
	"os"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// Open opens a file until the test ends.
func Open(t testing.TB, path string) *objfile.File {
	t.Helper()
	f, err := objfile.Open(path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { f.Close() })
	return f
}

// Fuzz runs check on those mutations of the seed files whose headers still parse.
func Fuzz(f *testing.F, seeds []string, check func(*testing.T, *objfile.File)) {
	for _, path := range seeds {
		contents, err := os.ReadFile(path)
		if err != nil {
			f.Fatal(err)
		}
		f.Add(contents)
	}
	f.Fuzz(func(t *testing.T, contents []byte) {
		if file, err := objfile.Parse(bytes.NewReader(contents), int64(len(contents)), "fuzz"); err == nil {
			check(t, file)
		}
	})
}
