package probesite

import (
	"debug/elf"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/allocator/elftest"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

var machines = []string{"x86_64", "aarch64"}

// unproved are the functions that go through a pointer or a symbol that another file may define.
var unproved = []string{"alloc_jumps", "alloc_escapes", "alloc_nests"}

func assemble(t testing.TB, machine string) string {
	path := filepath.Join(t.TempDir(), "cases.so")
	testenv.Run(t, machine+"-linux-gnu-gcc", "-shared", "-nostdlib", "-Wl,-z,max-page-size=16,-z,common-page-size=16",
		"-o", path, "testdata/"+machine+".S")
	return path
}

// cases reads the labels of an assembled file, and declares its functions but the one named skip.
func cases(t testing.TB, f *objfile.File, skip string) (labels map[string]uint64, declared []allocator.Function) {
	labels = map[string]uint64{}
	var list string
	for symbol := range f.Symbols(elf.SHT_SYMTAB) {
		name := string(symbol.Name)
		if labels[name] = symbol.Addr; symbol.Type != elf.STT_FUNC || name == skip {
			continue
		}
		if strings.HasPrefix(name, "alloc_") {
			list += "malloc=" + name + ","
		} else if strings.HasPrefix(name, "free_") {
			list += "free=" + name + ","
		}
	}
	declared, err := allocator.ParseFunctions(list)
	if err != nil {
		t.Fatal(err)
	}
	return labels, declared
}

func plan(t testing.TB, f *objfile.File, extra []allocator.Function, returnProbes bool) *Sites {
	t.Helper()
	found := allocator.Find(f, extra)
	if found == nil {
		t.Fatalf("no allocator in %s", f.Path)
	}
	sites, err := Plan(f, found, Limits{NoReturnProbes: !returnProbes})
	if err != nil {
		t.Fatal(err)
	}
	return sites
}

func TestAssemblyCases(t *testing.T) {
	for _, machine := range machines {
		t.Run(machine, func(t *testing.T) {
			f := elftest.Open(t, assemble(t, machine))
			labels, declared := cases(t, f, "free_refused_start")
			sites := plan(t, f, declared, false)
			if len(sites.Entries) != len(declared)-1 {
				t.Errorf("%d entries for %d functions, of which one only forwards", len(sites.Entries), len(declared))
			}
			for _, entry := range sites.Entries {
				if want := labels[entry.Name+".at"]; entry.At != want {
					t.Errorf("%s is probed at %#x, want %#x", entry.Name, entry.At, want)
				}
				if want := entry.Name == "alloc_jumps" || entry.Name == "alloc_escapes"; entry.MayJump != want {
					t.Errorf("%s: MayJump is %v", entry.Name, entry.MayJump)
				}
				if entry.Name == "alloc_argument_moves" && entry.SizeArg != 2 {
					t.Errorf("the size that moved to argument 2 is read from %d", entry.SizeArg)
				}
			}
			for prefix, got := range map[string][]uint64{
				"exit.": sites.Exits, "argument_exit.": sites.ArgumentExits, "inner.": sites.InnerReturns,
			} {
				var want []uint64
				for label, addr := range labels {
					if strings.HasPrefix(label, prefix) {
						want = append(want, addr)
					}
				}
				if slices.Sort(want); !slices.Equal(got, want) {
					t.Errorf("%s sites are %x, want %x", prefix, got, want)
				}
			}
			if len(sites.Warnings) != 1 || !strings.HasPrefix(sites.Warnings[0], "alloc_escapes ") {
				t.Errorf("warnings are %q, want one for alloc_escapes", sites.Warnings)
			}
			// Only the unproved functions need their exits whatever the kernel.
			sites = plan(t, f, declared, true)
			if len(sites.Entries) != len(declared)-1 {
				t.Errorf("%d entries with return probes, for %d functions", len(sites.Entries), len(declared))
			}
			for _, entry := range sites.Entries {
				if want := strings.HasPrefix(entry.Name, "alloc_") && !slices.Contains(unproved, entry.Name); entry.ReturnProbe != want {
					t.Errorf("%s: ReturnProbe is %v", entry.Name, entry.ReturnProbe)
				}
			}
			if len(sites.ArgumentExits) > 0 || slices.Contains(sites.Exits, labels["exit.2"]) {
				t.Errorf("functions with return probes still have exits: %+v", sites)
			}

			_, declared = cases(t, f, "")
			if _, err := Plan(f, allocator.Find(f, declared), Limits{}); err == nil || !strings.Contains(err.Error(), "free_refused_start") {
				t.Errorf("a free that cannot be probed gives %v", err)
			}
		})
	}
}

func TestNoReturnProbeAboveAThrow(t *testing.T) {
	f := elftest.Open(t, assemble(t, "x86_64"))
	declared, err := allocator.ParseFunctions("new=alloc_after_endbr, malloc=alloc_jumps, malloc=alloc_nests, malloc=alloc_loops")
	if err != nil {
		t.Fatal(err)
	}
	entries := plan(t, f, declared, true).Entries
	if len(entries) != len(declared) {
		t.Fatalf("%d entries", len(entries))
	}
	for _, entry := range entries {
		if entry.ReturnProbe != (entry.Name == "alloc_loops") {
			t.Errorf("%s: ReturnProbe is %v", entry.Name, entry.ReturnProbe)
		}
	}
}

func FuzzPlan(f *testing.F) {
	var declared []allocator.Function
	var seeds []string
	for _, machine := range machines {
		path := assemble(f, machine)
		_, functions := cases(f, elftest.Open(f, path), "free_refused_start")
		declared = append(declared, functions...)
		seeds = append(seeds, path)
	}
	elftest.Fuzz(f, seeds, func(t *testing.T, file *objfile.File) {
		found := allocator.Find(file, declared)
		if found == nil {
			return
		}
		sites, err := Plan(file, found, Limits{NoReturnProbes: true})
		if err != nil {
			return
		}
		for i, entry := range sites.Entries {
			if entry.At < entry.Addr || i > 0 && entry.At <= sites.Entries[i-1].At {
				t.Errorf("%s at %#x is probed at %#x, out of order", entry.Name, entry.Addr, entry.At)
			}
		}
	})
}
