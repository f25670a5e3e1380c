package exporter

import (
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// ProfileOptions says what a pprof file holds beside a snapshot's samples.
type ProfileOptions struct {
	// Names may be nil, which leaves each frame as "file+0xoffset".
	Names Resolver
	// Labels are added to every sample.
	Labels map[string]string
	// Health, if set, is recorded, so that a reader can tell what was dropped.
	Health *aggregate.Health
	// Details records what pprof has no place for, such as variances, peaks, lifetimes, suspects and
	// the history, for Read. Set it for files, not for scrapers.
	Details bool
	// Types is HeapTypes by default.
	Types SampleTypes
}

// SampleTypes chooses those of a profile. Pages need a snapshot with SnapshotOptions.Resident.
type SampleTypes int

const (
	// HeapTypes are the four of Go's heap profile, and leave pages out.
	HeapTypes SampleTypes = iota
	// AllTypes adds peak_space and resident_space.
	AllTypes
	// ResidentTypes is resident_space alone, and leaves blocks out.
	ResidentTypes
)

// choose returns the measures, and the part of a snapshot that has them.
func (t SampleTypes) choose(snapshot *aggregate.Snapshot) ([]*model.Measure, *aggregate.Snapshot) {
	if t == AllTypes {
		measures := slices.Clone(model.GoMeasures)
		for _, m := range model.HeapMeasures {
			if m.Space != "" && !slices.Contains(measures, m) {
				measures = append(measures, m)
			}
		}
		return measures, snapshot
	}
	blocks, pages := model.Split(snapshot)
	if t == ResidentTypes {
		return []*model.Measure{model.Resident}, pages
	}
	return model.GoMeasures, blocks
}

// WriteProfile writes Profile's result, gzipped.
func WriteProfile(w io.Writer, snapshot *aggregate.Snapshot, options ProfileOptions) error {
	p, err := Profile(snapshot, options)
	if err == nil {
		_, err = pprofile.Write(w, p)
	}
	return err
}

// Profile returns a heap profile with one sample for each site. Its duration is zero unless the
// snapshot is a delta.
func Profile(snapshot *aggregate.Snapshot, options ProfileOptions) (*profile.Profile, error) {
	if err := checkSnapshot(snapshot); err != nil {
		return nil, err
	}
	measures, snapshot := options.Types.choose(snapshot)
	names := model.NewNamer(options.Names)
	add, builder := newBuilder(snapshot, names, measures...)
	for _, process := range snapshot.Processes {
		labels := labelset.Of(process.ProcessInfo, options.Labels)
		for _, site := range process.Sites {
			add(process.PID, labels, site)
		}
	}
	p, err := builder.Profile()
	if err != nil {
		return nil, err
	}
	if options.Types == AllTypes && len(snapshot.Processes) > 0 && !slices.ContainsFunc(snapshot.Processes, hasHook) {
		p.DefaultSampleType = model.Resident.Space
	}
	if snapshot.Delta {
		p.TimeNanos, p.DurationNanos = snapshot.Start.UnixNano(), snapshot.Time.Sub(snapshot.Start).Nanoseconds()
	}
	head := newHeader(KindProfile, snapshot, options)
	if options.Details {
		head.Details = newDetails(snapshot, p, names)
	}
	if err := head.attach(p); err != nil {
		return nil, err
	}
	p.Comments = append(p.Comments, describeExits(snapshot)...)
	return p, nil
}

// describeExits returns comments that say how processes ended, for pprof's own reports. Those that a
// signal ended come first.
func describeExits(snapshot *aggregate.Snapshot) []string {
	const maxComments = 10
	var killed, others []string
	for _, p := range snapshot.Processes {
		if p.ExitStatus.Kind == "" || p.ExitStatus.Kind == aggregate.Execed {
			continue
		}
		comment := fmt.Sprintf("allocprof: exit=%s (%d) %s", human.Text(p.Comm), p.PID, p.ExitStatus)
		if p.ExitStatus.IsKilled() {
			killed = append(killed, comment)
		} else {
			others = append(others, comment)
		}
	}
	comments := append(killed, others...)
	return comments[:min(len(comments), maxComments)]
}

func hasHook(p aggregate.ProcessSnapshot) bool { return p.Hook != aggregate.NoHook }

// WriteBlocks writes a gzipped snapshot file: a profile with one sample for each live sampled
// block. The snapshot must have been taken with SnapshotOptions.Blocks. Details and Types are ignored.
// Any pages go into the header, for Read.
func WriteBlocks(w io.Writer, snapshot *aggregate.Snapshot, options ProfileOptions) error {
	if err := checkSnapshot(snapshot); err != nil {
		return err
	}
	add, builder := newBuilder(snapshot, model.NewNamer(options.Names), model.Live)
	type site struct {
		stack  *aggregate.Stack
		thread string
	}
	// One sample for each site stands in for its blocks.
	var groups [][]*aggregate.Block
	for _, process := range snapshot.Processes {
		labels, groupOf := labelset.Of(process.ProcessInfo, options.Labels), map[site]int{}
		for i, block := range process.Blocks {
			key := site{block.Stack, block.Thread}
			group, ok := groupOf[key]
			if !ok {
				group, groupOf[key], groups = len(groups), len(groups), append(groups, nil)
				add(process.PID, labels, aggregate.Site{Stack: block.Stack, Thread: block.Thread})
			}
			groups[group] = append(groups[group], &process.Blocks[i])
		}
	}
	p, err := builder.Profile()
	if err != nil {
		return err
	}
	head := newHeader(KindSnapshot, snapshot, options)
	head.OverBudget = saveOverBudget(snapshot)
	head.UnseenVariance = map[int]float64{}
	for _, process := range snapshot.Processes {
		if process.UnseenVariance > 0 && !process.Exited {
			head.UnseenVariance[process.PID] = process.UnseenVariance
		}
	}
	if head.Pages, err = packPages(snapshot, options); err != nil {
		return err
	}
	if err := head.attach(p); err != nil {
		return err
	}
	return pprofile.WriteBlocks(w, p, groups)
}

// checkSnapshot refuses what no Heap gives, but a caller can build.
func checkSnapshot(snapshot *aggregate.Snapshot) error {
	if snapshot == nil {
		return errors.New("the snapshot is nil: take one with Heap.Snapshot")
	}
	broken := func(stack *aggregate.Stack) bool {
		return stack == nil || len(stack.Frames) == 0 || slices.ContainsFunc(stack.Frames, func(f aggregate.Frame) bool { return f.File == nil })
	}
	for _, p := range snapshot.Processes {
		if slices.ContainsFunc(p.Sites, func(s aggregate.Site) bool { return broken(s.Stack) }) ||
			slices.ContainsFunc(p.Blocks, func(b aggregate.Block) bool { return broken(b.Stack) }) {
			return fmt.Errorf("process %d has a site or block without a stack: give each at least one frame, and each frame a File", p.PID)
		}
	}
	return nil
}

// newBuilder returns a builder, and a function that adds a labelled sample to it.
func newBuilder(snapshot *aggregate.Snapshot, names *model.Namer, measures ...*model.Measure) (func(int, labelset.Set, aggregate.Site), *pprofile.Builder) {
	builder, row := pprofile.NewBuilder(snapshot, measures...), &model.Row{}
	return func(pid int, labels labelset.Set, site aggregate.Site) {
		row.Site = site
		sample := builder.Add(names, row)
		pprofile.Label(sample, pid, labels)
		pprofile.LabelStack(sample, site.Stack)
		if site.Thread != "" {
			sample.Label[labelset.Thread] = []string{labelset.Value(site.Thread)}
		}
	}, builder
}
