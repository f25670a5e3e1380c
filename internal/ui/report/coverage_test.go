package report

import (
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func TestARunAndItsFileGiveTheSameCoverage(t *testing.T) {
	run := reporttest.New()
	p := run.Start(7, "hot")
	p.Update(aggregate.ProcessInfo{PID: 7, Comm: "hot", Partial: true})
	run.Alloc(p, 1<<20, "spin")
	p.Cover(time.Second/4, time.Second)
	run.Tick()
	if line := StatusLine(run); !strings.Contains(line, "allocating 4.0 MiB/s") {
		t.Errorf("the status is %q", line)
	}
	saved, err := Open(run.Save(t, "heap.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	for _, r := range []*model.Profile{model.Take(run), saved[0]} {
		var out strings.Builder
		if err := (Options{}).WriteJSON(&out, r, model.Allocated); err != nil {
			t.Fatal(err)
		}
		for _, want := range []string{`"coverage":0.25`, "25.0% of the processes' time", "hot (7) for 25.0% of the time"} {
			if !strings.Contains(out.String(), want) || len(r.Comments) > 0 {
				t.Errorf("want %q, and no notes, in %s", want, &out)
			}
		}
	}
}
