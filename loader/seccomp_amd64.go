package loader

import (
	"errors"
	"fmt"
	"io"
	"runtime"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// childCall is a system call's number and first three arguments. The others are 0.
type childCall [4]uintptr

// forkTester starts a child that has every signal blocked and runs no Go code. It makes the calls,
// and then calls the function at testedAddress. Its exit status is the errno of a call that failed,
// notArmed if that function had no return probe, and otherwise 0. A negative result is an errno.
func forkTester(calls []childCall) (pid int)
func testedAddress() uint64

const notArmed = 255

// returnProbeKills puts a return probe on a child whose seccomp filter allows one system call.
// From Linux 6.11 the probe's trampoline makes a call of its own, which filters must not see.
func returnProbeKills(allowed uint32) (bool, error) {
	var gate [2]int
	if err := unix.Pipe2(gate[:], unix.O_CLOEXEC); err != nil {
		return false, err
	}
	defer unix.Close(gate[0])
	defer unix.Close(gate[1])
	pid, err := startFiltered(gate, allowed)
	if err != nil {
		return false, err
	}
	link, err := probeReturn(pid)
	if err == nil {
		defer func() { go link.Close() }() // it takes tens of milliseconds
		_, err = unix.Write(gate[1], []byte{0})
	}
	if err != nil {
		err = errors.Join(err, unix.Kill(pid, unix.SIGKILL))
	}
	status, waitErr := reap(pid)
	switch err = errors.Join(err, waitErr); {
	case err != nil:
		return false, err
	case status.Signaled() && status.Signal() != unix.SIGKILL:
		return true, nil
	case status.ExitStatus() == 0, status.ExitStatus() == int(unix.EINVAL): // the latter has no seccomp
		return false, nil
	case status.Signaled(), status.ExitStatus() == notArmed:
		return false, errors.New("the child did not meet its probe")
	}
	return false, fmt.Errorf("install a filter: %w", syscall.Errno(status.ExitStatus()))
}

// startFiltered starts a child that waits for a byte on the gate, or for this process's end.
func startFiltered(gate [2]int, allowed uint32) (pid int, err error) {
	rules := []unix.SockFilter{
		{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}, // the call's number
		{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: allowed, Jf: 1},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_ALLOW},
		{Code: unix.BPF_RET | unix.BPF_K, K: unix.SECCOMP_RET_TRAP}, // unlike a kill, it is not logged
	}
	filter, buffer := &unix.SockFprog{Len: uint16(len(rules)), Filter: &rules[0]}, new(byte)
	var pinned runtime.Pinner
	defer pinned.Unpin()
	pinned.Pin(filter)
	pinned.Pin(buffer)
	pid = forkTester([]childCall{
		{unix.SYS_CLOSE, uintptr(gate[1])},
		{unix.SYS_READ, uintptr(gate[0]), uintptr(unsafe.Pointer(buffer)), 1},
		{unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0},
		{unix.SYS_PRCTL, unix.PR_SET_NO_NEW_PRIVS, 1},
		{unix.SYS_PRCTL, unix.PR_SET_SECCOMP, unix.SECCOMP_MODE_FILTER, uintptr(unsafe.Pointer(filter))},
	})
	if pid < 0 {
		return 0, fmt.Errorf("fork: %w", syscall.Errno(-pid))
	}
	return pid, nil
}

// probeReturn puts a return probe that does nothing on the tested function.
func probeReturn(pid int) (io.Closer, error) {
	const path = "/proc/self/exe"
	bias, err := proc.OwnCodeBias(testedAddress())
	if err != nil {
		return nil, err
	}
	hasMulti, err := linkWorks(multiProgram.attach)
	if err != nil {
		return nil, err
	}
	attach := perfProgram.attach
	if hasMulti {
		attach = multiProgram.attach
	}
	program, err := emptyProgram(attach)
	if err != nil {
		return nil, err
	}
	defer program.Close()
	tested := probe{offset: testedAddress() + bias}
	if hasMulti {
		return linkMulti(program, attach, path, uint32(pid), true, []probe{tested})
	}
	return linkPerf(program, path, pid, true, tested)
}

func reap(pid int) (status unix.WaitStatus, err error) {
	for err = unix.EINTR; err == unix.EINTR; {
		_, err = unix.Wait4(pid, &status, unix.WALL, nil)
	}
	return status, err
}
