package report

import (
	"encoding/json"
	"flag"
	"fmt"
	"io"
	"math"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

func TestALeakByFiftyPathsIsOneSuspect(t *testing.T) {
	run := reporttest.New()
	process := run.Start(1, "app")
	// Each path gets 4 samples, and a suspect needs 9.
	for i := range 200 {
		if run.Alloc(process, 100, "xmalloc", "remember", fmt.Sprint("route_", i%50), "main"); i%4 == 3 {
			run.Tick()
		}
	}
	for _, site := range run.Snapshot(aggregate.SnapshotOptions{Lifetimes: true}).Processes[0].Sites {
		if site.Suspect != nil {
			t.Fatal("a path is a suspect by itself, so this test shows nothing")
		}
	}
	saved, err := Open(run.Save(t, "heap.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	for _, p := range []*model.Profile{model.Take(run), saved[0]} {
		var text strings.Builder
		var got struct {
			Stacks []struct {
				Function string
				Suspect  struct{ Grown, Seconds float64 }
			}
		}
		WriteSuspects(&text, p)
		if err := json.Unmarshal([]byte(text.String()), &got); err != nil || len(got.Stacks) != 1 {
			t.Fatalf("%v: %s", err, &text)
		}
		if s := got.Stacks[0]; s.Function != "remember" || math.Abs(s.Suspect.Grown/s.Suspect.Seconds/reporttest.Interval-4) > 0.2 {
			t.Errorf("got %+v, want 4 samples a second in remember", s)
		}
	}
}

func TestFlagsChooseRowsOfASavedFile(t *testing.T) {
	saved, err := Open(reporttest.Tenants().Save(t, "heap.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	for args, c := range map[string]struct{ want, not string }{
		"-frames 1":        {"remember shop.c:20 8 blocks … 2 more via xmalloc", "route_0 "},
		"-thread worker-*": {"thread worker-* of shop (100) over 1s live 7.0 MiB", "billing"},
		"-thread worker-3": {"serve;route_3;remember;xmalloc 1048576", "route_4"},
		"-by-thread":       {"worker-*;serve;route_3;remember;xmalloc 1048576", "16 MiB"},
	} {
		var o Options
		flags := flag.NewFlagSet("", flag.ContinueOnError)
		o.Define(flags)
		if err := flags.Parse(strings.Fields(args)); err != nil {
			t.Fatal(err)
		}
		p, err := o.Choose(saved[0])
		if err != nil {
			t.Fatal(err)
		}
		var text strings.Builder
		o.WriteText(&text, p)
		o.WriteFolded(&text, p, model.Live)
		if got := strings.Join(strings.Fields(text.String()), " "); !strings.Contains(got, c.want) || strings.Contains(got, c.not) {
			t.Errorf("%s: want %q without %q in\n%s", args, c.want, c.not, &text)
		}
	}
	if err := (Options{Thread: "wroker"}).Summary(io.Discard, reporttest.Tenants()); err == nil || !strings.Contains(err.Error(), "billing, worker-*, shop") {
		t.Errorf("a thread that is not there: %v", err)
	}
}

func TestTheCauseIsTheWorkersIfTheyRanTogether(t *testing.T) {
	for together, want := range map[bool]string{true: "worker ×20 grew by 200 MiB in live blocks, most of it allocated by keep", false: "server (1) grew by 15 MiB"} {
		run := reporttest.New()
		grow := func(pid int, comm, function string, mib int) *aggregate.Process {
			p := run.Start(pid, comm)
			p.Measure(aggregate.Usage{})
			run.Alloc(p, uint64(mib)<<20, function)
			run.Touch(p, 16*mib, aggregate.HeapMemory, function)
			p.Measure(aggregate.Usage{Anon: uint64(mib) << 20})
			run.Tick()
			return p
		}
		all := []*aggregate.Process{grow(1, "server", "load", 15)}
		for pid := 2; pid <= 21; pid++ {
			if all = append(all, grow(pid, "worker", "keep", 10)); !together {
				all[pid-1].Exit()
			}
		}
		for _, p := range all {
			p.Exit()
		}
		text := summaryOf(t, run)
		if total := map[bool]string{true: " 215 MiB  +215 MiB", false: " 25 MiB   +25 MiB"}[together]; !strings.Contains(text, want) || !strings.Contains(text, total) {
			t.Errorf("want %q and %q in\n%s", want, total, text)
		}
	}
}

func TestTheHooksOwnPagesAreNeverBlamed(t *testing.T) {
	run := reporttest.New()
	p := run.Start(1, "app")
	p.Measure(aggregate.Usage{})
	for second := range uint64(20) {
		p.AddPage(aggregate.Page{Key: second, Size: 1 << 20, Frames: []aggregate.Frame{aggregate.Profiler}, Memory: aggregate.SharedMemory})
		p.Measure(aggregate.Usage{Shared: (second + 1) << 20})
		run.Tick()
	}
	saved, err := Open(run.Save(t, "heap.pb.gz"))
	if err != nil {
		t.Fatal(err)
	}
	var text strings.Builder
	WriteText(&text, saved[0])
	if got := text.String(); !strings.Contains(got, "allocprof's hook      20 MiB") || !strings.Contains(got, "RSS has not grown") || strings.Contains(got, "#1") {
		t.Error(got)
	}
}

func TestJSONListsPagesOnlyForTheirMeasureOrAsSuspects(t *testing.T) {
	for measure, want := range map[*model.Measure]string{
		model.Live:     "[{read_config } {map_segment anon}]",
		model.Resident: "[{[before attach] anon} {map_segment anon} {read_config heap} {read_config }]",
	} {
		var text strings.Builder
		var got struct {
			Stacks []struct{ Function, Memory string }
		}
		Options{}.WriteJSON(&text, model.Take(reporttest.Mapper()), measure)
		if err := json.Unmarshal([]byte(text.String()), &got); err != nil || fmt.Sprint(got.Stacks) != want {
			t.Errorf("%s: got %v, want %s: %v", measure.Name, got.Stacks, want, err)
		}
	}
}
