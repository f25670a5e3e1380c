package flow

const (
	maxSteps       = 16 << 10 // instructions followed for one answer, and as many again in callees
	maxCalleeDepth = 4
)

// verdict is what a visitor makes of an instruction.
type verdict uint8

const (
	proceed verdict = iota
	abandon         // this path
	found
)

type path struct {
	at uint64
	state
}

// explore shows visit each instruction that can be reached from start, with the state before it,
// until something is found. A call may never return, and what lies after it is then unrelated, so
// the paths that cross the fewest calls come first. depth counts the calls that led to start.
func (c *Code) explore(start path, depth int, visit func(*path, *instruction) verdict) bool {
	budget := &c.budget
	if depth > 0 {
		budget = &c.calleeBudget
	}
	type crossing struct {
		path
		call instruction
	}
	var crossings []crossing
	pending, seen := []path{start}, map[uint64]bool{}
	for *budget > 0 && len(pending)+len(crossings) > 0 {
		var p path
		if last := len(pending) - 1; last >= 0 {
			p, pending = pending[last], pending[:last]
		} else {
			first := &crossings[0]
			if p, crossings = first.path, crossings[1:]; seen[p.at] || !c.mayReturn(&first.call, depth) {
				continue
			}
		}
		for ; *budget > 0 && !seen[p.at]; *budget-- {
			seen[p.at] = true
			in := c.instruction(p.at)
			outcome := visit(&p, &in)
			if outcome == found {
				return true
			}
			if outcome == abandon || !p.execute(c.Arch, &in) {
				in.control = trap
			}
			switch in.control {
			case next, padding:
				p.at += in.size
			case jump:
				p.at = in.target
			case branch:
				pending = append(pending, path{in.target, p.state})
				p.at += in.size
			case call, indirectCall:
				crossings = append(crossings, crossing{path{p.at + in.size, p.state}, in})
			}
		}
	}
	return false
}

// mayReturn is false only for a call that is seen never to return, such as one to exit or abort.
func (c *Code) mayReturn(in *instruction, depth int) bool {
	if in.control != call || depth == maxCalleeDepth {
		return true
	}
	returns, known := c.returns[in.target]
	if !known {
		c.returns[in.target] = true // for a recursive call
		returns = c.explore(path{at: in.target}, depth+1, func(_ *path, in *instruction) verdict {
			if in.control == ret || in.control == indirectJump || in.size == 0 {
				return found
			}
			return proceed
		}) || c.calleeBudget <= 0
		c.returns[in.target] = returns
	}
	return returns
}

func (c *Code) begin() {
	c.budget, c.calleeBudget, c.returns = maxSteps, maxSteps, map[uint64]bool{}
}
