package launch

import (
	"cmp"
	"fmt"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// tracee is the command's main thread.
type tracee struct {
	pid    int
	status syscall.WaitStatus
	usage  syscall.Rusage
}

const (
	execStop    = syscall.SIGTRAP | unix.PTRACE_EVENT_EXEC<<8
	syscallStop = syscall.SIGTRAP | 0x80
)

func (t *tracee) seize() error {
	const options = unix.PTRACE_O_TRACEEXEC | unix.PTRACE_O_TRACESYSGOOD
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_SEIZE, uintptr(t.pid), 0, options, 0, 0); errno != 0 {
		return errno
	}
	return nil
}

// wait reports whether the process has ended.
func (t *tracee) wait() (ended bool, err error) {
	for {
		_, err := syscall.Wait4(t.pid, &t.status, 0, &t.usage)
		if err == nil {
			return t.status.Exited() || t.status.Signaled(), nil
		} else if err != syscall.EINTR {
			return true, fmt.Errorf("wait for the command: %w", err)
		}
	}
}

// awaitExit does not ask for stops, or it would take those of a later pause from the pauser.
func (t *tracee) awaitExit() error {
	if pidfd, err := unix.PidfdOpen(t.pid, 0); err == nil {
		for err = unix.EINTR; err == unix.EINTR; {
			_, err = unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, -1)
		}
		unix.Close(pidfd)
	}
	for {
		if ended, err := t.wait(); ended {
			return err
		}
	}
}

// await waits for a stop, and passes on the signals that come first. To resume fails only if the
// command was killed, which the next wait shows.
func (t *tracee) await(stop syscall.Signal, resume func(pid, signal int) error) error {
	for {
		if ended, err := t.wait(); ended {
			return cmp.Or(err, ErrEnded)
		}
		signal := syscall.Signal(t.status >> 8)
		if signal == stop {
			return nil
		}
		if signal>>8 != 0 { // a group stop, not a signal to deliver
			signal = 0
		}
		resume(t.pid, int(signal))
	}
}

// syscallInfo is the kernel's struct ptrace_syscall_info, as it is at a call's entry.
type syscallInfo struct {
	op     uint8
	_      [7]byte
	pc, sp uint64
	number uint64
	args   [6]uint64
}

// throughLoader runs the command from system call to system call until its libraries are mapped.
// A breakpoint would be simpler, but would kill the command if allocprof died with it in place.
func (t *tracee) throughLoader(mapped func() error) error {
	if err := t.await(execStop, unix.PtraceCont); err != nil {
		return err
	}
	if err := mapped(); err != nil {
		return err
	}
	program, loader, err := t.layout()
	if err != nil {
		return fmt.Errorf("find the command's loader: %w", err)
	}
	// The limit is for a program that shows none of the signs below.
	for stops, mapsCode := 0, false; loader != (span{}) && stops < 100_000; stops++ {
		unix.PtraceSyscall(t.pid, 0)
		if err := t.await(syscallStop, unix.PtraceSyscall); err != nil {
			return err
		}
		var call syscallInfo
		_, _, errno := unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GET_SYSCALL_INFO, uintptr(t.pid), unsafe.Sizeof(call), uintptr(unsafe.Pointer(&call)), 0, 0)
		switch {
		case errno != 0:
			return fmt.Errorf("follow the command's loader: %w", errno)
		case call.op == unix.PTRACE_SYSCALL_INFO_EXIT && mapsCode:
			if err := mapped(); err != nil {
				return err
			}
		case call.op == unix.PTRACE_SYSCALL_INFO_ENTRY && call.followsLoading(program, loader):
			return nil
		}
		mapsCode = call.op == unix.PTRACE_SYSCALL_INFO_ENTRY && call.number == unix.SYS_MMAP && call.args[2]&unix.PROT_EXEC != 0
	}
	return nil
}

// followsLoading: a loader protects the program's relocations once all libraries are mapped. A
// program without them shows itself by a call from elsewhere or, under musl, whose loader is its
// libc, by one that no loader makes.
func (c *syscallInfo) followsLoading(program, loader span) bool {
	never := []uint64{
		unix.SYS_CLONE, unix.SYS_EXECVE, unix.SYS_IOCTL, unix.SYS_SOCKET, unix.SYS_FUTEX,
		unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP, unix.SYS_RT_SIGPROCMASK, unix.SYS_RT_SIGACTION,
	}
	return c.number == unix.SYS_MPROTECT && program.holds(c.args[0]) || !loader.holds(c.pc) ||
		c.number == unix.SYS_READ && c.args[0] == 0 || slices.Contains(never, c.number)
}

type span struct{ start, end uint64 }

func (s span) holds(address uint64) bool { return s.start <= address && address < s.end }

// layout finds the program and its loader just after the exec. A static program has no loader.
func (t *tracee) layout() (program, loader span, err error) {
	p, err := proc.Open(t.pid)
	if err != nil {
		return span{}, span{}, err
	}
	defer p.Close()
	mappings, err := p.Maps()
	if err != nil {
		return span{}, span{}, err
	}
	executable := p.Executable()
	for _, m := range mappings {
		of := &loader
		if m.Path == executable {
			of = &program
		}
		if m.Inode != 0 {
			*of = span{cmp.Or(of.start, m.Start), m.End}
		}
	}
	// The loader may itself be the program, as in `ld.so ./prog`.
	if loader == (span{}) && strings.HasPrefix(filepath.Base(executable), "ld-") {
		return span{}, program, nil
	}
	return program, loader, nil
}
