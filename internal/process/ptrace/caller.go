package ptrace

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	// syscallStop is not a signal, so that a tracer's death in such a stop delivers none.
	syscallStop = int32(unix.SIGTRAP) | 0x80
	redZone     = 128
	noFile      = ^uint64(0)
	sigsetBytes = 8

	// restartUnlessHandled is the kernel's ERESTARTNOHAND.
	restartUnlessHandled = 514

	getRseqConfiguration = 0x420f
	getUserDispatch      = 0x4211
)

var byteOrder = binary.LittleEndian

// Caller makes system calls on a stopped thread of another process.
//
// Each call runs in CallerCode, which goes on to close the file that Create made and to restore
// the thread's registers and signal mask from its stack. The tracer normally cuts that short, but
// if it dies at any instant the thread restores itself.
type Caller struct {
	ctx     context.Context
	thread  *Thread
	sandbox sandbox
	code    uint64
	saved   Regs
	vectors vectorState
	mask    uint64
	frame   uint64
	file    uint64
	// borrowed says that we have replaced the thread's registers; lost, that it did not stop again.
	borrowed, lost bool
}

// WithCaller lends f one of the stopped threads of p. CallerCode must be at the address code,
// and mem is the process's memory.
func WithCaller(ctx context.Context, p *proc.Process, mem *os.File, threads []*Thread, code uint64, f func(*Caller) error) error {
	mappings, err := p.Maps()
	if err != nil {
		return err
	}
	t := chooseThread(threads, mappings)
	if t == nil {
		return errors.New("no thread has room on its stack")
	}
	c := &Caller{ctx: ctx, thread: t, code: code, file: noFile}
	defer func() {
		if c.lost {
			t.countdown = nil
		}
	}()
	if wait := t.wait; wait != nil {
		// The thread must return to resumeCode. If it does so by itself, its registers are no longer ours to set.
		t.Regs, t.wait = wait.resumeRegs, nil
		defer func() {
			if t.Regs == wait.resumeRegs && !c.lost {
				t.Regs, t.wait = wait.callRegs, wait
			}
		}()
	}
	if err := c.prepare(mem); err != nil {
		return err
	}
	err = f(c)
	if c.file != noFile {
		_, failed := c.call(callEntry, noFile, "close", unix.SYS_CLOSE, c.file)
		err = errors.Join(err, failed)
	}
	return errors.Join(err, c.giveBack())
}

// chooseThread prefers a thread on its own stack to one on a fiber's, whose end we cannot see.
func chooseThread(threads []*Thread, mappings []proc.Mapping) (chosen *Thread) {
	for _, t := range threads {
		hasRoom, isOwn := t.inspectStack(mappings)
		if isOwn {
			return t
		}
		if hasRoom {
			chosen = t
		}
	}
	return chosen
}

// inspectStack reports whether a frame fits below the stack pointer, and whether that is on the
// thread's own stack.
func (t *Thread) inspectStack(mappings []proc.Mapping) (hasRoom, isOwn bool) {
	sp := t.Regs.SP()
	i := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Write && m.Start+redZone+maxFrameBytes <= sp && sp <= m.End })
	if i < 0 {
		return false, false
	}
	tls, err := t.ThreadPointer()
	return true, mappings[i].Path == "[stack]" || err == nil && sp < tls && tls < mappings[i].End
}

var errInterceptsCalls = errors.New("the process intercepts its own system calls")

// interceptsCalls reports whether the thread has enabled syscall user dispatch.
func (t *Thread) interceptsCalls() bool {
	var dispatch [4]uint64
	_, err := t.exchange(getUserDispatch, unsafe.Sizeof(dispatch), unsafe.Pointer(&dispatch))
	return err == nil && dispatch[0] != 0
}

func (c *Caller) prepare(mem *os.File) (err error) {
	t := c.thread
	status, err := t.status()
	if err != nil {
		return err
	}
	_, features, _ := strings.Cut(status, "\nx86_Thread_features:")
	if features, _, _ = strings.Cut(features, "\n"); strings.Contains(features, "shstk") {
		return errors.New("the process uses a shadow stack")
	}
	if t.interceptsCalls() {
		return errInterceptsCalls
	}
	if c.sandbox, err = t.readSandbox(status); err != nil {
		return err
	}
	if err := t.request(unix.PTRACE_SETOPTIONS, unix.PTRACE_O_TRACESYSGOOD); err != nil {
		return err
	}
	resume, err := c.userRegs()
	if err != nil {
		return err
	}
	abort, inSequence, err := t.rseqAbort(mem)
	if err != nil {
		return fmt.Errorf("read the restartable sequence of thread %d: %w", t.TID, err)
	}
	if inSequence {
		t.Regs.SetPC(abort)
		resume.SetPC(abort)
	}
	c.saved = t.Regs
	if _, err := t.exchange(unix.PTRACE_GETSIGMASK, sigsetBytes, unsafe.Pointer(&c.mask)); err != nil {
		return err
	}
	frame, err := c.buildFrame(&resume)
	if err != nil {
		return err
	}
	c.frame = (c.saved.SP() - redZone - uint64(len(frame))) &^ (frameAlignment - 1)
	if err := c.checkWayBack(); err != nil {
		return err
	}
	_, err = mem.WriteAt(frame, int64(c.frame))
	return err
}

