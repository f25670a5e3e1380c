package exporter

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

const (
	defaultMaxStacks = 500
	// maxStackLabel keeps the label stack within the 2,048 bytes that Mimir and Cortex allow.
	maxStackLabel = 2000
	// other stands in a label for all that was summed up to stay within a limit.
	other = "other"
)

// MetricsOptions configures a Collector.
type MetricsOptions struct {
	// Names may be nil, which leaves each frame as "file+0xoffset".
	Names Resolver
	// MaxStacks limits the pairs of label set and stack that have series of their own; 500 by default.
	MaxStacks int
	// Labels are added to every series.
	Labels map[string]string
}

// Collector gives a Source's top stacks and its health to Prometheus. Each allocated byte raises
// exactly one counter: its stack's if that is in the top at the time, else the one for "other".
type Collector struct {
	source  Source
	options MetricsOptions

	mu     sync.Mutex
	cursor aggregate.Cursor
	table  *seriesTable
	// accounts are the processes that had one at the last update.
	accounts []aggregate.ProcessSnapshot
}

var errNoSource = errors.New("the collector has no Source: give one to NewCollector")

// NewCollector returns a Collector, or the reason that the source or an option is not allowed.
func NewCollector(source Source, options MetricsOptions) (*Collector, error) {
	if source == nil {
		return nil, errNoSource
	}
	if options.MaxStacks < 0 {
		return nil, fmt.Errorf("MaxStacks is %d: give a positive number, or 0 for the default", options.MaxStacks)
	}
	if err := labelset.Check(options.Labels); err != nil {
		return nil, err
	}
	options.MaxStacks = cmp.Or(options.MaxStacks, defaultMaxStacks)
	return &Collector{source: source, options: options, table: newSeriesTable(options)}, nil
}

// Close stops the Source from counting for the collector.
func (c *Collector) Close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.cursor.Close()
}

// Describe sends nothing, since the names of labels vary with the processes.
func (c *Collector) Describe(chan<- *prometheus.Desc) {}

// Collect implements prometheus.Collector.
func (c *Collector) Collect(out chan<- prometheus.Metric) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if err := c.update(); err != nil {
		out <- prometheus.NewInvalidMetric(prometheus.NewInvalidDesc(err), err)
		return
	}

	info := prometheus.NewDesc("allocprof_stack_info", "The functions of a stack, root first, joined by semicolons.",
		[]string{"stack_id", "function", "stack"}, c.options.Labels)
	described := map[string]bool{}
	for s := range c.table.all() {
		s.collect(out)
		if name := s.name; !described[name.id] {
			described[name.id] = true
			out <- prometheus.MustNewConstMetric(info, prometheus.GaugeValue, 1, name.id, name.function, name.stack)
		}
	}
	e := emitter{out, c.options.Labels}
	e.counter("allocprof_metrics_evictions_total", "Stacks that lost their own series to a larger one.", float64(c.table.evictions))
	health := c.source.Health()
	e.tables(health.Tables, c.table.use())
	e.health(health)
	e.targets(health.Targets)
	e.memory(c.accounts)
	c.accounts = nil
}

func (c *Collector) update() error {
	if c.source == nil {
		return errNoSource
	}
	// The snapshot since the last scrape leaves out a stack that has had no window since.
	partial := c.source.Snapshot(aggregate.SnapshotOptions{Keep: func(info aggregate.ProcessInfo) bool { return info.Partial }})
	fresh := c.source.Snapshot(aggregate.SnapshotOptions{Since: &c.cursor, Resident: true})
	if err := cmp.Or(checkSnapshot(partial), checkSnapshot(fresh)); err != nil {
		return err
	}
	blocks, pages := model.Split(fresh)
	c.table.update(blocks, pages)
	c.accounts = pages.Processes
	c.table.addRates(partial)
	return nil
}

// stackName holds the labels of a stack. They are fixed while it has series, even if better names
// turn up, since a change would start new series.
type stackName struct{ id, function, stack string }

func nameStack(names Resolver, stack *aggregate.Stack) *stackName {
	functions := Functions(names, stack)
	length := 0
	for i := range functions {
		functions[i] = labelset.Value(functions[i])
		if length += len(functions[i]) + 1; length > maxStackLabel {
			functions = append(functions[:i], "…")
			break
		}
	}
	head := labelset.Value(model.NewNamer(names).Stack(stack).Head().Function)
	slices.Reverse(functions)
	return &stackName{stack.Label(), head, strings.Join(functions, ";")}
}

var allocRate = model.Metric{
	Name: "allocprof_alloc_bytes_per_second",
	Help: "Estimated bytes allocated in each second sampled, over about the last 10 s, in processes that are watched in windows.",
}

func (s *series) collect(out chan<- prometheus.Metric) {
	g := s.group
	emit := func(metric model.Metric, kind prometheus.ValueType, value float64, split *labelset.StackLabel, part string) {
		if metric.Name == "" {
			return
		}
		names, values := []string{"stack_id", "function"}, []string{s.name.id, s.name.function}
		if split != nil {
			names, values = append(names, split.Name), append(values, part)
		}
		if g.descs[metric] == nil {
			g.descs[metric] = prometheus.NewDesc(metric.Name, metric.Help, names, without(g.labels, names...))
		}
		out <- prometheus.MustNewConstMetric(g.descs[metric], kind, value, values...)
	}
	if g.everHooked && !s.ofPages {
		emit(model.Allocated.BytesMetric, prometheus.CounterValue, s.allocated.Bytes, nil, "")
		emit(model.Allocated.ObjectsMetric, prometheus.CounterValue, s.allocated.Objects, nil, "")
	}
	for _, m := range gauges() {
		if !m.OfPages && (s.ofPages || !g.hooked) {
			continue
		}
		if m == model.Live && g.labels["coverage"] != "" {
			// Zero would be a wrong number for a process whose frees were missed. And the counter's rate
			// would be by the wall clock, which no query can scale: each process has its own coverage.
			emit(allocRate, prometheus.GaugeValue, s.rate, nil, "")
			continue
		}
		for part, e := range s.sums(m) {
			emit(m.BytesMetric, prometheus.GaugeValue, e.Bytes, m.SplitBy, part)
			emit(m.ObjectsMetric, prometheus.GaugeValue, e.Objects, m.SplitBy, part)
		}
	}
	s.sites = nil
}

// without lets a series' own labels win over fixed ones whose names are not reserved.
func without(labels map[string]string, names ...string) prometheus.Labels {
	labels = maps.Clone(labels)
	maps.DeleteFunc(labels, func(name, _ string) bool { return slices.Contains(names, name) })
	return labels
}

// gauges are the measures whose series are read from each scrape's snapshot.
func gauges() []*model.Measure {
	return slices.DeleteFunc(slices.Clone(model.HeapMeasures), func(m *model.Measure) bool { return m.Cumulative || m.BytesMetric.Name == "" })
}

// sums adds a gauge up for each value of its SplitBy label, or else under "".
func (s *series) sums(m *model.Measure) map[string]aggregate.Estimate {
	sums := map[string]aggregate.Estimate{"": {}}
	for _, site := range s.sites {
		part := ""
		if m.SplitBy != nil {
			part = m.SplitBy.Get(site.Stack)
		}
		sums[part] = sums[part].Plus(*m.Site(site))
	}
	if m.SplitBy != nil && sums[""].Bytes == 0 {
		delete(sums, "")
	}
	return sums
}
