package engine

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// The work that a look at the pages may do beyond its pace, in sampled pages checked, at about 1 µs each.
const (
	snapshotAllowance, finalAllowance = 4 << 10, 256 << 10
	// Opening a process's file costs so much, and its sharing one more for each bytesPerUnit that is resident.
	lookUnits, bytesPerUnit = 128, 128 << 10
)

// isMeasured leaves out a whole host's programs until they have settled.
func (p *process) isMeasured() bool {
	return p.space != nil && p.handle != nil && !p.isLauncher() && p.State() != tracker.Vforked && p.SkipReason() != errClass
}

func (e *Engine) measure(p *process, now time.Time) {
	if !p.isMeasured() {
		return
	}
	read, peakRSS, err := p.handle.UsageAndPeak()
	if err != nil {
		return // it is exiting, and the kernel sends its last count
	}
	usage := aggregate.Usage(read)
	e.notePeakRSS(p, peakRSS, false)
	// The OOM reaper empties a process before it exits.
	if usage.Anon < p.usage.Anon/2 && p.isExiting() {
		return
	}
	if usage.Anon < p.usage.Anon {
		p.notePageChange()
	}
	if usage.Shared != p.usage.Shared {
		e.upkeep.sharedVersion++
	}
	p.residentGrowth.Observe(usage.Anon+usage.Swap, now)
	p.mappedGrowth.Observe(usage.Data, now)
	p.stirred, p.changes, p.dirty = false, 0, p.dirty || usage.Anon != p.usage.Anon || usage.Shared != p.usage.Shared
	if p.usage = usage; p.paged || p.model != nil {
		e.record(p, usage)
	}
	e.checkGrowth(p)
	e.promote(p, now)
	e.queueIfStale(p)
}

func (e *Engine) queueIfStale(p *process) {
	if p.paged && !p.queued && (p.dirty && p.table != nil || e.needsSharing(p)) {
		p.queued, e.upkeep.lookQueue = true, append(e.upkeep.lookQueue, p)
	}
}

func (e *Engine) record(p *process, usage aggregate.Usage) {
	model := e.modelOf(p)
	if !p.isMeasuredOnce {
		first := *cmp.Or(p.start, &usage)
		model.Measure(first)
		e.joinFamily(p)
		p.start, p.isMeasuredOnce, p.startAnon = nil, true, float64(first.Anon)
		p.publishSharing()
	}
	p.anonBytes = float64(usage.Anon)
	model.Measure(usage)
}

// look is the reading of one process's pagemap, or of what it shares.
type look struct {
	p       *process
	handle  *proc.Process
	execs   int
	check   *pages.Check
	sharing *proc.Sharing
	// membership is that of the family when the look began.
	membership int
	err        error
}

// lookAtPages checks the pages that are new, and as many others as the pace or the allowance permits.
// It calls done once the model has the results.
func (e *Engine) lookAtPages(allowance int, done func()) {
	looks := e.planLooks(max(allowance, e.pagePace.Allowance(time.Now())))
	if len(looks) == 0 {
		done()
		return
	}
	var cpu time.Duration
	e.startJob(func() {
		cpu = cputime.Of(func() {
			for _, l := range looks {
				l.read()
			}
		})
	}, func() {
		e.pagePace.Charge(cpu, time.Now())
		families := map[*family]bool{}
		for _, l := range looks {
			if l.p.execs == l.execs && l.p.paged && l.p.State() != tracker.Gone && !e.closing {
				e.finishLook(l)
				if l.sharing != nil && l.p.family != nil {
					families[l.p.family] = true
				}
			}
			l.p.unpin()
		}
		for f := range families {
			e.divideUnsampledPages(f)
		}
		done()
	})
}

