package ptrace

import (
	"context"
	"errors"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// threadExitTimeout is how long the other threads get to die with the main thread.
const threadExitTimeout = time.Second

// RunToExit traces the main thread of p while it runs. If the process is about to exit before ctx
// ends, f is called while its memory is still there; its other threads are gone by then.
// start is called first, as by Trace, and must seize and stop that thread.
//
// A traced thread waits for us at each signal. So it is not traced while job control has this
// process suspended, and an exit in that time is missed.
func RunToExit(ctx context.Context, p *proc.Process, start func() error, f func(*Thread)) error {
	stops := make(chan os.Signal, 1)
	signal.Notify(stops, unix.SIGCHLD)
	defer signal.Stop(stops)
	t := &Thread{TID: p.PID}
	hold := start
	start = func() error {
		defer t.interrupt() // the next stop then shows a SIGSTOP that hold has run the thread past
		return hold()
	}
	for {
		g, err := acquireGuard()
		if err != nil {
			return err
		}
		var ended, suspending bool
		err = runOnThread(func() error {
			if err := start(); err != nil {
				return err
			}
			for {
				ended = t.passStop(p, f) || ctx.Err() != nil
				if ended || suspending {
					return nil
				}
				select {
				case <-stops:
				case <-ctx.Done():
				case <-g.stopRequested:
					suspending = true
				}
			}
		})
		g.release()
		if ended || err != nil {
			return err
		}
		<-g.ended
		start = t.seizeAgain
	}
}

func (t *Thread) seizeAgain() error {
	if err := t.request(unix.PTRACE_SEIZE, unix.PTRACE_O_TRACEEXIT); err != nil && !t.exited() {
		return t.attachError(err)
	}
	return nil
}

// passStop lets the thread go on if it has stopped, and reports whether it has come to its end.
func (t *Thread) passStop(p *proc.Process, atExit func(*Thread)) (ended bool) {
	if _, err := t.regset(unix.PTRACE_GETREGSET, unix.NT_PRSTATUS, t.Regs.bytes()); errors.Is(err, unix.ESRCH) {
		return t.exited()
	}
	t.request(unix.PTRACE_SETOPTIONS, unix.PTRACE_O_TRACEEXIT)
	switch {
	case t.stopInfo().Code>>8 == unix.PTRACE_EVENT_EXIT:
		if onlyThreadExits(p) {
			atExit(t)
		}
		t.restart(unix.PTRACE_DETACH)
		return true
	case t.isSuspended():
		t.request(unix.PTRACE_LISTEN, 0)
	default:
		t.hideInterruption()
		t.restart(unix.PTRACE_CONT)
	}
	return false
}

// onlyThreadExits tells the exit of a process from that of only its main thread.
func onlyThreadExits(p *proc.Process) bool {
	for deadline := time.Now().Add(threadExitTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if threads, err := p.Threads(); err == nil && len(threads) == 1 {
			return true
		}
	}
	return false
}
