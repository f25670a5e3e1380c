package e2e

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// withJemalloc gives the flags that link jemalloc into the program itself.
func withJemalloc(t *testing.T, more ...string) []string {
	return append([]string{testenv.Library(t, "libjemalloc_pic.a"), "-lm"}, more...)
}

func TestGrowthThatTheHookMissesIsReported(t *testing.T) {
	binary := build(t, "unseen.c")
	for scene, want := range map[string]uint64{"mmap": 1, "malloc": 0} {
		program := start(t, binary, scene)
		run := attach(t, program.Process.Pid, "-resident=false")
		program.Advance("done")
		run.stop()
		_, health := run.saved()
		if health.Drops["unseen_allocator"] != want || strings.Contains(run.log(), "grew by 40") != (want > 0) {
			t.Errorf("%s: %d programs are reported, want %d:\n%s", scene, health.Drops["unseen_allocator"], want, run.log())
		}
	}
}

func TestStrippedAllocatorIsNamed(t *testing.T) {
	result, _ := launch(t, nil, build(t, "unseen.c", withJemalloc(t, "-Wl,--exclude-libs,ALL", "-s")...), "malloc")
	if !strings.Contains(result.stderr, "has jemalloc linked in and stripped") {
		t.Errorf("no warning:\n%s", result.stderr)
	}
}

func TestUSDTsWithoutFreeMakeNoLeak(t *testing.T) {
	t.Run("beside an allocator", func(t *testing.T) {
		program := start(t, build(t, "own_allocators.c", "-DUSDTS", "-DNO_FREE"))
		run := attach(t, program.Process.Pid, exact(1)...)
		program.Advance("done")
		if got := run.stop(); got.under("wrapped").total("inuse_space") != 6400 || len(got.under("sampled_by_itself")) > 0 {
			t.Errorf("want the allocator's samples, and not the USDTs': %v", got)
		}
	})
	t.Run("alone", func(t *testing.T) {
		program := start(t, build(t, "own_allocators.c", "-DUSDTS", "-DNO_FREE", "-Dmalloc=get", "-Dfree=put", "-static", "-s"))
		run := attach(t, program.Process.Pid)
		program.Advance("done")
		if got := run.stop(); got.total("alloc_space") != 7000 || got.total("inuse_space") != 0 {
			t.Errorf("want 7000 bytes allocated, and none live: %v", got)
		}
		run.logged("none for frees")
	})
}

func TestAllocatorThatIsCopiedToAnonymousMemory(t *testing.T) {
	binary := build(t, "unseen.c", withJemalloc(t)...)
	t.Run("a command", func(t *testing.T) {
		result, got := launch(t, nil, binary, "move-first")
		checkTruth(t, result.stdout, got, mib)
		checkWhole(t, got)
	})
	t.Run("a command's descendant", func(t *testing.T) {
		program := testenv.StartProgram(t, exec.Command(allocprof(t), "-o", filepath.Join(t.TempDir(), "heap.pb.gz"), "--", "sh", "-c", `"$0" move-first; exit`, binary))
		program.Advance("done")
		if program.Resume(); program.Wait() != nil {
			t.Errorf("it ended with %v", program.ProcessState)
		}
	})
	t.Run("injected afterwards", func(t *testing.T) {
		program := start(t, binary, "move-first")
		checkRefusal(t, invoke(t, "-p", fmt.Sprint(program.Process.Pid)), "copied to anonymous memory", "-hook inline")
		run := attach(t, program.Process.Pid, "-hook", "inline")
		checkTruth(t, program.Advance("done"), run.stop(), mib)
	})
	t.Run("with its breakpoints", func(t *testing.T) {
		program := start(t, binary, "move-later")
		run := attach(t, program.Process.Pid)
		program.Advance("moved")
		run.heap()
		program.Advance("done")
		program.Resume()
		run.wait()
		run.logged("copied to anonymous memory")
	})
}
