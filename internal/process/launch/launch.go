// Package launch starts a command and holds it while its libraries load, so that probes are live
// before its first allocation.
package launch

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/sigstate"
)

// Command describes a program to start. It inherits all open files that allocprof inherited.
type Command struct {
	Path      string
	Args, Env []string
	// User is whom to run as; nil for no change.
	User *syscall.Credential
	// Signals holds the signals that it starts with ignored and blocked.
	Signals sigstate.State

	// Started is called before the exec; Mapped whenever code has been mapped; Loaded when the
	// loader is done and the program has not begun. Each runs while the command is stopped.
	// An error from one kills it.
	Started func(pid int) error
	Mapped  func()
	Loaded  func(stopped bool) error
	// MayRunUnheld is for where ptrace is forbidden. The command then runs at once, and Mapped is never called.
	MayRunUnheld bool
	// Patch, if set, is called just before Loaded, on the tracing thread. It must not block.
	Patch func()
	// Overdue is called if Mapped or Loaded took so long that the command was resumed before they returned.
	Overdue func()
	// Trace runs hold, which leaves the command stopped, on a tracing thread that ends before it
	// returns. It is ptrace.Trace, or a wrapper of it.
	Trace func(pid int, hold func() error) error

	// PeakRSS is set by Run, to the peak RSS in bytes of the command or of a descendant that was waited for.
	PeakRSS uint64
}

// maxWait is how long the command waits for Mapped or Loaded, which may be blocked on a terminal.
var maxWait = 10 * time.Second

// ErrEnded means that the command ended before its first instruction, and has said why itself.
var ErrEnded = errors.New("the command could not be started")

var errOverdue = errors.New("overdue")

// Run starts the command and waits for its end.
func (c *Command) Run() (syscall.WaitStatus, error) {
	orders, process, err := c.startProcess()
	if err != nil {
		return 0, fmt.Errorf("start %s: %w", c.Path, err)
	}
	defer process.Release()
	defer orders.Close()
	t := &tracee{pid: process.Pid}
	// The process's next exec is the command's.
	if err = c.Started(t.pid); err == nil {
		err = c.hold(t, orders, process)
	} else {
		process.Kill()
	}
	if errors.Is(err, ErrEnded) {
		return t.status, err
	}
	waitErr := t.awaitExit()
	c.PeakRSS = uint64(t.usage.Maxrss) << 10
	return t.status, cmp.Or(err, waitErr)
}

// startProcess returns the process that will exec the command once it reads a byte from orders.
func (c *Command) startProcess() (orders *os.File, process *os.Process, err error) {
	orders, stub, err := c.startStub()
	if err != nil {
		return nil, nil, err
	}
	defer stub.Wait()
	// If the write fails the stub has ended, which the read shows.
	json.NewEncoder(orders).Encode(order{[]byte(c.Path), convert[[]byte](c.Args), convert[[]byte](c.Env)})
	var pid int32
	if err = binary.Read(orders, binary.NativeEndian, &pid); err != nil {
		return nil, nil, errors.Join(fmt.Errorf("no answer from the process that was to start it: %w", err), orders.Close())
	}
	process, _ = os.FindProcess(int(pid)) // it cannot fail on Linux
	return orders, process, nil
}

// hold takes the command through its loader, and kills it if that fails.
func (c *Command) hold(t *tracee, orders *os.File, process *os.Process) error {
	loaded := sync.OnceValue(func() error { return c.Loaded(true) })
	// If the write fails the process has ended, which the next wait for it shows.
	send := func() { orders.Write([]byte{0}) }
	mapped := func() error {
		c.Mapped()
		return nil
	}
	var seized bool
	var late sync.WaitGroup
	var lateErr error
	err := c.Trace(t.pid, func() error {
		if err := t.seize(); err != nil {
			return fmt.Errorf("hold %s at its start: ptrace: %w: grant CAP_SYS_PTRACE, or start it yourself and use -p", c.Path, err)
		}
		seized = true
		send()
		err := t.throughLoader(func() error { return inTime(mapped) })
		if err == nil && c.Patch != nil {
			c.Patch()
		}
		if err == nil {
			err = inTime(loaded)
		}
		if err == errOverdue {
			late.Go(func() {
				lateErr = loaded()
				c.Overdue()
			})
			return nil
		}
		if err != nil && err != ErrEnded {
			process.Kill() // now, as it runs once this thread has ended
		}
		return err
	})
	if !seized && c.MayRunUnheld {
		send()
		err = c.Loaded(false)
	}
	if !seized && err != nil {
		process.Kill()
	}
	late.Wait()
	return cmp.Or(err, lateErr)
}

func inTime(f func() error) error {
	result := make(chan error, 1)
	go func() { result <- f() }()
	select {
	case err := <-result:
		return err
	case <-time.After(maxWait):
		return errOverdue
	}
}

// stubStartLock keeps one command from inheriting the socket of another that starts concurrently.
var stubStartLock sync.Mutex

func (c *Command) startStub() (orders *os.File, stub *os.Process, err error) {
	stubStartLock.Lock()
	defer stubStartLock.Unlock()
	ends, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, err
	}
	orders, inbox := os.NewFile(uintptr(ends[0]), "orders"), os.NewFile(uintptr(ends[1]), "inbox")
	defer inbox.Close()
	// Not ExtraFiles, which would take descriptor 3 from a command that was given one.
	if _, err = unix.FcntlInt(inbox.Fd(), unix.F_SETFD, 0); err != nil {
		return nil, nil, errors.Join(err, orders.Close())
	}
	stubArg := fmt.Sprintf(stubArgFormat, inbox.Fd(), c.Signals.Ignored, c.Signals.Blocked)
	cmd := &exec.Cmd{
		Path: "/proc/self/exe", Args: []string{stubName, stubArg}, Env: stubEnv,
		Stdin: os.Stdin, Stdout: os.Stdout, Stderr: os.Stderr,
		SysProcAttr: &syscall.SysProcAttr{Credential: c.User},
	}
	if err = cmd.Start(); err != nil {
		return nil, nil, errors.Join(err, orders.Close())
	}
	return orders, cmd.Process, nil
}
