package exporter

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

// scrape holds values by series, written as name{label=value,...,}.
type scrape map[string]float64

func scraper(t testing.TB, h *testheap.Heap, options MetricsOptions) func() scrape {
	options.Names = h
	collector, err := NewCollector(h, options)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(collector.Close)
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector)
	return func() scrape {
		families, err := registry.Gather()
		if err != nil {
			t.Fatal(err)
		}
		values := scrape{}
		for _, family := range families {
			for _, metric := range family.Metric {
				series := family.GetName() + "{"
				for _, label := range metric.Label {
					series += label.GetName() + "=" + label.GetValue() + ","
				}
				values[series+"}"] = metric.GetCounter().GetValue() + metric.GetGauge().GetValue()
			}
		}
		return values
	}
}

func (s scrape) having(parts ...string) scrape {
	kept := maps.Clone(s)
	maps.DeleteFunc(kept, func(series string, _ float64) bool {
		return slices.ContainsFunc(parts, func(part string) bool { return !strings.Contains(series, part) })
	})
	return kept
}

func (s scrape) sum() (total float64) {
	for _, value := range s {
		total += value
	}
	return total
}

func TestSeriesOfTheExample(t *testing.T) {
	h := example()
	h.Report.Postmortems = map[string]uint64{"oom": 3}
	h.Report.Targets = []aggregate.Target{
		{ProcessInfo: aggregate.ProcessInfo{Comm: "hot", Hook: "uprobe", Allocator: "glibc", Partial: true}, Cost: 0.02, Coverage: 0.5},
		{ProcessInfo: aggregate.ProcessInfo{Comm: "hot", Hook: "uprobe", Allocator: "glibc"}, Cost: 0.01, Coverage: 0.25},
		{ProcessInfo: aggregate.ProcessInfo{Comm: "go\xff"}, Skipped: "no allocator"},
	}
	got := scraper(t, h, MetricsOptions{Labels: map[string]string{"region": "eu"}})()
	for parts, want := range map[string]float64{
		"alloc_bytes_total{comm=server,function=leak,pod=web-0,region=eu,stack_id=": 81920,
		"inuse_objects{comm=server,function=leak,":                                  10,
		"stack_info{function=leak,region=eu,stack=main;serve;leak,":                 1,
		"alloc_objects_total{comm=job,function=app+0x3":                             400,
		"inuse_bytes{comm=job,function=app+0x3":                                     0,
		"alloc_bytes_total{comm=hot,coverage=partial,function=spin":                 50000,
		"drops_total{reason=ring_full,region=eu":                                    2,
		"postmortems_total{cause=oom":                                               3,
		"table_used{ table=stacks,":                                                 4,
		"target_cost_ratio{comm=hot":                                                0.02,
		"target_coverage_ratio{comm=hot":                                            0.25,
		"profiled_processes{allocator=glibc,hook=uprobe":                            2,
		"skipped_processes{comm=go\ufffd,reason=no":                                 1,
	} {
		if series := got.having(strings.Fields(parts)...); len(series) != 1 || series.sum() != want {
			t.Errorf("%s: got %v, want one series of %v", parts, series, want)
		}
	}
	if live := got.having("allocprof_inuse", "comm=hot"); len(live) > 0 {
		t.Errorf("a partial process has live series: %v", live)
	}
}

// The test adds up increases as Prometheus does, and knows the truth.
func TestCountersUnderChurn(t *testing.T) {
	for seed := range uint64(5) {
		random := rand.New(rand.NewPCG(seed, 0))
		h := testheap.New(aggregate.Options{MaxExited: 3, MaxStacks: 50, Retention: time.Minute})
		next := scraper(t, h, MetricsOptions{MaxStacks: 5})
		info := func() aggregate.ProcessInfo {
			return aggregate.ProcessInfo{PID: 1 + random.IntN(1000), Comm: fmt.Sprint("c", random.IntN(6))}
		}
		processes := []*aggregate.Process{h.Start(info()), h.Start(info()), h.Start(info())}
		live, last, got := make([]float64, len(processes)), scrape{}, scrape{}
		var allocated, increases float64
		for round := range 150 {
			for range 20 {
				i, size := random.IntN(len(processes)), uint64(1)<<random.IntN(20)
				key := h.Alloc(processes[i], size, fmt.Sprint("f", random.IntN(30)))
				allocated += float64(size)
				switch roll := random.IntN(30); {
				case roll == 0:
					processes[i].Exit()
					processes[i], live[i] = h.Start(info()), 0
				case roll == 1:
					processes[i].Update(info())
					fallthrough
				case roll < 20:
					processes[i].Free(key, time.Time{})
				default:
					live[i] += float64(size)
				}
			}
			h.Advance(time.Duration(random.IntN(400)) * time.Second)
			got = next()
			for series, value := range got.having("alloc_bytes_total") {
				if value < last[series] {
					t.Fatalf("seed %d, round %d: %s fell from %v to %v", seed, round, series, last[series], value)
				}
				increases, last[series] = increases+value-last[series], value
			}
			inuse := got.having("inuse_bytes")
			if increases != allocated || inuse.sum() != live[0]+live[1]+live[2] {
				t.Fatalf("seed %d, round %d: allocated %v and live %v, want %v and %v", seed, round, increases, inuse.sum(), allocated, live)
			}
			if own := len(inuse) - len(inuse.having("stack_id=other")); own > 5 {
				t.Fatalf("%d stacks have series", own)
			}
		}
		if got.having("evictions").sum() == 0 {
			t.Errorf("seed %d: no stack ever left the top", seed)
		}
	}
}

