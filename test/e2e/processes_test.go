package e2e

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// hooked waits until the run has so many processes under probes, those being detached included.
func (s *session) hooked(want float64) {
	s.t.Helper()
	testenv.Eventually(s.t, fmt.Sprint(want, " hooked processes"), func() bool {
		return s.metric("allocprof_table_used", `"hooked_processes"`) == want
	})
}

func TestChildrenHaveHeapsOfTheirOwn(t *testing.T) {
	binary := build(t, "lives.c")
	eachMechanism(t, func(t *testing.T, mechanism string) {
		eachHook(t, func(t *testing.T, hook string) {
			program := start(t, binary, "family")
			run := attach(t, program.Process.Pid, "-hook", hook, "-mechanism", mechanism)
			program.Advance("forked")
			run.heap()
			printed, got := program.Advance("done"), run.stop()
			checkTruth(t, printed, got, mib)
			if parent := got.labelled("pid", fmt.Sprint(program.Process.Pid)); len(parent.under("in_child")) > 0 || len(parent) == 0 {
				t.Errorf("the parent's samples are %v", parent)
			}
			if gap := strings.Contains(run.log(), "gap"); gap != (hook == "uprobe") {
				t.Errorf("only uprobes leave a gap after a fork, and must say so:\n%s", run.log())
			}
		})
	})
}

func TestEarlierChildrenAreNamedWithTheRemedy(t *testing.T) {
	program := start(t, build(t, "lives.c"), "family")
	program.Advance("forked")
	parent := program.Process.Pid
	both := fmt.Sprintf("%d,%d", parent, childOf(t, parent))
	run := attach(t, parent)
	if run.stop(); !strings.Contains(run.log(), "a child already, which is not profiled: to include all, use -p "+both) {
		t.Errorf("the child is not named:\n%s", run.log())
	}
	run = attach(t, parent, "-p", both)
	program.Advance("done")
	if got := run.stop().under("in_child").total("alloc_space"); got != 2*mib {
		t.Errorf("with the remedy, the child has %d bytes", got)
	}
	if strings.Contains(run.log(), "not profiled") {
		t.Errorf("it warns of a child that was named:\n%s", run.log())
	}
}

func TestChildOfVforkLeavesItsParentsHookAlone(t *testing.T) {
	program := start(t, build(t, "lives.c"), "vfork")
	run := attach(t, program.Process.Pid, "-hook", "inline")
	for _, step := range []string{"forked", "reaped"} {
		program.Advance(step)
		run.heap()
	}
	checkTruth(t, program.Advance("done"), run.stop(), mib)
}

func TestExecStartsANewHeap(t *testing.T) {
	binary := build(t, "lives.c")
	eachHook(t, func(t *testing.T, hook string) {
		result, got := launch(t, []string{"-hook", hook}, binary, "exec")
		checkTruth(t, result.stdout, got, mib)
		checkWhole(t, got)
	})
}

func TestAllocatorLoadedLater(t *testing.T) {
	binary := build(t, "lives.c")
	library := testenv.Copy(t, testenv.Library(t, "libmimalloc.so.2"), t.TempDir())
	eachHook(t, func(t *testing.T, hook string) {
		program := start(t, binary, "load", library)
		run := attach(t, program.Process.Pid, "-hook", hook)
		program.Advance("loaded")
		run.heap()
		checkTruth(t, program.Advance("done"), run.stop(), mib)
	})
}

func TestMainThreadThatHasExited(t *testing.T) {
	binary := build(t, "lives.c")
	eachMechanism(t, func(t *testing.T, mechanism string) {
		for _, when := range []string{"before the attach", "after the attach"} {
			t.Run(when, func(t *testing.T) {
				program := start(t, binary, "orphan")
				if when == "before the attach" {
					program.Advance("orphaned")
				}
				run := attach(t, program.Process.Pid, "-mechanism", mechanism)
				if when == "after the attach" {
					program.Advance("orphaned")
				}
				run.heap()
				program.Advance("forked")
				run.hooked(2)
				program.Advance("reaped")
				run.hooked(1)
				checkTruth(t, program.Advance("done"), run.stop(), mib)
			})
		}
	})
}

