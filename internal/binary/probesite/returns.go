package probesite

import (
	"slices"

	"github.com/allocprof/allocprof/internal/binary/allocator"
)

// The kernel keeps the return addresses that its return probes replace in a stack for each thread.
// So a call that has one must return on its thread, in order, and no exception may cross it.

// maxProofInsts bounds the code that is read to prove that of one function.
const maxProofInsts = 10_000

// plainImports never switch stacks or throw. Locks, I/O and sleeps are left out, since fiber
// libraries replace them, and so is longjmp, with which some switch.
var plainImports = map[string]bool{
	"memset": true, "memcpy": true, "memmove": true, "__errno_location": true, "__tls_get_addr": true,
	"abort": true, "__stack_chk_fail": true, "__assert_fail": true,
	"mmap": true, "mmap64": true, "munmap": true, "mremap": true, "mprotect": true, "madvise": true, "sbrk": true,
}

// returnsInOrder says, by address, which entries could bear a return probe.
func (g *graph) returnsInOrder(a *allocator.Allocator, entries []Entry, extents []extent) map[uint64]bool {
	safe, reaches := map[uint64]bool{}, map[uint64][]uint64{}
	var stock []uint64
	for _, entry := range entries {
		if entry.Role != allocator.Free && !entry.Throws && a.IsStock(entry.Function) {
			stock = append(stock, entry.Addr)
		}
	}
	stockSwitches := g.reachesStackSwitch(stock)
	for i, entry := range entries {
		switch {
		case entry.Throws:
		case a.IsStock(entry.Function):
			safe[entry.Addr], reaches[entry.Addr] = !stockSwitches, g.entriesReached(extents[i])
		default:
			reaches[entry.Addr], safe[entry.Addr] = g.proveInOrder(entry.Addr)
		}
	}
	for changed := true; changed && g.budget > 0; {
		changed = false
		for addr, others := range reaches {
			g.budget--
			if safe[addr] && slices.ContainsFunc(others, func(other uint64) bool { return !safe[other] }) {
				safe[addr], changed = false, true
			}
		}
	}
	return safe
}

func (g *graph) entriesReached(e extent) (reached []uint64) {
	for _, fn := range e.functions {
		for _, out := range slices.Concat(fn.calls, fn.jumps) {
			if g.entries[out.to.addr] != nil {
				reached = append(reached, out.to.addr)
			}
		}
	}
	return reached
}

// proveInOrder reads all that a function can run, up to other entries, which it returns. The proof
// fails at a new stack pointer, and at code that cannot be read.
func (g *graph) proveInOrder(addr uint64) (entries []uint64, proved bool) {
	seen, left := map[uint64]bool{addr: true}, maxProofInsts
	for pending := []uint64{addr}; len(pending) > 0; pending = pending[1:] {
		fn := g.reach(pending[0])
		left -= len(fn.insts)
		if left < 0 || fn.lost != 0 || slices.ContainsFunc(fn.insts, func(in inst) bool { return in.switchesStack }) {
			return nil, false
		}
		for _, out := range slices.Concat(fn.calls, fn.jumps) {
			switch to := out.to; {
			case to.plain, to.trait == returnsFirstArg, seen[to.addr] && !to.dynamic:
			case to.addr == 0, to.dynamic:
				return nil, false
			case g.entries[to.addr] != nil:
				seen[to.addr], entries = true, append(entries, to.addr)
			default:
				seen[to.addr], pending = true, append(pending, to.addr)
			}
		}
	}
	return entries, true
}
