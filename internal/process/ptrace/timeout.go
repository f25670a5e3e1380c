package ptrace

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// systemCall is a call as a thread made it. PC is the address after the call's instruction.
type systemCall struct {
	Number uint64
	Args   [6]uint64
	SP, PC uint64
}

// timeoutFormat says how a call is given its relative timeout.
type timeoutFormat int

const (
	noTimeout timeoutFormat = iota
	milliseconds
	timespecPointer
	ioUringArgPointer
	receiveSocketOption
	sendSocketOption
)

// waitKind describes a call whose timeout starts anew when the call is repeated.
type waitKind struct {
	format timeoutFormat
	// argIndex is the argument that holds the timeout, the pointer to it, or the socket.
	argIndex int
	// usesRestartBlock is set if the kernel keeps the deadline, provided that restart_syscall is allowed.
	usesRestartBlock bool
}

// ioUringArg is the kernel's struct io_uring_getevents_arg.
type ioUringArg struct{ SignalMask, Sizes, Timespec uint64 }

// Flags of io_uring_enter, and the indexes of its arguments.
const (
	ioUringGetEvents, ioUringExtArg, ioUringAbsTimer, ioUringExtArgReg = 1, 1 << 3, 1 << 5, 1 << 6
	ioUringSubmitIndex, ioUringFlagsIndex                              = 1, 3
)

// maxTimeout is the longest timeout that is tracked. A longer one counts as none.
const maxTimeout = 50 * 365 * 24 * time.Hour

// classify reports whether the call is a wait that a stop would fail or prolong.
func (c *systemCall) classify() (kind waitKind, isWait bool) {
	const futexCommandMask, futexWait = 0x7f, 0
	switch c.Number {
	case sysEpollWait, unix.SYS_EPOLL_PWAIT:
		kind = waitKind{format: milliseconds, argIndex: 3}
	case unix.SYS_EPOLL_PWAIT2, unix.SYS_SEMTIMEDOP:
		kind = waitKind{format: timespecPointer, argIndex: 3}
	case unix.SYS_RT_SIGTIMEDWAIT:
		kind = waitKind{format: timespecPointer, argIndex: 2}
	case unix.SYS_IO_GETEVENTS, unix.SYS_IO_PGETEVENTS:
		kind = waitKind{format: timespecPointer, argIndex: 4}
	case unix.SYS_SEMOP:
	case unix.SYS_IO_URING_ENTER:
		flags := c.Args[ioUringFlagsIndex]
		if flags&ioUringGetEvents == 0 || flags&(ioUringExtArgReg|ioUringAbsTimer) == ioUringExtArgReg {
			return kind, false // the timeout of a registered argument cannot be read
		}
		if flags&(ioUringExtArg|ioUringAbsTimer) == ioUringExtArg {
			kind = waitKind{format: ioUringArgPointer, argIndex: 4}
		}
	case unix.SYS_READ, unix.SYS_READV, unix.SYS_RECVFROM, unix.SYS_RECVMSG, unix.SYS_RECVMMSG, unix.SYS_ACCEPT, unix.SYS_ACCEPT4:
		kind = waitKind{format: receiveSocketOption}
	case unix.SYS_WRITE, unix.SYS_WRITEV, unix.SYS_SENDTO, unix.SYS_SENDMSG, unix.SYS_SENDMMSG, unix.SYS_SENDFILE, unix.SYS_CONNECT:
		kind = waitKind{format: sendSocketOption}
	case sysPoll:
		kind = waitKind{format: milliseconds, argIndex: 2, usesRestartBlock: true}
	case unix.SYS_NANOSLEEP:
		kind = waitKind{format: timespecPointer, usesRestartBlock: true}
	case unix.SYS_CLOCK_NANOSLEEP:
		clock := int32(c.Args[0])
		isWallClock := clock == unix.CLOCK_REALTIME || clock == unix.CLOCK_MONOTONIC || clock == unix.CLOCK_BOOTTIME
		return waitKind{timespecPointer, 2, true}, isWallClock && c.Args[1]&unix.TIMER_ABSTIME == 0
	case unix.SYS_FUTEX:
		return waitKind{timespecPointer, 3, true}, c.Args[1]&futexCommandMask == futexWait && c.Args[3] != 0
	default:
		return kind, false
	}
	arg := c.Args[kind.argIndex]
	if kind.format == milliseconds && int32(arg) < 0 || !kind.isSocket() && kind.format != milliseconds && arg == 0 {
		kind.format = noTimeout
	}
	return kind, true
}

func (k waitKind) isSocket() bool {
	return k.format == receiveSocketOption || k.format == sendSocketOption
}

// readTimeout returns the timeout of the thread's call, or a negative one if it has none.
func (t *Thread) readTimeout(p *proc.Process, call *systemCall, kind waitKind) (time.Duration, error) {
	arg := call.Args[kind.argIndex]
	switch kind.format {
	case milliseconds:
		return time.Duration(int32(arg)) * time.Millisecond, nil
	case timespecPointer:
		return t.readTimespec(arg)
	case ioUringArgPointer:
		var extended ioUringArg
		if err := t.readValue(arg, &extended); err != nil {
			return 0, err
		}
		return t.readTimespec(extended.Timespec)
	case receiveSocketOption:
		return readSocketTimeout(p, int(int32(arg)), unix.SO_RCVTIMEO)
	case sendSocketOption:
		return readSocketTimeout(p, int(int32(arg)), unix.SO_SNDTIMEO)
	}
	return -1, nil
}

func (t *Thread) readTimespec(address uint64) (time.Duration, error) {
	if address == 0 {
		return -1, nil
	}
	var timeout unix.Timespec
	if err := t.readValue(address, &timeout); err != nil {
		return 0, err
	}
	return convertTimeout(timeout.Sec, timeout.Nano()), nil
}

func convertTimeout(seconds, nanoseconds int64) time.Duration {
	if seconds > int64(maxTimeout/time.Second) {
		return -1
	}
	return time.Duration(nanoseconds)
}

// readSocketTimeout reads SO_RCVTIMEO or SO_SNDTIMEO through a duplicate of the descriptor fd of p.
func readSocketTimeout(p *proc.Process, fd, option int) (time.Duration, error) {
	if err := checkNetworkCgroups(p); err != nil {
		return 0, err
	}
	pidfd, err := unix.PidfdOpen(p.PID, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(pidfd)
	socket, err := unix.PidfdGetfd(pidfd, fd, 0)
	if err != nil {
		return 0, err
	}
	defer unix.Close(socket)
	timeout, err := unix.GetsockoptTimeval(socket, unix.SOL_SOCKET, option)
	if err != nil {
		return 0, err
	}
	if timeout.Nano() == 0 {
		return -1, nil
	}
	return convertTimeout(timeout.Sec, timeout.Nano()), nil
}

// checkNetworkCgroups fails if a duplicate would change a socket of p: the kernel gives a received
// socket the traffic class and priority of the receiver's version 1 cgroups.
func checkNetworkCgroups(p *proc.Process) error {
	targetCgroups, err := p.Cgroups()
	if err != nil {
		return err
	}
	ownCgroups, err := os.ReadFile("/proc/self/cgroup")
	if err != nil {
		return err
	}
	for line := range strings.Lines(targetCgroups) {
		isNetwork := strings.Contains(line, ":net_cls") || strings.Contains(line, ":net_prio")
		if isNetwork && !strings.Contains(string(ownCgroups), line) {
			return fmt.Errorf("process %d is in another network cgroup", p.PID)
		}
	}
	return nil
}