func TestSeveralProcessesByIDAndName(t *testing.T) {
	binary, name := build(t, "edges.c"), fmt.Sprint("a-name-too-long-for-comm-", os.Getpid())
	renamed := filepath.Join(filepath.Dir(binary), name)
	if err := os.Link(binary, renamed); err != nil {
		t.Fatal(err)
	}
	eachMechanism(t, func(t *testing.T, mechanism string) {
		programs := []*testenv.Program{start(t, binary), start(t, renamed), start(t, renamed)}
		bystander := start(t, binary)
		run := attach(t, programs[0].Process.Pid, exact(1, "-p", name, "-mechanism", mechanism)...)
		var printed string
		for _, program := range append(programs, bystander) {
			printed = program.Advance("done")
			program.Resume()
		}
		got := run.wait() // the exit of the last one stops it
		for _, program := range programs {
			checkTruth(t, printed, got.labelled("pid", fmt.Sprint(program.Process.Pid)), 1)
		}
		if seen := got.labelled("pid", fmt.Sprint(bystander.Process.Pid)); len(seen) > 0 {
			t.Errorf("a process that was not asked for gave %v", seen)
		}
	})
}

// container starts a musl program as PID 1 on an overlay root, and returns its PID out here.
func container(t *testing.T, source string, args ...string) (*testenv.Program, int) {
	folder, binary := t.TempDir(), testenv.BuildMusl(t, source)
	testenv.Copy(t, binary, filepath.Join(folder, "lower"))
	loaders, _ := filepath.Glob(filepath.Join(filepath.Dir(binary), "ld-musl-*"))
	testenv.Copy(t, loaders[0], filepath.Join(folder, "lower", filepath.Dir(binary)))
	const enter = `cd "$0" && mkdir root rw && mount -t tmpfs none rw && mkdir -p rw/upper/tmp rw/work &&
		mount -t overlay none -o lowerdir=lower,upperdir=rw/upper,workdir=rw/work root && exec chroot root "$@"`
	program := testenv.StartProgram(t, exec.Command(testenv.Tool(t, "unshare"), append([]string{
		"--pid", "--mount", "--fork", "--kill-child", "sh", "-c", enter, folder, "/" + filepath.Base(binary),
	}, args...)...))
	return program, childOf(t, program.Process.Pid)
}

func childOf(t *testing.T, parent int) int {
	stats, _ := filepath.Glob("/proc/[0-9]*/stat")
	for _, path := range stats {
		stat, _ := os.ReadFile(path)
		var state string
		var pid, ppid int
		fmt.Sscan(string(stat), &pid)
		if fmt.Sscan(string(stat[strings.LastIndexByte(string(stat), ')')+1:]), &state, &ppid); ppid == parent {
			return pid
		}
	}
	t.Fatalf("process %d has no child", parent)
	return 0
}

func TestOverlayContainer(t *testing.T) {
	testenv.Root(t)
	eachHook(t, func(t *testing.T, hook string) {
		program, pid := container(t, "testdata/edges.c")
		run := attach(t, pid, exact(1, "-hook", hook)...)
		printed, got := program.Advance("done"), run.stop()
		checkTruth(t, printed, got.labelled("pid", fmt.Sprint(pid)), 1)
		checkWhole(t, got)
	})
}

func TestGeneratedCodeIsNamedByItsPerfMap(t *testing.T) {
	testenv.Root(t)
	program, pid := container(t, "testdata/lives.c", "jit", "/tmp/perf-1.map")
	run := attach(t, pid)
	printed, got := program.Advance("done"), run.stop()
	checkTruth(t, printed, got, mib)
	if len(got.under("compiled_just_in_time").under("main")) == 0 {
		t.Errorf("the stack does not lead on to main: %v", got)
	}
}

func TestKillLeavesNoBreakpoint(t *testing.T) {
	binary := build(t, "lives.c")
	eachMechanism(t, func(t *testing.T, mechanism string) {
		program := start(t, binary, "steady")
		pid := program.Process.Pid
		before := libcCode(t, pid)
		run := attach(t, pid, "-mechanism", mechanism)
		if libcCode(t, pid) == before {
			t.Fatal("attaching placed no breakpoint, so this test would see nothing")
		}
		run.Process.Kill()
		run.Wait()
		testenv.Eventually(t, "the breakpoints to go", func() bool { return libcCode(t, pid) == before })
		program.Advance("done")
	})
}

// libcCode reads libc's instructions from the memory of a process that the test started.
func libcCode(t *testing.T, pid int) string {
	maps, _ := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	memory, err := os.Open(fmt.Sprintf("/proc/%d/mem", pid))
	if err != nil {
		t.Fatal(err)
	}
	defer memory.Close()
	for line := range strings.Lines(string(maps)) {
		var from, to int64
		if fmt.Sscanf(line, "%x-%x", &from, &to); strings.Contains(line, "r-xp") && strings.Contains(line, "libc.so") {
			code := make([]byte, to-from)
			if _, err := memory.ReadAt(code, from); err != nil {
				t.Fatal(err)
			}
			return string(code)
		}
	}
	t.Fatal("no libc is mapped")
	return ""
}
