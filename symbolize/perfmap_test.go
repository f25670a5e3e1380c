package symbolize

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func addPerfMap(t testing.TB, s *Symbolizer) (path string) {
	path = filepath.Join(t.TempDir(), "perf-1.map")
	s.AddPerfMap("jit", func() (*os.File, error) { return os.Open(path) })
	return path
}

func TestPerfMap(t *testing.T) {
	s := newSymbolizer(t)
	path := addPerfMap(t, s)
	wantFunctions(t, s.Resolve("jit", 0x1000))

	file, err := os.Create(path)
	must(t, err)
	defer file.Close()
	write := func(text string) {
		file.WriteString(text)
		s.RefreshPerfMap("jit")
	}
	file.WriteString("1000 100 JS:*first /app/@x/a.js:1\nnonsense\n0x2000 0x10 _ZN3jit4codeEv\n")
	testenv.Eventually(t, "Resolve to see the map", func() bool { return s.Resolve("jit", 0x1000) != nil })
	wantFunctions(t, s.Resolve("jit", 0x10ff), "JS:*first /app/@x/a.js:1")
	wantFunctions(t, s.Resolve("jit", 0x1100))
	wantFunctions(t, s.Resolve("jit", 0x2000), "jit::code")

	write("f00 200 sec")
	wantFunctions(t, s.Resolve("jit", 0x10ff), "JS:*first /app/@x/a.js:1")
	write("ond\n3000 1 " + strings.Repeat("x", 3*maxPerfLineBytes) + "\n")
	wantFunctions(t, s.Resolve("jit", 0x10ff), "second")
	wantFunctions(t, s.Resolve("jit", 0x3000), strings.Repeat("x", maxNameBytes-3)+"...")

	must(t, os.Remove(path))
	for i := range 2 * maxPerfMapRuns {
		write(fmt.Sprintf("4000 10 round%d\n", i))
		wantFunctions(t, s.Resolve("jit", 0x4000), fmt.Sprint("round", i))
	}
	wantFunctions(t, s.Resolve("jit", 0x10ff), "second")
	wantProblem(t, s, "")

	must(t, file.Truncate(maxPerfMapBytes+1))
	s.RefreshPerfMap("jit")
	wantFunctions(t, s.Resolve("jit", 0x10ff))
	wantProblem(t, s, "over the limit")
}

func TestPerfMapWrittenAgain(t *testing.T) {
	s := newSymbolizer(t)
	path := addPerfMap(t, s)
	for _, name := range []string{"long", "longer", "short", "equal"} {
		must(t, os.WriteFile(path, []byte("10 10 "+name+"\n"), 0o600))
		s.RefreshPerfMap("jit")
		wantFunctions(t, s.Resolve("jit", 0x10), name)
	}
}

func FuzzPerfMap(f *testing.F) {
	f.Add("10 8 a\n0x14 ffffffffffffffff b\n12 4 c", uint64(0x14))
	s := newSymbolizer(f)
	path := addPerfMap(f, s)
	f.Fuzz(func(t *testing.T, text string, addr uint64) {
		os.Remove(path)
		must(t, os.WriteFile(path, []byte(text), 0o600))
		s.RefreshPerfMap("jit")
		for _, line := range s.Resolve("jit", addr) {
			if !strings.Contains(text, line.SystemName) || len(line.Function) > maxNameBytes {
				t.Errorf("got %v", line)
			}
		}
	})
}

func TestUntrustedPerfMapIsAProblemUntilReplaced(t *testing.T) {
	s, path := newSymbolizer(t), filepath.Join(t.TempDir(), "perf-1.map")
	must(t, os.WriteFile(path, []byte("1000 10 compiled\n"), 0o644))
	isTrusted := false
	s.AddPerfMap("jit", func() (*os.File, error) {
		if !isTrusted {
			return nil, fmt.Errorf("%w, because it is stale", proc.ErrUntrusted)
		}
		return os.Open(path)
	})
	wantFunctions(t, s.Resolve("jit", 0x1000))
	wantProblem(t, s, "because it is stale")
	isTrusted = true
	s.RefreshPerfMap("jit")
	wantFunctions(t, s.Resolve("jit", 0x1000), "compiled")
	wantProblem(t, s, "")
}
