package flow

import "github.com/allocprof/allocprof/internal/stack/unwind/cfi"

const (
	wordBytes = 8
	// stackAlignment holds at every call. On x86-64 it is what tells a function's own ret from that
	// of the next function, and a tail call from a switch: the wrong one is 8 bytes out.
	stackAlignment = 16
)

// epilogue finds the rules at a position by following the code from there to the function's return.
func (c *Code) epilogue(at uint64, atReturn bool) (row cfi.Row, ok bool) {
	c.begin()
	start := path{at, newState()}
	if atReturn {
		in, _ := c.callBefore(at)
		if !c.mayReturn(&in, 0) {
			return row, false
		}
		start.execute(c.Arch, &in)
	}
	ok = c.explore(start, 0, func(p *path, in *instruction) verdict {
		var leaves bool
		if row, leaves = c.Arch.leave(&p.state, in.control, atReturn); leaves {
			if cfa, realigned := c.realignedCFA(p); realigned {
				row.CFA = cfa
			}
			return found
		}
		return proceed
	})
	return row, ok
}

// realignedCFA knows the end of a frame that GCC has realigned on x86-64. Its frame record holds
// only a copy of the return address, and a last step takes the stack pointer from a saved CFA.
func (c *Code) realignedCFA(p *path) (cfi.Rule, bool) {
	const maxDistance = 4 // instructions
	at := p.at
	for range maxDistance {
		in := c.instruction(at)
		if in.control != next {
			break
		}
		e := in.effects[0]
		if v := p.registers[e.base]; e.operation == set && e.register == c.Arch.SP && e.offset < 0 && v.kind == cfi.AtRegister {
			return v.rule(0), true
		}
		at += in.size
	}
	return cfi.Rule{}, false
}

// leave returns the rules for the start of a path, if the function's frame is gone in state s.
func (a *Arch) leave(s *state, control control, atReturn bool) (row cfi.Row, ok bool) {
	sp, returnAddress := s.registers[a.SP], s.registers[a.link]
	exits := control == ret || control == indirectJump && atReturn
	if a.pushesReturn() {
		// A restored frame pointer settles it. That matters in V8, where callees drop their arguments
		// and so the stack pointer cannot be tracked across a call.
		restored := s.registers[a.FP] == value{cfi.AtRegister, a.FP, 0}
		afterPop := original(a.FP).plus(wordBytes)
		if restored && (sp == afterPop || exits && sp != original(a.SP)) {
			sp = afterPop
		} else if !exits {
			return row, false
		}
		if returnAddress = s.load(sp); returnAddress.kind != cfi.AtRegister {
			return row, false
		}
		sp = original(returnAddress.base).plus(returnAddress.offset + wordBytes)
		aligned := sp.from(a.SP) && (!atReturn || sp.offset%stackAlignment == 0)
		if !aligned && sp != original(a.FP).plus(2*wordBytes) {
			return row, false
		}
	} else if !exits || returnAddress.kind != cfi.AtRegister && returnAddress != original(a.link) {
		return row, false
	}
	if !sp.from(a.SP) && !sp.from(a.FP) || sp.offset < 0 {
		return row, false
	}
	row = cfi.Row{CFA: sp.rule(0), Return: returnAddress.rule(a.link)}
	for register := range uint8(cfi.Columns) {
		if v := s.registers[register]; a.Preserved>>register&1 != 0 && v != original(register) {
			row.Saved = append(row.Saved, v.rule(register))
		}
	}
	return row, true
}

func (v value) rule(column uint8) cfi.Rule {
	if v == (value{}) || v.base == none {
		return cfi.Rule{Kind: cfi.Undefined, Column: column}
	}
	return cfi.Rule{Kind: v.kind, Column: column, Base: v.base, Offset: v.offset}
}
