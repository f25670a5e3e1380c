package hotspot

import "debug/elf"

// machine is what differs between architectures.
type machine struct {
	// These are DWARF numbers. The interpreter keeps the address of its bytecode in bcp. link is 0
	// where a call pushes its return address.
	sp, fp, bcp, link uint8
	// bcpBelow is how far below the frame pointer the interpreter saves bcp for a call.
	bcpBelow uint64
	// signature is the bits of a return address that may authenticate it.
	signature uint64
	// isStackBang recognises the store by which a method probes the stack, before it makes its frame.
	// A method that can be entered in a loop has a second one, past the prologue.
	isStackBang func(code record, inPrologue bool) bool
}

var machines = map[elf.Machine]*machine{
	elf.EM_X86_64: {
		sp: 7, fp: 6, bcp: 13, bcpBelow: 8 * wordBytes,
		isStackBang: func(code record, _ bool) bool {
			return code.u32(0)&0xffffff == 0x248489 && int32(code.u32(3)) < 0 // mov %eax, -N(%rsp)
		},
	},
	elf.EM_AARCH64: {
		sp: 31, fp: 29, bcp: 22, link: 30, bcpBelow: 9 * wordBytes, signature: 0xffff << 48,
		isStackBang: func(code record, inPrologue bool) bool {
			return code.u32(0) == 0xf8296bff || inPrologue && code.u32(0) == 0xf900013f // str xzr, [sp, x9]; str xzr, [x9]
		},
	},
}
