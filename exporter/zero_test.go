package exporter

import (
	"bytes"
	"io"
	"testing"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
)

func TestZeroOptionsWork(t *testing.T) {
	h := example()
	for _, write := range []writer{WriteProfile, WriteBlocks} {
		for _, snapshot := range []*aggregate.Snapshot{h.Snapshot(everything), {}} {
			var file bytes.Buffer
			if err := write(&file, snapshot, ProfileOptions{}); err != nil {
				t.Fatal(err)
			}
			read(t, file.Bytes())
		}
	}
	collector, err := NewCollector(h, MetricsOptions{})
	if err == nil {
		err = gather(collector)
	}
	if err != nil {
		t.Error(err)
	}
	if got := Lines(nil, aggregate.Frame{File: h.File, Offset: 16})[0].Function + Lines(nil, aggregate.Frame{})[0].Function; got != "app+0x10[truncated]" {
		t.Errorf("frames without names read %s", got)
	}
}

func TestOtherZeroValuesAreErrors(t *testing.T) {
	of := func(p aggregate.ProcessSnapshot) *aggregate.Snapshot {
		return &aggregate.Snapshot{Processes: []aggregate.ProcessSnapshot{p}}
	}
	_, noSource := NewCollector(nil, MetricsOptions{})
	_, negative := NewCollector(example(), MetricsOptions{MaxStacks: -1})
	for name, err := range map[string]error{
		"source": noSource, "limit": negative, "collector": gather(&Collector{}),
		"snapshot": WriteProfile(io.Discard, nil, ProfileOptions{}),
		"site":     WriteProfile(io.Discard, of(aggregate.ProcessSnapshot{Sites: []aggregate.Site{{}}}), ProfileOptions{}),
		"block":    WriteBlocks(io.Discard, of(aggregate.ProcessSnapshot{Blocks: []aggregate.Block{{Stack: &aggregate.Stack{}}}}), ProfileOptions{}),
	} {
		if err == nil {
			t.Errorf("%s: no error", name)
		}
	}
}

func gather(collector *Collector) error {
	defer collector.Close()
	registry := prometheus.NewRegistry()
	registry.MustRegister(collector)
	_, err := registry.Gather()
	return err
}
