package aggregate

import (
	"cmp"
	"slices"
	"time"
)

// SnapshotOptions says what a Snapshot holds.
type SnapshotOptions struct {
	// Blocks lists every live sampled block.
	Blocks bool
	// Lifetimes fills each site's Lifetimes and Suspect, at the cost of a visit to every live block.
	Lifetimes bool
	// Resident adds the sites of pages, and each process's Account.
	Resident bool
	// History fills Snapshot.History and each site's History.
	History bool
	// LiveAtExit counts what an exited process held at its exit as live, as a final profile does.
	LiveAtExit bool
	// Keep chooses processes; nil keeps all. It must not call the Heap.
	Keep func(ProcessInfo) bool
	// Since makes Allocated cover only the time since the cursor's last snapshot, and leaves out
	// the sites that have neither allocated in that time nor any live bytes.
	Since *Cursor
}

// Cursor lets one reader of a Heap see each allocated byte exactly once, however processes end,
// change their names or are folded. The zero Cursor stands at the start of the run.
type Cursor struct {
	heap     *Heap
	at       time.Duration
	pending  map[*site]Estimate
	coverage map[*Process]Coverage
}

// Close stops the Heap from counting for the cursor, which must not be used again.
func (c *Cursor) Close() {
	if c.heap != nil {
		c.heap.mu.Lock()
		defer c.heap.mu.Unlock()
		delete(c.heap.cursors, c)
	}
}

// Snapshot copies the model. Processes come in the order of their start, sites in that of their IDs.
func (h *Heap) Snapshot(options SnapshotOptions) *Snapshot {
	return h.capture(options, func() []*Process {
		return slices.Collect(h.all())
	})
}

// Snapshot copies this process alone. After Exit it has what was live at the exit, until the
// process is folded. Keep and Since are ignored.
func (p *Process) Snapshot(options SnapshotOptions) *Snapshot {
	options.LiveAtExit, options.Keep, options.Since = true, nil, nil
	return p.home().capture(options, func() []*Process { return []*Process{p} })
}

func (h *Heap) capture(options SnapshotOptions, list func() []*Process) *Snapshot {
	snapshot := h.copy(options, list)
	// Sorting and judging need no lock, so they do not hold up samples.
	for _, p := range snapshot.Processes {
		slices.SortFunc(p.Sites, func(a, b Site) int {
			return cmp.Or(cmp.Compare(a.Stack.ID, b.Stack.ID), cmp.Compare(a.Thread, b.Thread))
		})
		judgeStacks(p.Sites)
		slices.SortFunc(p.Blocks, func(a, b Block) int { return cmp.Compare(a.ID, b.ID) })
	}
	return snapshot
}

func (h *Heap) copy(options SnapshotOptions, list func() []*Process) *Snapshot {
	h.lock()
	defer h.mu.Unlock()
	now, processes := h.now(), list()
	if options.Keep != nil {
		processes = slices.DeleteFunc(processes, func(p *Process) bool { return !options.Keep(p.info) })
	}
	slices.SortFunc(processes, func(a, b *Process) int { return cmp.Compare(a.serial, b.serial) })
	snapshot := &Snapshot{
		Run: h.options.Run, Start: h.start, Time: h.start.Add(now), Interval: h.options.Interval,
		PeakTime: h.start.Add(h.live.getPeakTime(now)), LiveAtExit: options.LiveAtExit,
	}
	// A program that has ended, and has nothing to show, would pass for a second process.
	if len(processes) > 1 {
		shown := options.Resident && options.LiveAtExit
		processes = slices.DeleteFunc(processes, func(p *Process) bool { return p.hadOnlyPages() && (!shown || p.account == nil) })
	}
	alone := len(processes) == 1 && processes[0].folded == 0
	if alone {
		snapshot.PeakTime = h.start.Add(processes[0].live.getPeakTime(now))
	}
	snapshot.Processes = slices.Grow(snapshot.Processes, len(processes))
	for _, p := range processes {
		if copied := p.copy(options, now, alone); options.Since == nil || !p.ended || len(copied.Sites) > 0 {
			snapshot.Processes = append(snapshot.Processes, copied)
		}
	}
	if options.History {
		for _, m := range h.history {
			snapshot.History = append(snapshot.History, m.Moment)
		}
	}
	if c := options.Since; c != nil {
		snapshot.Delta, snapshot.Start = true, h.start.Add(c.at)
		*c = Cursor{heap: h, at: now, pending: map[*site]Estimate{}, coverage: map[*Process]Coverage{}}
		h.cursors[c] = struct{}{}
	}
	return snapshot
}

