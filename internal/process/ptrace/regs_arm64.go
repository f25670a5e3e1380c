package ptrace

import "golang.org/x/sys/unix"

const (
	vectorSet   = unix.NT_PRFPREG
	vectorWords = 64

	// breakpointAdvance is how far past a breakpoint its trap leaves the PC.
	breakpointAdvance = 0
)

// SP returns the stack pointer.
func (r *Regs) SP() uint64 { return r.Sp }

// Syscall returns the system call that the thread stopped in, if any. The kernel forgets it before
// the stop, and leaves the thread at the instruction if it is to be restarted, or else after it.
func (t *Thread) Syscall() (number int, ok bool) {
	return int(t.Regs.Regs[8]), t.isAtSyscall(t.Regs.Pc-syscallBytes) || t.isAtSyscall(t.Regs.Pc)
}

// ThreadPointer returns the address from which the thread finds its thread-local storage.
func (t *Thread) ThreadPointer() (uint64, error) {
	words, err := t.regsetWords(unix.NT_ARM_TLS, 1)
	if err != nil {
		return 0, err
	}
	return words[0], nil
}
