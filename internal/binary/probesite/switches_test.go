package probesite

import (
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestKnownAllocatorThatSwitchesStacksHasNoReturnProbe(t *testing.T) {
	for _, machine := range machines {
		for _, yield := range []string{"yield_by_context", "yield_in_assembly", "yield_in_library", "never_yield"} {
			t.Run(machine+"/"+yield, func(t *testing.T) {
				path := filepath.Join(t.TempDir(), "yielding.so")
				testenv.Run(t, machine+"-linux-gnu-gcc", "-O2", "-shared", "-fPIC", "-DYIELD="+yield, "-o", path, "testdata/yielding.c")
				sites := plan(t, elftest.Open(t, path), nil, true)
				index := slices.IndexFunc(sites.Entries, func(entry Entry) bool { return entry.Name == "je_malloc" })
				if index < 0 || sites.Entries[index].ReturnProbe != (yield == "never_yield") {
					t.Errorf("got entries %+v", sites.Entries)
				}
			})
		}
	}
}
