// Package idle makes waiting cheap. A goroutine that blocks in a system call keeps the runtime's
// monitor polling for 10 ms, some 60 context switches, so a Waiter uses Go's own poller instead.
package idle

import (
	"os"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// SlackenTimers lets each of this process's timers fire up to a millisecond late. The runtime's
// monitor otherwise wakes every 70 µs while any goroutine runs. Child processes inherit the setting.
func SlackenTimers() {
	syscall.AllThreadsSyscall(unix.SYS_PRCTL, unix.PR_SET_TIMERSLACK, uintptr(time.Millisecond), 0)
}

// Waiter holds its own copy of a descriptor. Until Close, each event on that wakes the poller.
type Waiter struct{ file *os.File }

// On returns a Waiter for a descriptor that can be polled, and makes it non-blocking.
func On(fd int) (*Waiter, error) {
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, err
	}
	copied, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	return &Waiter{os.NewFile(uintptr(copied), "waiter")}, nil
}

// Until calls done now and after each event, until it returns true or the Waiter is closed.
func (w *Waiter) Until(done func() bool) {
	if conn, err := w.file.SyscallConn(); err == nil {
		conn.Read(func(uintptr) bool { return done() })
	}
}

// Close ends a wait. It may be called from any goroutine, and more than once.
func (w *Waiter) Close() error { return w.file.Close() }
