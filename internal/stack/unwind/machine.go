package unwind

import (
	"bytes"
	"debug/elf"
	"slices"

	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

const wordBytes = 8

// machine is what the walker knows about an architecture, its kernel and its C libraries.
type machine struct {
	*flow.Arch
	// pcColumn is the DWARF number by which an expression reads the PC; cfi.Columns if it has none.
	pcColumn uint8
	// addressBits are the sizes that a user address space may have, the usual one first. The bits
	// above are a return address's signature.
	addressBits []uint8
	// recordFloats says that the frame record (the saved frame pointer and return address) may lie
	// anywhere in a frame, so that it does not give away the caller's stack pointer.
	recordFloats bool
	// signalFrame reads the kernel's struct rt_sigframe.
	signalFrame cfi.Row
	// The code to which a signal handler, the function of makecontext and that of musl's clone return.
	sigreturn, contextEnd, threadEnd []string
}

var machines = map[elf.Machine]*machine{
	elf.EM_X86_64: {
		Arch:        flow.X86,
		pcColumn:    16,
		addressBits: []uint8{64},
		// The registers are 40 bytes into the ucontext: r8-r15, rdi, rsi, rbp, rbx, rdx, rax, rcx, rsp.
		signalFrame: signalFrame(flow.X86, 40, 8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7),
		sigreturn: []string{
			"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05", // mov $15, %rax; syscall
			"\xb8\x0f\x00\x00\x00\x0f\x05",         // mov $15, %eax; syscall
		},
		contextEnd: []string{
			"\x48\x89\xdc\x48\x8b\x3c\x24",                 // mov %rbx, %rsp; mov (%rsp), %rdi
			"\xf3\x0f\x1e\xfa\x48\x89\xdc\x48\x8b\x3c\x24", // the same after endbr64
		},
		threadEnd: []string{"\x89\xc7\x31\xc0\xb0\x3c\x0f\x05"}, // mov %eax, %edi; %eax = 60; syscall
	},
	elf.EM_AARCH64: {
		Arch:         flow.ARM64,
		pcColumn:     cfi.Columns,
		addressBits:  []uint8{48, 47, 42, 39, 52},
		recordFloats: true,
		// x0-x30 and sp follow a siginfo (128 bytes), the head of a ucontext (176) and a fault address.
		signalFrame: signalFrame(flow.ARM64, 128+176+8, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15,
			16, 17, 18, 19, 20, 21, 22, 23, 24, 25, 26, 27, 28, 29, 30, 31),
		sigreturn: []string{"\x68\x11\x80\xd2\x01\x00\x00\xd4"}, // mov x8, #139; svc #0
		contextEnd: []string{
			"\xe0\x03\x13\xaa",                 // mov x0, x19
			"\x1f\x20\x03\xd5\xe0\x03\x13\xaa", // the same after nop
			"\x5f\x24\x03\xd5\xe0\x03\x13\xaa", // the same after bti c
		},
		threadEnd: []string{"\xa8\x0b\x80\xd2\x01\x00\x00\xd4"}, // mov x8, #93; svc #0
	},
}

// signalFrame describes registers that are stored in order, offset bytes above the stack pointer,
// and the PC after them.
func signalFrame(arch *flow.Arch, offset int32, columns ...uint8) cfi.Row {
	row := cfi.Row{CFA: cfi.Rule{Kind: cfi.IsRegister, Base: arch.SP}, Signal: true}
	for _, column := range columns {
		row.Saved = append(row.Saved, cfi.Rule{Kind: cfi.AtCFA, Column: column, Offset: offset})
		offset += wordBytes
	}
	row.Return = cfi.Rule{Kind: cfi.AtCFA, Offset: offset}
	return row
}

func startsWith(code []byte, patterns []string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { return bytes.HasPrefix(code, []byte(pattern)) })
}
