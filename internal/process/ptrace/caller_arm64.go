package ptrace

import (
	"encoding/binary"
	"errors"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// CallerCode is the code in which a Caller's thread runs. It holds no state, so it can stay for good.
// Only the return from a signal can jump anywhere without spending a register.
const CallerCode = "" +
	"\x01\x00\x00\xd4" + // createEntry: svc 0
	"\xf3\x03\x00\xaa" + // mov x19, x0
	"\x02\x00\x00\x14" + // b 1f
	"\x01\x00\x00\xd4" + // callEntry: svc 0
	"\xe0\x03\x13\xaa" + // 1: mov x0, x19
	"\x28\x07\x80\xd2" + // mov x8, SYS_close
	"\x01\x00\x00\xd4" + // svc 0
	"\x68\x11\x80\xd2" + // mov x8, SYS_rt_sigreturn
	"\x01\x00\x00\xd4" // svc 0

const (
	createEntry, callEntry     = 0, 12
	afterClose, afterSigreturn = 28, 36
	syscallBytes               = 4
	frameAlignment             = 16
	auditArch                  = unix.AUDIT_ARCH_AARCH64

	// Offsets in the kernel's struct rt_sigframe.
	frameStackFlags, frameMask, frameRegs, frameRecords = 152, 168, 312, 592
	maxFrameBytes                                       = frameRecords + 4096 + 16

	fpsimdMagic, fpsimdBytes = 0x46508001, 528
	sveMagic, sveSet         = 0x53564501, 0x405
	maxSVEWords              = 9000 / 8
	sveHeaderWords           = 2
)

// userRegs returns the registers with which the thread would reach user mode. The kernel has
// already stepped back to an interrupted call, but only as the thread goes on does it turn a
// timed one into restart_syscall, which keeps the deadline. So let it get that far.
func (c *Caller) userRegs() (Regs, error) {
	t, number := c.thread, c.thread.Regs.Regs[8]
	if !slices.Contains(restartBlockCalls, number) || !t.isAtSyscall(t.Regs.Pc) {
		return t.Regs, nil
	}
	if _, err := c.runTo(unix.PTRACE_SYSCALL_INFO_ENTRY); err != nil {
		return Regs{}, err
	}
	err := c.stopForSignals()
	r := t.Regs
	if r.Regs[8] == unix.SYS_RESTART_SYSCALL {
		r.Regs[8] = number // rt_sigreturn forgets what restart_syscall was to do
	}
	return r, err
}

// buildFrame returns a signal frame that restores r.
func (c *Caller) buildFrame(r *Regs) ([]byte, error) {
	frame := make([]byte, frameRecords, maxFrameBytes)
	byteOrder.PutUint32(frame[frameStackFlags:], ^uint32(0)) // invalid, so the alternate stack stays
	byteOrder.PutUint64(frame[frameMask:], c.mask)
	copy(frame[frameRegs:], r.bytes())

	fpsimd, err := c.thread.regsetWords(unix.NT_PRFPREG, fpsimdBytes/8)
	if err != nil {
		return nil, err
	}
	const vectors = 64 // the status and control registers follow them here, and lead in a frame
	frame, _ = binary.Append(frame, byteOrder, append([]uint64{fpsimdBytes<<32 | fpsimdMagic, fpsimd[vectors]}, fpsimd[:vectors]...))

	// A system call discards the SVE state, if there is any.
	if sve, err := c.thread.regsetWords(sveSet, maxSVEWords); err == nil && len(sve) > sveHeaderWords && sve[1]>>32&1 != 0 {
		c.vectors = sve[:min(len(sve), int(uint32(sve[0])+7)/8)]
		length := sve[1] & 0xffff
		size := (16 + 32*length + 17*length/8 + 15) &^ 15
		frame, _ = binary.Append(frame, byteOrder, append([]uint64{size<<32 | sveMagic, length}, sve[sveHeaderWords:size/8]...))
	}
	if len(frame)+16 > frameRecords+4096 {
		return nil, errors.New("the thread's SVE registers are too wide to save")
	}
	return frame[:maxFrameBytes], nil
}

func (c *Caller) checkWayBack() error {
	return errors.Join(c.sandbox.check("close", unix.SYS_CLOSE, c.code+afterClose, []uint64{noFile}),
		c.sandbox.check("rt_sigreturn", unix.SYS_RT_SIGRETURN, c.code+afterSigreturn, nil))
}

func (c *Caller) callRegs(pc, file, number uint64, args [6]uint64) Regs {
	const branchType = 3 << 10
	r := c.saved
	r.Pc, r.Sp, r.Regs[19], r.Regs[8] = pc, c.frame, file, number
	r.Pstate &^= branchType
	copy(r.Regs[:], args[:])
	return r
}

// vectorState is the SVE registers, or nil if the thread was not using them.
type vectorState []uint64

func (v vectorState) restore(t *Thread) error {
	if v == nil {
		return nil
	}
	_, err := t.regset(unix.PTRACE_SETREGSET, sveSet, unsafe.Slice((*byte)(unsafe.Pointer(&v[0])), 8*len(v)))
	return err
}
