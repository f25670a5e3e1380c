// Package sigstate records the signal dispositions and the signal mask that this process inherited,
// so that a command can start with the same ones.
package sigstate

import (
	"fmt"
	"runtime"
	"sync"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	maxSignal   = 64
	sigsetBytes = 8

	// SIG_DFL and SIG_IGN.
	defaultHandler, ignoreHandler = 0, 1
)

// Set is a kernel signal set: bit n-1 stands for signal n.
type Set uint64

// Contains reports whether signal is in the set.
func (s Set) Contains(signal syscall.Signal) bool { return s>>(signal-1)&1 != 0 }

// State is the part of a process's signal handling that survives an exec.
type State struct{ Ignored, Blocked Set }

// visibleAtInit is the part of the inherited state that the Go runtime leaves in place, such as the
// dispositions of the job control signals.
var visibleAtInit = readCurrentState()

var readRuntimeStateOnce = sync.OnceValues(readRuntimeState)

// GetInherited returns the state with which this process was started. With an error, the state
// lacks the signals that the Go runtime handles or unblocks.
func GetInherited() (State, error) {
	saved, err := readRuntimeStateOnce()
	if err != nil {
		return visibleAtInit, fmt.Errorf("read the inherited signal state from the %s runtime: %w", runtime.Version(), err)
	}
	return State{Ignored: saved.Ignored | visibleAtInit.Ignored, Blocked: saved.Blocked}, nil
}

// WasIgnored reports whether signal is known to have been ignored when this process started.
func WasIgnored(signal syscall.Signal) bool {
	state, _ := GetInherited()
	return state.Ignored.Contains(signal)
}

func readCurrentState() (state State) {
	var mask unix.Sigset_t
	unix.PthreadSigmask(unix.SIG_BLOCK, nil, &mask) // a query cannot fail
	state.Blocked = Set(mask.Val[0])
	for signal := syscall.Signal(1); signal <= maxSignal; signal++ {
		if isIgnored(signal) {
			state.Ignored |= 1 << (signal - 1)
		}
	}
	return state
}

// Apply gives the process these dispositions, and the calling thread this mask. It bypasses the Go
// runtime, so it is only for a process that is about to exec from this thread. Handlers of other
// signals stay installed until the exec resets them.
func (s State) Apply() error {
	for signal := syscall.Signal(1); signal <= maxSignal; signal++ {
		if s.Ignored.Contains(signal) == isIgnored(signal) {
			continue
		}
		action := signalAction{handler: defaultHandler}
		if s.Ignored.Contains(signal) {
			action.handler = ignoreHandler
		}
		if err := swapAction(signal, &action, nil); err != nil {
			return fmt.Errorf("set the disposition of signal %d: %w", signal, err)
		}
	}
	var mask unix.Sigset_t
	mask.Val[0] = uint64(s.Blocked)
	if err := unix.PthreadSigmask(unix.SIG_SETMASK, &mask, nil); err != nil {
		return fmt.Errorf("set the signal mask to %#x: %w", s.Blocked, err)
	}
	return nil
}

// signalAction is the kernel's struct sigaction.
type signalAction struct {
	handler uintptr
	_       [3]uint64
}

func isIgnored(signal syscall.Signal) bool {
	var current signalAction
	err := swapAction(signal, nil, &current)
	return err == nil && current.handler == ignoreHandler
}

func swapAction(signal syscall.Signal, action, previous *signalAction) error {
	_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(signal), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(previous)), sigsetBytes, 0, 0)
	if errno != 0 {
		return errno
	}
	return nil
}
