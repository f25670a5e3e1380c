package push

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
	"github.com/allocprof/allocprof/internal/model/pprofile"
)

// series is one profile with its labels. Each goes in a request of its own: a server stores the
// series of a batch one by one, so the retry of a batch that failed in part would count some twice.
type series struct {
	// key is the same for series of equal labels.
	key      string
	body     []byte
	unpacked int
	attempts int
}

// encoder makes the series of one snapshot.
type encoder struct {
	snapshot  *aggregate.Snapshot
	options   Options
	names     *model.Namer
	series    []*series
	oversized int
}

// encode returns a series for each set of labels, or several where one would be over the limits.
// oversized counts the stacks that are over them alone.
func encode(snapshot *aggregate.Snapshot, names exporter.Resolver, options Options) (all []*series, oversized int, err error) {
	// Services share libraries, so name each frame once.
	e := encoder{snapshot: snapshot, options: options, names: model.NewNamer(names)}
	blocks, pages := model.Split(snapshot)
	for _, process := range model.Merge(blocks.Processes, false) {
		err = cmp.Or(err, e.addAll(labelset.Of(process.ProcessInfo, options.Labels), process.Sites, model.GoMeasures))
	}
	for _, process := range model.Merge(pages.Processes, false) {
		byKind := map[aggregate.Memory][]aggregate.Site{}
		for _, site := range process.Sites {
			byKind[site.Stack.Memory] = append(byKind[site.Stack.Memory], site)
		}
		for _, kind := range slices.Sorted(maps.Keys(byKind)) {
			labels := labelset.Of(process.ProcessInfo, options.Labels)
			labels[labelset.Memory.Name] = string(kind)
			err = cmp.Or(err, e.addAll(labels, byKind[kind], []*model.Measure{model.Resident}))
		}
	}
	return e.series, e.oversized, err
}

func (e *encoder) addAll(labels labelset.Set, all []aggregate.Site, measures []*model.Measure) error {
	labels["service_name"] = labels.Service()
	first := len(e.series)
	for sites := range slices.Chunk(all, e.options.MaxSamples) {
		if err := e.add(labels, sites, measures, first); err != nil {
			return err
		}
	}
	return nil
}

// add appends the series of some sites. Those of the same labels start at index first.
func (e *encoder) add(labels labelset.Set, sites []aggregate.Site, measures []*model.Measure, first int) error {
	builder, row := pprofile.NewBuilder(e.snapshot, measures...), &model.Row{}
	for _, row.Site = range sites {
		builder.Add(e.names, row)
	}
	p, err := builder.Profile()
	if err != nil {
		return err
	}
	// The time stays the end of the span, when the live bytes were counted.
	p.DurationNanos = e.snapshot.Time.Sub(e.snapshot.Start).Nanoseconds()
	// Profiles with the same labels and time would be taken for copies of each other.
	if part := len(e.series) - first; part > 0 {
		labels["part"] = strconv.Itoa(part + 1)
	}
	body, unpacked, err := e.options.Protocol.marshal(labels, p)
	switch {
	case err != nil:
		return err
	case unpacked <= e.options.MaxBytes:
		e.series = append(e.series, &series{key: labels.Key(), body: body, unpacked: unpacked})
		return nil
	case len(sites) == 1:
		e.oversized++
		return nil
	}
	if err := e.add(labels, sites[:len(sites)/2], measures, first); err != nil {
		return err
	}
	return e.add(labels, sites[len(sites)/2:], measures, first)
}
