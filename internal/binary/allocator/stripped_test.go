package allocator

import (
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestAllocatorsAreKnownWithoutTheirSymbols(t *testing.T) {
	for library, want := range map[string]string{
		"libjemalloc.so.2": "jemalloc", "libtcmalloc_minimal.so.4": "tcmalloc", "libmimalloc.so.2": "mimalloc", "libstdc++.so.6": "",
	} {
		file, err := objfile.Open(testenv.Library(t, library))
		if err != nil {
			t.Fatal(err)
		}
		defer file.Close()
		if got := Stripped(file); got != want {
			t.Errorf("%s: got %q, want %q", library, got, want)
		}
	}
}
