package engine

import (
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

// sweepTicks is the most ticks for which the kernel's live set keeps dead blocks.
const sweepTicks = 120

// sweepIfDue runs soon after a free is lost, and now and then while the live set holds dead blocks.
func (e *Engine) sweepIfDue() {
	var lossy []*process
	for p := range e.upkeep.active {
		if p.hasLostFrees() {
			lossy = append(lossy, p)
		}
	}
	// A sweep takes milliseconds however few the blocks, so it waits unless they could crowd the set.
	many := e.totals.samples-e.upkeep.sweptSamples > uint64(e.kernel.LiveLimit()/32)
	if len(lossy) > 0 || e.kernel.NeedsSweep() && (many || e.upkeep.ticks%sweepTicks == 0) {
		e.sweepSoon(lossy)
	}
}

func (p *process) hasLostFrees() bool {
	return p.attachment != nil && p.attachment.counted.LostFrees != p.attachment.sweptFrees
}

// sweepSoon waits for the samples of the blocks in question, which may still be in the ring.
func (e *Engine) sweepSoon(processes []*process) {
	lostFrees := map[*attachment]uint64{}
	for _, p := range processes {
		if a := p.attachment; a != nil {
			lostFrees[a] = a.counted.LostFrees
		}
	}
	e.loop.later(func() {
		if e.closing {
			return
		}
		for a, lost := range lostFrees {
			a.sweptFrees = lost
		}
		e.sweep(processes...)
	})
}

// sweep clears the kernel's live set of what is dead, and these processes' models of the blocks that
// the kernel no longer has: their frees were lost, and they must not pass for leaks. It never had
// those from a stream, which have no stamp.
func (e *Engine) sweep(processes ...*process) {
	e.upkeep.sweptSamples = e.totals.samples
	inKernel := map[int]map[loader.Block]bool{}
	for _, p := range processes {
		if p.attachment != nil && p.model != nil && e.processes[p.info.PID] == p {
			inKernel[p.info.PID] = map[loader.Block]bool{}
		}
	}
	err := e.sampler.SweepLive(func(owner *loader.Process, block loader.Block) {
		if blocks := inKernel[owner.PID()]; blocks != nil {
			blocks[block] = true
		}
	})
	if err != nil {
		e.report.Fail("live bytes may read low", err)
	}
	for pid, blocks := range inKernel {
		e.processes[pid].model.Retain(func(key aggregate.BlockKey) bool { return key.Stamp == 0 || blocks[loader.Block(key)] })
	}
}

// dropMissedFrees cannot wait for the next tick if the process or the run ends: what is live then is final.
func (e *Engine) dropMissedFrees(processes ...*process) {
	var lossy []*process
	for _, p := range processes {
		if e.account(p); p.attachment != nil && p.attachment.counted.CutOff {
			p.forgetBlocks()
			e.checkCutOff(p)
		} else if p.hasLostFrees() {
			lossy = append(lossy, p)
		}
	}
	if len(lossy) > 0 {
		e.sweep(lossy...)
	}
}
