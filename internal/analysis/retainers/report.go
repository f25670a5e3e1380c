package retainers

import (
	"fmt"
	"io"
	"time"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/holder"
)

// WriteReport writes the result for people to read. Small groups are summed up.
func (r *Result) WriteReport(w io.Writer) error {
	_, err := io.WriteString(w, holder.Report(r.summary(), r.Roots, r.Partial))
	return err
}

func (r *Result) summary() []string {
	size := func(bytes uint64) string { return human.Bytes(float64(bytes)) }
	source := fmt.Sprintf("paused for %v", r.Pause.Round(100*time.Microsecond))
	if r.Pauses > 1 {
		source += fmt.Sprintf(" in %d pauses", r.Pauses)
	}
	if r.Core != "" {
		source = "from " + human.Text(r.Core)
	}
	lines := []string{fmt.Sprintf("Process %d (%s), %s, %s", r.PID, human.Text(r.Comm), human.Text(r.Allocator), source)}
	if r.Partial {
		lines = append(lines,
			fmt.Sprintf("Heap: about %v, estimated from the blocks that were sampled", r.Total),
			fmt.Sprintf("RSS:  %s; only a heap that can be walked is split into live and free memory", size(r.RSS)),
			"Note: the graph is partial, so a block may have other holders, and none is called unreachable")
	} else {
		heap := fmt.Sprintf("Heap: %v", r.Total)
		if !r.incomplete {
			heap += fmt.Sprintf("; unreachable: %v", r.Root(Unreachable).Retained)
		}
		lines = append(append(lines, heap), r.rssLines()...)
	}
	for _, note := range r.Notes {
		lines = append(lines, "Note: "+note)
	}
	return lines
}
