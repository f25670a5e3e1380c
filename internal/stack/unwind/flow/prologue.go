package flow

import (
	"bytes"
	"slices"

	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

const (
	maxFunctionBytes   = 16 << 10 // how far back a function's start is sought
	maxStartupSteps    = 32
	maxFrameSetupSteps = 256
)

// prologue finds the rules at a return address by following the code to there from the function's
// start. It serves functions that never return. No symbol is needed: the start is the nearest place
// from which a frame is built and the call is reached.
func (c *Code) prologue(returnAt uint64) (row cfi.Row, ok bool) {
	c.begin()
	arch := c.Arch
	for _, start := range slices.Backward(c.possibleStarts(returnAt)) {
		ok = c.explore(path{start, newState()}, 0, func(p *path, in *instruction) verdict {
			if sp := p.registers[arch.SP]; sp.from(arch.SP) && sp.offset > 0 {
				return abandon
			}
			if !in.control.isCall() {
				return proceed
			}
			var framed bool
			if row, framed = arch.enter(&p.state); !framed {
				return abandon
			}
			if p.at+in.size == returnAt {
				return found
			}
			return proceed
		})
		if ok {
			break
		}
	}
	return row, ok
}

// possibleStarts lists the places before end into which the code above may not run on.
func (c *Code) possibleStarts(end uint64) (starts []uint64) {
	// x86-64 code that is decoded from a wrong byte falls into step within a few instructions.
	at := max(c.Start, end-min(end, maxFunctionBytes))
	for boundary := at == c.Start; at < end; {
		in := c.instruction(at)
		if boundary && c.Arch.step == 1 && bytes.HasPrefix(c.Bytes(at), []byte{0}) {
			in = instruction{size: 1, control: padding} // the gap between two sections
		}
		if in.control != padding {
			if boundary {
				starts = append(starts, at)
			}
			boundary = in.control != next && in.control != branch
		}
		at += max(in.size, c.Arch.step)
	}
	return starts
}

// enter returns the rules for state s, if its path began a function and s is fit to make a call.
func (a *Arch) enter(s *state) (row cfi.Row, ok bool) {
	var pushed int32 // the CFA's distance from the stack pointer at entry
	returnSlot, saved := s.slot(a, a.link)
	if a.pushesReturn() {
		pushed, returnSlot, saved = wordBytes, 0, true
	}
	base := a.SP
	if a.hasFrameRecord(s) {
		base = a.FP // which alloca does not move
	}
	size := pushed - s.registers[base].offset
	if !saved || returnSlot >= pushed || !s.registers[base].from(a.SP) || base == a.SP && size%stackAlignment != 0 {
		return row, false
	}
	row.CFA = original(base).plus(size).rule(0)
	row.Return = cfi.Rule{Kind: cfi.AtCFA, Column: a.link, Offset: returnSlot - pushed}
	for register := range uint8(cfi.Columns) {
		if a.Preserved>>register&1 == 0 {
			continue
		}
		if slot, saved := s.slot(a, register); saved {
			row.Saved = append(row.Saved, cfi.Rule{Kind: cfi.AtCFA, Column: register, Offset: slot - pushed})
		} else if s.registers[register] != original(register) {
			return row, false // a whole function would have saved it first
		}
	}
	return row, true
}

func (a *Arch) hasFrameRecord(s *state) bool {
	fp := s.registers[a.FP]
	return fp.from(a.SP) && s.load(fp) == original(a.FP)
}

// SetsFramePointer reports whether the function at start points the frame pointer at its own frame.
func (c *Code) SetsFramePointer(start uint64) bool {
	c.begin()
	c.budget, c.calleeBudget = maxFrameSetupSteps, 0
	return c.explore(path{start, newState()}, 0, func(p *path, in *instruction) verdict {
		if c.Arch.hasFrameRecord(&p.state) {
			return found
		}
		if in.control.isCall() {
			return abandon
		}
		return proceed
	})
}

// IsStartup reports whether returnAt is in the straight run of code at a file's entry point, and no
// frame has been built on the way. Only code that has no caller makes calls like that.
func (c *Code) IsStartup(entry, returnAt uint64) bool {
	at := entry
	for range maxStartupSteps {
		in := c.instruction(at)
		builds := slices.ContainsFunc(in.effects[:], func(e effect) bool {
			return e.operation == set && e.register == c.Arch.SP && e.offset < 0
		})
		if builds || in.control != next && in.control != padding && !in.control.isCall() {
			break
		}
		if at += in.size; at == returnAt {
			return in.control.isCall()
		}
	}
	return false
}
