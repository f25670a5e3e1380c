package engine

import (
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/engine/pools"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

// accounts is what has been counted of one program.
type accounts struct {
	// pools is nil unless it has a function that -allocator names.
	pools *pools.Table
	model *aggregate.Process
	// published is what the model was last told of it.
	published                    aggregate.ProcessInfo
	residentGrowth, mappedGrowth budget.Growth
	// No block that was sampled before trackedFrom is live, since its free may have been missed.
	trackedFrom  uint64
	sampledBytes float64
	unseen       unseenWatch
	peakRSS      aggregate.PeakRSS
	// premapped has the writable mappings from when its blocks began to be tracked, or is nil until they are read.
	premapped []proc.Mapping
	// streamHook is the hook whose samples come by the stream.
	streamHook hook.Traits
	// sampleCost is that of the samples since it was last charged, at chargedAt.
	sampleCost time.Duration
	chargedAt  time.Time
}

// usage is what has been counted of one attachment.
type usage struct {
	counted    hook.Usage
	sweptFrees uint64
}

func (p *process) noteCost(traits hook.Traits, sample *loader.Sample) {
	p.sampleCost += traits.PerSample + time.Duration(float64(traits.PerAllocation)/sample.Probability)
}

func (p *process) forgetBlocks() {
	p.trackedFrom, p.pools, p.premapped = cputime.Monotonic(), nil, nil
	if p.model != nil {
		p.model.Retain(func(aggregate.BlockKey) bool { return false })
		p.model.UnhookPages()
	}
}

// account adds what the process's hook has done since the last time.
func (e *Engine) account(p *process) {
	a, since, cost := p.attachment, p.chargedAt, p.sampleCost
	if p.sampleCost = 0; cost > 0 && !e.closing {
		e.charge(p, cost)
	}
	if a != nil {
		p.chargedAt, cost = time.Now(), cost+e.countUsage(p, a)
	}
	e.meterCPU(p)
	if a != nil && p.attachment == a && !since.IsZero() {
		e.warnOfCost(p, cost, p.chargedAt.Sub(since))
	}
}

func (e *Engine) countUsage(p *process, a *attachment) time.Duration {
	now, before := a.Usage(), a.counted
	cost := now.Cost - before.Cost
	a.counted = now
	if e.closing {
		return cost
	}
	e.totals.calls += now.Calls - before.Calls
	e.charge(p, cost)
	if objects := now.LostObjects - before.LostObjects; objects > 0 && p.State() != tracker.Gone {
		e.lose(p, now.LostBytes-before.LostBytes, objects)
	}
	if now.MissesFrees {
		p.forgetBlocks()
	}
	if now.Stalled && p.attachment == a {
		e.send(p, tracker.Stalled{})
	}
	return cost
}

func (e *Engine) charge(p *process, cost time.Duration) {
	e.totals.cost += cost
	p.cpu.hookCost += cost
	if p.model != nil {
		p.model.Charge(cost)
	}
	e.send(p, tracker.Charged{Cost: cost})
}

// chargeParent counts what hooks have cost a short-lived child against the budget of its parent.
// On a whole host, such children are not probed.
func (e *Engine) chargeParent(child *process, exitTime time.Time) {
	parent := e.processes[child.parentPID]
	if parent != nil && !e.host() && exitTime.Sub(child.Found()) < budget.Span {
		e.send(parent, tracker.ChildCharged{Cost: child.RecentCost(exitTime)})
	}
}

// closeAccount counts an attachment for the last time, after a detach that took so long.
func (e *Engine) closeAccount(p *process, a *attachment, cpu time.Duration) {
	e.countUsage(p, a)
	if a.counted.CutOff {
		e.charge(p, cpu) // breakpoints outlast their link, so a busy process traps uncounted while they come off
	}
}

// lose counts lost samples. Their sizes went with them, so they get the variance of small blocks,
// which is the largest but for thinning.
func (e *Engine) lose(p *process, bytes, objects float64) {
	lost := aggregate.Estimate{Bytes: bytes, Objects: objects}
	if interval := e.config.Loader.Interval; interval > 1 {
		lost.Variance = bytes * float64(interval)
	}
	p.sampledBytes += bytes
	e.modelOf(p).Lose(lost)
}

// cover tells the model for how long the program has been sampled.
func (p *process) cover(now time.Time) {
	if sampled, known := p.Sampled(now); p.model != nil && sampled > 0 { // else it has only pages
		p.model.Cover(sampled, known)
	}
}

// endProgram closes the model of the program that the process ran until an exec or its exit.
func (e *Engine) endProgram(p *process, end func(*aggregate.Process), at time.Time) {
	e.account(p)
	e.checkQuiet(p)
	p.cover(at)
	e.leaveFamily(p)
	mergePeakRSS(e.totals.endedPeakRSS, p)
	if p.model != nil {
		end(p.model)
	}
	e.endPages(p)
}