func TestALateLeakEntersAndEqualsDoNotSwap(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	next, random := scraper(t, h, MetricsOptions{MaxStacks: 10}), rand.New(rand.NewPCG(1, 1))
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})
	round := func() scrape {
		for i := range 50 {
			p.Free(h.Alloc(p, 1<<30+random.Uint64N(1<<28), fmt.Sprint("busy", i)), time.Time{})
		}
		h.Advance(15 * time.Second)
		return next()
	}
	for range 20 {
		round()
	}
	h.Alloc(p, 1<<20, "leak")
	got := round()
	if leak, evictions := got.having("inuse_bytes", "function=leak").sum(), got.having("evictions").sum(); leak != 1<<20 || evictions != 1 {
		t.Errorf("the leak has %v bytes, after %v evictions", leak, evictions)
	}
}

func TestSeriesStayBoundedAndEnd(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	next := scraper(t, h, MetricsOptions{MaxStacks: 10})
	const count = 3 * maxLabelSets
	var processes []*aggregate.Process
	for i := range count {
		info := aggregate.ProcessInfo{PID: i + 1, Comm: fmt.Sprint("c", i)}
		processes = append(processes, h.Start(info))
		h.Alloc(processes[i], uint64(i+1), strings.Split(strings.Repeat(strings.Repeat("é", 500)+",", 100), ",")...)
		h.Report.Targets = append(h.Report.Targets, aggregate.Target{ProcessInfo: info, Cost: float64(i)}, aggregate.Target{ProcessInfo: info, Skipped: "no"})
	}
	got := next()
	for name, most := range map[string]int{"inuse_bytes": 10 + maxLabelSets + 1, "target_cost": maxLabelSets + 1, "skipped": maxSkipSeries + 1} {
		if series := len(got.having(name)); series != most {
			t.Errorf("%s has %d series, want %d", name, series, most)
		}
	}
	if got.having("inuse_bytes").sum() != count*(count+1)/2 || got.having("skipped").sum() != count {
		t.Errorf("the limits lost bytes or processes")
	}
	if last := fmt.Sprintf("comm=c%d,", count-1); got.having("inuse_bytes", last).sum() != count || len(got.having("target_cost", last)) != 1 {
		t.Errorf("the largest and costliest process has only %v", got.having(last))
	}
	for series := range got.having("stack_info") {
		if len(series) > maxStackLabel+400 {
			t.Errorf("a series of %d bytes", len(series))
		}
	}
	for _, p := range processes {
		p.Exit()
	}
	h.Advance(linger + time.Second)
	if left := next().having("inuse_bytes"); len(left) != 1 || left.sum() != 0 {
		t.Errorf("after the processes ended, %d series remain", len(left))
	}
}

func TestBadFixedLabels(t *testing.T) {
	for name, value := range map[string]string{"comm": "x", "1st": "x", "__name__": "x", "a-b": "x", "empty": "", "line": "a\nb"} {
		if _, err := NewCollector(nil, MetricsOptions{Labels: map[string]string{name: value}}); err == nil {
			t.Errorf("%s=%q was accepted", name, value)
		}
	}
}

func TestGeneratedFunctionsHaveTheirOwnSeries(t *testing.T) {
	h := testheap.New(aggregate.Options{})
	p, jit := h.Start(aggregate.ProcessInfo{PID: 1}), &aggregate.File{Key: "jit:1", Path: "[jit]"}
	for i, function := range []string{"one", "two"} {
		frames := h.Frames(function)
		frames[0].File = jit
		p.Alloc(aggregate.Allocation{Key: aggregate.BlockKey{Address: uint64(i)}, Size: uint64(i + 1), Frames: frames})
	}
	live := scraper(t, h, MetricsOptions{})().having("inuse_bytes")
	if live.having("function=one").sum() != 1 || live.having("function=two").sum() != 2 {
		t.Errorf("got %v", live)
	}
}
