package model

import (
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
)

// Moments returns the times that the profile can give a measure for, the oldest first.
func (p *Profile) Moments(measure *Measure) (times []time.Time) {
	if !slices.Contains(p.Measures, measure) || len(p.History) == 0 && !p.hasPasts() || p.Filtered && p.hasOnlyTopStacks() {
		return nil
	}
	// No block is live at the start, but pages are resident that nobody has counted yet.
	if !measure.OfPages {
		times = append(times, p.Start)
	}
	for _, moment := range p.History {
		if times != nil || moment.Usage.Anon+moment.Usage.Shared > 0 {
			times = append(times, moment.Time)
		}
	}
	if !p.Running() && len(times) > 0 && p.Time.After(times[len(times)-1]) {
		times = append(times, p.Time)
	}
	return times
}

func (p *Profile) hasPasts() bool {
	for i := range p.Rows {
		if p.Rows[i].History != nil {
			return true
		}
	}
	return false
}

func (r *Row) history() aggregate.SiteHistory {
	if r.History == nil {
		return aggregate.SiteHistory{}
	}
	return *r.History
}

// hasOnlyTopStacks holds for the files of release 7280d91, whose moments list 64 stacks and no process.
func (p *Profile) hasOnlyTopStacks() bool {
	return !p.hasPasts() && slices.ContainsFunc(p.History, func(m aggregate.Moment) bool { return len(m.Stacks) > 0 })
}

// isEnd reports whether a time is that of a file, at which the rows themselves hold.
func (p *Profile) isEnd(t time.Time) bool { return !p.Running() && t.Equal(p.Time) }

func (p *Profile) momentAt(t time.Time) aggregate.Moment {
	if i, found := slices.BinarySearchFunc(p.History, t, func(m aggregate.Moment, t time.Time) int { return m.Time.Compare(t) }); found {
		return p.History[i]
	}
	return aggregate.Moment{Time: t}
}

// Between returns the profile as it was at two of its Moments, for a diff. Both have only that measure.
func (p *Profile) Between(from, to time.Time, measure *Measure) (before, after *Profile) {
	before, after = p.at(from, measure), p.at(to, measure)
	if p.hasOnlyTopStacks() {
		p.fillFromTopStacks(before, after)
	}
	return before, after
}

func (p *Profile) at(t time.Time, measure *Measure) *Profile {
	then := *p
	then.Time, then.Measures, then.History, then.Health, then.Rows, then.RunningPIDs = t, []*Measure{measure}, nil, nil, nil, []int{}
	for _, process := range p.Processes {
		if !process.Exited || process.ExitTime.After(t) && process.Count == 0 {
			then.RunningPIDs = append(then.RunningPIDs, process.PID)
		}
	}
	since := t.Sub(p.Start)
	for i := range p.Rows {
		row := &p.Rows[i]
		// A process that is watched in windows has forgotten its blocks, and not freed them.
		if measure.OfPages != (row.Memory() != "") || row.Process.Partial && !measure.OfPages {
			continue
		}
		point := row.history().Past.At(since)
		held := point.Held.Plus(row.history().Left.At(since).Held)
		if p.isEnd(t) {
			held, point.AllocatedVariance = *measure.Of(row), row.Allocated.Variance
		}
		if held != (aggregate.Estimate{}) {
			past := Row{Stack: row.Stack, Process: row.Process, Site: aggregate.Site{Stack: row.Site.Stack, Thread: row.Thread}}
			*measure.Of(&past), past.Allocated.Variance = held, point.AllocatedVariance
			then.Rows = append(then.Rows, past)
		}
	}
	return &then
}

// fillFromTopStacks gives two moments the stacks that are known at both, and one row for all the rest.
func (p *Profile) fillFromTopStacks(sides ...*Profile) {
	var moments []aggregate.Moment
	listed := []map[*aggregate.Stack]aggregate.Estimate{}
	for _, side := range sides {
		moment, held := p.momentAt(side.Time), map[*aggregate.Stack]aggregate.Estimate{}
		for _, s := range moment.Stacks {
			held[s.Stack] = s.Live
		}
		for _, row := range side.Rows {
			held[row.Site.Stack], moment.Live = held[row.Site.Stack].Plus(row.Live), moment.Live.Plus(row.Live)
		}
		moments, listed = append(moments, moment), append(listed, held)
		// Without the run, the diff does not count on what these moments lack.
		side.Rows, side.Run, side.Processes = nil, "", []*Process{{}}
	}
	add := func(side *Profile, stack Stack, of *aggregate.Stack, live aggregate.Estimate) {
		side.Rows = append(side.Rows, Row{Stack: stack, Site: aggregate.Site{Stack: of, Live: live}, Process: side.Processes[0]})
	}
	seen := map[*aggregate.Stack]bool{}
	for _, row := range p.Rows {
		known := !seen[row.Site.Stack]
		for i := range sides {
			known = known && (listed[i][row.Site.Stack].Bytes > 0 || moments[i].Unlisted == 0)
		}
		if seen[row.Site.Stack] = true; !known {
			continue
		}
		for i, side := range sides {
			live, rest := listed[i][row.Site.Stack], &moments[i].Live
			add(side, row.Stack, row.Site.Stack, live)
			*rest = aggregate.Estimate{Bytes: rest.Bytes - live.Bytes, Objects: rest.Objects - live.Objects, Variance: max(rest.Variance-live.Variance, 0)}
		}
	}
	if slices.ContainsFunc(moments, func(m aggregate.Moment) bool { return m.Unlisted > 0 }) {
		for i, side := range sides {
			add(side, Stack{Frames: []*Frame{{Function: "[stacks without a history]"}}}, &aggregate.Stack{}, moments[i].Live)
		}
	}
}
