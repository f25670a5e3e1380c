// Package testheap is a real model behind a settable clock, for tests of what reads the model.
package testheap

import (
	"maps"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/google/pprof/profile"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/symbolize"
)

// Heap is an exporter.Source and an exporter.Resolver.
type Heap struct {
	*aggregate.Heap
	// File holds every function.
	File *aggregate.File
	// Report is what Health returns, beside the model's own tables.
	Report aggregate.Health

	elapsed, lastKey atomic.Int64
	mu               sync.Mutex
	offsets          map[string]uint64
	functions        []string
}

// New returns a Heap whose clock stands at the start of 2026.
func New(options aggregate.Options) *Heap {
	h := &Heap{
		File:    &aggregate.File{ID: "b111d1d0", Key: "b111d1d0", BuildID: "b111d1d0", Path: "/usr/bin/app"},
		offsets: map[string]uint64{},
	}
	options.Now = func() time.Time {
		return time.Date(2026, 1, 1, 0, 0, 0, 0, time.UTC).Add(time.Duration(h.elapsed.Load()))
	}
	h.Heap = aggregate.New(options)
	return h
}

// Advance moves the clock on, and ticks.
func (h *Heap) Advance(d time.Duration) {
	h.elapsed.Add(int64(d))
	h.Tick()
}

// Frames returns the stack of these functions, leaf first, with main at its root. "inner+outer" is
// one frame with an inlined function, and "?" one without a symbol.
func (h *Heap) Frames(functions ...string) []aggregate.Frame {
	h.mu.Lock()
	defer h.mu.Unlock()
	var frames []aggregate.Frame
	for _, function := range append(slices.Clip(functions), "main") {
		if _, ok := h.offsets[function]; !ok {
			h.offsets[function], h.functions = uint64(len(h.functions)), append(h.functions, function)
		}
		frames = append(frames, aggregate.Frame{File: h.File, Offset: h.offsets[function]})
	}
	return frames
}

// Alloc records a block that was certain to be sampled.
func (h *Heap) Alloc(p *aggregate.Process, size uint64, functions ...string) aggregate.BlockKey {
	return h.Sample(p, aggregate.Allocation{Size: size, Probability: 1}, functions...)
}

// Sample gives an allocation a new key and the stack of these functions, and records it.
func (h *Heap) Sample(p *aggregate.Process, a aggregate.Allocation, functions ...string) aggregate.BlockKey {
	a.Key, a.Frames = aggregate.BlockKey{Address: uint64(h.lastKey.Add(1))}, h.Frames(functions...)
	p.Alloc(a)
	return a.Key
}

// Resolve names the frames that Frames made.
func (h *Heap) Resolve(_ string, offset uint64) (lines []symbolize.Line) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.functions[offset] == "?" {
		return nil
	}
	for function := range strings.SplitSeq(h.functions[offset], "+") {
		lines = append(lines, symbolize.Line{Function: function, SystemName: function, File: "app.c", Line: int(offset) + 1})
	}
	return lines
}

// Health returns Report with the model's tables and drops.
func (h *Heap) Health() aggregate.Health {
	health := h.Report
	health.Drops, health.Tables = maps.Clone(health.Drops), maps.Clone(health.Tables)
	h.AddHealth(&health)
	return health
}

// Total sums a sample type over the samples whose leaf is this function, or over all if it is empty.
func Total(p *profile.Profile, sampleType, leaf string) (total int64) {
	index := slices.IndexFunc(p.SampleType, func(t *profile.ValueType) bool { return t.Type == sampleType })
	for _, sample := range p.Sample {
		if leaf == "" || sample.Location[0].Line[0].Function.Name == leaf {
			total += sample.Value[index]
		}
	}
	return total
}
