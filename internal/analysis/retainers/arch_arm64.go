package retainers

import (
	"github.com/allocprof/allocprof/internal/analysis/retainers/corefile"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

const (
	// redZone is how far below the stack pointer a function may keep data.
	redZone = 0
	// Calls preserve d8 to d15, and compilers keep pointers there.
	vectorsSurviveCalls = true
	// secondArgument is the index of x1 among the registers.
	secondArgument = 1
)

// linkRegister has the return address of a function that calls no other.
func linkRegister(registers []uint64) []uint64 { return []uint64{registers[30]} }

// threadLocals returns where a thread has size bytes of static TLS, and its control block.
func threadLocals(pointer, size uint64) span {
	return span{Start: pointer - min(controlBlockSize, pointer), End: pointer + 16 + size}
}

// controlBlock finds the struct pthread around field. After it comes the pointer to the thread's
// table of TLS blocks, and then the blocks themselves, of which the table's third word has one.
func controlBlock(im *memimage.Image, field, stackEnd uint64) span {
	for addr, table := range im.Words(span{Start: field, End: min(field+controlBlockSize, stackEnd)}) {
		if block := im.Word(table + 16); addr%16 == 0 && addr < block && block < stackEnd {
			return span{Start: field - controlBlockSize, End: addr + 16}
		}
	}
	return span{Start: field - controlBlockSize, End: stackEnd}
}

// programTLS returns where a thread has the program's own thread-local variables, which take size bytes.
func programTLS(pointer, _, align uint64) uint64 { return pointer + max(16, align) }

// describeDumped returns what a core's registers say only in the architecture's own way. They do not tell a system call.
func describeDumped(t *corefile.Thread) (pointer uint64, inSyscall bool) { return t.TLS, false }
