package model_test

import (
	"bytes"
	"io"
	"slices"
	"strings"
	"testing"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/common/expfmt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/web"
)

// pages is a run with one stack that has so many bytes of two kinds of memory.
type pages float64

func (pages) Health() aggregate.Health { return aggregate.Health{} }

func (bytes pages) Snapshot(aggregate.SnapshotOptions) *aggregate.Snapshot {
	process := aggregate.ProcessSnapshot{ProcessInfo: aggregate.ProcessInfo{PID: 1, Comm: "app"}}
	for i, memory := range []aggregate.Memory{aggregate.AnonMemory, aggregate.SharedMemory} {
		stack := &aggregate.Stack{ID: uint64(i + 1), Frames: []aggregate.Frame{aggregate.Lost}, Memory: memory}
		process.Sites = append(process.Sites, aggregate.Site{Stack: stack, Resident: aggregate.Estimate{Bytes: float64(bytes)}})
	}
	return &aggregate.Snapshot{Processes: []aggregate.ProcessSnapshot{process}}
}

func TestAMeasureAndALabelNeedOnlyTheirTables(t *testing.T) {
	label := &labelset.StackLabel{Name: "flavour",
		Get: func(s *aggregate.Stack) string { return string(s.Memory) },
		Set: func(s *aggregate.Stack, value string) { s.Memory = aggregate.Memory(value) }}
	measure := &model.Measure{Name: "extra", Title: "Extra bytes by stack", Storage: model.Storage{
		Site:  func(s *aggregate.Site) *aggregate.Estimate { return &s.Resident },
		Space: "extra_space", BytesMetric: model.Metric{Name: "extra_bytes"}, SplitBy: label, OfPages: true,
	}}
	measures, labels := model.HeapMeasures, labelset.StackLabels
	t.Cleanup(func() { model.HeapMeasures, labelset.StackLabels = measures, labels })
	model.HeapMeasures = []*model.Measure{model.Live, model.Allocated, measure}
	labelset.StackLabels = append(slices.Clip(labels), label)

	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	var files [2]*model.Profile
	for i, run := range []pages{100, 300} {
		var file bytes.Buffer
		must(exporter.WriteProfile(&file, run.Snapshot(aggregate.SnapshotOptions{}), exporter.ProfileOptions{Details: true, Types: exporter.AllTypes}))
		saved, err := exporter.Read(&file)
		must(err)
		files[i] = report.FromSaved("heap.pb.gz", saved)
	}
	profiles := files[1:]
	change, err := diff.Compare(files[0], files[1], measure)
	must(err)
	collector, err := exporter.NewCollector(pages(300), exporter.MetricsOptions{})
	must(err)
	registry := prometheus.NewRegistry()
	must(registry.Register(collector))
	families, err := registry.Gather()
	must(err)

	for want, write := range map[string]func(io.Writer) error{
		"Top stacks by extra bytes":      func(w io.Writer) error { return report.WriteText(w, profiles[0]) },
		"[lost] 600":                     func(w io.Writer) error { return report.Options{}.WriteFolded(w, profiles[0], measure) },
		`"flavour":"shared"`:             func(w io.Writer) error { return report.Options{}.WriteJSON(w, profiles[0], measure) },
		`"title":"Extra bytes by stack"`: func(w io.Writer) error { return web.WriteReport(w, profiles) },
		`"change_bytes": 400`:            change.WriteJSON,
		`extra_bytes{comm="app",flavour="shared",function="[lost]",stack_id="0000000000000002"} 300`: func(w io.Writer) error {
			for _, family := range families {
				if _, err := expfmt.MetricFamilyToText(w, family); err != nil {
					return err
				}
			}
			return nil
		},
	} {
		var text strings.Builder
		must(write(&text))
		if !strings.Contains(text.String(), want) {
			t.Errorf("no %s in %.2000s", want, &text)
		}
	}
}
