package probesite

import (
	"math"

	"github.com/allocprof/allocprof/internal/binary/allocator"
)

// maxHelperDepth is how many calls below an entry its helpers are looked for. jemalloc's aligned
// nothrow new reaches malloc through two.
const maxHelperDepth = 2

// member is a function that allocating entries run.
type member struct {
	*function
	depth int // in calls from an entry
	// inner are the return addresses of its calls that may arrive at an allocating entry.
	inner []uint64
	// uses are the members that it calls or jumps to.
	uses []*member
	// shared is true if it also runs outside any allocating entry, as an ordinary user of malloc.
	shared  bool
	isEntry bool
}

// innerReturns finds the calls that only an allocating entry makes and that may arrive at another.
func (g *graph) innerReturns(entries []Entry) (returns []uint64) {
	members := g.members(entries)
	g.markShared(members)
	for _, m := range members {
		if !m.shared {
			returns = append(returns, m.inner...)
		}
	}
	return returns
}

func (g *graph) members(entries []Entry) (members []*member) {
	byFunction := map[*function]*member{}
	add := func(addr uint64, depth int) (first *member) {
		for _, fn := range g.extent(addr).functions {
			if byFunction[fn] == nil {
				byFunction[fn] = &member{function: fn, depth: depth, shared: g.exported[fn.Start]}
				members = append(members, byFunction[fn])
			}
		}
		return byFunction[g.reach(addr)]
	}
	for _, entry := range entries {
		if entry.Role != allocator.Free {
			m := add(entry.Addr, 0)
			m.isEntry, m.shared = true, false
		}
	}
	for i := 0; i < len(members) && g.budget > 0; i++ {
		m := members[i]
		if m.shared {
			continue
		}
		for _, call := range m.calls {
			if g.mayAllocate(call.to, m.depth) {
				m.inner = append(m.inner, call.inst.end)
			}
			if m.depth < maxHelperDepth && call.to.addr != 0 && g.entries[call.to.addr] == nil && !g.exported[call.to.addr] {
				add(call.to.addr, m.depth+1)
			}
		}
	}
	for _, m := range members {
		for _, edges := range [][]edge{m.calls, m.jumps} {
			for _, e := range edges {
				if used := byFunction[g.reached[e.to.addr]]; used != nil {
					m.uses = append(m.uses, used)
				}
			}
		}
	}
	return members
}

// mayAllocate says whether a call may arrive at an allocating entry, at once or by jumps.
func (g *graph) mayAllocate(to destination, depth int) bool {
	switch entry := g.entries[to.addr]; {
	case to.trait != 0:
		return false
	case entry != nil:
		return entry.Role != allocator.Free
	case to.addr == 0:
		// An entry's own body may call any import: the user can name it as an allocator too.
		return !to.unrelated || depth == 0
	case depth == maxHelperDepth && !g.forwarders[to.addr]:
		return false
	}
	e := g.extent(to.addr)
	for _, jump := range e.leaves {
		if !jump.to.unrelated && jump.to.trait == 0 {
			return true
		}
	}
	return len(e.handovers) > 0
}

// markShared marks the members that other code in the file refers to, and all that those use.
func (g *graph) markShared(members []*member) {
	suspects := suspects(members)
	low, high := uint64(math.MaxUint64), uint64(0)
	for start := range suspects {
		low, high = min(low, start), max(high, start)
	}
	complete := len(suspects) == 0 || g.allBranches(func(from, to uint64) {
		if to < low || to > high {
			return
		}
		if m := suspects[to]; m != nil && !m.shared {
			m.shared = g.isOutside(members, from)
		}
	})
	if !complete {
		g.budget = -1
	}
	var spread func(*member)
	spread = func(m *member) {
		m.shared = true
		for _, used := range m.uses {
			if !used.shared && !used.isEntry {
				spread(used)
			}
		}
	}
	for _, m := range members {
		if m.shared || !complete && !m.isEntry {
			spread(m)
		}
	}
}

// suspects returns, by address, the helpers whose privacy matters: an inner call is in or below them.
func suspects(members []*member) map[uint64]*member {
	found := map[uint64]*member{}
	for before := -1; before != len(found); {
		before = len(found)
		for _, m := range members {
			matters := len(m.inner) > 0
			for _, used := range m.uses {
				matters = matters || found[used.Start] != nil
			}
			if matters && !m.isEntry && !m.shared {
				found[m.Start] = m
			}
		}
	}
	return found
}

// isOutside says whether what looks like a branch at addr is one, in code that is no member.
func (g *graph) isOutside(members []*member, addr uint64) bool {
	if g.budget -= 1 + len(members)/64; g.budget < 0 {
		return true
	}
	for _, m := range members {
		if m.contains(addr) {
			return false
		}
	}
	_, bounded := g.bounds(addr)
	return !bounded || g.startsInstruction(addr)
}
