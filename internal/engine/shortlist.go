package engine

import (
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
)

// Growth is the greater of that in resident and in mapped memory, as a leak may never be written.
func (p *process) Growth() float64 { return max(p.residentGrowth.Bytes, p.mappedGrowth.Bytes) }

// isRationed reports whether the process must earn a hook that traps on every call, or an injection.
func (e *Engine) isRationed(p *process) bool { return e.host() && p.Role() == tracker.Other }

// mayInject holds for one that has been injected, too, so that the choice stands.
func (e *Engine) mayInject(p *process) bool {
	return !e.isRationed(p) || p.Growth() >= budget.LeastGrowth || p.attachment != nil && !p.attachment.traits.Traps
}

func (e *Engine) placeFor(p *process) (found bool, evicted []*process) {
	return e.shortlist.Place(p, p.allocators, len(e.processes) <= budget.SmallHost)
}

// enlist reports whether the process may have uprobes, and has another give way if need be.
func (e *Engine) enlist(p *process, target hook.Target) bool {
	p.allocators = nil
	for _, file := range target.Files {
		if file.Allocator != nil {
			p.allocators = append(p.allocators, file.File)
		}
	}
	found, evicted := e.placeFor(p)
	for _, other := range evicted {
		delete(e.shortlist, other)
		e.send(other, tracker.Changed{By: time.Now()})
	}
	if found {
		e.shortlist[p] = p.allocators
	}
	return found
}

// promote asks for another look at a process that would now get a place.
func (e *Engine) promote(p *process, now time.Time) {
	if p.SkipReason() != tracker.ErrNotShortlisted {
		return
	}
	if found, _ := e.placeFor(p); found {
		e.send(p, tracker.Changed{By: now})
	}
}
