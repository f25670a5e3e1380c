//go:build collector

// Package collector pushes to the OpenTelemetry Collector's own receiver. That takes a minute to
// compile, so only `make test-collector` does.
package collector

import (
	"context"
	"fmt"
	"path"
	"slices"
	"strings"
	"testing"
	"time"

	"go.opentelemetry.io/collector/component"
	"go.opentelemetry.io/collector/component/componenttest"
	"go.opentelemetry.io/collector/confmap"
	"go.opentelemetry.io/collector/consumer/consumertest"
	"go.opentelemetry.io/collector/pdata/pprofile"
	"go.opentelemetry.io/collector/receiver"
	"go.opentelemetry.io/collector/receiver/otlpreceiver"
	"go.opentelemetry.io/collector/receiver/xreceiver"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/sink/push"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

func startReceiver(t *testing.T) (url string, sink *consumertest.ProfilesSink) {
	factory, address, sink := otlpreceiver.NewFactory().(xreceiver.Factory), testenv.FreeAddress(t), new(consumertest.ProfilesSink)
	config := factory.CreateDefaultConfig()
	if err := confmap.NewFromStringMap(map[string]any{"protocols::http::endpoint": address}).Unmarshal(config); err != nil {
		t.Fatal(err)
	}
	settings := receiver.Settings{ID: component.NewID(factory.Type()), TelemetrySettings: componenttest.NewNopTelemetrySettings()}
	r, err := factory.CreateProfiles(t.Context(), settings, config, sink)
	if err == nil {
		err = r.Start(t.Context(), componenttest.NewNopHost())
	}
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { r.Shutdown(context.Background()) })
	return "http://" + address, sink
}

// describe gives a line for each sample: its resource, type, value, duration and stack.
func describe(data pprofile.Profiles) (lines []string) {
	d := data.Dictionary()
	text := func(i int32) string { return d.StringTable().At(int(i)) }
	for _, resource := range data.ResourceProfiles().All() {
		attributes := resource.Resource().Attributes().AsRaw()
		for _, p := range resource.ScopeProfiles().At(0).Profiles().All() {
			for _, sample := range p.Samples().All() {
				var stack []string
				for _, index := range d.StackTable().At(int(sample.StackIndex())).LocationIndices().All() {
					location := d.LocationTable().At(int(index))
					function := d.FunctionTable().At(int(location.Lines().At(0).FunctionIndex()))
					stack = append(stack, text(function.NameStrindex())+"@"+path.Base(text(d.MappingTable().At(int(location.MappingIndex())).FilenameStrindex())))
				}
				lines = append(lines, fmt.Sprint(attributes, " ", text(p.SampleType().TypeStrindex()), "=", sample.Values().At(0), " ",
					text(p.SampleType().UnitStrindex()), " ", time.Duration(p.DurationNano()), " ", stack))
			}
		}
	}
	return lines
}

func TestTheReceiverReadsWhatWasSampled(t *testing.T) {
	url, sink := startReceiver(t)
	pusher, err := push.New(push.Options{URL: url, Protocol: push.OTLP{}, Labels: map[string]string{"host": "a"}})
	if err != nil {
		t.Fatal(err)
	}
	heap := testheap.New(aggregate.Options{Interval: 1})
	process := heap.Start(aggregate.ProcessInfo{PID: 1, Comm: "app", Labels: map[string]string{"pod": "web-1"}})
	heap.Alloc(process, 100, "keep")
	process.Free(heap.Alloc(process, 30, "drop"), time.Time{})
	process.Measure(aggregate.Usage{})
	process.AddPage(aggregate.Page{Key: 1, Size: 4096, Probability: 1, Frames: heap.Frames("recurse"), Memory: aggregate.StackMemory})
	process.Measure(aggregate.Usage{Anon: 4096})
	heap.Advance(15 * time.Second)
	stopped, stop := context.WithCancel(t.Context())
	stop()
	if err := pusher.Run(stopped, heap, heap); err != nil {
		t.Fatal(err)
	}

	var got []string
	for _, data := range sink.AllProfiles() {
		got = append(got, describe(data)...)
	}
	slices.Sort(got)
	const blocks = "map[comm:app host.name:a k8s.pod.name:web-1 service.name:app] "
	if want := []string{
		"map[comm:app host.name:a k8s.pod.name:web-1 memory:stack service.name:app] resident_space=4096 bytes 15s [recurse@app main@app]",
		blocks + "alloc_objects=1 count 15s [drop@app main@app]",
		blocks + "alloc_objects=1 count 15s [keep@app main@app]",
		blocks + "alloc_space=100 bytes 15s [keep@app main@app]",
		blocks + "alloc_space=30 bytes 15s [drop@app main@app]",
		blocks + "inuse_objects=1 count 15s [keep@app main@app]",
		blocks + "inuse_space=100 bytes 15s [keep@app main@app]",
	}; !slices.Equal(got, want) {
		t.Errorf("the receiver has\n%s", strings.Join(got, "\n"))
	}
}
