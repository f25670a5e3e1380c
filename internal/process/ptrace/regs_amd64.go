package ptrace

import "golang.org/x/sys/unix"

const (
	vectorSet   = unix.NT_X86_XSTATE
	vectorWords = 2688 / 8 // up to the end of AVX-512

	// breakpointAdvance is how far past a breakpoint its trap leaves the PC.
	breakpointAdvance = 1
)

// SP returns the stack pointer.
func (r *Regs) SP() uint64 { return r.Rsp }

// Syscall returns the system call that the registers were saved in, if any.
func (r *Regs) Syscall() (number int, ok bool) { return int(r.Orig_rax), int64(r.Orig_rax) >= 0 }

// Syscall returns the system call that the thread stopped in, if any.
func (t *Thread) Syscall() (number int, ok bool) { return t.Regs.Syscall() }

// ThreadPointer returns the address from which the thread finds its thread-local storage.
func (t *Thread) ThreadPointer() (uint64, error) { return t.Regs.Fs_base, nil }
