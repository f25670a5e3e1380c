package model

import (
	"cmp"
	"slices"
	"sort"
	"time"

	"github.com/allocprof/allocprof/aggregate"
)

// Timeline is the live or the resident bytes over time.
type Timeline struct {
	Times []time.Time
	// Total is that of the processes that ran. Where the profile counts what they held at their exits as
	// live, that stays in Total, or else moves to Left if the sum would be more than was ever held at once.
	Total []float64
	Left  []float64
	// Series has the parts of Total that were largest at any moment, the largest first.
	Series []Series
}

// Series is the bytes of the stacks that one function heads, at each of a Timeline's times.
type Series struct {
	// Row is one of them.
	Row   *Row
	Bytes []float64
}

// Timeline follows a measure, Live or Resident, through the profile's Moments, with up to so many series.
func (p *Profile) Timeline(measure *Measure, series int) Timeline {
	b := newTimelineBuilder(p.Moments(measure))
	last := len(b.Times) - 1
	if last < 0 {
		return b.Timeline
	}
	end := len(b.Times)
	if p.isEnd(b.Times[last]) {
		end = last
	}
	index := func(at time.Duration) int {
		return sort.Search(end, func(i int) bool { return b.Times[i].Sub(p.Start) >= at })
	}
	leave := b.step
	if len(p.Processes) > 1 && (p.RanInTurn() != nil || !slices.Contains(p.Measures, Peak)) {
		leave = func(_ *Row, at int, bytes float64) { b.Left[at] += bytes }
	}
	rowOf := map[*aggregate.Stack]*Row{}
	for i := range p.Rows {
		row := &p.Rows[i]
		if measure.OfPages != (row.Memory() != "") {
			continue
		}
		rowOf[row.Site.Stack] = row
		var held, left float64
		for _, point := range row.history().Past {
			if at := index(point.At); at < end {
				b.step(row, at, point.Held.Bytes-held)
				held = point.Held.Bytes
			}
		}
		for _, point := range row.history().Left {
			if at := index(point.At); at < end {
				leave(row, at, point.Held.Bytes-left)
				left = point.Held.Bytes
			}
		}
		if end == last && row.Process.Exited {
			b.step(row, last, -held)
			leave(row, last, measure.Bytes(row)-left)
		} else if end == last {
			b.step(row, last, measure.Bytes(row)-held)
		}
	}
	if p.hasOnlyTopStacks() {
		for at, t := range b.Times[:end] {
			for _, s := range p.momentAt(t).Stacks {
				if row := rowOf[s.Stack]; row != nil {
					b.hold(row, at, s.Live.Bytes)
				}
			}
		}
	}
	timeline := b.finish(series)
	// The whole has more than its rows: the pages of processes that are gone, and stacks without a history.
	for at, t := range b.Times[:end] {
		if moment := p.momentAt(t); !p.Filtered && measure.OfPages {
			timeline.Total[at] = max(timeline.Total[at], float64(moment.Usage.Anon+moment.Usage.Shared))
		} else if !p.Filtered {
			timeline.Total[at] = max(timeline.Total[at], moment.Live.Bytes)
		}
	}
	return timeline
}

// TimelineOf has a moment for each of the profiles, in their order.
func TimelineOf(profiles []*Profile, measure *Measure, series int) Timeline {
	var times []time.Time
	for _, p := range profiles {
		times = append(times, p.Time)
	}
	b := newTimelineBuilder(times)
	for at, p := range profiles {
		for i := range p.Rows {
			b.hold(&p.Rows[i], at, measure.Bytes(&p.Rows[i]))
		}
	}
	return b.finish(series)
}

// timelineBuilder sums steps. Its work grows with their number, and not with stacks times moments.
type timelineBuilder struct {
	Timeline
	byName       map[string]*steps
	all          []*steps
	last         *Row
	lastFunction string
}

type steps struct {
	row     *Row
	steps   []step
	highest float64
}

type step struct {
	at    int
	bytes float64
}

func newTimelineBuilder(times []time.Time) *timelineBuilder {
	return &timelineBuilder{Timeline: Timeline{times, make([]float64, len(times)), make([]float64, len(times)), nil}, byName: map[string]*steps{}}
}

// step adds bytes to a row's series from a moment on.
func (b *timelineBuilder) step(row *Row, at int, bytes float64) {
	if at >= len(b.Times) || bytes == 0 {
		return
	}
	if row != b.last {
		// Without its line, a function is the same in every build.
		b.last, b.lastFunction = row, row.Head().Function
	}
	key := b.lastFunction
	if b.byName[key] == nil {
		b.byName[key] = &steps{row: row}
		b.all = append(b.all, b.byName[key])
	}
	b.byName[key].steps, b.Total[at] = append(b.byName[key].steps, step{at, bytes}), b.Total[at]+bytes
}

// hold adds bytes at one moment alone.
func (b *timelineBuilder) hold(row *Row, at int, bytes float64) {
	b.step(row, at, bytes)
	b.step(row, at+1, -bytes)
}

func (b *timelineBuilder) finish(series int) Timeline {
	accumulate(b.Total)
	accumulate(b.Left)
	for _, s := range b.all {
		slices.SortFunc(s.steps, func(a, b step) int { return cmp.Compare(a.at, b.at) })
		sum := 0.0
		for i, step := range s.steps {
			if sum += step.bytes; i+1 == len(s.steps) || s.steps[i+1].at != step.at {
				s.highest = max(s.highest, sum)
			}
		}
	}
	slices.SortStableFunc(b.all, func(a, b *steps) int { return cmp.Compare(b.highest, a.highest) })
	for _, s := range b.all[:min(series, len(b.all))] {
		bytes := make([]float64, len(b.Times))
		for _, step := range s.steps {
			bytes[step.at] += step.bytes
		}
		accumulate(bytes)
		b.Series = append(b.Series, Series{s.row, bytes})
	}
	return b.Timeline
}

func accumulate(steps []float64) {
	for i := 1; i < len(steps); i++ {
		steps[i] += steps[i-1]
	}
}
