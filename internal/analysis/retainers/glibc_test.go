package retainers

import (
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/analysis/retainers/glibcheap"
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func start(t testing.TB, binary string, args ...string) *testenv.Program {
	t.Helper()
	testenv.Root(t)
	return testenv.StartProgram(t, exec.Command(binary, args...))
}

// tryAnalyze waits for the program to block, since on its way there it has leftovers in registers.
func tryAnalyze(t testing.TB, pid int, options Options) (*Result, error) {
	t.Helper()
	p, err := proc.Open(pid)
	if err != nil {
		t.Fatal(err)
	}
	defer p.Close()
	testenv.Eventually(t, "the program to wait", func() bool {
		status, _ := p.Status()
		return strings.HasPrefix(status["State"], "S")
	})
	if options.MaxPause == 0 {
		options.MaxPause = 20 * DefaultMaxPause
	}
	return Analyze(t.Context(), p, options)
}

func mustAnalyze(t testing.TB, pid int, options Options) *Result {
	t.Helper()
	result, err := tryAnalyze(t, pid, options)
	if err != nil {
		t.Fatal(err)
	}
	return result
}

func reportOf(r *Result) string {
	var text strings.Builder
	r.WriteReport(&text)
	return text.String()
}

// checkHolders compares with what a program such as holders.c says of itself, to the byte.
func checkHolders(t *testing.T, cmd *exec.Cmd) *Result {
	testenv.Root(t)
	program := testenv.StartProgram(t, cmd)
	lines := strings.Split(strings.TrimSpace(program.Advance("told")), "\n")
	pid, _ := strconv.Atoi(lines[0])
	result := mustAnalyze(t, pid, Options{})
	program.Advance("alive")
	if len(lines) < 2 {
		t.Fatal("the program told of no holder")
	}
	for _, line := range lines[1:] {
		var want, got Amount
		fmt.Sscan(line, &want.Objects, &want.Bytes)
		name := strings.SplitN(line, " ", 3)[2]
		for _, root := range result.Roots {
			if strings.HasPrefix(root.Name, name) {
				got.Add(root.Retained)
			}
		}
		// glibc has a few small blocks of its own for each thread.
		extra := Amount{Objects: got.Objects - want.Objects, Bytes: got.Bytes - want.Bytes}
		isGlibcs := (name == "[TLS of thread" || name == "[anonymous memory]") && extra.Objects > 0 && extra.Objects <= 3 && extra.Bytes < 1500
		if got != want && !isGlibcs && !(name == Unreachable && isTcmallocsLeak(result, extra)) {
			t.Errorf("%s retains %v (%.0f bytes), want %v (%.0f bytes)", name, got, got.Bytes, want, want.Bytes)
		}
	}
	if result.RSS > 64<<20 {
		t.Errorf("RSS is %d: untouched pages were faulted in", result.RSS)
	}
	if t.Failed() || result.Pauses != 1 || len(result.Notes) > 0 {
		t.Errorf("report:\n%s", reportOf(result))
		for _, root := range result.Roots {
			t.Logf("%s: %v", root.Name, root.Retained)
		}
	}
	return result
}

func checkHardships(t *testing.T, binary string) {
	for _, hardship := range []string{"none", "sbrk", "no-brk", "main-exits", "fork"} {
		t.Run(hardship, func(t *testing.T) { checkHolders(t, exec.Command(binary, hardship)) })
	}
}

func TestHolders(t *testing.T) { checkHardships(t, testenv.Build(t, "testdata/holders.c")) }

// compile sets no run path, unlike testenv.Build.
func compile(t *testing.T, name string, flags ...string) string {
	binary := filepath.Join(t.TempDir(), name)
	testenv.Run(t, "gcc", append([]string{"-O2", "-fno-builtin", "-pthread", "-o", binary, "testdata/" + name + ".c"}, flags...)...)
	return binary
}

// Without PIE the heap is at low addresses, where plain numbers may point into it.
func TestStaticHolders(t *testing.T) {
	checkHardships(t, compile(t, "holders", "-static-pie"))
}

func TestTunables(t *testing.T) {
	binary := testenv.Build(t, "testdata/holders.c")
	for _, tunable := range []string{"tcache_count=0", "tcache_count=1000", "arena_max=1", "top_pad=0"} {
		t.Run(tunable, func(t *testing.T) {
			cmd := exec.Command(binary)
			cmd.Env = []string{"GLIBC_TUNABLES=glibc.malloc." + tunable}
			checkHolders(t, cmd)
		})
	}
}

func TestOtherGlibcVersions(t *testing.T) {
	roots, _ := filepath.Glob("../../../build/glibc/*")
	if len(roots) == 0 {
		testenv.Missing(t, "a second glibc under build/glibc")
	}
	for _, root := range roots {
		t.Run(filepath.Base(root), func(t *testing.T) {
			root, _ := filepath.Abs(root)
			find := func(name string) string {
				path, _, _ := strings.Cut(testenv.Run(t, "find", root+"/", "-name", name, "-xtype", "f"), "\n")
				real, err := filepath.EvalSymlinks(path)
				if err != nil {
					t.Fatal(err)
				}
				return real
			}
			libc, objects := find("libc.so.6"), filepath.Dir(find("crt1.o"))
			binary := compile(t, "holders", "--sysroot="+root, "-B"+objects, "-L"+objects,
				"-Wl,--disable-new-dtags,-rpath,"+filepath.Dir(libc), "-Wl,--dynamic-linker="+find("ld-linux*.so.?"))
			checkHardships(t, binary)
		})
	}
}

func TestStrippedStaticProgram(t *testing.T) {
	result := mustAnalyze(t, start(t, compile(t, "many", "-static-pie", "-s"), "4000").Process.Pid, Options{})
	if got := result.Roots[0]; !strings.HasPrefix(got.Name, "many+0x") || got.Retained.Objects < 4001 || result.Root(Unreachable).Retained.Objects != 0 {
		t.Errorf("want all 4,001 blocks under an offset in the program:\n%s", reportOf(result))
	}
}

func TestCorruptHeapIsAnError(t *testing.T) {
	binary := testenv.Build(t, "testdata/corrupt.c", "-Wno-array-bounds")
	for _, damage := range []string{"zero-size", "overflow", "mapped", "bin", "tcache", "loop"} {
		program := start(t, binary, damage)
		program.Advance("corrupt")
		if _, err := tryAnalyze(t, program.Process.Pid, Options{}); !errors.Is(err, heapwalk.ErrInvalid) || absoluteAddress.MatchString(err.Error()) {
			t.Errorf("%s: got %v", damage, err)
		}
	}
}

func TestDataThatReadsLikeMappedChunks(t *testing.T) {
	binary := testenv.Build(t, "testdata/lookalikes.c", "-Wno-array-bounds")
	result := mustAnalyze(t, start(t, binary, "healthy").Process.Pid, Options{})
	held, lost := result.Root("g_blocks").Retained, result.Root(Unreachable).Retained
	if held.Objects != 8 || int(held.Bytes)>>20 != 36 || lost.Objects != 1 || int(lost.Bytes)>>20 != 20 {
		t.Errorf("want 36 MiB in 8 blocks held, and one of 20 MiB lost:\n%s", reportOf(result))
	}
	if result, err := tryAnalyze(t, start(t, binary, "corrupt").Process.Pid, Options{}); err == nil {
		t.Errorf("a corrupt heap gave:\n%s", reportOf(result))
	} else if !errors.Is(err, heapwalk.ErrInvalid) && !errors.Is(err, glibcheap.ErrLookalikes) {
		t.Error(err)
	}
}
