package retainers

import (
	"github.com/allocprof/allocprof/internal/analysis/retainers/corefile"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// redZone is how far below the stack pointer a function may keep data.
	redZone = 128
	// A call may overwrite every vector register, so in a system call they hold only leftovers.
	vectorsSurviveCalls = false
	// secondArgument is the index of rsi among the registers.
	secondArgument = 13
)

// linkRegister is empty, as a return address is always on the stack.
func linkRegister([]uint64) []uint64 { return nil }

// threadLocals returns where a thread has size bytes of static TLS, and its control block.
func threadLocals(pointer, size uint64) span {
	return span{Start: pointer - min(size, pointer), End: pointer + controlBlockSize}
}

// controlBlock finds the struct pthread around field. It points at itself, and ends the stack.
func controlBlock(im *memimage.Image, field, stackEnd uint64) span {
	for addr, value := range im.Words(span{Start: field - controlBlockSize, End: field}) {
		if addr == value && im.Word(addr+16) == value {
			return span{Start: addr, End: stackEnd}
		}
	}
	return span{Start: field - controlBlockSize, End: stackEnd}
}

// programTLS returns where a thread has the program's own thread-local variables, which take size bytes.
func programTLS(pointer, size, align uint64) uint64 { return pointer - (size+align-1)/align*align }

// describeDumped returns what a core's registers say only in the architecture's own way.
func describeDumped(t *corefile.Thread) (pointer uint64, inSyscall bool) {
	_, inSyscall = t.Regs.Syscall()
	return t.Regs.Fs_base, inSyscall
}
