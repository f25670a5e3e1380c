package job

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os/exec"
	"os/signal"
	"strings"
	"syscall"
	"time"

	"github.com/allocprof/allocprof/internal/process/launch"
)

// LookPath returns the path of the command to start, or an error with the remedy.
func LookPath(name string) (string, error) {
	path, err := exec.LookPath(name)
	if err == nil || errors.Is(err, exec.ErrDot) {
		return path, nil
	}
	cause, remedy := errors.Unwrap(err), "check the path"
	cause = cmp.Or(errors.Unwrap(cause), cause) // without the path, which the message has
	switch {
	case !strings.Contains(name, "/"):
		remedy = "check the name, or give the full path, since sudo resets PATH"
	case errors.Is(cause, syscall.EISDIR):
		remedy = "give a program, not a folder"
	case errors.Is(cause, fs.ErrPermission):
		remedy = "make it executable with chmod +x, or put its interpreter before it"
	}
	return "", fmt.Errorf("run %s: %w: %s", name, cause, remedy)
}

// Command is a command that allocprof started.
type Command struct {
	pid    int
	ended  chan struct{}
	status syscall.WaitStatus
	err    error
}

// Start calls run, which lasts as long as the command, and returns once that has called started or has failed.
// started calls announce, and waits a moment for it: its line should come before the command's output,
// but the terminal may be blocked.
func Start(run func(started func(pid int, announce func())) (syscall.WaitStatus, error)) (*Command, error) {
	const maxAnnounceWait = 250 * time.Millisecond
	RestoreIgnoredSignals() // SIGINT too, as the command ignores it
	c, announced := &Command{ended: make(chan struct{})}, make(chan struct{})
	started := func(pid int, announce func()) {
		c.pid = pid
		go func() {
			announce()
			close(announced)
		}()
		select {
		case <-announced:
		case <-time.After(maxAnnounceWait):
		}
	}
	go func() {
		c.status, c.err = run(started)
		close(c.ended)
	}()
	select {
	case <-announced:
	case <-c.ended:
		if errors.Is(c.err, launch.ErrEnded) {
			return nil, StatusOf(c.status)
		} else if c.err != nil {
			return nil, c.err
		}
		<-announced
	}
	return c, nil
}

// Wait outlasts the command, and forwards to it the signal that ends ctx, a StopContext. It returns
// the command's status, unless that is 0 or that signal.
func (c *Command) Wait(ctx context.Context) error {
	select {
	case <-c.ended:
	case <-ctx.Done():
		// Ctrl-C has reached it already, and a second one could cut its clean-up short.
		if stop := StopSignal(ctx); stop != syscall.SIGINT || !InForeground() {
			syscall.Kill(c.pid, stop) // it may have ended by now
		}
		signal.Reset(syscall.SIGTERM, syscall.SIGHUP)
		<-c.ended
	}
	if c.err == nil && c.status.ExitStatus() != 0 && c.status.Signal() != StopSignal(ctx) {
		return StatusOf(c.status)
	}
	return c.err
}
