package engine

import (
	"cmp"
	"maps"
	"slices"
	"sync/atomic"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/loader"
)

const (
	// reviewPause is the least time between two looks at what no event tells of a process's names.
	reviewPause = time.Minute
	// visitsPerTick limits the processes that are looked at with no event to call for it, so that a tick
	// costs the same however many there are.
	visitsPerTick = 12
)

// upkeep is the state of the work that is done every second.
type upkeep struct {
	nextTick, closedAt          time.Time
	nextJobPoll                 time.Time
	lastTick                    atomic.Pointer[time.Time]
	ticks                       int
	lostMappings, lostProcesses uint64
	// sweptSamples is the count of samples at the last sweep of the live set.
	sweptSamples uint64
	// active has the processes that each tick looks at. The others are visited in turn, and unvisited has the rest of this round.
	active    map[*process]struct{}
	unvisited []*process
	// lookQueue has those whose pages are due to be read.
	lookQueue []*process
	// sharedVersion counts the changes in any process's shared memory.
	sharedVersion int
	// looking is set while a tick's look at the pages is under way.
	looking bool
}

func (e *Engine) tick(now time.Time) {
	e.upkeep.nextTick = now.Add(time.Second)
	e.upkeep.ticks++
	e.upkeep.lastTick.Store(&now)
	if e.closing {
		return
	}
	e.visitSome(now)
	for p := range e.upkeep.active {
		e.tickProcess(p, now)
	}
	if err := e.kernel.TakeError(); err != nil {
		e.report.Warn("sampler "+err.Error(), "sampling goes on after an error", "error", err)
	}
	if err := e.labels.TakeError(); err != nil {
		e.report.Fail("labels may be missing, and cgroup rules unmatched", err)
	}
	e.recoverLostEvents()
	e.pollProcesses()
	e.sweepIfDue()
	e.tickPages()
	e.heap.Tick()
	e.collectFiles()
}

func (e *Engine) activate(p *process) { e.upkeep.active[p] = struct{}{} }

func (e *Engine) tickProcess(p *process, now time.Time) {
	e.account(p)
	p.cover(now)
	age := now.Sub(p.Began())
	if age > time.Second { // or its libraries may be yet to come
		e.warnOfSkip(p)
	}
	if age > quietTime {
		e.checkQuiet(p)
	}
	if p.stirred || p.attachment != nil && e.host() {
		e.measure(p, now)
	}
	idle := p.attachment == nil && !p.Streams() && !p.Busy() && (p.table == nil || p.table.Unchecked() == 0)
	if p.State() == tracker.Gone || idle && e.host() {
		delete(e.upkeep.active, p)
	}
}

func (e *Engine) visitSome(now time.Time) {
	if len(e.upkeep.unvisited) == 0 {
		e.upkeep.unvisited = e.allProcesses()
	}
	some := e.upkeep.unvisited[:min(len(e.upkeep.unvisited), visitsPerTick)]
	e.upkeep.unvisited = e.upkeep.unvisited[len(some):]
	for _, p := range some {
		if p.State() == tracker.Gone || p.handle == nil {
			continue
		}
		e.measure(p, now)
		if now.Sub(cmp.Or(p.reviewed, p.Found())) >= reviewPause && p.Due().IsZero() {
			p.reviewed = now
			e.review(p, now)
		}
	}
	clear(some)
}

// review is needed since no event tells of a move to another cgroup, or that a table has room again.
func (e *Engine) review(p *process, now time.Time) {
	allowed := e.config.Filter.Allows(p.names)
	if e.labels.Changed(p.handle, p.names) {
		e.identify(p)
	}
	if e.config.Filter.Allows(p.names) != allowed || tracker.Retryable(p.SkipReason()) {
		e.send(p, tracker.Changed{By: now})
	}
}

// publishHealth visits every process, so it waits until somebody asks.
func (e *Engine) publishHealth() {
	now, symbols, hooked := time.Now(), e.config.Symbols.Status(), e.queue.detaches
	health := &aggregate.Health{
		Mechanism: string(e.kernel.Mechanism()),
		Calls:     e.totals.calls, Samples: e.totals.samples, Thinned: e.totals.thinned, Truncated: e.totals.truncated,
		Bytes: e.totals.bytes, Gaps: e.totals.gaps, GapTime: e.totals.gapTime, Cost: e.totals.cost,
		PageSamples: e.totals.pageSamples, PagesThinned: e.totals.pagesThinned, PagesTruncated: e.totals.truncatedPages, PagesUnchecked: e.totals.uncheckedPages,
		Drops: e.kernel.Drops(), Postmortems: e.postmortems.counts(), Unbudgeted: e.unbudgeted,
		MeteredCost: e.totals.meteredCost, MeteredCPU: e.totals.meteredCPU, Exits: maps.Clone(e.totals.exits),
	}
	if e.hooks.NoPages != nil {
		health.NoPages = e.hooks.NoPages.Error()
	}
	health.PeakRSS, health.PeakRSSByComm = e.totals.peakRSS, maps.Clone(e.totals.endedPeakRSS)
	health.Targets = make([]aggregate.Target, 0, len(e.processes))
	for _, pid := range slices.Sorted(maps.Keys(e.processes)) {
		p := e.processes[pid]
		mergePeakRSS(health.PeakRSSByComm, p)
		if p.attachment != nil {
			hooked++
		}
		if p.SkipReason() != nil || p.info.Hook != "" {
			health.Targets = append(health.Targets, p.health(now))
		}
	}
	e.storeJobBounds(health)
	health.Tables = map[string]aggregate.TableUse{
		"processes":          {Used: uint64(len(e.processes)), Limit: maxProcesses},
		"hooked_processes":   {Used: uint64(hooked), Limit: loader.MaxProcesses},
		"open_files":         {Used: uint64(e.files.Len()), Limit: codemap.MaxObjects},
		"symbol_cache_bytes": {Used: uint64(symbols.CacheBytes), Limit: uint64(symbols.CacheLimit)},
	}
	for reason, count := range e.report.drops() {
		health.Drops[reason] += count
	}
	maps.Copy(health.Drops, map[string]uint64{
		"mapping_event": e.loop.lostMappings.Load(), "unopened_file": e.files.Unopened, "postmortem": e.postmortems.dropped.Load(),
	})
	e.heap.AddHealth(health)
	health.Drops["pages_full"] += e.pageRoom.Refused
	e.health.Store(health)
	e.healthTime.Store(&now)
}

func (p *process) health(now time.Time) aggregate.Target {
	sampled, known := p.Sampled(now)
	target := aggregate.Target{ProcessInfo: p.described(), Cost: p.Cost(now), CPURatio: p.cpu.getRecentRatio(now), Coverage: min(float64(sampled+1)/float64(max(known, 1)), 1)}
	if reason := p.SkipReason(); reason != nil && p.paged {
		target.PagesOnly, target.Coverage = reason.Error(), 1
	} else if reason != nil {
		target.Skipped = reason.Error()
	}
	return target
}
