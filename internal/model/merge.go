package model

import (
	"cmp"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

func addSite(sum, site *aggregate.Site) {
	sum.Copied, sum.Unhooked = sum.Copied+site.Copied, sum.Unhooked+site.Unhooked
	for _, m := range HeapMeasures {
		*m.Site(sum) = m.Site(sum).Plus(*m.Site(site))
		if m.Rate != nil {
			*m.Rate(sum) += *m.Rate(site)
		}
	}
}

// Merge sums the sites and the coverage of processes that have the same labels and, if byPID is set,
// the same PID, and joins their blocks. Threads stay apart only if byPID is set. Lifetimes and suspects are not summed.
func Merge(processes []aggregate.ProcessSnapshot, byPID bool) []aggregate.ProcessSnapshot {
	type processKey struct {
		pid    int
		labels string
	}
	type siteKey struct {
		process int
		stack   *aggregate.Stack
		thread  string
	}
	var merged []aggregate.ProcessSnapshot
	groups, sites := map[processKey]int{}, map[siteKey]int{}
	for _, p := range processes {
		if !byPID {
			p.PID = 0
		}
		key := processKey{p.PID, labelset.Of(p.ProcessInfo, nil).Key()}
		i, ok := groups[key]
		if !ok {
			i, groups[key] = len(merged), len(merged)
			merged = append(merged, aggregate.ProcessSnapshot{ProcessInfo: p.ProcessInfo})
		}
		into := &merged[i]
		into.UnseenVariance += p.UnseenVariance
		into.Coverage = into.Coverage.Plus(p.Coverage)
		if byPID {
			into.Account, into.LiveSince = cmp.Or(into.Account, p.Account), cmp.Or(into.LiveSince, p.LiveSince)
		}
		into.Blocks = append(into.Blocks, p.Blocks...)
		for j := range p.Sites {
			site := p.Sites[j]
			if !byPID {
				site.Thread = ""
			}
			key := siteKey{i, site.Stack, site.Thread}
			if at, ok := sites[key]; ok {
				addSite(&into.Sites[at], &site)
			} else {
				sites[key], into.Sites = len(into.Sites), append(into.Sites, site)
			}
		}
	}
	return merged
}

// Delta takes two snapshots of one Cursor, and leaves in the second what was allocated between them
// and the change in each gauge. It overwrites the first.
func Delta(before, after *aggregate.Snapshot) {
	for p, process := range before.Processes {
		before.Processes[p].Coverage = aggregate.Coverage{}
		for i := range process.Sites {
			for _, m := range HeapMeasures {
				if e := m.Site(&process.Sites[i]); m.Cumulative {
					*e = aggregate.Estimate{}
				} else {
					*e = aggregate.Estimate{Bytes: -e.Bytes, Objects: -e.Objects}
				}
			}
		}
	}
	after.Processes = Merge(append(after.Processes, before.Processes...), true)
}

// Prune drops the sites that have nothing in any of these measures.
func Prune(snapshot *aggregate.Snapshot, measures []*Measure) {
	for i, process := range snapshot.Processes {
		snapshot.Processes[i].Sites = slices.DeleteFunc(process.Sites, func(site aggregate.Site) bool {
			return !slices.ContainsFunc(measures, func(m *Measure) bool { return m.Site(&site).Bytes != 0 || m.Site(&site).Objects != 0 })
		})
	}
}

// Split returns a snapshot's blocks and its pages, each without the other. Pages are sampled all
// the time, so none is Partial.
func Split(snapshot *aggregate.Snapshot) (blocks, pages *aggregate.Snapshot) {
	blocks, pages = new(*snapshot), new(*snapshot)
	blocks.Processes, pages.Processes = nil, make([]aggregate.ProcessSnapshot, 0, len(snapshot.Processes))
	for _, process := range snapshot.Processes {
		ofBlocks, ofPages := process, process
		ofBlocks.Sites, ofBlocks.Account = nil, nil
		ofPages.Sites, ofPages.Blocks, ofPages.Partial, ofPages.Coverage = nil, nil, false, aggregate.Coverage{}
		switch isPages := func(s aggregate.Site) bool { return s.Stack.Memory != "" }; {
		case !slices.ContainsFunc(process.Sites, isPages):
			ofBlocks.Sites = process.Sites
		case !slices.ContainsFunc(process.Sites, func(s aggregate.Site) bool { return !isPages(s) }):
			ofPages.Sites = process.Sites
		default:
			ofBlocks.Sites = slices.DeleteFunc(slices.Clone(process.Sites), isPages)
			ofPages.Sites = slices.DeleteFunc(slices.Clone(process.Sites), func(s aggregate.Site) bool { return !isPages(s) })
		}
		if process.Hook != aggregate.NoHook || len(ofBlocks.Sites) > 0 {
			blocks.Processes = append(blocks.Processes, ofBlocks)
		}
		if process.Account != nil || len(ofPages.Sites) > 0 {
			pages.Processes = append(pages.Processes, ofPages)
		}
	}
	return blocks, pages
}
