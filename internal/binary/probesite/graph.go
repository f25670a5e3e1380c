package probesite

import "github.com/allocprof/allocprof/internal/binary/allocator"

// maxNesting bounds the callees decoded in turn to learn whether a call returns.
const maxNesting = 4

// function is the code that control flow has reached in one function, or in its cold part.
// Where its size is unknown End is Start, and it is all that is reached without entering another.
type function struct {
	allocator.Range
	insts   []inst
	decoded map[uint64]bool
	walking bool

	returns      []inst
	calls, jumps []edge
	// pointers are the functions whose address it takes.
	pointers []uint64
	// lost is the address of some place from which control flow within it could not be followed.
	lost uint64
}

// edge is a call, or a jump out of a function.
type edge struct {
	inst inst
	to   destination
}

// isArgumentExit is true of a final jump to memset or its like, whose own returns are too busy to probe.
func (e edge) isArgumentExit() bool { return e.to.trait == returnsFirstArg && e.inst.flow == flowJump }

func (fn *function) bounded() bool { return fn.End > fn.Start }

func (fn *function) contains(addr uint64) bool {
	return fn.Start <= addr && addr < fn.End || fn.decoded[addr]
}

// graph decodes code only by following control flow, so that it never starts within an instruction.
type graph struct {
	*image
	entries    map[uint64]*Entry // by Addr
	forwarders map[uint64]bool
	functions  map[uint64]*function
	reached    map[uint64]*function // by each address at which it was entered
	targets    map[uint64]bool      // of every branch seen
	nesting    int
}

// reach decodes from addr, and returns the function that holds it.
func (g *graph) reach(addr uint64) *function {
	if fn := g.reached[addr]; fn != nil {
		return fn
	}
	bounds, ok := g.bounds(addr)
	if !ok {
		bounds = allocator.Range{Start: addr, End: addr}
	}
	fn := g.functions[bounds.Start]
	if fn == nil {
		fn = &function{Range: bounds, decoded: map[uint64]bool{}}
		g.functions[bounds.Start] = fn
	}
	g.reached[addr], fn.walking = fn, true
	for pending := []uint64{addr}; len(pending) > 0; {
		last := len(pending) - 1
		pending = append(pending[:last], g.walk(fn, pending[last])...)
	}
	fn.walking = false
	return fn
}

// walk decodes one straight run, and returns the places in fn to which it branches.
func (g *graph) walk(fn *function, addr uint64) (branches []uint64) {
	goTo := func(in inst, to destination) {
		g.targets[to.addr] = true
		if g.belongs(fn, to.addr) {
			branches = append(branches, to.addr)
		} else {
			fn.jumps = append(fn.jumps, edge{in, to})
		}
	}
	for first := len(fn.insts); !fn.decoded[addr]; {
		in := g.inst(addr)
		fn.insts, fn.decoded[addr] = append(fn.insts, in), true
		run := fn.insts[first:]
		switch value := evaluate(run); in.flow {
		case flowUnknown:
			fn.lost = addr
			return branches
		case flowTrap:
			return branches
		case flowReturn:
			fn.returns = append(fn.returns, in)
			return branches
		case flowBranch:
			goTo(in, g.destination(value))
		case flowJump:
			targets, isSwitch := []uint64(nil), false
			if !value.known {
				targets, isSwitch = g.cases(g.image, fn, run)
			}
			g.budget -= len(targets)
			if !isSwitch {
				goTo(in, g.destination(value))
			} else if len(targets) == 0 {
				fn.lost = addr
			}
			for _, target := range targets {
				goTo(in, destination{addr: target})
			}
			return branches
		case flowCall:
			to := g.destination(value)
			fn.calls = append(fn.calls, edge{in, to})
			if !g.comesBack(fn, in, to) {
				return branches
			}
		case flowNext:
			if value.known && !value.loaded || g.slots[value.offset].addr != 0 {
				g.notePointer(fn, value)
			}
		}
		if addr = in.end; g.entries[addr] != nil || fn.bounded() && addr >= fn.End {
			goTo(in, destination{addr: addr})
			break
		}
	}
	return branches
}

// belongs says whether a jump to addr stays within fn. A jump to an entry never does.
func (g *graph) belongs(fn *function, addr uint64) bool {
	if addr == 0 || g.entries[addr] != nil {
		return false
	}
	if fn.bounded() {
		return fn.contains(addr)
	}
	_, inAnother := g.bounds(addr)
	return !inAnother && !g.exported[addr]
}

// comesBack says whether the bytes after a call are code of the same function. Within known bounds
// they are, even if the call never returns.
func (g *graph) comesBack(fn *function, call inst, to destination) bool {
	if to.trait == neverReturns || !g.belongs(fn, call.end) {
		return false
	}
	if fn.bounded() || to.addr == 0 || g.nesting == maxNesting {
		return true
	}
	if callee := g.reached[to.addr]; callee != nil && callee.walking {
		return true
	}
	g.nesting++
	callee := g.reach(to.addr)
	g.nesting--
	return len(callee.returns)+len(callee.jumps) > 0 || callee.lost != 0
}

func (g *graph) notePointer(fn *function, value operand) {
	addr := value.offset
	if value.loaded {
		addr = g.slots[addr].addr
	}
	if g.code(addr) == nil {
		return
	}
	if bounds, ok := g.bounds(addr); ok && bounds.Start == addr {
		fn.pointers = append(fn.pointers, addr)
	}
}

// extent is all that one call may run at its own stack pointer: a function and what it jumps to.
type extent struct {
	functions []*function
	// handovers are the allocating entries that it jumps to, whose own probes take over.
	handovers []*Entry
	// leaves are the jumps to code that is unknown or in another file.
	leaves []edge
}

func (g *graph) extent(addr uint64) extent {
	var e extent
	listed, entered := map[*function]bool{}, map[uint64]bool{}
	var pointers []uint64
	enter := func(to uint64) {
		if entry := g.entries[to]; entry != nil && entry.Role != allocator.Free && !entered[to] {
			e.handovers, entered[to] = append(e.handovers, entry), true
		}
		if !entered[to] {
			entered[to] = true
			g.list(&e, listed, to)
		}
	}
	g.list(&e, listed, addr)
	// Entering a function anew can add jumps to it, so go round until nothing is added.
	for before := -1; before != len(entered) && g.budget > 0; {
		before, e.leaves, pointers = len(entered), nil, nil
		for i := 0; i < len(e.functions); i++ {
			pointers = append(pointers, e.functions[i].pointers...)
			for _, jump := range e.functions[i].jumps {
				g.budget--
				if jump.to.addr != 0 && !jump.isArgumentExit() {
					enter(jump.to.addr)
				} else if jump.to.trait != neverReturns {
					e.leaves = append(e.leaves, jump)
				}
			}
		}
		e.leaves = followPointers(e.leaves, pointers, enter)
	}
	return e
}

func (g *graph) list(e *extent, listed map[*function]bool, addr uint64) {
	if fn := g.reach(addr); !listed[fn] {
		listed[fn], e.functions = true, append(e.functions, fn)
	}
}

// followPointers takes a jump through a register to go to the functions whose addresses were taken
// on the way, which is how tcmalloc passes down its out-of-memory handlers. It returns the other jumps.
func followPointers(jumps []edge, pointers []uint64, enter func(uint64)) (left []edge) {
	for _, jump := range jumps {
		if len(pointers) == 0 || jump.inst.operand.base == 0 || jump.to != (destination{}) {
			left = append(left, jump)
			continue
		}
		for _, pointer := range pointers {
			enter(pointer)
		}
	}
	return left
}
