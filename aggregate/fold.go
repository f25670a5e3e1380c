package aggregate

import (
	"cmp"
	"fmt"
	"iter"
	"slices"
	"time"
)

// all yields the running processes, the exited ones and the records.
func (h *Heap) all() iter.Seq[*Process] {
	return func(yield func(*Process) bool) {
		for p := range h.running {
			if !yield(p) {
				return
			}
		}
		for _, p := range h.exited {
			if !yield(p) {
				return
			}
		}
		for _, p := range h.records {
			if !yield(p) {
				return
			}
		}
	}
}

// recordFor returns the record that sums up ended processes with these labels.
func (h *Heap) recordFor(info ProcessInfo) *Process {
	info.PID = 0
	// fmt sorts the keys of a map.
	key := fmt.Sprintf("%q %q %t", info.Comm, info.Labels, info.Partial)
	if h.records[key] == nil && len(h.records) >= h.options.MaxExited {
		return h.lastRecord()
	}
	return h.record(key, info)
}

// lastRecord sums up the ended processes whose labels have no record.
func (h *Heap) lastRecord() *Process { return h.record("", ProcessInfo{Comm: Other.File.Path}) }

func (h *Heap) record(key string, info ProcessInfo) *Process {
	if h.records[key] == nil {
		h.records[key] = &Process{info: info, ended: true}
		h.enrol(h.records[key])
	}
	return h.records[key]
}

func (h *Heap) foldOldest() {
	p := h.exited[0]
	h.exited = slices.Delete(h.exited, 0, 1)
	if p.hadOnlyPages() {
		for _, s := range p.sites {
			h.remove(s)
		}
		p.gone = true
		return
	}
	h.drops.processes++
	h.fold(p, h.recordFor(p.info))
}

func (h *Heap) fold(p, record *Process) {
	p.gone = true
	record.folded += max(p.folded, 1)
	record.cost, record.lasted = record.cost+p.cost, record.lasted+p.lasted
	record.endTime = max(record.endTime, p.endTime)
	record.coverage = record.coverage.Plus(p.coverage)
	for cursor := range h.cursors {
		cursor.coverage[record] = cursor.coverage[record].Plus(cursor.coverage[p])
		delete(cursor.coverage, p)
	}
	for _, s := range p.sites {
		if record == h.records[""] || s.isPages() {
			// Under other labels and its own stack, a scraper would count these bytes again.
			h.expire(s, record)
		} else {
			h.merge(s, record.forceThreadSite(siteKey{s.stack, record.threadFor(s.thread)}))
		}
	}
	p.sites = nil
}

func (h *Heap) expire(s *site, owner *Process) {
	if s.isPages() { // it has no total to keep
		s.movePast(nil)
		h.remove(s)
		return
	}
	if s.stack != h.stacks.expired {
		h.drops.sites++
	}
	h.merge(s, owner.forceSite(h.stacks.expired))
}

// merge moves the totals of s, which has no live blocks, to another site, and deletes s.
func (h *Heap) merge(s, into *site) {
	s.savePeaks()
	into.savePeaks()
	s.movePast(into)
	into.heapPeak.live = into.heapPeak.live.Plus(s.heapPeak.live)
	into.ownPeak.live = into.ownPeak.live.Plus(s.ownPeak.live)
	into.allocated = into.allocated.Plus(s.allocated)
	into.lastAllocated += s.lastAllocated
	if s.active {
		into.allocRate += s.allocRate
		into.touch(into.changed)
	}
	into.shortLived = into.shortLived.Plus(s.shortLived)
	into.freed.Add(s.freed)
	into.changed = max(into.changed, s.changed, s.process.endTime)
	if s.ending != nil {
		into.ending = cmp.Or(into.ending, &ending{})
		into.ending.live = into.ending.live.Plus(s.ending.live)
		into.ending.ages.Add(s.ending.ages)
	}
	for cursor := range h.cursors {
		if pending, ok := cursor.pending[s]; ok {
			cursor.pending[into] = cursor.pending[into].Plus(pending)
			delete(cursor.pending, s)
		}
	}
	h.remove(s)
}

func (h *Heap) remove(s *site) {
	delete(s.process.sites, s.key())
	h.sites--
	h.stacks.release(s.stack)
}

// expireOld gives up the detail of processes that ended before a time.
func (h *Heap) expireOld(before time.Duration) {
	for len(h.exited) > 0 && h.exited[0].endTime < before {
		h.foldOldest()
	}
	for key, record := range h.records {
		if key == "" {
			continue
		}
		if record.endTime < before {
			delete(h.records, key)
			h.fold(record, h.lastRecord())
			continue
		}
		for _, s := range record.sites {
			if s.changed < before && s.stack != h.stacks.expired {
				h.expire(s, record)
			}
		}
	}
}
