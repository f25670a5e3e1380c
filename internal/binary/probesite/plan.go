// Package probesite decodes an allocator's machine code to choose where its uprobes go.
package probesite

import (
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// Sites is the probe sites of one file. All addresses are link-time, and each list is sorted.
type Sites struct {
	// Entries leaves out a function that only moves its arguments and jumps to another.
	Entries []Entry
	// Exits are the return instructions of the allocating entries that have no return probe.
	Exits []uint64
	// ArgumentExits are exits too, but the result is in the first argument's register: they are
	// final jumps to memset or memcpy, with which glibc's calloc ends.
	ArgumentExits []uint64
	// InnerReturns are the return addresses of calls that an allocating entry makes, itself or
	// through private helpers. One that arrives at an allocating entry is not a new allocation.
	InnerReturns []uint64
	// Warnings say, a line each, which allocations will be miscounted.
	Warnings []string
}

// Entry is the probe that sees the arguments of a function.
type Entry struct {
	// The positions of arguments are those that hold at At: a prologue may move them.
	allocator.Function
	// At is the instruction to probe, which every call passes once.
	At uint64
	// Emulated says that the kernel does not have to single-step that instruction.
	Emulated bool
	// ReturnProbe says that the result is read by a return probe, not at Exits.
	ReturnProbe bool
	// MayJump says that the function may end in a jump to another entry, of this file or not.
	MayJump bool
}

// Limits rules out the kinds of probe that would crash the target.
type Limits struct {
	NoReturnProbes bool
	// NoCalls keeps probes off call instructions.
	NoCalls bool
}

// Plan chooses the probe sites of the allocator a, which was found in f.
func Plan(f *objfile.File, a *allocator.Allocator, limits Limits) (*Sites, error) {
	m := architectures[f.ELF.Machine]
	if m == nil {
		return nil, fmt.Errorf("plan probes on %s: it is for %v, and only x86-64 and arm64 can be profiled", f.Path, f.ELF.Machine)
	}
	g := &graph{
		image: newImage(f, m), entries: map[uint64]*Entry{}, forwarders: map[uint64]bool{},
		functions: map[uint64]*function{}, reached: map[uint64]*function{}, targets: map[uint64]bool{},
	}
	sites := &Sites{Entries: g.withoutForwarders(a.Functions)}
	for i := range sites.Entries {
		g.entries[sites.Entries[i].Addr] = &sites.Entries[i]
	}
	// Every branch target must be known before any probe is moved.
	extents := make([]extent, len(sites.Entries))
	for i, entry := range sites.Entries {
		extents[i] = g.extent(entry.Addr)
	}
	inOrder := g.returnsInOrder(a, sites.Entries, extents)
	var probed []Entry
	for i, entry := range sites.Entries {
		entry.ReturnProbe = !limits.NoReturnProbes && entry.Role != allocator.Free && inOrder[entry.Addr]
		entry.MayJump = len(extents[i].handovers) > 0 ||
			slices.ContainsFunc(extents[i].leaves, func(jump edge) bool { return jump.to.trait == 0 })
		if !g.place(&entry, extents[i], limits) {
			// Without this one, blocks that were freed would show as leaks.
			if entry.Role != allocator.Alloc {
				return nil, fmt.Errorf("plan probes on %s: the kernel cannot probe the start of %s: use -hook inline", f.Path, entry.Name)
			}
			sites.warn("%s is not profiled: the kernel cannot probe its start", entry.Name)
			continue
		}
		probed = append(probed, entry)
		if entry.Role != allocator.Free && !entry.ReturnProbe {
			sites.addExits(entry, extents[i])
		}
	}
	if g.budget < 0 {
		return nil, fmt.Errorf("plan probes on %s: its allocator is over the limit of %d instructions: use -hook inline", f.Path, maxInsts)
	}
	sites.InnerReturns = g.innerReturns(sites.Entries)
	if g.budget < 0 {
		sites.warn("%s is too large to analyse, or cannot be read: a call between its functions may count twice", a.Name)
	}
	sites.Entries = probed
	for _, list := range []*[]uint64{&sites.Exits, &sites.ArgumentExits, &sites.InnerReturns} {
		slices.Sort(*list)
		*list = slices.Compact(*list)
	}
	if addr, ok := g.splitInstruction(sites); ok {
		return nil, fmt.Errorf("plan probes on %s: the instructions at %#x overlap, so a probe is not safe: use -hook inline", f.Path, addr)
	}
	return sites, nil
}

func (s *Sites) warn(format string, args ...any) {
	s.Warnings = append(s.Warnings, fmt.Sprintf(format, args...))
}

// withoutForwarders drops the functions that are as well counted where they jump to.
func (g *graph) withoutForwarders(functions []allocator.Function) (entries []Entry) {
	byAddr := map[uint64]allocator.Function{}
	for _, function := range functions {
		byAddr[function.Addr] = function
	}
	for _, from := range functions {
		run := g.straight(from.Addr, maxPrologue)
		last := len(run) - 1
		if run[last].flow == flowJump && !slices.ContainsFunc(run[:last], func(in inst) bool { return !in.isCopy }) {
			to, ok := byAddr[g.destination(evaluate(run)).addr]
			if ok && to.Addr != from.Addr && actAlike(from, to) {
				g.forwarders[from.Addr] = true
				continue
			}
		}
		entries = append(entries, Entry{Function: from})
	}
	return entries
}

func actAlike(a, b allocator.Function) bool {
	return a.Role == b.Role && a.InPlace == b.InPlace && a.Pooled == b.Pooled && a.Resets == b.Resets &&
		(a.OutArg < 0) == (b.OutArg < 0) && (a.PoolArg < 0) == (b.PoolArg < 0)
}

func (s *Sites) addExits(entry Entry, e extent) {
	var missed uint64
	add := func(list *[]uint64, in inst) {
		if in.probing == refused {
			missed = in.addr
		} else {
			*list = append(*list, in.addr)
		}
	}
	for _, fn := range e.functions {
		missed = max(missed, fn.lost)
		for _, in := range fn.returns {
			add(&s.Exits, in)
		}
	}
	for _, jump := range e.leaves {
		switch {
		case jump.isArgumentExit():
			add(&s.ArgumentExits, jump.inst)
		case !jump.to.imported:
			missed = jump.inst.addr
		}
	}
	if missed != 0 {
		s.warn("%s can have no return probe, and its calls that pass %#x are counted only if they go on to another probed function: -hook inline has no such limit", entry.Name, missed)
	}
}

// splitInstruction finds a probe that lies within another instruction, which it would corrupt.
func (g *graph) splitInstruction(sites *Sites) (uint64, bool) {
	probes := slices.Concat(sites.Exits, sites.ArgumentExits)
	for _, entry := range sites.Entries {
		probes = append(probes, entry.At)
	}
	slices.Sort(probes)
	for _, fn := range g.functions {
		for _, in := range fn.insts {
			if i, _ := slices.BinarySearch(probes, in.addr+1); i < len(probes) && probes[i] < in.end {
				return probes[i], true
			}
		}
	}
	return 0, false
}
