package model

import (
	"strings"

	"github.com/cespare/xxhash/v2"

	"github.com/allocprof/allocprof/aggregate"
)

// PathNamer makes stacks of bare names, such as a path of holders.
type PathNamer struct {
	// Namer names the raw stacks again, as the writer of a pprof needs.
	Namer *Namer
	// A frame is a marker: its File has only a Path, which is its name.
	markers map[string]*aggregate.File
}

// NewPathNamer returns a PathNamer that has seen no name.
func NewPathNamer() *PathNamer { return &PathNamer{NewNamer(nil), map[string]*aggregate.File{}} }

// Stack returns the stack of names, which are leaf first, both named and raw.
func (n *PathNamer) Stack(names []string) (Stack, *aggregate.Stack) {
	raw := &aggregate.Stack{ID: xxhash.Sum64String(strings.Join(names, "\n"))}
	for _, name := range names {
		if n.markers[name] == nil {
			n.markers[name] = &aggregate.File{Path: name}
		}
		raw.Frames = append(raw.Frames, aggregate.Frame{File: n.markers[name]})
	}
	return n.Namer.Stack(raw), raw
}
