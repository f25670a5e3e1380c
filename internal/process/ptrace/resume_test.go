package ptrace

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

// A wait that does not count the stop ends after 1.8 times its timeout.
func TestStopCountsTowardsDeadlines(t *testing.T) {
	const timeout = 3 * time.Second
	testenv.Root(t)
	program := startDeadlines(t, testenv.Build(t, "testdata/deadlines.c"), timeout)
	p := open(t, program.Process.Pid)
	err := WithStopped(t.Context(), p, func([]*Thread) error {
		time.Sleep(timeout * 4 / 5)
		return nil
	})
	if err != nil {
		t.Fatal(err)
	}
	program.Resume()
	checkDeadlines(t, program, timeout, timeout*17/10)
}

// startDeadlines returns once every thread of the program is blocked. Until then the program is
// pinned to one CPU, because a migration can clear schedStats.lastRun.
func startDeadlines(t *testing.T, binary string, timeout time.Duration, args ...string) *testenv.Program {
	var allowedCPUs unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowedCPUs); err != nil {
		t.Fatal(err)
	}
	cpu := 0
	for !allowedCPUs.IsSet(cpu) {
		cpu++
	}
	args = append([]string{"-c", fmt.Sprint(cpu), binary, fmt.Sprint(timeout.Milliseconds())}, args...)
	program := testenv.StartProgram(t, exec.Command("taskset", args...))
	p := open(t, program.Process.Pid)
	waitUntilBlocked(t, p)
	tids, err := p.Threads()
	if err != nil {
		t.Fatal(err)
	}
	for _, tid := range tids {
		// This read returns once the thread is off its run queue.
		_, err := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", tid))
		if err := errors.Join(err, unix.SchedSetaffinity(tid, &allowedCPUs)); err != nil {
			t.Fatal(err)
		}
	}
	return program
}

func waitUntilBlocked(t *testing.T, p *proc.Process) {
	testenv.Eventually(t, "every thread to block", func() bool { return strings.Trim(states(p), "S") == "" })
}

// The stops begin after half of the timeout, so a timeout that starts anew ends after 1.5 times its length.
func TestStopsKeepDeadlines(t *testing.T) {
	const timeout = 6 * time.Second
	if p := traced(t); p != nil {
		t.Fatal(WithStopped(t.Context(), p, func([]*Thread) error {
			checkpoint("ready")
			return nil
		}))
	}
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/deadlines.c")
	programs := []*testenv.Program{startDeadlines(t, binary, timeout), startDeadlines(t, binary, timeout, "seccomp")}
	borrowEach := func(threads []*Thread) (err error) {
		for i := range threads {
			err = errors.Join(err, WithVDSOCaller(t.Context(), threads[i:i+1], callGetpid))
		}
		return err
	}
	time.Sleep(timeout / 2)
	for _, program := range programs {
		p := open(t, program.Process.Pid)
		for range 3 {
			if err := WithStopped(t.Context(), p, borrowEach); err != nil {
				t.Fatal(err)
			}
			time.Sleep(10 * time.Millisecond)
		}
		tracer, _ := startTracer(t, p)
		tracer.Process.Kill()
		tracer.Wait()
		program.Resume()
	}
	for _, program := range programs {
		checkDeadlines(t, program, timeout, timeout*29/20)
	}
}

func checkDeadlines(t *testing.T, program *testenv.Program, timeout, maxElapsed time.Duration) {
	minElapsed := timeout - 20*time.Millisecond
	output := program.Await("done")
	if strings.Count(output, "\n") < 12 {
		t.Errorf("%v: calls are missing", program.Args)
	}
	for line := range strings.Lines(output) {
		var name, result string
		var elapsed time.Duration
		fmt.Sscan(line, &name, &elapsed, &result)
		elapsed *= time.Millisecond
		if result != "ok" || name != "read_with_data" && (elapsed < minElapsed || elapsed > maxElapsed) {
			t.Errorf("%v: %s ended after %v with %s, expected ok after %v", program.Args[1:], name, elapsed, result, timeout)
		}
	}
}
