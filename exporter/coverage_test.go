package exporter

import (
	"bytes"
	"math"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

// inWindows has two workers that each allocate 1,000 bytes a second, watched for different shares of it.
func inWindows() *testheap.Heap {
	h := testheap.New(aggregate.Options{})
	for i, sampled := range []time.Duration{10 * time.Millisecond, 500 * time.Millisecond} {
		p := h.Start(aggregate.ProcessInfo{PID: i + 1, Comm: "worker", Partial: true})
		h.Alloc(p, uint64(sampled.Milliseconds()), "spin")
		p.Cover(sampled, time.Second)
	}
	h.Advance(time.Second)
	return h
}

func TestAFileSaysWhatItCovers(t *testing.T) {
	h := inWindows()
	for _, details := range []bool{false, true} {
		var file bytes.Buffer
		if err := WriteProfile(&file, h.Snapshot(everything), ProfileOptions{Names: h, Details: details}); err != nil {
			t.Fatal(err)
		}
		saved := read(t, file.Bytes())
		if p := saved.Snapshot.Processes; p[0].Coverage.Share() != 0.01 || p[1].Coverage.Share() != 0.5 {
			t.Errorf("the coverages are %v and %v", p[0].Coverage, p[1].Coverage)
		}
		if !slices.Contains(saved.Profile.Comments, "allocprof: coverage=25.5% (processes were sampled for 0.510 s of 2.000 s)") {
			t.Errorf("the comments are %q", saved.Profile.Comments)
		}
	}
}

func TestTheRateInWindowsIsExported(t *testing.T) {
	next := scraper(t, inWindows(), MetricsOptions{})
	for range 2 {
		if rate := next().having("alloc_bytes_per_second", "function=spin").sum(); math.Abs(rate-2000) > 1e-6 {
			t.Errorf("the rate is %v, want 2000", rate)
		}
	}
}
