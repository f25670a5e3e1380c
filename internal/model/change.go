package model

import (
	"math"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
)

// Compared says what a diff is of.
type Compared struct {
	// A and B name the files, and Measure what was compared.
	A       string `json:"a"`
	B       string `json:"b"`
	Measure string `json:"measure"`
	// Variance is that of the total change. Where the kernel counted the totals, it is less than the sum of the rows'.
	Variance float64 `json:"variance"`
}

// Title names the measure that was compared.
func (c *Compared) Title() string { return "Change in " + c.Measure + " bytes" }

// OfPages reports whether a diff is of pages, which come in no blocks. c may be nil.
func (c *Compared) OfPages() bool { return c != nil && c.Measure == Resident.Name }

// HasInterval is false for added, freed and kept: a diff's file has only the variance of the change.
func (m *Measure) HasInterval() bool { return !slices.Contains(DiffMeasures, m) }

// Noise reports whether sampling alone could explain a change. Views mark such a one with "~".
func Noise(change aggregate.Estimate) bool {
	return change.Margin() > 0 && math.Abs(change.Bytes) <= change.Margin()
}

// Rekey names a copy of a row's stack whose Head is at the place of a key from MatchBuilds. A call that
// has moved is then one Group in the diff, and in its file. from has named the row, and is only read.
func (n *Namer) Rekey(from *Namer, row *Row, key Key) (Stack, *aggregate.Stack) {
	stack, index := *row.Site.Stack, row.Owner()
	stack.Frames = slices.Clone(stack.Frames)
	for i, frame := range stack.Frames {
		lines := from.frames[frame]
		if 0 <= index && index < len(lines) {
			head, file := *lines[index], *frame.File
			head.File, head.Line = key.File, key.Line
			lines = slices.Clone(lines)
			lines[index], stack.Frames[i].File = &head, &file
		}
		n.frames[stack.Frames[i]], index = lines, index-len(lines)
	}
	return n.Stack(&stack), &stack
}
