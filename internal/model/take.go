package model

import (
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
)

// Source is a running profiler that can name its frames.
type Source interface {
	Snapshot(aggregate.SnapshotOptions) *aggregate.Snapshot
	Health() aggregate.Health
	Resolver
}

// Take returns the profile of a run as it is now. It visits every live sampled block.
func Take(source Source) *Profile {
	return TakeWith(source, aggregate.SnapshotOptions{Lifetimes: true, History: true, Resident: true})
}

// TakeWith is Take with other options.
func TakeWith(source Source, options aggregate.SnapshotOptions) *Profile {
	health := source.Health()
	p := FromSnapshot(source.Snapshot(options), source)
	p.Health = &health

	running := map[int]*Process{}
	for _, process := range p.Processes {
		if !process.Exited {
			running[process.PID] = process
		}
	}
	for _, target := range health.Targets {
		process := running[target.PID]
		if process == nil {
			process = newProcess(target.ProcessInfo)
			p.Processes = append(p.Processes, process)
		}
		process.Skipped, process.Watched = human.Text(target.Skipped), target.Skipped == ""
		process.Cost, process.CPURatio, process.PagesOnly = target.Cost, target.CPURatio, human.Text(target.PagesOnly)
		// A process is in the snapshot only from its first sample.
		if process.Sampled.Elapsed == 0 {
			process.Coverage = target.Coverage
		}
	}
	p.Measures = p.Offer(HeapMeasures)
	return p
}

// FromSnapshot names the sites of a snapshot.
func FromSnapshot(snapshot *aggregate.Snapshot, resolver Resolver) *Profile {
	names := NewNamer(resolver)
	p := &Profile{
		Kind: KindProfile, Measures: HeapMeasures, Names: names,
		Start: snapshot.Start, Time: snapshot.Time, PeakTime: snapshot.PeakTime, Interval: snapshot.Interval,
		Run: snapshot.Run, Delta: snapshot.Delta, History: snapshot.History, LiveAtExit: snapshot.LiveAtExit,
	}
	for _, from := range snapshot.Processes {
		process := newProcess(from.ProcessInfo)
		process.Exited, process.Count, process.Account = from.Exited, from.Folded, from.Account
		process.ExitTime, process.PeakTime, process.MeanCost, process.Blocks = from.ExitTime, from.PeakTime, from.MeanCost, from.Blocks
		process.StartTime, process.Sampled, process.Coverage = from.StartTime, from.Coverage, from.Coverage.Share()
		process.MeanCPURatio, process.LiveSince, process.ExitStatus = from.MeanCPURatio, from.LiveSince, from.ExitStatus
		process.ExitStatus.Signal = human.Text(from.ExitStatus.Signal)
		process.UnseenVariance = from.UnseenVariance
		process.measureGrowth(from.Sites)
		p.Processes, p.Rows = append(p.Processes, process), slices.Grow(p.Rows, len(from.Sites))
		for _, site := range JudgeLines(from.Sites, names) {
			site.Thread = human.Text(site.Thread)
			p.Rows = append(p.Rows, Row{Stack: names.Stack(site.Stack), Site: site, Process: process})
		}
	}
	return p
}

// Offer leaves out of some measures those that would read zero for want of a hook, or of pages.
func (p *Profile) Offer(measures []*Measure) []*Measure {
	var pages, blocks bool
	for _, process := range p.Processes {
		pages, blocks = pages || process.Account != nil, blocks || process.Hook != aggregate.NoHook
	}
	for i := range p.Rows {
		pages, blocks = pages || p.Rows[i].Memory() != "", blocks || p.Rows[i].Memory() == ""
	}
	offered := slices.DeleteFunc(slices.Clone(measures), func(m *Measure) bool { return m.OfPages && !pages || !m.OfPages && pages && !blocks })
	if len(offered) == 0 {
		return measures
	}
	return offered
}

func newProcess(info aggregate.ProcessInfo) *Process {
	info.Comm, info.Allocator, info.Hook = human.Text(info.Comm), human.Text(info.Allocator), human.Text(info.Hook)
	return &Process{Target: aggregate.Target{ProcessInfo: info}}
}
