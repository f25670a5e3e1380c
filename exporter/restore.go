package exporter

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"math"
	"slices"
	"strconv"
	"time"

	"github.com/cespare/xxhash/v2"
	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
	"github.com/allocprof/allocprof/symbolize"
)

// restore turns the samples of s.Profile back into the model's types.
func (s *Saved) restore(head *header, keyPrefix string) error {
	p := s.Profile
	s.Snapshot = &aggregate.Snapshot{
		Run: head.Run, Start: head.Start, Time: time.Unix(0, p.TimeNanos+p.DurationNanos),
		Interval: uint64(max(p.Period, 0)), Delta: p.DurationNanos > 0,
	}
	if head.Start.IsZero() {
		s.Snapshot.Start = time.Unix(0, p.TimeNanos)
	}
	frames := newSavedFrames(p, keyPrefix)
	s.Names = frames

	sites := make([]aggregate.Site, len(p.Sample))
	for i, sample := range p.Sample {
		sites[i].Stack, sites[i].Thread = frames.stack(sample), text(sample, labelset.Thread)
	}
	for _, m := range model.HeapMeasures {
		estimate := estimator(p, m)
		for i, sample := range p.Sample {
			e := estimate(sample)
			if m.OfPages && !sites[i].Stack.IsRemainder() {
				e.Variance = math.Abs(e.Bytes) * float64(s.Snapshot.Interval)
			}
			*m.Site(&sites[i]) = e
		}
	}
	if s.Detailed = s.Kind != KindDiff && head.Details.fits(p); s.Detailed {
		head.Details.restore(s.Snapshot, p.Sample, sites)
		return nil
	}

	for i, sample := range p.Sample {
		site := sites[i]
		if i == 0 || !sameProcess(sample, p.Sample[i-1]) {
			s.Snapshot.Processes = append(s.Snapshot.Processes, aggregate.ProcessSnapshot{ProcessInfo: processOf(sample)})
		}
		process := &s.Snapshot.Processes[len(s.Snapshot.Processes)-1]
		process.Sites = sites[i-len(process.Sites) : i+1]
		if s.Kind == KindSnapshot {
			block, ok := blockOf(sample, site)
			if !ok {
				return errors.New("the snapshot has a sample that is not a block: take it again, and do not edit it")
			}
			process.Blocks, sites[i].Live = append(process.Blocks, block), block.Estimate()
		}
	}
	s.Snapshot.Processes = model.Merge(s.Snapshot.Processes, true)
	for i := range s.Snapshot.Processes {
		process := &s.Snapshot.Processes[i]
		slices.SortFunc(process.Blocks, func(a, b aggregate.Block) int { return cmp.Compare(a.ID, b.ID) })
		if variance := head.UnseenVariance[process.PID]; variance > 0 && s.Kind == KindSnapshot {
			lost := &aggregate.Stack{Frames: []aggregate.Frame{aggregate.Lost}}
			process.UnseenVariance = variance
			process.Sites = append(process.Sites, aggregate.Site{Stack: lost, Live: aggregate.Estimate{Variance: variance}})
		}
	}
	if s.Kind == KindDiff {
		s.restoreChanges(frames)
	}
	return nil
}

// restoreChanges sums a diff's samples by site, since a site has no room for all three parts.
func (s *Saved) restoreChanges(frames *savedFrames) {
	type site struct {
		pid    int
		labels string
		stack  *aggregate.Stack
		thread string
	}
	siteOf := func(info aggregate.ProcessInfo, stack *aggregate.Stack, thread string) site {
		return site{info.PID, labelset.Of(info, nil).Key(), stack, thread}
	}
	added, freed, kept := estimator(s.Profile, model.Added), estimator(s.Profile, model.Freed), estimator(s.Profile, model.Kept)
	changed := estimator(s.Profile, model.Changed)
	sums, net := map[site]Change{}, map[site]aggregate.Estimate{}
	for _, sample := range s.Profile.Sample {
		key := siteOf(processOf(sample), frames.stack(sample), text(sample, labelset.Thread))
		sum, change := sums[key], changed(sample)
		change.Variance = pprofile.VarianceOf(sample)
		net[key] = net[key].Plus(change)
		sums[key] = Change{sum.Added.Plus(added(sample)), sum.Freed.Plus(freed(sample)), sum.Kept.Plus(kept(sample))}
	}
	for _, process := range s.Snapshot.Processes {
		for i, merged := range process.Sites {
			key := siteOf(process.ProcessInfo, merged.Stack, merged.Thread)
			change := sums[key]
			s.Changes, s.Net = append(s.Changes, change), append(s.Net, net[key])
			process.Sites[i].Allocated, process.Sites[i].Live = change.Added, change.Added.Plus(change.Kept)
		}
	}
}

