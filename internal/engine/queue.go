package engine

import (
	"context"
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/engine/tracker"
)

// A process that is not urgent waits for its turn while maxUpdates attaches are under way, or once
// the loop has spent turnLength on such processes without a look at the events.
const (
	maxUpdates = 4
	turnLength = 20 * time.Millisecond
)

// workQueue holds the processes that have something planned, so that a turn visits no others.
type workQueue struct {
	planned map[*process]struct{}
	// ready are those that are due, in the order in which they became so.
	ready []*process
	// jobs counts the work that runs beside the loop, updates and detaches included.
	jobs, updates, detaches int
	// waiters are called after each turn, until they return true.
	waiters []func() bool
}

func (e *Engine) turn() time.Time {
	q, start := &e.queue, time.Now()
	if !start.Before(e.upkeep.nextTick) {
		e.tick(start)
	}
	if e.kernel.TakeCutOffs() {
		for p := range e.upkeep.active {
			e.checkCutOff(p)
		}
	}
	for p := range q.planned {
		if due := p.Due(); due.IsZero() || !due.After(start) {
			delete(q.planned, p)
			if p.Urgent() {
				e.wake(p)
			} else {
				q.ready = append(q.ready, p)
			}
		}
	}
	for len(q.ready) > 0 && q.updates < maxUpdates && time.Since(start) < turnLength {
		e.wake(q.ready[0])
		q.ready = q.ready[1:]
	}
	q.waiters = slices.DeleteFunc(q.waiters, func(done func() bool) bool { return done() })
	next, nextJobPoll := e.upkeep.nextTick, e.pollJobIfDue(start)
	if !nextJobPoll.IsZero() && nextJobPoll.Before(next) {
		next = nextJobPoll
	}
	if len(q.ready) > 0 && q.updates < maxUpdates {
		next = start
	}
	for p := range q.planned {
		if due := p.Due(); !due.IsZero() && due.Before(next) {
			next = due
		}
	}
	return next
}

func (e *Engine) wake(p *process) {
	if p.isDue() {
		e.account(p)
		e.send(p, tracker.Due{})
	}
}

func (e *Engine) plan(p *process) {
	if !p.Due().IsZero() && !e.closing {
		e.queue.planned[p] = struct{}{}
	}
}

// startJob runs work beside the loop, and then done on it. Close waits for both.
func (e *Engine) startJob(work, done func()) {
	e.queue.jobs++
	go func() {
		work()
		e.loop.later(func() {
			e.queue.jobs--
			done()
		})
	}()
}

// await returns once holds, which runs on the loop, is true, or once ctx or the loop has ended.
func (e *Engine) await(ctx context.Context, holds func() bool) {
	done := make(chan struct{})
	e.loop.do(func() {
		e.queue.waiters = append(e.queue.waiters, func() bool {
			over := holds() || ctx.Err() != nil
			if over {
				close(done)
			}
			return over
		})
	})
	defer context.AfterFunc(ctx, func() { e.loop.later(func() {}) })()
	select {
	case <-done:
	case <-e.loop.stopped:
	}
}

// stillBusy keeps the processes that are being attached, or are about to be.
func stillBusy(processes []*process) []*process {
	return slices.DeleteFunc(processes, func(p *process) bool { return p.State() != tracker.Attaching && !p.isDue() })
}
