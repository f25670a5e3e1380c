package model

import (
	"cmp"
	"fmt"
	"path"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/symbolize"
)

// Resolver is exporter.Resolver.
type Resolver interface {
	Resolve(key string, offset uint64) []symbolize.Line
}

// Lines names a frame, as exporter.Lines describes.
func Lines(names Resolver, frame aggregate.Frame) []symbolize.Line {
	file := cmp.Or(frame.File, aggregate.Truncated.File)
	if file.Key == "" && file.ID == "" {
		return []symbolize.Line{{Function: human.Text(file.Path)}}
	}
	var resolved []symbolize.Line
	if names != nil {
		resolved = names.Resolve(file.Key, frame.Offset)
	}
	lines := make([]symbolize.Line, max(len(resolved), 1))
	copy(lines, resolved)
	for i := range lines {
		line := &lines[i]
		if line.Function = cmp.Or(line.Function, line.SystemName); line.Function == "" {
			line.Function = fmt.Sprintf("%s+%#x", path.Base(cmp.Or(file.Path, "[anon]")), frame.PublicOffset())
		}
		line.Function, line.SystemName, line.File = human.Text(line.Function), human.Text(line.SystemName), human.Text(line.File)
	}
	return lines
}

// Namer names each frame and each stack once.
type Namer struct {
	resolver Resolver
	frames   map[aggregate.Frame][]*Frame
	stacks   map[*aggregate.Stack]Stack
	modules  map[string]origin
}

// NewNamer returns a Namer. The resolver may be nil.
func NewNamer(resolver Resolver) *Namer {
	return &Namer{resolver, map[aggregate.Frame][]*Frame{}, map[*aggregate.Stack]Stack{}, map[string]origin{}}
}

// Stack names a stack.
func (n *Namer) Stack(stack *aggregate.Stack) Stack {
	named, known := n.stacks[stack]
	if !known {
		named = Stack{stack.ID, make([]*Frame, 0, len(stack.Frames))}
		for _, frame := range stack.Frames {
			named.Frames = append(named.Frames, n.Frame(frame)...)
		}
		if len(named.Frames) == 0 {
			named.Frames = n.Frame(aggregate.Truncated)
		}
		n.stacks[stack] = named
	}
	return named
}

// Frame names a frame's functions, the innermost inlined one first.
func (n *Namer) Frame(frame aggregate.Frame) []*Frame {
	named, known := n.frames[frame]
	if !known {
		for _, line := range Lines(n.resolver, frame) {
			module := human.Text(frame.File.Path)
			if module == line.Function {
				module = ""
			}
			if _, known := n.modules[module]; !known {
				n.modules[module] = moduleOrigin(module)
			}
			named = append(named, newFrame(line, module, n.modules[module]))
		}
		n.frames[frame] = named
	}
	return named
}
