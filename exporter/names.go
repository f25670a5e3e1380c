// Package exporter turns the model's snapshots into pprof files and Prometheus metrics, and reads
// saved files back.
package exporter

import (
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/symbolize"
)

// Source is a running profiler. Its methods may be called from any goroutine.
type Source interface {
	Snapshot(aggregate.SnapshotOptions) *aggregate.Snapshot
	Health() aggregate.Health
}

// Resolver returns the functions at an offset of the file with this key, innermost first, or
// nothing. A *symbolize.Symbolizer is one.
type Resolver interface {
	Resolve(key string, offset uint64) []symbolize.Line
}

// Lines names a frame: its functions, the innermost inlined one first. There is always at least
// one, and all text is printable. A frame that no symbol covers is "file+0xoffset", as all are
// if names is nil.
func Lines(names Resolver, frame aggregate.Frame) []symbolize.Line {
	return model.Lines(names, frame)
}

// Functions names a whole stack, leaf first, with inlined functions in their places.
func Functions(names Resolver, stack *aggregate.Stack) []string {
	var functions []string
	for _, frame := range stack.Frames {
		for _, line := range Lines(names, frame) {
			functions = append(functions, line.Function)
		}
	}
	return functions
}
