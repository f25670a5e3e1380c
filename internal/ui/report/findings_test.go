package report

import (
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
)

func hookedBy(hook string) *model.Process {
	return &model.Process{Target: aggregate.Target{ProcessInfo: aggregate.ProcessInfo{Hook: hook}}}
}

// findingOf returns one line of the report on a second's run of so many processes.
func findingOf(label string, processes int, health aggregate.Health) Finding {
	r := &model.Profile{Time: time.Time{}.Add(time.Second), Health: &health, Processes: slices.Repeat([]*model.Process{{}}, processes)}
	findings := Findings(r)
	return findings[slices.IndexFunc(findings, func(f Finding) bool { return f.Label == label })]
}

func TestTotalCostWarnsUnlessABudgetSpreadsIt(t *testing.T) {
	for _, c := range []struct {
		processes         int
		cost              time.Duration
		unbudgeted, warns bool
	}{
		{200, 230 * time.Millisecond, true, true},
		{200, 40 * time.Millisecond, true, false},
		{200, 230 * time.Millisecond, false, false},
		{1, 230 * time.Millisecond, false, true},
	} {
		if got := findingOf("Cost", c.processes, aggregate.Health{Cost: c.cost, Unbudgeted: c.unbudgeted}); got.Warning != c.warns {
			t.Errorf("%+v gave %+v", c, got)
		}
	}
}

func TestTheShortestGapWarns(t *testing.T) {
	got := findingOf("Gaps", 1, aggregate.Health{Gaps: 1, GapTime: 300 * time.Microsecond})
	if !got.Warning || !strings.HasPrefix(got.Text, "1, under 1ms in all") || !strings.Contains(got.Text, "is missing") {
		t.Errorf("got %+v", got)
	}
}

func TestTheInlineHookIsNotAdvisedOnceGiven(t *testing.T) {
	for _, c := range []struct {
		asked, other string
		advised      bool
	}{{"uprobe", "uprobe", true}, {"uprobe", "inline", true}, {"inline", "uprobe", false}, {"", "uprobe", true}, {"", "inline", false}} {
		r := &model.Profile{
			Health:    &aggregate.Health{Hook: c.asked, Gaps: 1, Cost: time.Second, Unbudgeted: true},
			Processes: []*model.Process{hookedBy("uprobe"), hookedBy(c.other)},
		}
		for _, f := range []Finding{gapFinding(r), costFinding(r)} {
			if strings.Contains(f.Text, "-hook inline") != c.advised {
				t.Errorf("%+v gave %q", c, f.Text)
			}
		}
	}
}
