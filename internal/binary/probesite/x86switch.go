package probesite

import (
	"encoding/binary"
	"slices"

	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/x86"
)

const maxCases = 1024

// jumpTable is a switch's table: of 8-byte addresses, or of 4-byte distances from itself.
type jumpTable struct{ addr, width uint64 }

// casesX86 reads a jump table. A guess at its place or length is never trusted alone: each target
// must also be where a sweep of its function finds an instruction.
func casesX86(img *image, fn *function, run []inst) (targets []uint64, isSwitch bool) {
	table, isSwitch := findTable(img, fn, run)
	if table.addr == 0 {
		return nil, isSwitch
	}
	count, counted := caseCount(img, run)
	for entries := img.file.ReadAddr(table.addr, count*table.width); uint64(len(entries)) >= table.width; entries = entries[table.width:] {
		target := table.addr + uint64(int32(binary.LittleEndian.Uint32(entries)))
		if table.width == 8 {
			target = binary.LittleEndian.Uint64(entries)
		}
		// Compilers point impossible cases at the function's end.
		if target == fn.End {
			continue
		}
		valid := img.startsInstruction(target)
		if counted && !valid {
			return nil, true
		}
		if !counted && !(valid && fn.contains(target)) {
			break
		}
		targets = append(targets, target)
	}
	return targets, true
}

// redecode gives the operands of an instruction of a run.
func redecode(img *image, in inst) x86.Inst {
	decoded, _ := x86.Decode(img.code(in.addr)) // after an error it has no operands, and matches nothing
	return decoded
}

func findTable(img *image, fn *function, run []inst) (table jumpTable, isSwitch bool) {
	absolute := func(arg x86asm.Arg) (jumpTable, bool) {
		if mem, _ := arg.(x86asm.Mem); mem.Base == 0 && mem.Index != 0 && mem.Scale == 8 {
			return jumpTable{uint64(mem.Disp), 8}, true
		}
		return jumpTable{}, false
	}
	last := len(run) - 1
	if run[last].operand.base == 0 {
		return absolute(redecode(img, run[last]).Args[0])
	}
	sum := writer(run[:last], run[last].operand.base)
	if sum < 0 {
		return table, false
	}
	if !run[sum].isSum {
		return absolute(redecode(img, run[sum]).Args[1])
	}
	base := registerX86(redecode(img, run[sum]).Args[1])
	if at := writer(run[:sum], base); at >= 0 && run[at].operand.known && !run[at].operand.loaded {
		return jumpTable{run[at].operand.offset, 4}, true
	}
	// The table's address was hoisted out of a loop: it is known if the function puts only one there.
	for _, in := range fn.insts {
		if in.writes == base && in.operand.known && !in.operand.loaded {
			if table.addr != 0 && table.addr != in.operand.offset {
				return jumpTable{}, true
			}
			table = jumpTable{in.operand.offset, 4}
		}
	}
	return table, true
}

// caseCount finds the `cmp $N; ja` that guards a switch.
func caseCount(img *image, run []inst) (count uint64, counted bool) {
	run = run[max(0, len(run)-maxLookBack):]
	for i, in := range slices.Backward(run) {
		if in.flow != flowBranch || i == 0 {
			continue
		}
		branch, compare := redecode(img, in), redecode(img, run[i-1])
		if limit, ok := compare.Args[1].(x86asm.Imm); ok && branch.Op == x86asm.JA && compare.Op == x86asm.CMP && uint64(limit) < maxCases {
			return uint64(limit) + 1, true
		}
		break
	}
	return maxCases, false
}
