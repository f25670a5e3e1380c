package diff

import (
	"io"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// takeWithPages returns a snapshot file in which the process has anonBytes resident.
func (r run) takeWithPages(anonBytes uint64) *model.Profile {
	r.Advance(time.Minute)
	r.p.Measure(aggregate.Usage{Anon: anonBytes})
	snapshot := r.Snapshot(aggregate.SnapshotOptions{Blocks: true, Resident: true})
	options := exporter.ProfileOptions{Names: r, Health: &aggregate.Health{PeakRSS: anonBytes}}
	return r.reread(func(w io.Writer) error { return exporter.WriteBlocks(w, snapshot, options) })
}

func requireText(t *testing.T, text string, expected, unexpected []string) {
	t.Helper()
	for _, part := range expected {
		if !strings.Contains(text, part) {
			t.Errorf("expected %q in:\n%s", part, text)
		}
	}
	for _, part := range unexpected {
		if strings.Contains(text, part) {
			t.Errorf("unexpected %q in:\n%s", part, text)
		}
	}
}

func TestSnapshotsKeepTheOverBudgetState(t *testing.T) {
	r := newRun(t)
	r.p.Update(aggregate.ProcessInfo{PID: 1, Comm: "app", Hook: "uprobe", Partial: true})
	_, profile := r.take()
	withoutPages, _ := r.take()
	a, b := r.takeWithPages(10*mib), r.takeWithPages(210*mib)
	for name, file := range map[string]*model.Profile{"profile": profile, "snapshot without pages": withoutPages, "snapshot": b} {
		if !report.IsLiveHeapMissing(file) || len(file.Processes) != 1 {
			t.Errorf("%s: expected one process with no live heap, got %v", name, file.Processes)
		}
	}
	var text strings.Builder
	compare(t, a, b).WriteTable(&text, Layout{})
	requireText(t, text.String(), []string{"live heap was not measured", "+200 MiB: -measure resident"}, []string{"0 B live", "Nothing changed"})
	_, verdict := judge(t, a, b, flagvalue.Growth{Share: 0.2})
	requireText(t, verdict, []string{"FAIL", "-budget", "-measure resident"}, []string{"as root", "runtime's heap"})

	r.p.Update(aggregate.ProcessInfo{PID: 1, Comm: "app", Hook: "uprobe"})
	recovered, _ := r.take()
	if len(report.ListOverBudget(recovered)) != 1 || report.IsLiveHeapMissing(recovered) {
		t.Errorf("expected one process with LiveSince, got %v", recovered.Processes)
	}
}

func TestGateBlamesTheHeapForHints(t *testing.T) {
	r := newRun(t)
	a := r.takeWithPages(10 * mib)
	for i, page := range []aggregate.Page{
		{Frames: r.Frames("garbage"), Memory: aggregate.PythonHeap},
		{Frames: r.Frames("scratch"), Memory: aggregate.PythonHeap},
		{Frames: r.Frames("map_segment"), Memory: aggregate.AnonMemory},
		{Frames: r.Frames("write_after_fork"), Memory: aggregate.PythonHeap, Copied: true},
	} {
		page.Key, page.Size, page.Probability = uint64(i+1), 4096, 4096.0/(10*mib)
		r.p.AddPage(page)
	}
	result, err := Compare(a, r.takeWithPages(50*mib), model.Resident)
	if err != nil {
		t.Fatal(err)
	}
	requireText(t, table(result, 0), []string{"python_heap (hint) garbage", "python_heap write_after_fork", "A hint only"}, []string{"anon (hint)"})
	verdict, err := result.Gate(flagvalue.Growth{Share: 0.1})
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	verdict.Write(&text)
	requireText(t, text.String(), []string{"+20 MiB  app: the Python heap", "map_segment", "write_after_fork"}, []string{"garbage", "scratch"})
}

func TestGateChecksFinalRSSBelowASpike(t *testing.T) {
	build := func(finalMiB uint64) *model.Profile {
		r := newRun(t)
		r.Alloc(r.p, 10*mib, "keep")
		file := r.takeWithPages(finalMiB * mib)
		file.Health.PeakRSS = 210 * mib
		return file
	}
	for finalMiB, expected := range map[uint64]string{55: "PASS", 166: "FAIL: final anonymous RSS changed by +116 MiB"} {
		if _, text := judge(t, build(50), build(finalMiB), flagvalue.Growth{Share: 0.2}); !strings.HasPrefix(text, expected) {
			t.Errorf("%d MiB: got %q, expected %q", finalMiB, text, expected)
		}
	}
}