// estimator returns a reader of a measure's sample types. It guesses the
// variance as if all blocks had the mean size.
func estimator(p *profile.Profile, m *model.Measure) func(*profile.Sample) aggregate.Estimate {
	objects, space, interval := typeIndex(p, m.Objects), typeIndex(p, m.Space), float64(p.Period)
	return func(sample *profile.Sample) (e aggregate.Estimate) {
		if objects >= 0 {
			e.Objects = float64(sample.Value[objects])
		}
		if space >= 0 {
			e.Bytes = float64(sample.Value[space])
		}
		if size := e.Bytes / e.Objects; size > 0 && size < interval {
			e.Variance = math.Abs(e.Bytes) * size / math.Expm1(size/interval)
		}
		return e
	}
}

func number(sample *profile.Sample, label string) int64 {
	if values := sample.NumLabel[label]; len(values) > 0 {
		return values[0]
	}
	return 0
}

func text(sample *profile.Sample, label string) string {
	if values := sample.Label[label]; len(values) > 0 {
		return values[0]
	}
	return ""
}

func processOf(sample *profile.Sample) aggregate.ProcessInfo {
	info := aggregate.ProcessInfo{PID: int(number(sample, "pid"))}
	for name, values := range sample.Label {
		switch {
		case !isProcessLabel(name, values[0]):
		case name == "comm":
			info.Comm = values[0]
		case name == "coverage":
			info.Partial = values[0] == "partial"
		default:
			if info.Labels == nil {
				info.Labels = map[string]string{}
			}
			info.Labels[name] = values[0]
		}
	}
	return info
}

func isProcessLabel(name, value string) bool {
	return name != labelset.Thread && !labelset.IsStackLabel(name, value)
}

// sameProcess reports whether processOf gives the same for both samples.
func sameProcess(a, b *profile.Sample) bool {
	if number(a, "pid") != number(b, "pid") || len(a.Label) != len(b.Label) {
		return false
	}
	for name, values := range a.Label {
		if other, ok := b.Label[name]; !ok || isProcessLabel(name, values[0]) && !slices.Equal(values, other) {
			return false
		}
	}
	return true
}

func sameSite(a, b *profile.Sample) bool {
	return slices.Equal(a.Location, b.Location) && number(a, "pid") == number(b, "pid") && maps.EqualFunc(a.Label, b.Label, slices.Equal)
}

func blockOf(sample *profile.Sample, site aggregate.Site) (aggregate.Block, bool) {
	id, size := number(sample, "id"), number(sample, "size")
	block := aggregate.Block{ID: uint64(id), Size: uint64(size), Born: time.Unix(0, number(sample, "born")), Stack: site.Stack, Thread: site.Thread}
	if block.Probability = float64(size) / site.Live.Bytes; size == 0 {
		block.Probability = 1 / site.Live.Objects
	}
	return block, id > 0 && size >= 0 && block.Probability > 0 && block.Probability <= 1
}

// savedFrames gives a file's locations as frames, and is the Resolver for them.
type savedFrames struct {
	frames map[*profile.Location]aggregate.Frame
	lines  map[savedAddress][]symbolize.Line
	stacks map[string]*aggregate.Stack
	byName map[uint64]*aggregate.Stack
	key    []byte
}

type savedAddress struct {
	key    string
	offset uint64
}

