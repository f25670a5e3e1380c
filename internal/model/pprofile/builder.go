// Package pprofile builds pprof profiles from the model's stacks.
//
// WriteBlocks splices a snapshot's samples into the protobuf itself. For a million blocks that takes
// 0.56 s and 21 MiB, where pprof/profile takes 3.2 s and 1.7 GiB: see BenchmarkSnapshotOfAMillionBlocks in exporter.
package pprofile

import (
	"cmp"
	"compress/gzip"
	"fmt"
	"io"
	"math"
	"sync"

	"github.com/cespare/xxhash/v2"
	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

const (
	// Version rises only when an older reader would misread a file. New fields need no rise.
	// A file has the lowest version that can describe it: 2 only if it has pages of a runtime's heap.
	Version = 2
	// VersionFormat is the first comment of every profile.
	VersionFormat = "allocprof format %d"
	// RetainersComment marks a profile whose stacks are paths of holders, not calls.
	RetainersComment = "allocprof: kind=retainers"
)

var currentVersionComment = fmt.Sprintf(VersionFormat, Version)

// A file's mapping is mappingSpan long, and starts at a multiple of that chosen by a hash of its ID.
// Addresses are then the same in every profile, which scrapers rely on to match samples.
const mappingSpan = 1 << 40

// Builder adds samples to a profile, naming each frame once.
type Builder struct {
	profile   *profile.Profile
	measures  []*model.Measure
	stacks    map[*aggregate.Stack][]*profile.Location
	locations map[aggregate.Frame]*profile.Location
	mappings  map[*aggregate.File]*profile.Mapping
	functions map[profile.Function]*profile.Function
}

// NewBuilder starts a profile with the sample types of these measures. The default is the live bytes, or else the first.
func NewBuilder(snapshot *aggregate.Snapshot, measures ...*model.Measure) *Builder {
	p := &profile.Profile{
		PeriodType: &profile.ValueType{Type: "space", Unit: "bytes"},
		Period:     int64(snapshot.Interval),
		Comments:   []string{fmt.Sprintf(VersionFormat, 1)},
	}
	if !snapshot.Time.IsZero() {
		p.TimeNanos = snapshot.Time.UnixNano()
	}
	for _, m := range measures {
		if m.Objects != "" {
			p.SampleType = append(p.SampleType, &profile.ValueType{Type: m.Objects, Unit: "count"})
		}
		p.SampleType = append(p.SampleType, &profile.ValueType{Type: m.Space, Unit: "bytes"})
		if p.DefaultSampleType == "" || m == model.Live {
			p.DefaultSampleType = m.Space
		}
	}
	return &Builder{
		profile: p, measures: measures,
		stacks:    map[*aggregate.Stack][]*profile.Location{},
		locations: map[aggregate.Frame]*profile.Location{},
		mappings:  map[*aggregate.File]*profile.Mapping{},
		functions: map[profile.Function]*profile.Function{},
	}
}

// Add adds a sample without labels, from a row's Site.Stack and its measures.
func (b *Builder) Add(names *model.Namer, row *model.Row) *profile.Sample {
	stack := row.Site.Stack
	if stack.Memory.Runtime() != "" {
		b.profile.Comments[0] = currentVersionComment
	}
	locations, ok := b.stacks[stack]
	if !ok {
		locations = make([]*profile.Location, len(stack.Frames))
		// From the root, since pprof takes the first mapping for the program.
		for i := len(locations) - 1; i >= 0; i-- {
			locations[i] = b.location(names, stack.Frames[i])
		}
		b.stacks[stack] = locations
	}
	sample := &profile.Sample{Location: locations, Value: make([]int64, 0, len(b.profile.SampleType))}
	for _, m := range b.measures {
		if m.Objects != "" {
			sample.Value = append(sample.Value, int64(math.Round(m.Of(row).Objects)))
		}
		sample.Value = append(sample.Value, int64(math.Round(m.Bytes(row))))
	}
	b.profile.Sample = append(b.profile.Sample, sample)
	return sample
}

// Profile returns the profile with these comments, once it has passed pprof's own check.
func (b *Builder) Profile(comments ...string) (*profile.Profile, error) {
	b.profile.Comments = append(b.profile.Comments, comments...)
	if err := b.profile.CheckValid(); err != nil {
		return nil, fmt.Errorf("build profile: %w", err)
	}
	return b.profile, nil
}

// Label gives a sample the labels of its process. The PID is a number, as pprof's filters expect.
func Label(sample *profile.Sample, pid int, labels labelset.Set) {
	sample.Label = make(map[string][]string, len(labels)+1)
	for name, value := range labels {
		sample.Label[name] = []string{value}
	}
	sample.NumLabel = map[string][]int64{}
	if pid != 0 {
		sample.NumLabel["pid"] = []int64{int64(pid)}
	}
}

// LabelStack adds the labels of a stack, after Label.
func LabelStack(sample *profile.Sample, stack *aggregate.Stack) {
	for _, label := range labelset.StackLabels {
		if value := label.Get(stack); value != "" {
			sample.Label[label.Name] = []string{value}
		}
	}
}

func (b *Builder) location(names *model.Namer, frame aggregate.Frame) *profile.Location {
	if location := b.locations[frame]; location != nil {
		return location
	}
	location := &profile.Location{ID: uint64(len(b.locations) + 1)}
	// A holder is a name, and is in no file.
	if b.measures[0] != model.Retained {
		mapping := b.mapping(frame.File)
		location.Mapping, location.Address = mapping, mapping.Start+frame.PublicOffset()
		mapping.Limit = max(mapping.Limit, location.Address+1)
	}
	for _, line := range names.Frame(frame) {
		location.Line = append(location.Line, profile.Line{Function: b.function(line), Line: int64(line.Line)})
	}
	b.locations[frame] = location
	b.profile.Location = append(b.profile.Location, location)
	return location
}

func (b *Builder) mapping(file *aggregate.File) *profile.Mapping {
	if mapping := b.mappings[file]; mapping != nil {
		return mapping
	}
	mapping := &profile.Mapping{
		ID: uint64(len(b.mappings) + 1), File: human.Text(file.Path), BuildID: file.BuildID,
		// These stop pprof from looking for the file, and naming its frames again.
		HasFunctions: true, HasFilenames: true, HasLineNumbers: true, HasInlineFrames: true,
	}
	if file.ID != "" || file.Key == "" {
		mapping.Start = xxhash.Sum64String(cmp.Or(file.ID, file.Path)) >> 2 &^ (mappingSpan - 1)
	}
	mapping.Limit = mapping.Start + mappingSpan
	b.mappings[file] = mapping
	b.profile.Mapping = append(b.profile.Mapping, mapping)
	return mapping
}

func (b *Builder) function(line *model.Frame) *profile.Function {
	key := profile.Function{Name: line.Function, SystemName: line.SystemName, Filename: line.File}
	if b.functions[key] == nil {
		function := key
		function.ID = uint64(len(b.functions) + 1)
		b.functions[key] = &function
		b.profile.Function = append(b.profile.Function, &function)
	}
	return b.functions[key]
}

// A compressor takes about a megabyte, far more than most profiles.
var compressors = sync.Pool{New: func() any {
	// Only a bad level is an error.
	compressor, _ := gzip.NewWriterLevel(nil, gzip.BestSpeed)
	return compressor
}}

// Write writes a gzipped profile, and returns its size before compression. Unlike Profile.Write,
// it reports an error in the last block too.
func Write(w io.Writer, p *profile.Profile) (unpacked int, err error) {
	var counter countingWriter
	err = Compress(w, func(w io.Writer) error {
		counter.Writer = w
		return p.WriteUncompressed(&counter)
	})
	return counter.written, err
}

// Compress gzips what write writes.
func Compress(w io.Writer, write func(io.Writer) error) error {
	compressor := compressors.Get().(*gzip.Writer)
	defer compressors.Put(compressor)
	compressor.Reset(w)
	if err := write(compressor); err != nil {
		return err
	}
	return compressor.Close()
}

type countingWriter struct {
	io.Writer
	written int
}

func (w *countingWriter) Write(data []byte) (int, error) {
	w.written += len(data)
	return w.Writer.Write(data)
}
