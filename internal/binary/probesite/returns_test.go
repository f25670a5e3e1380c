package probesite

import (
	"debug/elf"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestReturnProbesNeedAProof(t *testing.T) {
	for _, machine := range machines {
		t.Run(machine, func(t *testing.T) {
			path := filepath.Join(t.TempDir(), "switches.so")
			testenv.Run(t, machine+"-linux-gnu-gcc", "-O2", "-shared", "-fPIC", "-o", path, "testdata/switches.c")
			f, list := elftest.Open(t, path), ""
			for symbol := range f.Symbols(elf.SHT_SYMTAB) {
				if name := string(symbol.Name); strings.Contains(name, "_order_") {
					list += "malloc=" + name + ","
				}
			}
			declared, err := allocator.ParseFunctions(list)
			if err != nil {
				t.Fatal(err)
			}
			sites := plan(t, f, declared, true)
			if len(sites.Entries) != 11 || len(sites.Warnings) > 0 {
				t.Errorf("%d entries, and warnings %q", len(sites.Entries), sites.Warnings)
			}
			for _, entry := range sites.Entries {
				if want := strings.HasPrefix(entry.Name, "in_order") || entry.Name == "je_malloc"; entry.ReturnProbe != want {
					t.Errorf("%s: ReturnProbe is %v", entry.Name, entry.ReturnProbe)
				}
			}
		})
	}
}

// An exit costs every call a single step, so the functions that programs call most must not need one.
func TestRealAllocatorsKeepTheirReturnProbes(t *testing.T) {
	for _, real := range realAllocators {
		t.Run(real.name, func(t *testing.T) {
			f := elftest.Open(t, real.path(t))
			entries := plan(t, f, nil, true).Entries
			if len(entries) == 0 {
				t.Fatalf("%d entries", len(entries))
			}
			for _, entry := range entries {
				if entry.Role != allocator.Free && !entry.Throws && !entry.ReturnProbe {
					t.Errorf("%s has no return probe", entry.Name)
				}
			}
		})
	}
}

func TestProbesKeepOffCalls(t *testing.T) {
	f := elftest.Open(t, assemble(t, "x86_64"))
	labels, declared := cases(t, f, "free_refused_start")
	for _, limits := range []Limits{{}, {NoCalls: true}} {
		sites, err := Plan(f, allocator.Find(f, declared), limits)
		if err != nil {
			t.Fatal(err)
		}
		want := labels["free_calls.at"]
		if limits.NoCalls {
			want = labels["free_calls"]
		}
		var got uint64
		for _, entry := range sites.Entries {
			if entry.Name == "free_calls" {
				got = entry.At
			}
		}
		if got != want {
			t.Errorf("within %+v the probe is at %#x, want %#x", limits, got, want)
		}
	}
}