// rseqAbort returns where a thread must go on if it stopped in a restartable sequence. The kernel
// would see to that, but not once the thread has been elsewhere.
func (t *Thread) rseqAbort(mem *os.File) (abort uint64, inSequence bool, err error) {
	var configuration [3]uint64
	_, err = t.exchange(getRseqConfiguration, unsafe.Sizeof(configuration), unsafe.Pointer(&configuration))
	if err == unix.EIO { // before Linux 5.13
		return 0, false, nil
	} else if err != nil || configuration[0] == 0 {
		return 0, false, err
	}
	read := func(addr uint64, into any) error {
		return binary.Read(io.NewSectionReader(mem, int64(addr), int64(binary.Size(into))), byteOrder, into)
	}
	var current uint64
	if err := read(configuration[0]+8, &current); err != nil || current == 0 {
		return 0, false, err
	}
	var section struct{ _, Start, Length, Abort uint64 }
	err = read(current, &section)
	return section.Abort, t.Regs.PC()-section.Start < section.Length, err
}

// Call makes a system call, unless seccomp forbids it. name is for errors.
func (c *Caller) Call(name string, number uint64, args ...uint64) (uint64, error) {
	return c.call(callEntry, c.file, name, number, args...)
}

// Create makes the one call that returns a file descriptor. It is closed when the Caller ends.
func (c *Caller) Create(name string, number uint64, args ...uint64) (path string, fd uint64, err error) {
	if fd, err = c.call(createEntry, noFile, name, number, args...); err == nil {
		c.file = fd
	}
	return fmt.Sprintf("/proc/%d/fd/%d", c.thread.TID, fd), fd, err
}

func (c *Caller) call(entry, file uint64, name string, number uint64, args ...uint64) (uint64, error) {
	if c.lost {
		return 0, fmt.Errorf("%s: the thread no longer stops", name)
	}
	if err := c.sandbox.check(name, number, c.code+entry+syscallBytes, args); err != nil {
		return 0, err
	}
	var all [6]uint64
	copy(all[:], args)
	regs := c.callRegs(c.code+entry, file, number, all)
	if err := c.thread.setRegs(&regs); err != nil {
		return 0, err
	}
	c.borrowed = true
	everySignal := ^uint64(0)
	if _, err := c.thread.exchange(unix.PTRACE_SETSIGMASK, sigsetBytes, unsafe.Pointer(&everySignal)); err != nil {
		return 0, fmt.Errorf("%s: block signals: %w", name, err)
	}
	result, err := c.runTo(unix.PTRACE_SYSCALL_INFO_EXIT)
	if errno := -result; err == nil && errno != 0 && errno < 4096 {
		err = unix.Errno(errno)
	}
	if err != nil {
		return 0, fmt.Errorf("%s in the process: %w", name, err)
	}
	return result, nil
}

// runTo lets the thread run until it enters or leaves a system call, and returns the result.
func (c *Caller) runTo(stop uint8) (uint64, error) {
	for {
		c.thread.restart(unix.PTRACE_SYSCALL)
		var info struct {
			stop   uint8
			_      [2]uint64
			result uint64
		}
		err := c.thread.awaitStop(c.ctx)
		if err == nil {
			_, err = c.thread.exchange(unix.PTRACE_GET_SYSCALL_INFO, unsafe.Sizeof(info), unsafe.Pointer(&info))
		}
		if c.lost = err != nil; c.lost || info.stop == stop {
			return info.result, err
		}
	}
}

// stopForSignals takes the thread from a system call's stop to the kind that it first made. From
// there the kernel delivers signals and restarts an interrupted call.
func (c *Caller) stopForSignals() error {
	c.thread.interrupt()
	c.thread.restart(unix.PTRACE_CONT)
	return c.thread.awaitStop(c.ctx)
}

func (c *Caller) giveBack() error {
	if !c.borrowed || c.lost {
		return nil
	}
	if err := c.stopForSignals(); err != nil {
		return err
	}
	_, err := c.thread.exchange(unix.PTRACE_SETSIGMASK, sigsetBytes, unsafe.Pointer(&c.mask))
	if err = errors.Join(err, c.vectors.restore(c.thread)); err != nil {
		return err
	}
	c.thread.Regs = c.saved
	return c.thread.setRegs(&c.saved)
}

func (t *Thread) exchange(request int, addr uintptr, data unsafe.Pointer) (int, error) {
	n, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(t.TID), addr, uintptr(data), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}
