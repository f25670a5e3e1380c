package exporter

import (
	"cmp"
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// maxSkipSeries limits the pairs of comm and reason among skipped processes.
const maxSkipSeries = 200

// emitter sends metrics with the fixed labels. Further labels are given as name, value, name, ...
type emitter struct {
	out   chan<- prometheus.Metric
	fixed map[string]string
}

func (e emitter) counter(name, help string, value float64, labels ...string) {
	e.emit(prometheus.CounterValue, name, help, value, labels)
}

func (e emitter) gauge(name, help string, value float64, labels ...string) {
	e.emit(prometheus.GaugeValue, name, help, value, labels)
}

func (e emitter) emit(kind prometheus.ValueType, name, help string, value float64, pairs []string) {
	var names, values []string
	for pair := range slices.Chunk(pairs, 2) {
		names, values = append(names, pair[0]), append(values, labelset.Value(pair[1]))
	}
	e.out <- prometheus.MustNewConstMetric(prometheus.NewDesc(name, help, names, without(e.fixed, names...)), kind, value, values...)
}

func (e emitter) tables(sets ...map[string]aggregate.TableUse) {
	for _, tables := range sets {
		for name, use := range tables {
			e.gauge("allocprof_table_used", "Entries, or bytes, in a bounded table.", float64(use.Used), "table", name)
			e.gauge("allocprof_table_limit", "What a bounded table can hold.", float64(use.Limit), "table", name)
		}
	}
}

func (e emitter) health(h aggregate.Health) {
	e.gauge("allocprof_sampler_info", "How probes attach.", 1, "mechanism", h.Mechanism)
	e.counter("allocprof_calls_total", "Allocator calls that trapped. The inline hook counts none.", float64(h.Calls))
	e.counter("allocprof_samples_total", "Allocations that were recorded.", float64(h.Samples))
	e.counter("allocprof_sampled_bytes_total", "Bytes that all samples stand for.", h.Bytes)
	e.counter("allocprof_thinned_samples_total", "Samples that also stand for others, left out in a burst or above -max-rate.", float64(h.Thinned))
	e.counter("allocprof_truncated_stacks_total", "Samples whose stack could not be finished.", float64(h.Truncated))
	e.counter("allocprof_page_samples_total", "Pages that were recorded.", float64(h.PageSamples))
	e.counter("allocprof_thinned_page_samples_total", "Those that also stand for others, left out in a burst or above -max-rate.", float64(h.PagesThinned))
	e.counter("allocprof_truncated_page_stacks_total", "Faults whose stack could not be finished.", float64(h.PagesTruncated))
	e.counter("allocprof_unchecked_pages_total", "Sampled pages whose process exited before they were seen to be resident.", float64(h.PagesUnchecked))
	if h.Samples > 0 {
		e.gauge("allocprof_achieved_interval_bytes", "Mean bytes that a sample stands for, since the start.", h.Bytes/float64(h.Samples))
	}
	for reason, count := range h.Drops {
		e.counter("allocprof_drops_total", "Events that were lost.", float64(count), "reason", reason)
	}
	e.counter("allocprof_folded_processes_total", "Ended processes that were summed up with others.", float64(h.FoldedProcesses))
	e.counter("allocprof_expired_sites_total", "Stacks whose allocated bytes moved to [expired].", float64(h.ExpiredSites))
	e.counter("allocprof_gaps_total", "Times that a process ran before its probes were live.", float64(h.Gaps))
	e.counter("allocprof_gap_seconds_total", "Time that processes ran before their probes were live.", h.GapTime.Seconds())
	e.counter("allocprof_hook_cpu_seconds_total", "Estimated CPU time that hooks have cost all targets.", h.Cost.Seconds())
	for _, kind := range []aggregate.ExitKind{aggregate.ExitedNormally, aggregate.Signaled, aggregate.OOMKilled} {
		e.counter("allocprof_process_exits_total", "Profiled processes that have ended, by how.", float64(h.Exits[kind]), "cause", string(kind))
	}
	for cause, count := range h.Postmortems {
		e.counter("allocprof_postmortems_total", "Last profiles kept of processes that died.", float64(count), "cause", cause)
	}
}

func (e emitter) targets(targets []aggregate.Target) {
	type worst struct {
		labels                   labelset.Set
		cost, cpuRatio, coverage float64
	}
	// Pointers, since thousands of large records are slow to sort.
	order, sets := pointers(targets), labelset.Cache{Fixed: e.fixed}
	slices.SortFunc(order, func(a, b *aggregate.Target) int {
		return cmp.Or(cmp.Compare(b.Cost, a.Cost), cmp.Compare(a.Coverage, b.Coverage), cmp.Compare(a.PID, b.PID))
	})
	byLabels := map[string]worst{}
	hooked, skipped, pagesOnly := map[[2]string]int{}, map[[2]string]int{}, map[[2]string]int{}
	count := func(counts map[[2]string]int, comm, reason string) {
		key := [2]string{labelset.Value(comm), labelset.Value(reason)}
		if counts[key] == 0 && len(counts) >= maxSkipSeries {
			key = [2]string{other, other}
		}
		counts[key]++
	}
	for _, target := range order {
		if target.Skipped != "" {
			count(skipped, target.Comm, target.Skipped)
			continue
		}
		if target.PagesOnly != "" {
			count(pagesOnly, target.Comm, target.PagesOnly)
		}
		hooked[[2]string{target.Hook, labelset.Value(target.Allocator)}]++
		if target.Hook == aggregate.NoHook { // these series are of the hook
			continue
		}
		// A series must not end when its processes go over to windows: that is what it is there to show.
		labels, key := sets.Of(aggregate.ProcessInfo{Comm: target.Comm, Labels: target.Labels})
		if _, ok := byLabels[key]; !ok && len(byLabels) >= maxLabelSets {
			labels, key = sets.Of(aggregate.ProcessInfo{Comm: other})
		}
		w, ok := byLabels[key]
		if !ok {
			w = worst{labels, target.Cost, target.CPURatio, target.Coverage}
		}
		w.coverage = min(w.coverage, target.Coverage)
		byLabels[key] = w
	}
	for key, count := range hooked {
		e.gauge("allocprof_profiled_processes", "Running processes that are profiled.", float64(count), "hook", key[0], "allocator", key[1])
	}
	for key, count := range skipped {
		e.gauge("allocprof_skipped_processes", "Running processes that are not profiled.", float64(count), "comm", key[0], "reason", key[1])
	}
	for key, count := range pagesOnly {
		e.gauge("allocprof_pages_only_processes", "Running processes that have no hook on their allocator.", float64(count), "comm", key[0], "reason", key[1])
	}
	for _, w := range byLabels {
		own := emitter{e.out, w.labels}
		own.gauge("allocprof_target_cost_ratio", "Share of a core that the hook took over the last 10 s, in the costliest process.", w.cost)
		own.gauge("allocprof_target_cpu_ratio", "The same cost as a share of that process's own CPU time.", w.cpuRatio)
		own.gauge("allocprof_target_coverage_ratio", "Share of time that the hook was live, in the least covered process.", w.coverage)
	}
}

func pointers[T any](values []T) []*T {
	all := make([]*T, len(values))
	for i := range values {
		all[i] = &values[i]
	}
	return all
}

// memory sums the kernel's counts by label set. Each process counts all that it shares, as in ps.
func (e emitter) memory(processes []aggregate.ProcessSnapshot) {
	type sum struct {
		labels labelset.Set
		aggregate.Usage
	}
	add := func(to *sum, u aggregate.Usage) {
		to.Anon, to.Shared, to.File, to.Swap = to.Anon+u.Anon, to.Shared+u.Shared, to.File+u.File, to.Swap+u.Swap
	}
	byKey, sets := map[string]*sum{}, labelset.Cache{Fixed: e.fixed}
	for i := range processes {
		if p := &processes[i]; p.Account != nil {
			labels, key := sets.Of(p.ProcessInfo)
			if byKey[key] == nil {
				byKey[key] = &sum{labels: labels}
			}
			add(byKey[key], p.Account.Now)
		}
	}
	otherLabels, otherKey := sets.Of(aggregate.ProcessInfo{Comm: other})
	rest := cmp.Or(byKey[otherKey], &sum{labels: otherLabels})
	delete(byKey, otherKey)
	sums := slices.SortedFunc(maps.Values(byKey), func(a, b *sum) int { return cmp.Compare(b.RSS(), a.RSS()) })
	for ; len(sums) > maxLabelSets; sums = sums[:len(sums)-1] {
		add(rest, sums[len(sums)-1].Usage)
	}
	if rest.RSS() > 0 {
		sums = append(sums, rest)
	}
	for _, s := range sums {
		for kind, bytes := range map[string]uint64{"anon": s.Anon, "shared": s.Shared, "file": s.File, "swap": s.Swap} {
			emitter{e.out, s.labels}.gauge("allocprof_process_memory_bytes", "The kernel's count of the processes' memory.", float64(bytes), "kind", kind)
		}
	}
}
