// Package model is the one shape of a profile: named rows, which a run or a file gives and every view shows.
// Its table of measures also drives the pprof files, the metrics, the pushes and the diff.
//
// Every name in a Profile has been through human.Text, so it is safe in a terminal.
package model

import (
	"cmp"
	"encoding/json"
	"fmt"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/holder"
)

// Kind says what the samples of a profile are.
type Kind string

// The first three are documented in package exporter, which exports them.
const (
	KindProfile  Kind = "profile"
	KindSnapshot Kind = "snapshot"
	KindDiff     Kind = "diff"
	// KindRetainers has paths of holders, from a group of blocks to its root, in place of calls.
	KindRetainers Kind = "retainers"
)

// Profile is a heap at one moment.
type Profile struct {
	Kind Kind
	// File is the name of the file that the profile was read from; empty for a run.
	File string
	// Thread is set in a part that OnlyThread has chosen.
	Thread string
	// Measures are those that the rows have, the default first.
	Measures              []*Measure
	Start, Time, PeakTime time.Time
	Interval              uint64
	Processes             []*Process
	Rows                  []Row
	// Run is the same for the profiles of one run, and empty in another tool's file. Delta is as in a Snapshot.
	Run   string
	Delta bool
	// History has the moments of the whole run, also once the profile is Filtered down to a part.
	History  []aggregate.Moment
	Filtered bool
	// LiveAtExit is set if what a process held when it exited counts as live.
	LiveAtExit bool
	// RunningPIDs, if known, also has the processes that ran and had no sample.
	RunningPIDs []int
	// Health is nil for a file that does not record it.
	Health   *aggregate.Health
	Comments []string
	// Holders has the roots of a retainers file. With Estimated, all its figures come from samples.
	Holders   []*holder.Group
	Estimated bool
	// Names has named the rows.
	Names *Namer
	// Compared is set for a diff, unless its file is an older one.
	Compared *Compared
}

// Process is a process that is or was profiled, or one that was skipped.
type Process struct {
	aggregate.Target
	// Watched is set while the Target's Cost and Coverage are known.
	Watched bool
	// Sampled, if known, is where Coverage comes from, also after the exit and in a file.
	Sampled aggregate.Coverage
	Exited  bool
	// These are as in aggregate.ProcessSnapshot.
	StartTime, ExitTime, PeakTime, LiveSince time.Time
	MeanCost, MeanCPURatio, UnseenVariance   float64
	ExitStatus                               aggregate.ExitStatus
	Blocks                                   []aggregate.Block
	// Account is nil unless its pages are sampled.
	Account *aggregate.Account
	// Count is the number of processes that this one stands for, with PID 0; zero for a single one.
	Count int

	// copied is the part of growth that is copy-on-write.
	growth, copied, resident float64
}

// String names the process, as in "nginx (4312)".
func (p *Process) String() string {
	switch {
	case p.Count > 0 && p.Comm == "":
		return fmt.Sprintf("%d processes", p.Count)
	case p.Count > 0:
		return fmt.Sprintf("%s ×%d", p.Comm, p.Count)
	case p.PID == 0:
		return p.Comm
	}
	return fmt.Sprintf("%s (%d)", p.Comm, p.PID)
}

// HasCoverage reports whether Coverage is known.
func (p *Process) HasCoverage() bool { return p.Watched || p.Sampled.Elapsed > 0 }

// Row is a site with its names: what one thread of a process allocated at one stack. Views list Groups of them.
type Row struct {
	Stack
	aggregate.Site
	Process *Process
	// These are for a diff.
	Changed, Added, Freed, Kept aggregate.Estimate
	// Origin, for retainers, has the functions that allocated the blocks, leaf first, if known.
	// OriginOwner is the index of the user's among them.
	Origin      []string
	OriginOwner int
}

// Add adds another row's figures.
func (r *Row) Add(other *Row) {
	addSite(&r.Site, &other.Site)
	r.Changed = r.Changed.Plus(other.Changed)
	for _, m := range DiffMeasures {
		*m.Of(r) = m.Of(r).Plus(*m.Of(other))
	}
}

// Subject is the Kind as JSON gives it, where profiles and snapshots are both "heap".
func (p *Profile) Subject() string {
	if p.Kind == KindDiff || p.Kind == KindRetainers {
		return string(p.Kind)
	}
	return "heap"
}

// Measure returns the measure of a name, or the default one for no name.
func (p *Profile) Measure(name string) (*Measure, error) {
	var names []string
	for _, measure := range p.Measures {
		if name == "" || name == measure.Name {
			return measure, nil
		}
		names = append(names, measure.Name)
	}
	return nil, fmt.Errorf("this profile has no measure %q: choose one of %v", name, names)
}

// HasOnlyPages reports whether no allocator was hooked.
func (p *Profile) HasOnlyPages() bool { return len(p.Measures) > 0 && p.Measures[0].OfPages }

// Running reports whether this is a run under way, not a file.
func (p *Profile) Running() bool { return p.File == "" }

