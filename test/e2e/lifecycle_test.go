package e2e

import (
	"bytes"
	"encoding/json"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func (s *session) logged(text string) {
	s.t.Helper()
	if !strings.Contains(s.log(), text) {
		s.t.Errorf("no %q in\n%s", text, s.log())
	}
}

func TestFreesLostJustBeforeExitAreNoLeak(t *testing.T) {
	program := start(t, build(t, "mishaps.c"), "free-all")
	run := attach(t, program.Process.Pid, "-interval", "4096", "-max-rate", "1000000", "-budget", "none")
	program.Advance("grown")
	run.heap()
	run.freeze()
	program.Advance("freed")
	program.Wait()
	run.Process.Signal(syscall.SIGCONT)
	got := run.wait()
	// stdio's buffer is still live.
	if all, live := got.total("alloc_objects"), got.total("inuse_objects"); all <= 2 || live > 2 {
		t.Errorf("%d of %d blocks are live", live, all)
	}
	run.logged("lost_free")
}

func TestUnloadedAllocatorIsNotTakenForAPatchedOne(t *testing.T) {
	program := start(t, build(t, "mishaps.c"), "unload", testenv.Copy(t, testenv.Library(t, "libmimalloc.so.2"), t.TempDir()))
	run := attach(t, program.Process.Pid)
	program.Advance("settled")
	run.heap()
	checkTruth(t, program.Advance("done"), run.stop(), mib)
}

func TestChildrenForkedDuringADetachGetTheirCodeBack(t *testing.T) {
	program := start(t, build(t, "mishaps.c"), "breed")
	run := attach(t, program.Process.Pid, "-hook", "inline")
	program.Advance("breeding")
	run.stop()
	if printed := program.Advance("done"); printed != "" {
		t.Errorf("%s%s", printed, run.log())
	}
}

func TestPreloadedServiceHasAGapAfterExec(t *testing.T) {
	binary := build(t, "mishaps.c")
	program := startPreloaded(t, binary, "exec", binary)
	run := attach(t, program.Process.Pid)
	program.Advance("settled")
	testenv.Eventually(t, "the gap to end", func() bool { return run.metric("allocprof_gaps_total") == 1 })
	checkTruth(t, program.Advance("done"), run.stop(), mib)
	run.logged("inline hook")
}

func TestLibraryWithUSDTsHasAGapAfterItsLoading(t *testing.T) {
	emitter := build(t, "own_allocators.c", "-shared", "-fPIC", "-DUSDTS", "-Dmalloc=get", "-Dfree=put")
	program := start(t, build(t, "mishaps.c"), "load", emitter)
	run := attach(t, program.Process.Pid)
	program.Advance("done")
	run.stop()
	if _, health := run.saved(); health.Gaps != 1 {
		t.Errorf("%d gaps, want 1:\n%s", health.Gaps, run.log())
	}
}

func TestProgramThatCannotBeProfiledIsNamed(t *testing.T) {
	program := start(t, build(t, "mishaps.c"), "exec", build(t, "mishaps.c", "-static", "-s"))
	run := attach(t, program.Process.Pid)
	program.Advance("settled")
	run.heap()
	program.Advance("done")
	program.Resume()
	run.wait()
	run.logged("has only its pages sampled: no allocator found")
}

func TestDaemonThatOutlivesTheRunIsNamed(t *testing.T) {
	program := start(t, build(t, "mishaps.c"), "daemon")
	run := attach(t, program.Process.Pid)
	program.Advance("done")
	run.wait()
	program.Resume()
	run.logged("runs on")
}

func TestSignalDuringStartUpKeepsTheCommandFromRunning(t *testing.T) {
	// The command's loader blocks on this until the test opens and closes it.
	gate := filepath.Join(t.TempDir(), "gate")
	if err := syscall.Mkfifo(gate, 0o600); err != nil {
		t.Fatal(err)
	}
	var printed strings.Builder
	cmd := exec.Command(allocprof(t), "-hook", "uprobe", "--", build(t, "mishaps.c"), "none")
	cmd.Dir, cmd.Env, cmd.Stdout = t.TempDir(), append(os.Environ(), "LD_PRELOAD="+gate), &printed
	testenv.Start(t, cmd)
	testenv.Watch(t, cmd, cmd.String)
	var writer *os.File
	testenv.Eventually(t, "the loader", func() bool {
		writer, _ = os.OpenFile(gate, os.O_WRONLY|syscall.O_NONBLOCK, 0)
		return writer != nil
	})
	cmd.Process.Signal(syscall.SIGINT)
	time.Sleep(500 * time.Millisecond) // nothing shows that allocprof has taken the signal
	os.Remove(gate)
	writer.Close()
	if cmd.Wait(); cmd.ProcessState.ExitCode() != 128+int(syscall.SIGINT) || printed.Len() > 0 {
		t.Errorf("allocprof gave %v, and the command printed %q", cmd.ProcessState, &printed)
	}
}

func TestHostTakesBreakpointsFromAnExcludedGrandchild(t *testing.T) {
	printed, _, _ := runHost(t, "service parent twice &\n", "-exclude shy", `
		shows 'comm="shy".*excluded'
		shows '_table_used{table="hooked_processes"} 1$'
		ask $(pidof shy)`, build(t, "service.c"))
	if !strings.Contains(printed, "shy is untouched") {
		t.Errorf("the grandchild kept its breakpoints:\n%s", printed)
	}
}

func TestJSONLogNamesTheProcess(t *testing.T) {
	cmd, root := privateHost(t, "service hot & allocprof -all -log-format json 2>/log", build(t, "service.c"))
	testenv.Start(t, cmd)
	testenv.Eventually(t, "a line about the hot process", func() bool {
		log, _ := os.ReadFile(filepath.Join(root, "log"))
		for line := range bytes.Lines(log) {
			var entry struct{ Process string }
			if err := json.Unmarshal(line, &entry); err != nil && bytes.HasSuffix(line, []byte("\n")) {
				t.Fatalf("%s: %v", line, err)
			}
			if strings.HasSuffix(entry.Process, " (service)") {
				return true
			}
		}
		return false
	})
}
