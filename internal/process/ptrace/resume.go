package ptrace

import (
	"encoding/binary"
	"errors"
	"fmt"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A stop fails epoll_wait and its like with EINTR, and to repeat such a call restarts its timeout.
// So the thread repeats it in resumeCode, with the time that remains. That code then restores the
// arguments from a frame below the thread's red zone, and returns to the original call site. It
// needs no tracer, so the deadline and the registers are right even if allocprof is killed.
// unwind.go says when the call is instead repeated in place, or restarted with its whole timeout.

// resumeFrame is the start of that frame. resumeCode depends on the offsets of its fields.
type resumeFrame struct {
	Args   [6]uint64
	Flags  uint64
	PC     uint64
	Number uint64
	// Result is what a socket call returns at its deadline, if negative; or the number of requests
	// that io_uring_enter has submitted, if positive.
	Result int64
	// Deadline is on the tracer's CLOCK_MONOTONIC.
	Deadline time.Duration
	SP       uint64
	// Remaining and Scratch are what the repeated call's arguments point to.
	Remaining unix.Timespec
	Scratch   ioUringArg
}

func (f *resumeFrame) getCall() systemCall {
	return systemCall{Number: f.Number, Args: f.Args, SP: f.SP, PC: f.PC}
}

// timedWait is a call that a stopped thread will repeat, in resumeCode or in place.
type timedWait struct {
	frame resumeFrame
	// code is the address of resumeCode, or 0 if the call is repeated in place.
	code uint64
	// callRegs are the registers at the original call site, and resumeRegs those of the repeated call.
	callRegs, resumeRegs Regs
}

func (w *timedWait) isInPlace() bool { return w.code == 0 }

// resumeWait undoes the effect of the stop on the thread's call. blocked may be nil.
func (s *stopper) resumeWait(t *Thread, blocked *blockedCall) {
	call, result, ok := t.getStoppedCall(blocked)
	if !ok || t.isSuspended() { // the suspension has failed the call, as it does without a tracer
		return
	}
	kind, isWait := call.classify()
	interrupted := result == -int64(unix.EINTR) || result == -restartUnlessHandled && !kind.isSocket()
	// io_uring_enter hides an interruption behind the number of requests that it has submitted.
	submitted := kind.format == ioUringArgPointer && result > 0 && uint32(result) == uint32(call.Args[ioUringSubmitIndex])
	if kind.usesRestartBlock && !t.repeatsSleep || !interrupted && !submitted {
		return
	}
	var err error
	if isWait && kind.format != noTimeout || call.Number == unix.SYS_PPOLL {
		err = s.redirectWait(t, call, max(result, 0), blocked)
	}
	if t.wait == nil && result == -restartUnlessHandled {
		t.countdown = t.readCountdown(call)
	}
	restarts := isWait && (err == nil || errors.Is(err, errMayUnwind)) || s.restartCalls && call.Number != unix.SYS_CLOSE
	if t.wait == nil && result == -int64(unix.EINTR) && restarts {
		regs := t.Regs.atCall(call)
		if t.setResumeRegs(regs) == nil {
			t.Regs = regs
		}
	}
}

// redirectWait makes the thread repeat its call, unless that turns out to have no timeout.
func (s *stopper) redirectWait(t *Thread, call systemCall, submitCount int64, blocked *blockedCall) (err error) {
	wait := &timedWait{}
	if !s.canRepeatInPlace(call) {
		if wait.code, err = s.findVDSOPadding(t, resumeCodeDistance); err != nil {
			return err
		}
	}
	isRedirected := call.PC-wait.code < uint64(len(resumeCode)) // by an earlier stop
	if isRedirected {
		err = t.readValue(call.SP, &wait.frame)
	} else {
		wait.frame, err = s.buildResumeFrame(t, &call, submitCount, blocked)
	}
	if err != nil || wait.frame.Deadline == 0 {
		return err
	}
	wait.callRegs = t.Regs.atCall(wait.frame.getCall())
	if !wait.isInPlace() && !isRedirected {
		if s.mayUnwind {
			return errMayUnwind
		}
		if err := t.installCode(wait.code, resumeCode); err != nil {
			return err
		}
	}
	if err := t.armWait(wait, s.checkResumable); err != nil {
		return err
	}
	t.wait, t.Regs = wait, wait.callRegs
	return nil
}

// buildResumeFrame returns a frame with no Deadline if the call needs none.
func (s *stopper) buildResumeFrame(t *Thread, call *systemCall, submitCount int64, blocked *blockedCall) (resumeFrame, error) {
	kind, _ := call.classify()
	timeout, err := t.readTimeout(s.process, call, kind)
	if err != nil || timeout < 0 {
		return resumeFrame{}, err
	}
	start, known := t.findWaitStart(call, blocked)
	if submitCount > 0 && !known { // the call may have ended by its timeout
		return resumeFrame{}, nil
	}
	frame := resumeFrame{Args: call.Args, PC: call.PC, SP: call.SP, Number: call.Number, Result: submitCount, Deadline: start + timeout}
	switch {
	case call.Number == unix.SYS_CONNECT:
		frame.Result = -int64(unix.EINPROGRESS)
	case kind.isSocket():
		frame.Result = -int64(unix.EAGAIN)
	case kind.format == ioUringArgPointer:
		err = t.readValue(call.Args[kind.argIndex], &frame.Scratch)
	}
	return frame, err
}

// buildRepeatedCall returns the call that waits until the deadline, and completes the frame for it.
// The frame is at address sp.
func (w *timedWait) buildRepeatedCall(sp uint64) systemCall {
	frame := &w.frame
	remaining := max(frame.Deadline-getMonotonicTime(), 0)
	frame.Remaining = unix.NsecToTimespec(int64(remaining))
	remainingAddress := sp + uint64(unsafe.Offsetof(frame.Remaining))
	scratchAddress := sp + uint64(unsafe.Offsetof(frame.Scratch))

	call := frame.getCall()
	kind, _ := call.classify()
	entry := uint64(repeatEntry)
	switch kind.format {
	case milliseconds:
		call.Args[kind.argIndex] = uint64((remaining + time.Millisecond - 1) / time.Millisecond)
	case timespecPointer:
		call.Args[kind.argIndex] = remainingAddress
	case ioUringArgPointer:
		frame.Scratch.Timespec = remainingAddress
		call.Args[kind.argIndex], call.Args[ioUringSubmitIndex] = scratchAddress, 0
		if frame.Result > 0 {
			entry = fixedResultEntry
		}
	default: // the timeout belongs to the socket, so poll that, and make the call once it is ready
		events := uint64(unix.POLLIN)
		if kind.format == sendSocketOption {
			events = unix.POLLOUT
		}
		frame.Scratch.SignalMask = events<<32 | uint64(uint32(call.Args[0])) // as a struct pollfd
		call.Number, call.Args = unix.SYS_PPOLL, [6]uint64{scratchAddress, 1, remainingAddress, 0, sigsetBytes}
		entry = pollEntry
	}
	if !w.isInPlace() {
		call.SP, call.PC = sp, w.code+entry+syscallBytes
	}
	return call
}

// armWait writes the frame and the registers for the time that remains now. check may be nil.
func (t *Thread) armWait(wait *timedWait, check func(*Thread, *timedWait, systemCall) error) error {
	sp := (wait.frame.SP - redZone - resumeFrameBytes) &^ (frameAlignment - 1)
	call := wait.buildRepeatedCall(sp)
	if check != nil {
		if err := check(t, wait, call); err != nil {
			return err
		}
	}
	if !wait.isInPlace() {
		frame, err := t.encodeResumeFrame(wait)
		if err != nil {
			return err
		}
		// Unlike ptrace, this write respects a guard page.
		if err := t.transferMemory(unix.ProcessVMWritev, sp, frame); err != nil {
			return err
		}
	}
	wait.resumeRegs = wait.callRegs.atCall(call)
	return t.setResumeRegs(wait.resumeRegs)
}

// checkResumable fails if the thread could be harmed by making call.
func (s *stopper) checkResumable(t *Thread, wait *timedWait, call systemCall) error {
	if t.interceptsCalls() {
		return errInterceptsCalls
	}
	status, err := t.status()
	if err != nil {
		return err
	}
	filters, unreadable := t.readSandbox(status)
	usesSigreturn := resumeUsesSigreturn && !wait.isInPlace()
	// A filter that cannot be read has at least allowed the original call.
	if unreadable != nil && (call.Number != wait.frame.Number || usesSigreturn) {
		return unreadable
	}
	if usesSigreturn {
		if err := s.checkSigreturn(t, filters, wait); err != nil {
			return err
		}
	}
	return filters.check("the repeated call", call.Number, call.PC, call.Args[:])
}

// checkSigreturn fails unless resumeCode may end with rt_sigreturn, whose frame is too large for
// the stack of a fiber.
func (s *stopper) checkSigreturn(t *Thread, filters sandbox, wait *timedWait) error {
	mappings, err := s.getMappings()
	if err != nil {
		return err
	}
	if _, isOwn := t.inspectStack(mappings); !isOwn {
		return fmt.Errorf("thread %d is not on its own stack", t.TID)
	}
	return filters.check("rt_sigreturn", unix.SYS_RT_SIGRETURN, wait.code+uint64(len(resumeCode)), nil)
}

// readValue reads a value of fixed size from the thread's memory.
func (t *Thread) readValue(address uint64, value any) error {
	data := make([]byte, binary.Size(value))
	if err := t.transferMemory(unix.ProcessVMReadv, address, data); err != nil {
		return err
	}
	_, err := binary.Decode(data, byteOrder, value)
	return err
}

func (t *Thread) transferMemory(transfer func(int, []unix.Iovec, []unix.RemoteIovec, uint) (int, error), address uint64, data []byte) error {
	local := []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}
	count, err := transfer(t.TID, local, []unix.RemoteIovec{{Base: uintptr(address), Len: len(data)}}, 0)
	if err == nil && count < len(data) {
		return unix.EFAULT
	}
	return err
}
