package ptrace

import (
	"encoding/binary"
	"unsafe"

	"golang.org/x/sys/unix"
)

// resumeCode runs with a resumeFrame at the stack pointer. It returns through %rcx, which a system
// call leaves at its return address anyway, so a shadow stack is not involved.
const resumeCode = "" +
	"\x0f\x05" + // pollEntry: syscall
	"\x48\x85\xc0" + // test %rax, %rax
	"\x78\x1a" + // js 2f
	"\x74\x0f" + // jz 1f
	"\x48\x8b\x44\x24\x40" + // mov Number(%rsp), %rax
	"\x48\x83\x6c\x24\x38\x02" + // subq $syscallBytes, PC(%rsp)
	"\xeb\x0b" + // jmp 2f
	"\x0f\x05" + // fixedResultEntry: syscall
	"\x48\x8b\x44\x24\x48" + // 1: mov Result(%rsp), %rax
	"\xeb\x02" + // jmp 2f
	"\x0f\x05" + // repeatEntry: syscall
	"\x5f\x5e\x5a\x41\x5a\x41\x58\x41\x59" + // 2: pop %rdi, %rsi, %rdx, %r10, %r8, %r9
	"\x9d" + // popf
	"\x59" + // pop %rcx
	"\x48\x8d\xa4\x24\xc8\x00\x00\x00" + // lea 72+redZone(%rsp), %rsp
	"\x3e\xff\xe1" // notrack jmp *%rcx

const (
	pollEntry, fixedResultEntry, repeatEntry = 0, 22, 31
	resumeFrameBytes                         = uint64(unsafe.Sizeof(resumeFrame{}))
	resumeUsesSigreturn                      = false

	sysEpollWait, sysPoll, sysSelect = unix.SYS_EPOLL_WAIT, unix.SYS_POLL, unix.SYS_SELECT
)

// getStoppedCall returns the call that the thread stopped in, if any, and its result so far.
func (t *Thread) getStoppedCall(*blockedCall) (call systemCall, result int64, ok bool) {
	r := &t.Regs
	call = systemCall{Number: r.Orig_rax, Args: [6]uint64{r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9}, SP: r.Rsp, PC: r.Rip}
	_, ok = r.Syscall()
	return call, int64(r.Rax), ok
}

// atCall returns the registers with which the kernel restarts call, or fails it with EINTR if a
// signal handler runs first.
func (r Regs) atCall(call systemCall) Regs {
	args := call.Args
	r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9 = args[0], args[1], args[2], args[3], args[4], args[5]
	r.Orig_rax, r.Rsp, r.Rip = call.Number, call.SP, call.PC
	r.Rax = 1<<64 - restartUnlessHandled
	return r
}

func (t *Thread) setResumeRegs(r Regs) error { return t.setRegs(&r) }

func (t *Thread) encodeResumeFrame(wait *timedWait) ([]byte, error) {
	wait.frame.Flags = wait.callRegs.Eflags
	return binary.Append(nil, byteOrder, &wait.frame)
}

// hideInterruption restarts the calls without a timeout that the kernel fails with EINTR after any
// stop, though no handler ran; see signal(7). It also avoids a forbidden restart_syscall.
func (t *Thread) hideInterruption() {
	call, result, ok := t.getStoppedCall(nil)
	if !ok {
		return
	}
	kind, isWait := call.classify()
	switch {
	case result == -restartFromBlock && !t.mayRestartSyscall(call):
		t.repeatsSleep = true
	case result == -int64(unix.EINTR) && isWait && kind.format == noTimeout:
	default:
		return
	}
	t.Regs = t.Regs.atCall(call)
	t.setRegs(&t.Regs)
}
