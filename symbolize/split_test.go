package symbolize

import (
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

var shopFrames = []string{"shop::(anonymous namespace)::Shelf::stock", "shop::Box<int>::wrap", "shop::Cart::add"}

// buildSplit links shop.cc after another unit, so that none of its offsets in shared sections is zero.
func buildSplit(t *testing.T, command string) (program string, dwoFiles []string) {
	folder, words := t.TempDir(), strings.Fields(command+" -O2 -gsplit-dwarf -ffunction-sections -c")
	for _, source := range []string{"store.c", "shop.cc"} {
		source, _ = filepath.Abs(filepath.Join("testdata", source))
		compiler := exec.Command(words[0], append(words[1:], source)...)
		if compiler.Dir = folder; strings.HasSuffix(source, ".c") {
			compiler.Args = append(compiler.Args, "-Dmain=other")
		}
		if output, err := compiler.CombinedOutput(); err != nil {
			t.Fatal(err, string(output))
		}
	}
	program = filepath.Join(t.TempDir(), "program")
	testenv.Run(t, "g++", "-o", program, folder+"/store.o", folder+"/shop.o")
	return program, []string{folder + "/store.dwo", folder + "/shop.dwo"}
}

func TestSplitDWARF(t *testing.T) {
	for compiler, packer := range map[string]string{
		"gcc -gdwarf-4": "dwp", "gcc -gdwarf-5 -gz -fdebug-types-section": "", "clang-19 -gdwarf-4": "llvm-dwp-19", "clang-19 -gdwarf-5": "llvm-dwp-19",
	} {
		t.Run(compiler, func(t *testing.T) {
			t.Parallel()
			program, dwoFiles := buildSplit(t, compiler)
			check := func(problem string, want ...string) {
				t.Helper()
				s := newSymbolizer(t)
				lines := s.Resolve(add(t, s, program, ""), callOf(t, program, "valloc"))
				wantFunctions(t, lines, want...)
				wantProblem(t, s, problem)
				for _, line := range lines {
					if filepath.Base(line.File) != "shop.cc" || line.Line == 0 {
						t.Errorf("%s is at %s:%d", line.Function, line.File, line.Line)
					}
				}
			}
			check("", shopFrames...)
			if packer != "" {
				testenv.Run(t, packer, append([]string{"-o", program + ".dwp"}, dwoFiles...)...)
			}
			// Another unit's file takes the place of the right one.
			must(t, os.Rename(dwoFiles[0], dwoFiles[1]))
			if packer != "" {
				check("", shopFrames...)
				compareWithLLVM(t, program, program)
				must(t, os.Remove(program+".dwp"))
			}
			check("no shop.dwo of this build", "shop::Cart::add")
		})
	}
}

func TestDamagedPackageLosesOnlyItsNames(t *testing.T) {
	t.Parallel()
	program, dwoFiles := buildSplit(t, "clang-19 -gdwarf-5")
	testenv.Run(t, "llvm-dwp-19", append([]string{"-o", program + ".dwp"}, dwoFiles...)...)
	must(t, os.Remove(dwoFiles[1]))
	whole, err := os.ReadFile(program + ".dwp")
	must(t, err)
	index, call := openELF(t, program+".dwp").ELF.Section(".debug_cu_index"), callOf(t, program, "valloc")
	for at := index.Offset; at < index.Offset+index.Size; at += 3 {
		whole[at] ^= 0x81
		must(t, os.WriteFile(program+".dwp", whole, 0o600))
		whole[at] ^= 0x81
		s := newSymbolizer(t)
		if got := functions(s.Resolve(add(t, s, program, ""), call)); len(got) == 0 || got[len(got)-1] != "shop::Cart::add" {
			t.Errorf("with byte %d of the index changed: %q, %v", at-index.Offset, got, s.Status().Problems)
		}
	}
}

func TestZdebugSections(t *testing.T) {
	t.Parallel()
	original, program := buildStore(t, ""), filepath.Join(t.TempDir(), "program")
	testenv.Run(t, "objcopy", "--compress-debug-sections=zlib-gnu", original, program)
	if openELF(t, program).ELF.Section(".zdebug_info") == nil {
		t.Fatal("objcopy compressed nothing")
	}
	compareWithLLVM(t, program, original)
}

func TestRangesThatStartWithAnEmptyOne(t *testing.T) {
	t.Parallel()
	program := build(t, "loop.c", "gcc -O2 -gdwarf-4 -shared -fPIC")
	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, program, ""), callOf(t, program, "malloc")), "take", "take_all", "fill")
}
