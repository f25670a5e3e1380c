// Package detour makes the machine code that diverts a function's entry: the jump that replaces
// its first instructions, and a trampoline that runs them elsewhere and so stands for the original.
// It only computes bytes, for x86-64 or arm64, and refuses whatever it cannot move safely.
package detour

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"slices"
)

// MaxPatchBytes, MaxTrampolineBytes and MaxStubBytes bound the code that this package makes.
const (
	MaxPatchBytes      = 5
	MaxTrampolineBytes = 96
	MaxStubBytes       = 32 // with Undo
)

var (
	byteOrder = binary.LittleEndian

	errTooFar   = errors.New("the target of a jump or load is out of reach")
	errTooShort = errors.New("it is too short to hold a jump")
	errLoop     = errors.New("it jumps back into its first instructions")
)

// Function is a function at its address in the process.
type Function struct {
	Machine    elf.Machine
	Addr, Size uint64
	// Code holds the function and, where there are any, some bytes after it.
	Code []byte
	// Entered holds the offsets at which code from elsewhere branches into it.
	Entered []uint64
}

// Detour is the code that diverts one function.
type Detour struct {
	// Patch replaces Original at the address At.
	At              uint64
	Patch, Original []byte
	// Undo takes back what the function does before At. The destination must start with it.
	Undo       []byte
	Trampoline []byte
	// Moved gives, for each instruction that starts inside the patch, its place in the trampoline.
	// A thread that is about to run one must go on from there.
	Moved map[uint64]uint64
}

// Reach is how far from a function its destination and trampoline may be. It leaves room for what
// the moved instructions refer to.
func Reach(machine elf.Machine) uint64 {
	if machine == elf.EM_AARCH64 {
		return 96 << 20
	}
	return 1 << 30
}

// Divert returns the code that sends f's callers to destination, with the trampoline at that address.
//
// Where it can, it leaves the first instruction in place, since other tools put their uprobes there.
// The kernel runs a probed instruction as the file has it: on x86-64 it would go on in the middle of
// our jump, and on arm64 it would overwrite the jump for good.
func Divert(f Function, destination, trampoline uint64) (*Detour, error) {
	if f.Size == 0 || f.Size > uint64(len(f.Code)) {
		return nil, errors.New("its extent is not known")
	}
	var keep func([]byte) prelude
	var divert func(Function, prelude, uint64, uint64) (*Detour, error)
	switch f.Machine {
	case elf.EM_X86_64:
		keep, divert = preludeX86, divertX86
	case elf.EM_AARCH64:
		keep, divert = preludeARM64, divertARM64
	default:
		return nil, fmt.Errorf("%v is not supported", f.Machine)
	}
	attempt := func(kept prelude) (*Detour, error) {
		d, err := divert(f, kept, destination, trampoline)
		if err == nil && slices.ContainsFunc(f.Entered, func(offset uint64) bool { return f.Addr+offset < d.At+uint64(len(d.Patch)) }) {
			return nil, errLoop
		}
		return d, err
	}
	kept := keep(f.Code[:f.Size])
	d, err := attempt(kept)
	if err != nil && kept.length > 0 && !kept.landingPad {
		return attempt(prelude{})
	}
	return d, err
}

// FarBranches yields the targets of the direct calls and jumps in code, but for x86-64's short
// ones. It matches bytes without decoding, so it may find one that is none.
func FarBranches(machine elf.Machine, code []byte, addr uint64) iter.Seq[uint64] {
	if machine == elf.EM_AARCH64 {
		return branchesARM64(code, addr)
	}
	return farBranchesX86(code, addr)
}

// prelude is a function's first instruction, if that can stay in front of the patch: it either is
// undone, or may as well run twice.
type prelude struct {
	length int
	undo   []byte
	// landingPad says that it has to stay, where branch targets are enforced.
	landingPad bool
}

// Stub returns code for the address at, which jumps to target with context in r11 or x17. context
// is within 1 MiB of it.
func Stub(machine elf.Machine, at, context, target uint64) []byte {
	if machine == elf.EM_AARCH64 {
		return stubARM64(at, context, target)
	}
	return stubX86(at, context, target)
}

// fits reports whether a distance can be held in a signed field of that many bits.
func fits(distance int64, bits int) bool { return distance == distance<<(64-bits)>>(64-bits) }

// Breakpoint returns the instruction that the kernel writes for a uprobe.
func Breakpoint(machine elf.Machine) []byte {
	if machine == elf.EM_AARCH64 {
		return byteOrder.AppendUint32(nil, brk5)
	}
	return []byte{int3}
}
