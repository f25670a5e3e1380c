package ptrace

import (
	"encoding/binary"
	"errors"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// resumeCode runs with a signal frame at the stack pointer, whose unused start holds a resumeFrame.
const resumeCode = "" +
	"\x01\x00\x00\xd4" + // pollEntry: svc 0
	"\x60\x01\xf8\xb7" + // tbnz x0, 63, 2f
	"\xe0\x00\x00\xb4" + // cbz x0, 1f
	"\xe0\x1f\x41\xf9" + // ldr x0, [sp, saved pc]
	"\x00\x10\x00\xd1" + // sub x0, x0, syscallBytes
	"\xe0\x1f\x01\xf9" + // str x0, [sp, saved pc]
	"\xe0\x03\x40\xf9" + // ldr x0, [sp, Args]
	"\x05\x00\x00\x14" + // b 2f
	"\x01\x00\x00\xd4" + // fixedResultEntry: svc 0
	"\xe0\x27\x40\xf9" + // 1: ldr x0, [sp, Result]
	"\x02\x00\x00\x14" + // b 2f
	"\x01\x00\x00\xd4" + // repeatEntry: svc 0
	"\xe0\x9f\x00\xf9" + // 2: str x0, [sp, saved x0]
	"\x68\x11\x80\xd2" + // mov x8, SYS_rt_sigreturn
	"\x01\x00\x00\xd4" // svc 0

const (
	pollEntry, fixedResultEntry, repeatEntry = 0, 32, 44
	resumeFrameBytes                         = maxFrameBytes
	resumeUsesSigreturn                      = true

	// arm64 has none of these calls.
	sysEpollWait, sysPoll, sysSelect = 1 << 32, 1<<32 + 1, 1<<32 + 2

	svcInstruction = 0xd4000001
	// pcTag is in the top byte of the PC, which the CPU clears on the return to user mode.
	pcTag = 1 << 56
	// gcsSet is NT_ARM_GCS, the registers of the guarded control stack.
	gcsSet = 0x410
)

func (t *Thread) isAtSyscall(address uint64) bool {
	var code [syscallBytes]byte
	_, err := unix.PtracePeekText(t.TID, uintptr(address), code[:])
	return err == nil && byteOrder.Uint32(code[:]) == svcInstruction
}

// getStoppedCall returns the call that the thread stopped in, if any, and its result so far. The
// result has overwritten the first argument, so a call that has one is known only from blocked.
func (t *Thread) getStoppedCall(blocked *blockedCall) (call systemCall, result int64, ok bool) {
	r := &t.Regs
	call = systemCall{Number: r.Regs[8], Args: [6]uint64(r.Regs[:6]), SP: r.Sp, PC: r.Pc}
	if blocked != nil {
		call.Args[0] = blocked.Args[0]
		if call == blocked.systemCall {
			return call, int64(r.Regs[0]), true
		}
	}
	call.Args[0], call.PC = r.Regs[0], r.Pc+syscallBytes
	return call, -restartUnlessHandled, t.isAtSyscall(r.Pc)
}

// atCall returns the registers with which the thread makes call.
func (r Regs) atCall(call systemCall) Regs {
	copy(r.Regs[:], call.Args[:])
	r.Regs[8], r.Sp, r.Pc = call.Number, call.SP, call.PC-syscallBytes
	return r
}

// setResumeRegs tags the PC of a thread that must repeat its sleep. The kernel substitutes
// restart_syscall only if the PC still equals the address of the interrupted call.
func (t *Thread) setResumeRegs(r Regs) error {
	if t.repeatsSleep {
		r.Pc |= pcTag
	}
	return t.setRegs(&r)
}

func (t *Thread) encodeResumeFrame(wait *timedWait) ([]byte, error) {
	if gcs, err := t.regsetWords(gcsSet, 3); err == nil && len(gcs) > 0 && gcs[0] != 0 {
		return nil, errors.New("the thread uses a guarded control stack")
	}
	builder := &Caller{thread: t}
	if _, err := t.exchange(unix.PTRACE_GETSIGMASK, sigsetBytes, unsafe.Pointer(&builder.mask)); err != nil {
		return nil, err
	}
	returnRegs := wait.callRegs
	returnRegs.Pc += syscallBytes
	frame, err := builder.buildFrame(&returnRegs)
	if err != nil {
		return nil, err
	}
	_, err = binary.Encode(frame, byteOrder, &wait.frame)
	return frame, err
}

// hideInterruption avoids a forbidden restart_syscall. It cannot restart a call that failed with
// EINTR, which has overwritten the first argument.
func (t *Thread) hideInterruption() {
	t.Regs.Pc &^= pcTag
	if !slices.Contains(restartBlockCalls, t.Regs.Regs[8]) {
		return
	}
	if call, _, ok := t.getStoppedCall(nil); ok && !t.mayRestartSyscall(call) {
		t.repeatsSleep = true
		t.setResumeRegs(t.Regs)
	}
}

// restartBlockCalls are those that the kernel resumes with restart_syscall.
var restartBlockCalls = []uint64{unix.SYS_NANOSLEEP, unix.SYS_CLOCK_NANOSLEEP, unix.SYS_FUTEX}