func (p *Process) copy(options SnapshotOptions, now time.Duration, alone bool) ProcessSnapshot {
	copied := ProcessSnapshot{ProcessInfo: p.info, Exited: p.ended, Folded: p.folded, Coverage: p.coverage, MeanCost: p.meanCost(now)}
	copied.StartTime, copied.ExitStatus = p.heap.start.Add(p.started), p.exitStatus
	copied.MeanCPURatio = getCPURatio(p.meteredCost, p.meteredCPU)
	if p.liveSince > 0 && !p.info.Partial {
		copied.LiveSince = p.heap.start.Add(p.liveSince)
	}
	if copied.PeakTime = p.heap.start.Add(p.live.getPeakTime(now)); p.ended {
		copied.ExitTime = p.heap.start.Add(p.endTime)
	}
	if c := options.Since; c != nil && c.heap != nil {
		copied.Coverage = c.coverage[p]
	}
	accounted := options.Resident && p.account != nil && (!p.ended || options.LiveAtExit)
	var blocks *BlockResidency
	if accounted && p.ended {
		blocks = p.account.finalBlocks
	} else if accounted && (options.Lifetimes || options.Blocks) {
		blocks = p.measureBlockResidency()
	}
	var ages map[*site]*Histogram
	if options.Lifetimes {
		ages = p.ages(now)
	}
	if options.Since == nil {
		copied.Sites = make([]Site, 0, len(p.sites))
	}
	for _, s := range p.sites {
		if s.isPages() {
			if site := s.copyPages(options, ages[s]); options.Resident && (site.Resident.Bytes > 0 || site.History != nil && accounted) {
				copied.Sites = append(copied.Sites, site)
			}
			continue
		}
		site := s.copy(options, ages[s], alone)
		if options.Since == nil && !p.info.Partial && (!p.ended || options.LiveAtExit) {
			copied.UnseenVariance += s.addUnseenVariance(&site, accounted)
		}
		if options.Since == nil || site.Allocated != (Estimate{}) || site.Live != (Estimate{}) {
			copied.Sites = append(copied.Sites, site)
		}
	}
	if accounted {
		p.account.settle(&copied, &p.heap.stacks, alone)
		copied.Account.Blocks = blocks
		p.account.copyPasts(&copied, &p.heap.stacks, options)
	}
	if options.Blocks {
		copied.Blocks = make([]Block, 0, len(p.blocks))
		for key, b := range p.blocks {
			copied.Blocks = append(copied.Blocks, Block{
				ID: b.id, Address: key.Address, Size: b.size, Born: p.heap.start.Add(b.born),
				Stack: &b.site.stack.Stack, Thread: b.site.thread, Probability: b.probability,
			})
		}
	}
	return copied
}

func (s *site) copy(options SnapshotOptions, ages *Histogram, alone bool) Site {
	s.savePeaks()
	site := Site{Stack: &s.stack.Stack, Thread: s.thread, Allocated: s.allocated, Live: s.live.Estimate, Peak: s.heapPeak.live, ShortLived: s.shortLived}
	site.OwnPeak = s.ownPeak.live
	if s.process.heap.live.exceedsPeak() {
		site.Peak = site.Live
	}
	if s.process.live.exceedsPeak() {
		site.OwnPeak = site.Live
	}
	if alone {
		site.Peak = site.OwnPeak
	}
	site.History = newSiteHistory(s.past, s.left, options)
	if c := options.Since; c != nil && c.heap != nil {
		site.Allocated = c.pending[s]
	}
	if p := s.process; !p.ended {
		site.AllocRate, site.Growth = p.rates.perSampledSecond(s.allocRate), p.rates.perSampledSecond(s.growth)
	}
	if options.Lifetimes {
		site.Lifetimes, site.evidence = &Lifetimes{Freed: s.freed}, s.evidence()
	}
	if ages != nil {
		site.Lifetimes.Ages = *ages
	}
	if s.ending != nil && options.LiveAtExit {
		site.Live = s.ending.live
		if options.Lifetimes {
			site.Lifetimes.Ages, site.evidence = s.ending.ages, s.ending.evidence
		}
	}
	return site
}

// copyPages moves to a page's fields what the site keeps as it would for blocks.
func (s *site) copyPages(options SnapshotOptions, ages *Histogram) Site {
	if !options.Resident {
		return Site{}
	}
	options.Since = nil
	site := s.copy(options, ages, true)
	pages := Site{Stack: site.Stack, Thread: s.thread, Resident: site.Live, Lifetimes: site.Lifetimes, History: site.History, evidence: site.evidence}
	pages.Copied, pages.Unhooked, pages.disowned = max(s.copied, 0), max(s.unhooked, 0), s.disowned
	pages.Resident.Objects = 0 // which are blocks
	if !s.process.ended {
		pages.ResidentGrowth = s.growth // pages are sampled all the time
	}
	return pages
}