func (e *Engine) planLooks(allowance int) (looks []*look) {
	add := func(p *process, all bool) {
		l := &look{p: p, handle: p.handle, execs: p.execs}
		if p.table != nil && (!all || p.dirty) {
			l.check = p.table.Begin(all)
			allowance -= lookUnits + p.table.Len()
		}
		if all && e.needsSharing(p) {
			l.sharing, p.sharedVersion = &proc.Sharing{}, e.upkeep.sharedVersion
			p.readVersion, l.membership = p.family.version, p.family.membership
			allowance -= lookUnits + int(p.usage.RSS()/bytesPerUnit)
		}
		if all {
			p.dirty, p.checkedAt = false, time.Now()
		}
		p.pins++
		looks = append(looks, l)
	}
	whole := map[*process]bool{}
	for ; allowance > 0 && len(e.upkeep.lookQueue) > 0; e.upkeep.lookQueue = e.upkeep.lookQueue[1:] {
		p := e.upkeep.lookQueue[0]
		if p.queued = false; p.paged && p.isMeasured() && p.State() != tracker.Gone {
			whole[p] = p.dirty
			add(p, true)
		}
	}
	for p := range e.upkeep.active {
		if p.table != nil && p.table.Unchecked() > 0 && p.isMeasured() && !whole[p] {
			add(p, false)
		}
	}
	return looks
}

// needsSharing holds where others may count the same pages, and it is not known how many.
func (e *Engine) needsSharing(p *process) bool {
	if len(e.processes) == 1 || !p.isMeasuredOnce {
		return false
	}
	const sharedFor = time.Minute // nothing tells of a process that is not profiled
	return len(p.family.members) > 1 && p.readVersion != p.family.version ||
		p.usage.Shared > 0 && (p.reading == nil || p.sharedVersion != e.upkeep.sharedVersion || time.Since(p.checkedAt) > sharedFor)
}

func (l *look) read() {
	if l.check != nil {
		l.err = l.check.Read(l.handle)
	}
	if l.sharing != nil && l.err == nil {
		*l.sharing, l.err = l.handle.Sharing()
		l.err = l.handle.OrGone(l.err)
	}
}

func (e *Engine) finishLook(l *look) {
	p := l.p
	if l.err != nil {
		if !errors.Is(l.err, proc.ErrGone) {
			e.report.Fail("pages that "+p.String()+" has given back may still count", l.err)
		}
		return
	}
	if l.check != nil {
		l.check.Finish()
	}
	if l.sharing != nil {
		p.reading, p.readMembership = l.sharing, l.membership
	}
}

// refreshPages brings the pages up to date for a snapshot.
func (e *Engine) refreshPages(allowance int) {
	const maxWait = 10 * time.Second // for a process that holds its mappings locked
	done := false
	if e.hooks.Pages == nil || e.do(func() error {
		e.measureActive()
		e.lookAtPages(allowance, func() {
			e.measureActive() // the pages that have come meanwhile must be in the counts too
			done = true
		})
		return nil
	}) != nil {
		return
	}
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	e.await(ctx, func() bool {
		fresh := done && !e.upkeep.looking // a tick's look may have taken some of the work
		if !fresh && ctx.Err() != nil {
			e.report.Fail("pages that were given back may still count", errors.New("a process's pagemap was not read in time"))
		}
		return fresh
	})
}

// measureActive leaves the quiet processes to their turn, unless there are few.
func (e *Engine) measureActive() {
	const few = 64
	for p := range e.upkeep.active {
		if p.State() != tracker.Gone && !e.closing && (p.stirred || len(e.upkeep.active) <= few) {
			e.measure(p, time.Now())
		}
	}
	for p := range e.upkeep.active { // one's change may have made another stale
		e.queueIfStale(p)
	}
}

// tickPages leaves one look to finish before the next.
func (e *Engine) tickPages() {
	if e.hooks.Pages == nil || e.upkeep.looking {
		return
	}
	e.upkeep.looking = true
	e.lookAtPages(0, func() { e.upkeep.looking = false })
	if err := e.sampler.FollowCPUs(); err != nil {
		e.report.Fail("faults on a new CPU are not sampled", err)
	}
}
