package uprobe

import (
	"time"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/uprobe/trapcost"
	"github.com/allocprof/allocprof/loader"
)

// linksOnFile counts the other processes that have links on the same sites.
func (l *Links) linksOnFile() (others int) {
	for _, pl := range l.plans {
		others = max(others, len(pl.links)-1)
	}
	return others
}

func (l *Links) prices() trapcost.Prices {
	return l.kernel.Prices.Crowded(l.linksOnFile(), l.functions && l.kernel.Sampler.Mechanism() == loader.Session)
}

// count adds the traps since the last time, at their present price.
func (l *Links) count() {
	if l.process == nil {
		return
	}
	now, prices := l.process.Counts(), l.prices()
	cost := prices.Of(now.Traps) - prices.Of(l.traps)
	l.allowance, l.traps = l.allowance-cost, now.Traps
	l.usage = hook.Usage{
		Cost: l.usage.Cost + cost, Calls: now.Traps.Emulated + now.Traps.Stepped,
		LostBytes: now.LostBytes, LostObjects: now.LostObjects, LostFrees: now.LostFrees, CutOff: l.process.CutOff(),
	}
}

// arm has the kernel cut the process off once it has used its allowance.
func (l *Links) arm() {
	if l.process == nil || !l.limited {
		return
	}
	prices := l.prices()
	l.process.CutOffAfter(l.allowance, prices.Traps, prices.Sample())
}

// join adds the links to those on a file.
func (l *Links) join(pl *plan) {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.count()
	l.plans, pl.links[l] = append(l.plans, pl), struct{}{}
	l.arm()
}

// Usage is as for hook.Attachment.
func (l *Links) Usage() hook.Usage {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.count()
	usage := l.usage
	usage.MissesFrees, usage.Stalled = l.replacedPath != "", l.replacementUnreported
	return usage
}

// Limit is as for hook.Attachment.
func (l *Links) Limit(allowance time.Duration) {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.allowance, l.limited = allowance, true
	l.arm()
}
