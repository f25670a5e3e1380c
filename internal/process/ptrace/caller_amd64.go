package ptrace

import (
	"encoding/binary"
	"errors"

	"golang.org/x/sys/unix"
)

// CallerCode is the code in which a Caller's thread runs. It holds no state, so it can stay for good.
const CallerCode = "" +
	"\x0f\x05" + // createEntry: syscall
	"\x48\x89\xc3" + // mov %rax, %rbx
	"\xeb\x02" + // jmp 1f
	"\x0f\x05" + // callEntry: syscall
	"\x48\x89\xdf" + // 1: mov %rbx, %rdi
	"\xb8\x03\x00\x00\x00" + // mov $SYS_close, %eax
	"\x0f\x05" + // syscall
	"\xbf\x02\x00\x00\x00" + // mov $SIG_SETMASK, %edi
	"\x48\x89\xe6" + // mov %rsp, %rsi
	"\x31\xd2" + // xor %edx, %edx
	"\x41\xba\x08\x00\x00\x00" + // mov $8, %r10d
	"\xb8\x0e\x00\x00\x00" + // mov $SYS_rt_sigprocmask, %eax
	"\x0f\x05" + // syscall
	"\x58\x58\x5b\x59\x5a\x5e\x5f" + // pop the mask, %rax, %rbx, %rcx, %rdx, %rsi, %rdi
	"\x41\x58\x41\x59\x41\x5a\x41\x5b" + // pop %r8, %r9, %r10, %r11
	"\x9d" + // popf
	"\xc2\x80\x00" // ret $redZone

const (
	createEntry, callEntry   = 0, 7
	afterClose, afterSigmask = 19, 42
	syscallBytes             = 2
	frameAlignment           = 1
	maxFrameBytes            = 128
	auditArch                = unix.AUDIT_ARCH_X86_64

	// The kernel's ERESTARTSYS, ERESTARTNOINTR and ERESTART_RESTARTBLOCK.
	restartIfAsked, restartAlways, restartFromBlock = 512, 513, 516
)

// userRegs returns the registers with which the thread would reach user mode.
func (c *Caller) userRegs() (Regs, error) {
	r := c.thread.Regs
	if _, inCall := c.thread.Syscall(); inCall {
		switch -r.Rax {
		case restartIfAsked, restartAlways, restartUnlessHandled:
			r.Rax, r.Rip = r.Orig_rax, r.Rip-syscallBytes
		case restartFromBlock:
			r.Rax, r.Rip = unix.SYS_RESTART_SYSCALL, r.Rip-syscallBytes
		}
	}
	return r, nil
}

// buildFrame returns what goes just below the red zone.
func (c *Caller) buildFrame(r *Regs) ([]byte, error) {
	return binary.Append(nil, byteOrder,
		[]uint64{c.mask, r.Rax, r.Rbx, r.Rcx, r.Rdx, r.Rsi, r.Rdi, r.R8, r.R9, r.R10, r.R11, r.Eflags, r.Rip})
}

func (c *Caller) checkWayBack() error {
	return errors.Join(c.sandbox.check("close", unix.SYS_CLOSE, c.code+afterClose, []uint64{noFile}),
		c.sandbox.check("rt_sigprocmask", unix.SYS_RT_SIGPROCMASK, c.code+afterSigmask, []uint64{unix.SIG_SETMASK, c.frame, 0, sigsetBytes}))
}

func (c *Caller) callRegs(pc, file, number uint64, args [6]uint64) Regs {
	r := c.saved
	r.Rip, r.Rsp, r.Rbx, r.Rax, r.Orig_rax = pc, c.frame, file, number, ^uint64(0)
	r.Rdi, r.Rsi, r.Rdx, r.R10, r.R8, r.R9 = args[0], args[1], args[2], args[3], args[4], args[5]
	return r
}

// vectorState is empty: a system call leaves the vector registers alone.
type vectorState struct{}

func (vectorState) restore(*Thread) error { return nil }
