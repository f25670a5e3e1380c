package ptrace

import (
	"context"
	"errors"
	"strconv"
	"time"

	"golang.org/x/sys/unix"
)

// interruptTimeout bounds the wait for a thread that was told to stop.
const interruptTimeout = 5 * time.Second

// RunToSyscall lets the thread run until it enters or leaves a system call or gets a signal, and
// for at most timeout. It runs even if the process is suspended.
func (t *Thread) RunToSyscall(timeout time.Duration) error {
	if err := t.request(unix.PTRACE_SETOPTIONS, unix.PTRACE_O_TRACESYSGOOD); err != nil {
		return err
	}
	t.release(unix.PTRACE_SYSCALL)
	err := t.awaitStopWithin(timeout)
	if errors.Is(err, context.DeadlineExceeded) {
		t.interrupt()
		return t.awaitStopWithin(interruptTimeout)
	}
	return err
}

func (t *Thread) awaitStopWithin(timeout time.Duration) error {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return t.awaitStop(ctx)
}

// CancelBreakpointTrap discards the SIGTRAP of a thread that has just executed a breakpoint at an
// address for which isRemoved is true, and makes it resume at that address.
func (t *Thread) CancelBreakpointTrap(isRemoved func(address uint64) bool) error {
	address := t.Regs.PC() - breakpointAdvance
	if !isRemoved(address) {
		return nil
	}
	// A thread with a pending signal stops again before it executes any instruction.
	for !t.isDeliveringTrap() {
		pending, _ := strconv.ParseUint(t.statusField("SigPnd"), 16, 64)
		if pending&(1<<(unix.SIGTRAP-1)) == 0 {
			return nil
		}
		t.restart(unix.PTRACE_CONT)
		if err := t.awaitStopWithin(interruptTimeout); err != nil {
			return err
		}
	}
	if err := t.SetPC(address); err != nil {
		return err
	}
	t.interrupt()
	t.request(unix.PTRACE_CONT, 0)
	return t.awaitStopWithin(interruptTimeout)
}

func (t *Thread) isDeliveringTrap() bool {
	signal, pending := t.stopSignal()
	return pending && signal == unix.SIGTRAP
}
