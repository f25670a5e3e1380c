package probesite

import (
	"slices"

	"github.com/allocprof/allocprof/internal/binary/allocator"
)

// maxPrologue is how many instructions a probe may be moved from its function's entry.
const maxPrologue = 24

// arguments holds, for each argument by its position at the entry, the registers that have its value.
type arguments []registers

func (a arguments) pass(in inst) {
	for i, holders := range a {
		a[i] &^= in.writes
		if holders&in.source != 0 {
			a[i] |= in.writes
		}
	}
}

// locate returns f with its arguments' positions as they are now, if BPF can still read them all.
func (a arguments) locate(f allocator.Function, m *machine) (allocator.Function, bool) {
	for _, position := range []*int{&f.SizeArg, &f.CountArg, &f.PointerArg, &f.OutArg, &f.PoolArg} {
		if *position < 0 {
			continue
		}
		if holders := a[*position]; holders&m.args[*position] == 0 {
			if *position = slices.IndexFunc(m.args, func(reg registers) bool { return holders&reg != 0 }); *position < 0 {
				return f, false
			}
		}
	}
	return f, true
}

// place sets At to the first emulated instruction that sees the call as its entry does, or else to
// the first that can be probed at all.
func (g *graph) place(entry *Entry, e extent, limits Limits) (placed bool) {
	declared, args := entry.Function, arguments(slices.Clone(g.args))
	allocates := entry.Role != allocator.Free
	for i, in := range g.straight(entry.Addr, maxPrologue) {
		mayRepeat := i > 0 && (g.targets[in.addr] || g.entries[in.addr] != nil || e.functions[0].lost != 0)
		// An exit's probe must fire after the entry's, so they cannot share an instruction.
		isExit := in.flow == flowReturn ||
			slices.ContainsFunc(e.leaves, func(jump edge) bool { return jump.inst.addr == in.addr && jump.isArgumentExit() })
		if mayRepeat || allocates && isExit || limits.NoCalls && in.flow == flowCall {
			break
		}
		here, readable := args.locate(declared, g.machine)
		if readable && (in.probing == emulated || in.probing == stepped && !placed) {
			entry.Function, entry.At, entry.Emulated, placed = here, in.addr, in.probing == emulated, true
		}
		if entry.Emulated || in.writes == allRegisters || allocates && in.writes&g.frame != 0 {
			break
		}
		args.pass(in)
	}
	return placed
}
