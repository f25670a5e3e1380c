// Package job does a shell's part for allocprof and its command: path lookup, signals and exit status.
package job

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/sigstate"
)

// ExitStatus is an error that ends allocprof with this status, and no message.
type ExitStatus int

func (s ExitStatus) Error() string { return fmt.Sprint("exit status ", int(s)) }

// StatusOf gives a status as a shell does.
func StatusOf(status syscall.WaitStatus) ExitStatus {
	if status.Signaled() {
		return ExitStatus(128 + int(status.Signal()))
	}
	return ExitStatus(status.ExitStatus())
}

// stopSignal is the cause of a context that a signal ended.
type stopSignal struct{ os.Signal }

func (s stopSignal) Error() string { return s.String() }

// fatalSignals are those on which the Go runtime ends the process.
var fatalSignals = []syscall.Signal{
	syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGILL, syscall.SIGTRAP, syscall.SIGABRT, syscall.SIGBUS,
	syscall.SIGFPE, syscall.SIGSEGV, syscall.SIGPIPE, syscall.SIGTERM, syscall.SIGSTKFLT, syscall.SIGSYS,
}

// RestoreIgnoredSignals ignores again the fatal signals that were ignored when this process started.
// The Go runtime does so only for SIGHUP and SIGINT.
func RestoreIgnoredSignals() {
	for _, fatal := range fatalSignals {
		if sigstate.WasIgnored(fatal) {
			signal.Ignore(fatal)
		}
	}
}

// StopContext returns a context that SIGINT, SIGTERM or SIGHUP ends. SIGTERM and SIGHUP stay ignored
// if they were at the start. SIGINT does so only once Start runs a command: a script ignores it in
// every background job, and still ends a profile with kill -INT.
func StopContext() (context.Context, func()) {
	ctx, cancel := context.WithCancelCause(context.Background())
	signals := make(chan os.Signal, 1)
	signal.Notify(signals, syscall.SIGINT)
	for _, stop := range []syscall.Signal{syscall.SIGTERM, syscall.SIGHUP} {
		if !sigstate.WasIgnored(stop) {
			signal.Notify(signals, stop)
		}
	}
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE) // a closed pipe must not cost the profile
	go func() { cancel(stopSignal{<-signals}) }()
	return ctx, func() { signal.Stop(signals) }
}

// StopSignal returns the signal that ended a StopContext, or 0.
func StopSignal(ctx context.Context) syscall.Signal {
	stop, _ := context.Cause(ctx).(stopSignal)
	number, _ := stop.Signal.(syscall.Signal)
	return number
}

// InForeground reports whether the terminal is ours, so that its Ctrl-C reaches us and our command.
func InForeground() bool {
	tty, err := os.Open("/dev/tty")
	if err != nil {
		return false
	}
	defer tty.Close()
	group, err := unix.IoctlGetInt(int(tty.Fd()), unix.TIOCGPGRP)
	return err == nil && group == unix.Getpgrp()
}
