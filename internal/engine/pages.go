package engine

import (
	"bytes"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/loader"
)

// On a whole host most programs end before anybody asks about them, so a new one's events wait until
// its mappings are read. That happens early once there are urgentEvents, and else when it has settled.
const (
	urgentEvents  = 16
	maxEarlyBytes = 16 << 20
	// earlyEventBytes is what one takes without its stack.
	earlyEventBytes = 512
)

// urgentChanges is how many of a process's sampled pages must come or go, on a whole host, for a look before its turn.
const urgentChanges = 4

// paging is the page sampler's side of a process.
type paging struct {
	// paged is set while the kernel samples its pages. pageAttachment is nil if that came by a fork.
	paged          bool
	pageAttachment hook.Attachment
}

// residency is what is known of one program's pages.
type residency struct {
	table *pages.Table
	early []loader.Pages
	// start is the kernel's count from a fork or exec, until the model has it.
	start          *aggregate.Usage
	isMeasuredOnce bool
	// usage is the latest count. stirred says that it may be stale, and dirty that the table may be.
	usage          aggregate.Usage
	stirred, dirty bool
	// changes counts the sampled pages that have come or gone since that count.
	changes   int
	checkedAt time.Time
	kinship
	// sharedVersion is the engine's at the last reading of what the program shares.
	sharedVersion int
}

// begin is for a process that is to be profiled, whatever its hook. It may have begun already.
func (e *Engine) begin(p *process) {
	if p.SkipReason() == errClass {
		return
	}
	if err := e.readSpace(p); err != nil { // the choice of a hook tells of it
		if !p.isExiting() {
			e.stopPages(p)
		}
		return
	}
	e.startPages(p)
	e.applyEarly(p)
	if p.usage.Threads == 0 && (p.start == nil || e.host()) {
		e.measure(p, time.Now())
	}
}

// startPages does nothing if the process has them already, or the run has none.
func (e *Engine) startPages(p *process) {
	if p.paged || e.hooks.Pages == nil || p.handle == nil {
		return
	}
	a := e.hooks.Pages.New()
	if _, err := a.Update(hook.Target{Process: p.handle}, hook.Settings{}); err != nil {
		e.report.Fail("the pages of "+p.String()+" are not sampled", err)
		return
	}
	p.paging = paging{true, a}
}

// stopPages is for a process that runs on.
func (e *Engine) stopPages(p *process) {
	if !p.paged || p.handle == nil {
		return
	}
	e.hooks.Pages.Remove(hook.Target{Process: p.handle}) // it cannot fail
	if p.model != nil {
		p.model.ForgetPages()
	}
	e.endPages(p)
	p.paging = paging{}
}

// endPages is for the end of a program. The model keeps what it has.
func (e *Engine) endPages(p *process) {
	e.takeEarly(p)
	e.leaveFamily(p)
	if p.table != nil {
		p.table.Close()
	}
	p.residency = residency{}
}

func (e *Engine) inheritPages(child, parent *process, fork *loader.ProcessEvent) {
	child.paged = fork.Paged
	if !fork.Paged {
		return
	}
	child.start = usageOf(fork.Usage, 1)
	if parent.paged {
		e.addChild(parent, child, fork.SharesMemory)
		child.startAnon, child.anonBytes = float64(child.start.Anon), float64(child.start.Anon)
	}
}

func usageOf(u loader.Usage, threads int) *aggregate.Usage {
	return &aggregate.Usage{Anon: u.Anon, Shared: u.Shared, File: u.File, Swap: u.Swap, Data: u.Data, Threads: threads}
}

// exitPages gives the model the kernel's last count.
func (e *Engine) exitPages(p *process, exit *loader.ProcessEvent) {
	if p.pageAttachment != nil && !exit.Paged {
		p.pageAttachment.Stop() // it was added after the kernel's last look
	}
	if p.table != nil {
		e.totals.uncheckedPages += uint64(p.table.Unchecked())
	}
	if exit.Paged && !p.isLauncher() && p.State() != tracker.Vforked {
		e.notePeakRSS(p, exit.Usage.PeakRSS, true)
		p.jobShare.notePeak(exit.Usage.PeakRSS, exit.Usage.File+exit.Usage.Shared, true)
	}
	if exit.Paged && p.paged && (p.model != nil || p.Role() != tracker.Other) && !p.isLauncher() {
		e.record(p, *usageOf(exit.Usage, max(p.usage.Threads, 1)))
	}
}

// isLauncher reports whether the process is still the copy of allocprof that will exec a command.
func (p *process) isLauncher() bool { return p.Role() == tracker.Starting && p.execs == 0 }

func (e *Engine) onPages(event *loader.Pages) {
	p := e.processes[event.PID]
	if p == nil || !p.paged || p.isLauncher() || e.closing {
		return
	}
	p.stirred, p.dirty = true, true
	p.notePageChange()
	if traits := e.hooks.Pages.Traits(); event.Probability > 0 {
		cost := traits.PerSample + time.Duration(float64(traits.PerAllocation)/event.Probability)
		e.totals.cost += cost
		p.cpu.pageCost += cost
	}
	isSample := event.Change != loader.PagesGone && event.Change != loader.PagesMoved
	switch {
	case !isSample && p.table == nil && p.early == nil:
	case p.space != nil:
		e.applyEarly(p)
		e.applyPages(p, event)
	case e.earlyBytes > maxEarlyBytes:
		e.report.Drop(dropEarlyPage, 1)
	default:
		kept := *event
		kept.Stack, kept.Far.Data, kept.Captured = bytes.Clone(event.Stack), bytes.Clone(event.Far.Data), bytes.Clone(event.Captured)
		p.early, e.earlyBytes = append(p.early, kept), e.earlyBytes+earlyEventBytes+len(kept.Stack)+len(kept.Far.Data)+len(kept.Captured)
		if len(p.early) == urgentEvents || e.earlyBytes > maxEarlyBytes/2 {
			e.loop.later(func() { e.send(p, tracker.Changed{By: time.Now()}) })
		}
	}
}

func (e *Engine) takeEarly(p *process) (early []loader.Pages) {
	early, p.early = p.early, nil
	for i := range early {
		e.earlyBytes -= earlyEventBytes + len(early[i].Stack) + len(early[i].Far.Data) + len(early[i].Captured)
	}
	return early
}

func (e *Engine) applyEarly(p *process) {
	early := e.takeEarly(p)
	for i := range early {
		e.applyPages(p, &early[i])
	}
}

func (e *Engine) getPageTable(p *process) *pages.Table {
	if p.table == nil {
		p.table = pages.NewTable(e.sampler.PageSelection(), &e.pageRoom, e.modelOf(p))
		p.table.SetChildren(p.forkCount, func(sinceFork uint32) []pages.Heir { return e.listHeirs(p, sinceFork) })
	}
	return p.table
}

func (e *Engine) applyPages(p *process, event *loader.Pages) {
	table, describe := e.getPageTable(p), func() aggregate.Page { return e.describePage(p, event) }
	before, added := table.Len(), uint64(1)
	if event.Change != loader.PagesCopied || !table.ApplyCopy(event, p.isOldestInFamily(), describe) {
		added = uint64(table.Apply(event, describe))
	}
	if e.totals.pageSamples += added; event.Thinned {
		e.totals.pagesThinned += added
	}
	if p.changes += max(int(added), before-p.table.Len()); p.changes >= urgentChanges || !e.host() {
		e.activate(p)
	}
}
