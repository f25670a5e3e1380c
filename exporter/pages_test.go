package exporter

import (
	"bytes"
	"slices"
	"testing"

	"github.com/google/pprof/profile"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

func heapWithPages() *testheap.Heap {
	h := testheap.New(aggregate.Options{Interval: 1 << 20})
	p := h.Start(aggregate.ProcessInfo{PID: 1, Comm: "app", Hook: "inline"})
	p.Measure(aggregate.Usage{Anon: 5 << 20})
	h.Alloc(p, 3<<20, "block")
	p.AddPage(aggregate.Page{Key: 1, Size: 4096, Probability: 1.0 / 256, Frames: h.Frames("page")})
	p.Measure(aggregate.Usage{Anon: 6 << 20})
	return h
}

func TestEachChoiceOfSampleTypes(t *testing.T) {
	h := heapWithPages()
	four := []string{"alloc_objects", "alloc_space", "inuse_objects", "inuse_space"}
	for types, want := range map[SampleTypes]struct {
		names   []string
		samples int
	}{HeapTypes: {four, 1}, AllTypes: {append(four, "peak_space", "resident_space"), 3}, ResidentTypes: {[]string{"resident_space"}, 2}} {
		p, err := Profile(h.Snapshot(aggregate.SnapshotOptions{Resident: true}), ProfileOptions{Names: h, Types: types})
		if err != nil {
			t.Fatal(err)
		}
		if !slices.EqualFunc(p.SampleType, want.names, func(t *profile.ValueType, name string) bool { return t.Type == name }) || len(p.Sample) != want.samples {
			t.Errorf("choice %d gives\n%s", types, p)
		}
	}
}

func TestSnapshotFileHasOnlyBlocksAsSamplesAndKeepsItsPages(t *testing.T) {
	h := heapWithPages()
	var file bytes.Buffer
	if err := WriteBlocks(&file, h.Snapshot(aggregate.SnapshotOptions{Blocks: true, Resident: true}), ProfileOptions{Names: h}); err != nil {
		t.Fatal(err)
	}
	saved := read(t, file.Bytes())
	held := map[string]float64{}
	process := saved.Snapshot.Processes[0]
	for _, site := range process.Sites {
		held[Functions(saved.Names, site.Stack)[0]] = site.Live.Bytes + site.Resident.Bytes
	}
	if len(saved.Profile.Sample) != 1 || len(saved.Snapshot.Processes) != 1 || process.Account.Now.Anon != 6<<20 ||
		held["block"] != 3<<20 || held["page"] != 1<<20 || held["[before attach]"] != 5<<20 {
		t.Errorf("it reads back as %v, from\n%s", held, saved.Profile)
	}
}

func TestFixedLabelsOfTheFirstReleaseStillWork(t *testing.T) {
	h := heapWithPages()
	collector, err := NewCollector(h, MetricsOptions{Names: h, Labels: map[string]string{"memory": "64g", "kind": "web"}})
	if err != nil {
		t.Fatal(err)
	}
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector)
	families, err := registry.Gather()
	if err != nil {
		t.Fatal(err)
	}
	totals := map[string]float64{}
	for _, family := range families {
		for _, metric := range family.Metric {
			totals[family.GetName()] += metric.GetGauge().GetValue()
		}
	}
	if totals["allocprof_resident_bytes"] != 6<<20 || totals["allocprof_process_memory_bytes"] != 6<<20 || totals["allocprof_inuse_bytes"] != 3<<20 {
		t.Errorf("the totals are %v", totals)
	}
}
