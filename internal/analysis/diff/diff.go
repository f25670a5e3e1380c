// Package diff compares two heaps: block by block where it can, else stack by stack. The command, the
// gate and the page all use it.
package diff

import (
	"errors"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// Row is what became of one stack's bytes.
type Row struct {
	// Row has the stack, its change, and what was added, freed and kept. A kept block counts with the size and the
	// stack that it has in B. Its Process has only a Comm, and none where two programs are compared whatever their names.
	model.Row
	// Before and After are the measure in A and in B.
	Before, After aggregate.Estimate
	// Resized is the bytes that realloc brought to this stack, less those that it took away.
	Resized float64

	allocatedBefore, allocatedAfter float64
	// copiedChange is the part of the change in resident bytes that is copy-on-write.
	copiedChange float64
	// names is that of the profile that Stack is from.
	names *model.Namer
}

// Change is the growth of the measure.
func (r *Row) Change() float64 { return r.Changed.Bytes }

// Margin is half the width of the 95% interval around Change.
func (r *Row) Margin() float64 { return r.Changed.Margin() }

// Noise reports whether sampling alone could explain Change.
func (r *Row) Noise() bool { return model.Noise(r.Changed) }

// AllocatedChange is how many more bytes B has allocated in all than A. Snapshots do not tell.
func (r *Row) AllocatedChange() float64 { return r.allocatedAfter - r.allocatedBefore }

// Result is the comparison of two profiles.
type Result struct {
	A, B    *model.Profile
	Measure *model.Measure
	// ByBlock is set when blocks were matched by their IDs. Otherwise only a stack's net change is
	// known, and it counts as added or as freed.
	ByBlock bool
	// ByThread is set when a stack has a row for each thread or pool.
	ByThread bool
	// Notes say how the files were compared, and what limits the result. LeftOut, if set, is one of them.
	Notes   []string
	LeftOut string
	// Rows has the largest change first.
	Rows  []*Row
	Total Row
	// Holders is the same as a tree, if the two are retainers files.
	Holders *holder.Change

	processes       []*model.Process
	sameRun, byComm bool
	// followed has the PIDs whose frees B would have seen, and is nil if nothing is left out.
	// gone has the bytes that A has in the others.
	followed map[int]bool
	gone     map[*model.Process]float64
}

// Compare compares an earlier heap, a, with a later one, by one of their measures. For nil that
// is the live bytes, or the first that b has.
func Compare(a, b *model.Profile, measure *model.Measure) (*Result, error) {
	return CompareBy(a, b, measure, false)
}

// CompareBy is Compare, and may keep threads apart.
func CompareBy(a, b *model.Profile, measure *model.Measure, byThread bool) (*Result, error) {
	if measure == nil || measure == model.Live && b.Kind == model.KindRetainers {
		measure = b.Measures[0]
	}
	r := &Result{A: a, B: b, Measure: measure, ByThread: byThread, sameRun: a.Run != "" && a.Run == b.Run}
	if err := r.check(); err != nil {
		return nil, fmt.Errorf("compare %s with %s: %w", a.File, b.File, err)
	}
	r.byComm = r.sameRun || hasSeveralNames(a) || hasSeveralNames(b)
	r.ByBlock = measure == model.Live && r.sameRun && a.Kind == model.KindSnapshot && b.Kind == model.KindSnapshot
	r.findFollowed()
	switch {
	case b.Kind == model.KindRetainers:
		r.matchHolders()
	case r.ByBlock:
		newMatcher(r).matchBlocks()
	default:
		newMatcher(r).matchStacks()
	}
	for _, row := range r.Rows {
		// In whole bytes, as its file has it.
		row.Changed.Bytes, row.Changed.Objects = math.Round(row.After.Bytes-row.Before.Bytes), row.After.Objects-row.Before.Objects
		r.Total.add(row)
	}
	for _, process := range b.Processes {
		if r.ByBlock { // no block stands for what thinning may have hidden
			r.Total.Changed.Variance += process.UnseenVariance
			r.Total.After.Variance += process.UnseenVariance
		}
	}
	if measure.OfPages && a.HasAccount() && b.HasAccount() {
		// Both totals are the kernel's own count.
		r.Total.Changed.Variance, r.Total.Before.Variance, r.Total.After.Variance = 0, 0, 0
	}
	slices.SortStableFunc(r.Rows, byChange)
	r.explain()
	return r, nil
}

// Profile returns the result as views take it, and as its file reads back.
func (r *Result) Profile() *model.Profile {
	p := &model.Profile{
		Kind: model.KindDiff, File: r.B.File, Measures: append([]*model.Measure{model.Changed}, model.DiffMeasures...),
		Time: r.B.Time, Interval: r.B.Interval, Processes: r.processes, Comments: r.Notes, Compared: r.compared(),
	}
	for _, row := range r.Rows {
		p.Rows = append(p.Rows, row.Row)
	}
	return p
}

func (r *Result) compared() *model.Compared {
	return &model.Compared{A: r.A.File, B: r.B.File, Measure: r.Measure.Name, Variance: r.Total.Changed.Variance}
}

func (r *Row) add(row *Row) {
	r.Before, r.After = r.Before.Plus(row.Before), r.After.Plus(row.After)
	r.Add(&row.Row)
	r.allocatedBefore, r.allocatedAfter = r.allocatedBefore+row.allocatedBefore, r.allocatedAfter+row.allocatedAfter
	r.Resized += row.Resized
	r.copiedChange += row.copiedChange
}

func (r *Result) check() error {
	for _, p := range []*model.Profile{r.A, r.B} {
		switch {
		case p.Kind == model.KindDiff:
			return fmt.Errorf("%s is a diff already: give two snapshots or profiles, or open it with allocprof view", p.File)
		case p.Delta && p.Run != "":
			return fmt.Errorf("%s is a delta, taken with ?seconds=: take it without", p.File)
		case (r.A.Kind == model.KindRetainers) != (r.B.Kind == model.KindRetainers):
			return errors.New("only one is from allocprof retainers, whose stacks are holders, not calls: give two of a kind")
		case !slices.Contains(p.Measures, r.Measure):
			return fmt.Errorf("%s has no measure %q: choose another", p.File, r.Measure.Name)
		}
	}
	if early := r.A.Time.Sub(r.B.Time); r.sameRun && early > 0 {
		return fmt.Errorf("the files are swapped: the second was taken %s before the first: give the earlier one first", span(early))
	}
	return nil
}

func hasSeveralNames(p *model.Profile) bool {
	return slices.ContainsFunc(p.Processes, func(process *model.Process) bool { return process.Comm != p.Processes[0].Comm })
}

// findFollowed prepares to leave out the processes that exit between the two, which have freed nothing.
// Where B has what they held at their exits, they count up to then.
func (r *Result) findFollowed() {
	if !r.sameRun || r.B.LiveAtExit || r.Measure != model.Live && r.Measure != model.Resident {
		return
	}
	r.followed, r.gone = r.B.RunningSet(), map[*model.Process]float64{}
}

// leaveOut reports whether some bytes of A are of a process that has exited since, and if so counts them.
func (r *Result) leaveOut(process *model.Process, held aggregate.Estimate) bool {
	// A PID of zero with no Count stands for all processes of a name, as a scraper gets them.
	if r.followed == nil || r.followed[process.PID] && process.Count == 0 || process.PID == 0 && process.Count == 0 {
		return false
	}
	if held.Bytes > 0 {
		r.gone[process] += held.Bytes
	}
	return true
}

// hasAllocated reports whether both sides have the bytes that were allocated.
func (r *Result) hasAllocated() bool {
	return !r.Measure.OfPages && slices.Contains(r.A.Measures, model.Allocated) && slices.Contains(r.B.Measures, model.Allocated)
}

func (r *Result) explain() {
	note := func(format string, args ...any) { r.Notes = append(r.Notes, fmt.Sprintf(format, args...)) }
	const byStack = "Compared by stack, since %s: blocks replaced at equal totals do not show."
	switch {
	case r.Holders != nil:
		r.explainHolders()
	case r.isLiveHeapMissing():
		note("The live heap was not measured, because uprobes exceeded -budget. To measure it, profile with -hook inline.")
	case r.Measure.OfPages:
		note("Compared by the stack that touched each page. Files' pages are left out.")
	case r.ByBlock:
		note("Compared block by block, %s apart.", span(r.B.Time.Sub(r.A.Time)))
	case r.A.Kind == model.KindSnapshot && r.B.Kind == model.KindSnapshot:
		note(byStack, "the snapshots are of different runs")
	default:
		note(byStack, "a plain profile has no block IDs")
	}
	if before, after := r.A.Total().Resident.Bytes, r.B.Total().Resident.Bytes; !r.Measure.OfPages && before > 0 && after > 0 && math.Abs(after-before) >= 1<<20 {
		note("Resident memory changed by %s: -measure resident has its stacks.", report.Change(after-before))
	}
	if len(r.gone) > 0 {
		r.LeftOut = r.describeGone()
		note("%s", r.LeftOut)
	}
	drops := countDrops(r.B) + countDrops(r.A)
	if r.sameRun {
		drops = countDrops(r.B) - countDrops(r.A)
	}
	if drops > 0 {
		note("The sampler dropped events (%s), so some blocks may be missing.", human.Count(drops))
	}
	for _, p := range []*model.Profile{r.A, r.B} {
		var sampled aggregate.Coverage
		for _, process := range p.Processes {
			sampled = sampled.Plus(process.Sampled)
		}
		if coverage := report.CoverageNote(sampled); coverage != "" {
			note("In %s, %s.", p.File, coverage)
		}
		if hasPartial(p) && !r.Measure.OfPages && !r.isLiveHeapMissing() {
			note("%s has processes that were watched only in windows, and so have no live bytes.", p.File)
		}
	}
}

func (r *Result) describeGone() string {
	var bytes float64
	var largest *model.Process
	for _, process := range r.A.Processes {
		if bytes += r.gone[process]; r.gone[process] > r.gone[largest] {
			largest = process
		}
	}
	who := largest.String()
	if len(r.gone) > 1 {
		who += " and " + human.Count(float64(len(r.gone)-1)) + " more"
	}
	return fmt.Sprintf("Left out, as an exit frees nothing: %s exited, and held %s before.", who, human.Bytes(bytes))
}

// isLiveHeapMissing reports whether the measure needs a live heap, and one of the files has none.
func (r *Result) isLiveHeapMissing() bool {
	return r.Measure == model.Live && (report.IsLiveHeapMissing(r.A) || report.IsLiveHeapMissing(r.B))
}

// hasPages reports whether both files have the resident measure.
func (r *Result) hasPages() bool {
	return slices.Contains(r.A.Measures, model.Resident) && slices.Contains(r.B.Measures, model.Resident)
}

func hasPartial(p *model.Profile) bool {
	return slices.ContainsFunc(p.Processes, func(process *model.Process) bool { return process.Partial })
}

func countDrops(p *model.Profile) (drops float64) {
	if p.Health != nil {
		for _, count := range p.Health.Drops {
			drops += float64(count)
		}
	}
	return drops
}

func span(d time.Duration) string {
	if d >= time.Minute {
		return d.Round(time.Second).String()
	}
	return d.Round(time.Millisecond).String()
}
