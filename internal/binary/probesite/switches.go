package probesite

import (
	"debug/elf"
	"encoding/binary"
	"slices"
)

// A known allocator calls hooks and locks, so proveInOrder would fail on it, and each of its calls
// would pay for a probe on its exit. It keeps its return probes unless a stack switch is found, as
// in a build that was changed to yield to other fibers.

// maxSearchInsts bounds that search. jemalloc takes 72,000 instructions.
const maxSearchInsts = 120_000

// switchingFunctions are the C library's ways to another stack.
var switchingFunctions = map[string]bool{
	"swapcontext": true, "setcontext": true, "longjmp": true, "_longjmp": true, "siglongjmp": true, "__longjmp_chk": true,
}

// reachesStackSwitch follows the direct calls and jumps from the functions at roots.
func (g *graph) reachesStackSwitch(roots []uint64) bool {
	seen, instCount := map[uint64]bool{}, 0
	for pending := slices.Clone(roots); len(pending) > 0 && instCount < maxSearchInsts; pending = pending[1:] {
		fn := g.reach(pending[0])
		instCount += len(fn.insts)
		if fn.isStackSwitch() {
			return true
		}
		for _, out := range slices.Concat(fn.calls, fn.jumps) {
			if out.to.maySwitch {
				return true
			}
			if out.to.addr != 0 && out.to.trait == 0 && !seen[out.to.addr] {
				seen[out.to.addr] = true
				pending = append(pending, out.to.addr)
			}
		}
	}
	return false
}

// isStackSwitch tells a switch from a variable-length array, which needs a frame pointer, and from
// the restoring of a stack pointer that the function has kept in a register.
func (fn *function) isStackSwitch() bool {
	if slices.ContainsFunc(fn.insts, func(in inst) bool { return in.setsFramePointer }) {
		return false
	}
	return slices.ContainsFunc(fn.insts, func(load inst) bool {
		isSave := func(save inst) bool {
			return load.source != 0 && save.writes == load.source && save.source == load.writes
		}
		return load.switchesStack && !slices.ContainsFunc(fn.insts, isSave)
	})
}

const symbolVersionBytes = 2

// readSymbolVersions returns the version index of each dynamic symbol, or nil if the file has none.
func (img *image) readSymbolVersions() []byte {
	for _, section := range img.file.ELF.Sections {
		if section.Type == elf.SHT_GNU_VERSYM {
			return img.file.ReadAddr(section.Addr, min(section.Size, maxSymbols*symbolVersionBytes))
		}
	}
	return nil
}

// isUnversioned is false for every import from glibc and the compiler's runtime libraries.
func isUnversioned(versions []byte, symbolIndex int) bool {
	const maxReservedIndex = 1
	offset := symbolIndex * symbolVersionBytes
	return offset+symbolVersionBytes <= len(versions) && binary.LittleEndian.Uint16(versions[offset:]) <= maxReservedIndex
}