func (f *savedFrames) Resolve(key string, offset uint64) []symbolize.Line {
	return f.lines[savedAddress{key, offset}]
}

func newSavedFrames(p *profile.Profile, keyPrefix string) *savedFrames {
	f := &savedFrames{
		frames: make(map[*profile.Location]aggregate.Frame, len(p.Location)),
		lines:  make(map[savedAddress][]symbolize.Line, len(p.Location)),
		stacks: map[string]*aggregate.Stack{},
		byName: map[uint64]*aggregate.Stack{},
	}
	markers := map[string]aggregate.Frame{}
	for _, marker := range []aggregate.Frame{aggregate.Truncated, aggregate.Lost, aggregate.Other, aggregate.Expired, aggregate.BeforeAttach, aggregate.Unexplained, aggregate.Profiler, aggregate.Unused} {
		markers[marker.File.Path] = marker
	}
	files := map[*profile.Mapping]*aggregate.File{nil: {Key: keyPrefix + "unmapped"}}
	for i, m := range p.Mapping {
		files[m] = &aggregate.File{ID: m.BuildID, Key: keyPrefix + strconv.Itoa(i), Path: m.File, BuildID: m.BuildID}
	}
	// Escaped here, a name is not copied again for each stack that has it.
	named := make(map[*profile.Function]symbolize.Line, len(p.Function))
	for _, fn := range p.Function {
		named[fn] = symbolize.Line{Function: human.Text(fn.Name), SystemName: human.Text(fn.SystemName), File: human.Text(fn.Filename)}
	}
	for _, location := range p.Location {
		frame := aggregate.Frame{File: files[location.Mapping], Offset: location.Address}
		if m := location.Mapping; m != nil {
			frame.Offset += m.Offset - m.Start
		}
		if marker, ok := markers[frame.File.Path]; ok {
			f.frames[location] = marker
			continue
		}
		if _, taken := f.lines[savedAddress{frame.File.Key, frame.Offset}]; taken {
			// Profiles that were symbolized at the source often give every location address 0.
			own := *frame.File
			own.Key += "/" + strconv.FormatUint(location.ID, 10)
			frame.File = &own
		}
		var lines []symbolize.Line
		for _, line := range location.Line {
			at := named[line.Function]
			at.Line = int(line.Line)
			lines = append(lines, at)
		}
		f.frames[location], f.lines[savedAddress{frame.File.Key, frame.Offset}] = frame, lines
	}
	return f
}

// stack interns a sample's stack. Without a stack_id, its ID is a hash of its functions and lines,
// and stacks that read the same are one.
func (f *savedFrames) stack(sample *profile.Sample) *aggregate.Stack {
	f.key = f.key[:0]
	for _, label := range labelset.StackLabels {
		value := text(sample, label.Name)
		f.key = append(binary.AppendUvarint(f.key, uint64(len(value))), value...)
	}
	labelsEnd := len(f.key)
	for _, location := range sample.Location {
		f.key = binary.AppendUvarint(f.key, location.ID)
	}
	if stack := f.stacks[string(f.key)]; stack != nil {
		return stack
	}
	stack := &aggregate.Stack{Frames: make([]aggregate.Frame, len(sample.Location))}
	for i, location := range sample.Location {
		stack.Frames[i] = f.frames[location]
	}
	if len(stack.Frames) == 0 {
		stack.Frames = []aggregate.Frame{aggregate.Truncated}
	}
	for _, label := range labelset.StackLabels {
		label.Set(stack, labelset.Value(text(sample, label.Name)))
	}
	if stack.ID == 0 {
		digest := xxhash.New()
		digest.Write(f.key[:labelsEnd])
		for _, frame := range stack.Frames {
			for _, line := range Lines(f, frame) {
				fmt.Fprintln(digest, line.Function, line.File, line.Line)
			}
		}
		stack.ID = digest.Sum64()
		stack = cmp.Or(f.byName[stack.ID], stack)
		f.byName[stack.ID] = stack
	}
	f.stacks[string(f.key)] = stack
	return stack
}
