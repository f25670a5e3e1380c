package ptrace

import (
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestCancellationAfterStopRunsDestructors(t *testing.T) {
	testenv.Root(t)
	for _, linkFlag := range []string{"-pie", "-static"} {
		program := startDeadlines(t, testenv.Build(t, "testdata/cancel.cc", linkFlag), time.Hour)
		p := open(t, program.Process.Pid)
		if err := WithStopped(t.Context(), p, func([]*Thread) error { return nil }); err != nil {
			t.Fatal(err)
		}
		waitUntilBlocked(t, p)
		if output, expected := program.Advance("done"), "unlocked\nunlocked\n"; output != expected {
			t.Errorf("%s: the mutexes are %q, expected %q", linkFlag, output, expected)
		}
	}
}

// A timeout that starts anew at the stop, or that does not count it, ends after at least 1.8 times its length.
func TestEpollKeepsDeadlineInProcessThatCancels(t *testing.T) {
	const timeout = 3 * time.Second
	testenv.Root(t)
	program := startDeadlines(t, testenv.Build(t, "testdata/cancel.cc"), timeout)
	err := WithStopped(t.Context(), open(t, program.Process.Pid), func(threads []*Thread) error {
		time.Sleep(timeout * 4 / 5)
		return WithVDSOCaller(t.Context(), threads[len(threads)-1:], callGetpid)
	})
	if err != nil {
		t.Fatal(err)
	}
	elapsed, err := time.ParseDuration(strings.TrimSpace(program.Await("expired")) + "ms")
	if err != nil || elapsed < timeout-20*time.Millisecond || elapsed > timeout*17/10 {
		t.Errorf("epoll_wait ended after %v (error %v), expected %v", elapsed, err, timeout)
	}
}
