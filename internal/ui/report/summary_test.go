package report

import (
	"flag"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

var update = flag.Bool("update", false, "rewrite the golden files")

func summaryOf(t *testing.T, source model.Source) string {
	t.Helper()
	var text strings.Builder
	if err := (Options{}).Summary(&text, source); err != nil {
		t.Fatal(err)
	}
	for line := range strings.Lines(text.String()) {
		if ansi.StringWidth(line) > summaryWidth || strings.ContainsAny(line, "\x1b\a") {
			t.Errorf("too wide, or not plain: %q", line)
		}
	}
	return text.String()
}

// troubled is a host on which everything that can go wrong has.
func troubled() *reporttest.Run {
	run := reporttest.New()
	for pid := 200; pid < 203; pid++ {
		worker := run.Start(pid, "worker")
		run.Alloc(worker, 1<<20, "operator new(unsigned long)", "std::allocator<Job>::allocate(unsigned long)",
			"std::vector<Job>::_M_realloc_insert()", "std::vector<Job>::push_back(Job const&)",
			"Queue<"+strings.Repeat("Very", 30)+">::add(Job)", "a", "b", "c", "d", "e", "f", "g", "start_thread", "clone3")
	}
	gone := run.Start(300, "\x1b[2Jgone")
	run.Alloc(gone, 4096, reporttest.Hostile, "main", "__libc_start_main", "_start")
	run.Tick()
	gone.Exit()

	health := &run.Sampler
	health.Targets = append(health.Targets[:3],
		aggregate.Target{ProcessInfo: aggregate.ProcessInfo{PID: 400, Comm: "dockerd"}, Skipped: "a Go program"},
		aggregate.Target{ProcessInfo: aggregate.ProcessInfo{PID: 500, Comm: "busy", Partial: true}, Cost: 0.3, Coverage: 0.05})
	health.Thinned, health.Truncated, health.Gaps, health.GapTime = 2, 1, 3, 40*time.Millisecond
	health.Cost, health.Drops = 300*time.Millisecond, map[string]uint64{"ring_full": 1200, "missed_free": 0}
	health.Tables = map[string]aggregate.TableUse{"live_set": {Used: 95, Limit: 100}}
	return run
}

func TestSummary(t *testing.T) {
	idle := reporttest.New()
	idle.Start(1, "idle")
	idle.Tick()
	for name, run := range map[string]*reporttest.Run{"shop": reporttest.Shop(), "troubled": troubled(), "idle": idle, "tenants": reporttest.Tenants()} {
		got, golden := summaryOf(t, run), filepath.Join("testdata", name+".txt")
		if *update {
			os.WriteFile(golden, []byte(got), 0o644)
		}
		if want, _ := os.ReadFile(golden); got != string(want) {
			t.Errorf("the summary differs from %s; if it should, use -update:\n%s", golden, got)
		}
	}
}

func TestASmallerIntervalIsAdvisedOnlyWhereItCanHelp(t *testing.T) {
	for name, c := range map[string]struct {
		hook                  string
		interval, calls, gaps uint64
		advised               bool
	}{
		"unsampled calls":       {"uprobe", 4096, 9, 0, true},
		"calls are not counted": {"inline", 4096, 0, 0, true},
		"no call":               {"uprobe", 4096, 0, 0, false},
		"the smallest interval": {"inline", 1, 0, 0, false},
		"a gap":                 {"inline", 4096, 0, 1, false},
	} {
		r := &model.Profile{Kind: model.KindProfile, Interval: c.interval, Health: &aggregate.Health{Calls: c.calls, Gaps: c.gaps},
			Processes: []*model.Process{hookedBy(c.hook)}}
		var text strings.Builder
		if WriteText(&text, r); strings.Contains(text.String(), "smaller -interval") != c.advised {
			t.Errorf("%s:\n%s", name, &text)
		}
	}
}

func TestStatusLine(t *testing.T) {
	line := StatusLine(reporttest.Shop())
	if !strings.HasPrefix(line, "1m0s · live 34 MiB · allocating 5.") || !strings.HasSuffix(line, "cost 0.4% · 0 drops") {
		t.Errorf("got %q", line)
	}
	if line := StatusLine(troubled()); !strings.HasSuffix(line, "cost 30.0% · 1,200 drops") {
		t.Errorf("got %q", line)
	}
}
