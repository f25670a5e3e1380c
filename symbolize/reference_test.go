package symbolize

import (
	"debug/elf"
	"encoding/json"
	"fmt"
	"os"
	"path"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

type referenceFrame struct {
	FunctionName, FileName string
	Line                   int
}

// agrees compares locations, and the names of inlined frames: the outermost is named by its symbol.
func agrees(got []Line, want []referenceFrame) bool {
	if len(got) != len(want) {
		return false
	}
	for i, w := range want {
		// llvm-symbolizer takes a file without a line from the symbol table, and repeats a relative folder.
		if got[i].Line != w.Line || w.Line != 0 && (got[i].File == "" || !strings.HasSuffix(path.Clean(w.FileName), strings.TrimLeft(got[i].File, "./"))) {
			return false
		}
		name := strings.TrimPrefix(w.FunctionName, "__GI_")
		if i < len(want)-1 && isMangled(name) && got[i].SystemName != name {
			return false
		}
	}
	return true
}

// compareWithLLVM checks addresses all over the functions of program, whose DWARF is also in reference.
func compareWithLLVM(t *testing.T, program, reference string) {
	t.Helper()
	const wantedAddresses = 3000
	var all, addrs []uint64
	for symbol := range openELF(t, reference).Symbols(elf.SHT_SYMTAB) {
		for i := uint64(0); symbol.Type == elf.STT_FUNC && i < symbol.Size; i += 3 {
			all = append(all, symbol.Addr+i)
		}
	}
	args := []string{"--output-style=JSON", "--no-demangle", "--no-debuginfod", "--obj=" + reference}
	for i := 0; i < len(all); i += len(all)/wantedAddresses + 1 {
		addrs, args = append(addrs, all[i]), append(args, fmt.Sprintf("%#x", all[i]))
	}
	var answers []struct{ Symbol []referenceFrame }
	must(t, json.Unmarshal([]byte(testenv.Run(t, "llvm-symbolizer-19", args...)), &answers))

	s, file := newSymbolizer(t), openELF(t, program)
	key := add(t, s, program, "")
	inlined, wrong := 0, 0
	for i, addr := range addrs {
		offset, _ := file.Offset(addr)
		got := s.Resolve(key, offset)
		if len(got) > 1 {
			inlined++
		}
		if !agrees(got, answers[i].Symbol) {
			if wrong++; wrong <= 3 {
				t.Errorf("%#x:\n got %v\nwant %v", addr, got, answers[i].Symbol)
			}
		}
	}
	if wrong > 0 || inlined == 0 {
		t.Errorf("of %d addresses, %d differ and %d are in inlined code", len(addrs), wrong, inlined)
	}
	wantProblem(t, s, "")
}

func TestCompilersAgreeWithLLVM(t *testing.T) {
	frames := map[string][]string{
		"store.c":  storeFrames,
		"shop.cc":  shopFrames,
		"depot.rs": {"depot::yard::Crate::fill", "depot::yard::deliver"},
	}
	for _, c := range []struct{ source, command string }{
		{"store.c", "gcc -O1 -gdwarf-2 -gstrict-dwarf"},
		{"store.c", "gcc -O2 -gdwarf-5 -gdwarf64 -no-pie"},
		{"store.c", "gcc -O2 -g -gz=zlib -Wl,-z,max-page-size=0x10000"},
		{"store.c", "clang-19 -O2 -g -fuse-ld=lld -Wl,--compress-debug-sections=zstd"},
		{"shop.cc", "g++ -O2 -gdwarf-4"},
		{"shop.cc", "g++ -O2 -gdwarf-5 -flto"},
		{"shop.cc", "clang++-19 -O2 -gdwarf-4 -ffunction-sections"},
		{"shop.cc", "clang++-19 -O2 -gdwarf-5 -flto -fuse-ld=lld"},
		{"depot.rs", "rustc -O -g"},
	} {
		t.Run(c.command, func(t *testing.T) {
			t.Parallel()
			program, callee := build(t, c.source, c.command), "valloc"
			if c.source == "store.c" {
				callee = "malloc"
			}
			compareWithLLVM(t, program, program)
			s := newSymbolizer(t)
			wantFunctions(t, s.Resolve(add(t, s, program, ""), callOf(t, program, callee)), frames[c.source]...)
		})
	}
}

// libcWithDebugFile returns the system's C library and what libc6-dbg has for it.
func libcWithDebugFile(t testing.TB) (libc, debug string) {
	libc = testenv.Library(t, "libc.so.6")
	debug = objfile.BuildIDPaths(openELF(t, libc).BuildID)[0]
	if _, err := os.Stat(debug); err != nil {
		testenv.Missing(t, "libc6-dbg")
	}
	return libc, debug
}

func TestLibcAgreesWithLLVM(t *testing.T) {
	t.Parallel()
	libc, debug := libcWithDebugFile(t)
	compareWithLLVM(t, libc, debug)
}

func TestDiscardedCodeNamesNothing(t *testing.T) {
	for _, version := range []string{"-gdwarf-4", "-gdwarf-5"} {
		program := buildStore(t, version+" -ffunction-sections -Wl,--gc-sections")
		s := newSymbolizer(t)
		key := add(t, s, program, "")
		wantFunctions(t, s.Resolve(key, callOf(t, program, "malloc")), storeFrames...)
		wantFunctions(t, s.Resolve(key, openELF(t, program).ELF.Section(".plt").Offset))
	}
}

// Only the DWARF is replaced, so the program from before dwz is the reference.
func TestDwz(t *testing.T) {
	t.Parallel()
	original := build(t, "shop.cc", "g++ -O2 -g")
	program := testenv.Copy(t, original, t.TempDir())
	shared := path.Join(path.Dir(program), "shared.debug")
	testenv.Run(t, "dwz", "-m", shared, "-r", program, testenv.Copy(t, original, t.TempDir()))
	compareWithLLVM(t, program, original)

	call := callOf(t, program, "valloc")
	s := newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, program, ""), call), shopFrames...)

	must(t, os.Remove(shared))
	s = newSymbolizer(t)
	wantFunctions(t, s.Resolve(add(t, s, program, ""), call), "shop::Cart::add")
	wantProblem(t, s, "no dwz file")
}