// Title says what was profiled.
func (p *Profile) Title() string {
	if p.Thread != "" {
		whole := *p
		whole.Thread = ""
		return fmt.Sprintf("thread %s of %s", human.Text(p.Thread), whole.Title())
	}
	if p.Compared != nil {
		return p.Compared.A + " → " + p.Compared.B
	}
	profiled, last := 0, &Process{}
	for _, process := range p.Processes {
		if process.Skipped == "" {
			profiled, last = profiled+max(process.Count, 1), process
		}
	}
	switch profiled {
	case 0:
		return cmp.Or(p.File, "no process")
	case 1:
		return cmp.Or(last.String(), p.File)
	}
	return fmt.Sprintf("%d processes", profiled)
}

// Only returns the part of the profile that belongs to a process.
func (p *Profile) Only(pid int) (*Profile, error) {
	part := p.Part(func(process *Process) bool { return process.PID == pid })
	if len(part.Processes) == 0 {
		return nil, fmt.Errorf("process %d is not in this profile", pid)
	}
	part.useOwnPeak()
	return part, nil
}

// Part returns the profile of some of the processes.
func (p *Profile) Part(keep func(*Process) bool) *Profile {
	part := *p
	part.Processes, part.Rows = slices.DeleteFunc(slices.Clone(p.Processes), func(process *Process) bool { return !keep(process) }), nil
	part.Filtered = p.Filtered || len(part.Processes) < len(p.Processes)
	for i := range p.Rows {
		if keep(p.Rows[i].Process) {
			part.Rows = append(part.Rows, p.Rows[i])
		}
	}
	return &part
}

// Each returns the profile of each process.
func (p *Profile) Each() map[*Process]*Profile {
	parts := map[*Process]*Profile{}
	for _, process := range p.Processes {
		part := *p
		part.Processes, part.Rows = []*Process{process}, nil
		part.Filtered = p.Filtered || len(p.Processes) > 1
		parts[process] = &part
	}
	for _, row := range p.Rows {
		parts[row.Process].Rows = append(parts[row.Process].Rows, row)
	}
	return parts
}

// Total sums all rows.
func (p *Profile) Total() *Row {
	var total Row
	for i := range p.Rows {
		total.Add(&p.Rows[i])
	}
	if p.HasAccount() {
		total.Resident.Variance = 0 // it is the kernel's own count
	}
	if p.Compared != nil && !p.Filtered {
		total.Changed.Variance = p.Compared.Variance
	}
	return &total
}

// HasAccount reports whether the resident bytes add up to the kernel's count.
func (p *Profile) HasAccount() bool {
	return slices.ContainsFunc(p.Processes, func(process *Process) bool { return process.Account != nil })
}

// ByProcess sums the rows of each process, including those that have none.
// A sum has no stack, and has the growth of all the process's suspects.
func (p *Profile) ByProcess() []Row {
	sums := make([]Row, len(p.Processes))
	sumOf := map[*Process]*Row{}
	for i, process := range p.Processes {
		sums[i].Process, sumOf[process] = process, &sums[i]
	}
	for i := range p.Rows {
		sumOf[p.Rows[i].Process].Add(&p.Rows[i])
		sumOf[p.Rows[i].Process].addSuspect(p.Rows[i].Suspect)
	}
	return sums
}

// Ranked returns the rows that have a figure, the largest first, whatever its sign.
func Ranked(rows []Row, figure func(*Row) float64) []*Row {
	var chosen []*Row
	for i := range rows {
		if figure(&rows[i]) != 0 {
			chosen = append(chosen, &rows[i])
		}
	}
	slices.SortFunc(chosen, func(a, b *Row) int {
		return cmp.Or(byMagnitude(figure, a, b), cmp.Compare(a.ID, b.ID), cmp.Compare(a.Process.PID, b.Process.PID), cmp.Compare(a.Thread, b.Thread))
	})
	return chosen
}

// MarshalJSON leaves out what is not known of the process.
func (p *Process) MarshalJSON() ([]byte, error) {
	var cost, coverage *float64
	if share, known := p.KnownCost(); known {
		cost = &share
	}
	if p.HasCoverage() {
		coverage = &p.Coverage
	}
	return json.Marshal(struct {
		PID        int                  `json:"pid"`
		Comm       string               `json:"comm"`
		Count      int                  `json:"count,omitempty"`
		Labels     map[string]string    `json:"labels,omitempty"`
		Allocator  string               `json:"allocator,omitempty"`
		Hook       string               `json:"hook,omitempty"`
		Exited     bool                 `json:"exited,omitempty"`
		ExitStatus aggregate.ExitStatus `json:"exit_status,omitzero"`
		Partial    bool                 `json:"partial,omitempty"`
		LiveSince  time.Time            `json:"live_since,omitzero"`
		Skipped    string               `json:"skipped,omitempty"`
		PagesOnly  string               `json:"pages_only,omitempty"`
		Cost       *float64             `json:"cost,omitempty"`
		CPURatio   float64              `json:"cpu_ratio,omitzero"`
		Coverage   *float64             `json:"coverage,omitempty"`
	}{p.PID, p.Comm, p.Count, p.Labels, p.Allocator, p.Hook, p.Exited, p.ExitStatus, p.Partial, p.LiveSince, p.Skipped, p.PagesOnly, cost, p.KnownCPURatio(), coverage})
}
