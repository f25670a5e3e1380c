package launch

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestCommandRunsWhileTheProfilerIsBlocked(t *testing.T) {
	testenv.Root(t)
	defer func(wait time.Duration) { maxWait = wait }(maxWait)
	maxWait = 50 * time.Millisecond
	file := filepath.Join(t.TempDir(), "ran")
	unblock, ended := make(chan struct{}), make(chan error, 1)
	var overdue bool
	command := &Command{
		Path: "/bin/sh", Args: []string{"sh", "-c", `: >"$0"`, file},
		Started: func(int) error { return nil },
		Mapped:  func() { <-unblock },
		Loaded: func(bool) error {
			<-unblock
			return nil
		},
		Overdue: func() { overdue = true },
		Trace:   func(_ int, hold func() error) error { return ptrace.Trace(hold) },
	}
	go func() {
		_, err := command.Run()
		ended <- err
	}()
	testenv.Eventually(t, "the command to run", func() bool {
		_, err := os.Stat(file)
		return err == nil
	})
	close(unblock)
	if err := <-ended; err != nil || !overdue {
		t.Errorf("got %v, and overdue is %v", err, overdue)
	}
}
