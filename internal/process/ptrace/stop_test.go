package ptrace

import (
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func open(t *testing.T, pid int) *proc.Process {
	p, err := proc.Open(pid)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { p.Close() })
	return p
}

func startWaits(t *testing.T) (*testenv.Program, *proc.Process) {
	testenv.Root(t)
	program := testenv.StartProgram(t, exec.Command(testenv.Build(t, "testdata/waits.c")))
	return program, open(t, program.Process.Pid)
}

// states returns the letter of each thread's state, leaving out those that have ended.
func states(p *proc.Process) (letters string) {
	tids, _ := p.Threads()
	for _, tid := range tids {
		stat, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%d/stat", p.PID, tid))
		if _, rest, ok := strings.Cut(string(stat), ") "); ok && rest[0] != 'Z' && rest[0] != 'X' {
			letters += rest[:1]
		}
	}
	return letters
}

func isSuspended(p *proc.Process) bool {
	letters := states(p)
	return letters != "" && strings.Trim(letters, "T") == ""
}

func TestEveryThreadStopsAndNoneNotices(t *testing.T) {
	program, p := startWaits(t)
	lasting, err := p.Threads()
	if err != nil {
		t.Fatal(err)
	}
	for range 100 {
		err := WithStopped(t.Context(), p, func(threads []*Thread) error {
			if got := states(p); len(threads) == 0 || got != strings.Repeat("t", len(threads)) {
				return fmt.Errorf("%d threads are held, and the states are %s", len(threads), got)
			}
			// Not those that come and go, one of which is first after a slow attempt.
			return RunBriefly(t.Context(), slices.DeleteFunc(slices.Clone(threads), func(thread *Thread) bool { return !slices.Contains(lasting[:2], thread.TID) }))
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	program.Advance("alive")
}

func TestSuspendedProcessStaysSuspended(t *testing.T) {
	_, p := startWaits(t)
	suspended := func() bool { return isSuspended(p) }
	syscall.Kill(p.PID, syscall.SIGSTOP)
	testenv.Eventually(t, "the stop", suspended)
	if err := WithStopped(t.Context(), p, func(threads []*Thread) error { return RunBriefly(t.Context(), threads) }); err != nil {
		t.Fatal(err)
	}
	testenv.Eventually(t, "the stop to hold", suspended)
}

func TestProcessOutlivesItsTracer(t *testing.T) {
	if pid, err := strconv.Atoi(os.Getenv("HOLD_PID")); err == nil {
		t.Fatal(WithStopped(t.Context(), open(t, pid), func([]*Thread) error {
			fmt.Println("ready")
			time.Sleep(time.Hour)
			return nil
		}))
	}
	program, p := startWaits(t)
	for range 10 {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), fmt.Sprint("HOLD_PID=", p.PID))
		tracer := testenv.StartProgram(t, cmd)
		if err := WithStopped(t.Context(), p, nil); err == nil || !strings.Contains(err.Error(), "already traced") {
			t.Errorf("a second tracer got %v", err)
		}
		tracer.Process.Kill()
		tracer.Wait()
		program.Advance("alive")
	}
}
