package diff

import (
	"math"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// getChangedPages returns the pages by which the row changed, as a row of a profile.
func (r *Row) getChangedPages() *model.Row {
	return &model.Row{Site: aggregate.Site{
		Stack: r.Site.Stack, Copied: math.Abs(r.copiedChange), Resident: aggregate.Estimate{Bytes: math.Abs(r.Change())},
	}}
}

// isHint reports whether the row's stack only first touched the heap pages that changed.
func (r *Row) isHint() bool { return r.HasStack() && r.getChangedPages().IsHint() }

// describeMemory returns the kind of the row's pages, marked if the stack is a hint.
func (r *Row) describeMemory() string {
	if !r.HasStack() {
		return string(r.Memory())
	}
	return report.Kind(r.getChangedPages())
}

// contribution is a line of a failed gate's report.
type contribution struct {
	title string
	bytes float64
}

// listContributions returns the net change of each group. Hints are summed under the name of their heap.
func (r *Result) listContributions() []contribution {
	var contributions []contribution
	for _, group := range r.Groups() {
		if !group.isHint() {
			contributions = append(contributions, contribution{group.title(r.byComm, tableFunctions), group.Change()})
			continue
		}
		title := describeHeap(group.Memory())
		if r.byComm && group.Process.Comm != "" {
			title = group.Process.Comm + ": " + title
		}
		index := slices.IndexFunc(contributions, func(c contribution) bool { return c.title == title })
		if index < 0 {
			index = len(contributions)
			contributions = append(contributions, contribution{title: title})
		}
		contributions[index].bytes += group.Change()
	}
	return contributions
}

func describeHeap(memory aggregate.Memory) string {
	if runtime := memory.Runtime(); runtime != "" {
		return "the " + runtime + " heap, whose objects only the runtime's own profiler can attribute"
	}
	return "the allocator's heap, whose blocks only a measured live heap can attribute"
}
