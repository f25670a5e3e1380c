package ptrace

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Regs is a thread's general registers.
type Regs struct{ unix.PtraceRegs }

func (r *Regs) bytes() []byte { return unsafe.Slice((*byte)(unsafe.Pointer(r)), unsafe.Sizeof(*r)) }

// Words returns the registers as plain values.
func (r *Regs) Words() []uint64 {
	return unsafe.Slice((*uint64)(unsafe.Pointer(r)), unsafe.Sizeof(*r)/8)
}

// regset reads or writes a set of registers, and returns its size.
func (t *Thread) regset(request int, set uintptr, data []byte) (int, error) {
	vector := unix.Iovec{Base: &data[0], Len: uint64(len(data))}
	_, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(t.TID), set, uintptr(unsafe.Pointer(&vector)), 0, 0)
	if errno != 0 {
		return 0, errno
	}
	return int(vector.Len), nil
}

func (t *Thread) regsetWords(set uintptr, count int) ([]uint64, error) {
	words := make([]uint64, count)
	size, err := t.regset(unix.PTRACE_GETREGSET, set, unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*count))
	return words[:size/8], err
}

// VectorRegs returns the vector registers as plain values, among some words of status.
func (t *Thread) VectorRegs() ([]uint64, error) { return t.regsetWords(vectorSet, vectorWords) }
