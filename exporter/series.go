package exporter

import (
	"cmp"
	"iter"
	"maps"
	"math"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/lru"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

const (
	// maxLabelSets limits the label sets that have an "other" series, or target series, of their own.
	maxLabelSets = 500
	// linger is how long series outlast their processes, so that every scraper sees the last values.
	linger = 10 * time.Minute
	// activityWindow is the time constant of the recent allocation by which stacks are ranked.
	activityWindow = 5 * time.Minute
	// A stack takes another's place only if it is in this share of the limit, by live bytes or by
	// recent allocation. The two shares leave room over, so that near equals do not keep swapping.
	entryShare = 0.4
	// retiredBytes is the memory for the counters of series that have left, about 10,000 of them.
	retiredBytes = 4 << 20
)

// group is the processes that have the same labels.
type group struct {
	key    string
	labels labelset.Set
	descs  map[model.Metric]*prometheus.Desc
	// seen is when it last had a running process or allocated.
	seen time.Time
	// hooked says that its live blocks are followed, and everHooked that they have been.
	hooked, everHooked bool
	// rest is its series for "other", if it has one.
	rest *series
	top  map[uint64]*series
}

// series is one stack in one group, or a candidate to be one.
type series struct {
	group   *group
	id      uint64
	ofPages bool
	// name is set while it is exported; stack, only during an update.
	name  *stackName
	stack *aggregate.Stack

	// fresh is what was allocated since the last update, and is not yet in allocated.
	allocated, fresh aggregate.Estimate
	// sites are those of the latest update, until it is collected. held is the sum of their gauges.
	sites              []*aggregate.Site
	held, recent, rate float64
	rank               int
}

type retiredKey struct {
	group, stack string
}

// seriesTable chooses the stacks that have series, and keeps their counters.
type seriesTable struct {
	options MetricsOptions
	groups  map[string]*group
	top     []*series
	rests   int
	// overflow takes the bytes of groups that have no room for an "other" series.
	overflow  *group
	evictions uint64
	// retired lets a series that comes back go on from where it stopped.
	retired *lru.Cache[retiredKey, aggregate.Estimate]
}

var otherName = &stackName{other, other, other}

func newSeriesTable(options MetricsOptions) *seriesTable {
	return &seriesTable{
		options: options, groups: map[string]*group{},
		retired: lru.New[retiredKey, aggregate.Estimate](retiredBytes),
	}
}

func (t *seriesTable) all() iter.Seq[*series] {
	return func(yield func(*series) bool) {
		for _, g := range t.groups {
			if g.rest != nil && !yield(g.rest) {
				return
			}
		}
		slices.Values(t.top)(yield)
	}
}

func (t *seriesTable) use() map[string]aggregate.TableUse {
	return map[string]aggregate.TableUse{
		"metrics_stacks":     {Used: uint64(len(t.top)), Limit: uint64(t.options.MaxStacks)},
		"metrics_label_sets": {Used: uint64(t.rests), Limit: maxLabelSets},
	}
}

// update takes in what was allocated since the last time, and what is resident.
func (t *seriesTable) update(snapshot, pages *aggregate.Snapshot) {
	decay := math.Exp(-snapshot.Time.Sub(snapshot.Start).Seconds() / activityWindow.Seconds())
	for s := range t.all() {
		s.sites, s.held, s.recent, s.rate = nil, 0, s.recent*decay, 0
	}
	processes := slices.Concat(snapshot.Processes, pages.Processes)
	present, sets := make([]*group, len(processes)), labelset.Cache{Fixed: t.options.Labels}
	for i, process := range processes {
		present[i] = t.group(sets.Of(process.ProcessInfo))
		present[i].seen, present[i].hooked = snapshot.Time, false
	}
	for i, process := range snapshot.Processes {
		present[i].hooked, present[i].everHooked = present[i].hooked || hasHook(process), true
	}
	t.expire(snapshot.Time.Add(-linger))

	ranked, measures := slices.Clone(t.top), gauges()
	for i, process := range processes {
		g := present[i]
		if g.rest == nil && t.rests < maxLabelSets {
			t.addRest(g)
		}
		for j := range process.Sites {
			site := &process.Sites[j]
			s := g.top[site.Stack.ID]
			if s == nil {
				s = &series{group: g, id: site.Stack.ID, stack: site.Stack, ofPages: site.Stack.Memory != ""}
				g.top[s.id], ranked = s, append(ranked, s)
			}
			s.fresh, s.sites = s.fresh.Plus(site.Allocated), append(s.sites, site)
			for _, m := range measures {
				s.held += m.Site(site).Bytes
			}
			s.recent += site.Allocated.Bytes
		}
	}
	t.choose(ranked)
	for _, s := range ranked {
		into := s
		if s.name == nil {
			delete(s.group.top, s.id)
			into = t.restOf(s.group)
			into.sites = append(into.sites, s.sites...)
		}
		into.allocated = into.allocated.Plus(s.fresh)
		s.fresh, s.stack = aggregate.Estimate{}, nil
	}
	for key, g := range t.groups {
		if len(g.top) == 0 && g.rest == nil {
			delete(t.groups, key)
		}
		// A map keeps its room, and any group may have had thousands of candidates.
		top := make(map[uint64]*series, len(g.top))
		maps.Copy(top, g.top)
		g.top = top
	}
}

// addRates gives each site's rate to the series that counts its bytes. It follows update.
func (t *seriesTable) addRates(snapshot *aggregate.Snapshot) {
	for _, process := range snapshot.Processes {
		g := t.groups[labelset.Of(process.ProcessInfo, t.options.Labels).Key()]
		if g == nil {
			continue
		}
		for _, site := range process.Sites {
			if s := cmp.Or(g.top[site.Stack.ID], g.rest); s != nil {
				s.rate += site.AllocRate
			}
		}
	}
}

func (t *seriesTable) group(labels labelset.Set, key string) *group {
	if t.groups[key] == nil {
		t.groups[key] = &group{key: key, labels: labels, top: map[uint64]*series{}, descs: map[model.Metric]*prometheus.Desc{}}
	}
	return t.groups[key]
}

// restOf returns the series that counts a group's bytes outside the top.
func (t *seriesTable) restOf(g *group) *series {
	if g.rest != nil {
		return g.rest
	}
	if t.overflow == nil {
		labels := labelset.Of(aggregate.ProcessInfo{Comm: other}, t.options.Labels)
		t.overflow = t.group(labels, labels.Key())
	}
	if g.everHooked {
		t.overflow.hooked, t.overflow.everHooked = true, true
	}
	if t.overflow.rest == nil {
		t.addRest(t.overflow)
	}
	return t.overflow.rest
}

func (t *seriesTable) addRest(g *group) {
	g.rest = &series{group: g}
	t.rests++
	t.export(g.rest, otherName)
}

func (t *seriesTable) export(s *series, name *stackName) {
	s.name = name
	s.allocated, _ = t.retired.Get(retiredKey{s.group.key, name.id})
}

func (t *seriesTable) retire(s *series) {
	t.retired.Put(retiredKey{s.group.key, s.name.id}, s.allocated, len(s.group.key)+len(s.name.id))
	s.name = nil
}

// expire drops the series of groups that were last seen before a time.
func (t *seriesTable) expire(before time.Time) {
	for key, g := range t.groups {
		if !g.seen.Before(before) || g == t.overflow {
			continue
		}
		for _, s := range g.top {
			t.retire(s)
		}
		if g.rest != nil {
			t.retire(g.rest)
			t.rests--
		}
		delete(t.groups, key)
	}
	t.top = slices.DeleteFunc(t.top, func(s *series) bool { return s.name == nil })
}

// choose decides which of the present series and the candidates make the new top.
func (t *seriesTable) choose(all []*series) {
	limit := t.options.MaxStacks
	candidates := rank(all, limit)
	names := map[uint64]*stackName{}
	for _, s := range t.top {
		names[s.id] = s.name
	}
	slices.SortStableFunc(t.top, func(a, b *series) int { return cmp.Compare(a.rank, b.rank) })
	var entered []*series
	for _, s := range candidates {
		if s.stack.Frames[0] == aggregate.Other {
			continue
		}
		if len(t.top)+len(entered) >= limit {
			last := len(t.top) - 1
			if float64(s.rank) >= entryShare*float64(limit) || last < 0 || t.top[last].rank <= s.rank {
				break
			}
			t.retire(t.top[last])
			t.top = t.top[:last]
			t.evictions++
		}
		if names[s.id] == nil {
			names[s.id] = nameStack(t.options.Names, s.stack)
		}
		t.export(s, names[s.id])
		entered = append(entered, s)
	}
	t.top = append(t.top, entered...)
}

// rank gives each series its better place, by live bytes or by recent allocation. It returns the
// candidates that have a place below limit, the best first.
func rank(all []*series, limit int) []*series {
	type scored struct {
		*series
		score float64
	}
	for _, s := range all {
		s.rank = limit
	}
	order := make([]scored, len(all))
	for _, score := range []func(*series) float64{
		func(s *series) float64 { return s.held },
		func(s *series) float64 { return s.recent },
	} {
		for i, s := range all {
			order[i] = scored{s, score(s)}
		}
		slices.SortFunc(order, func(a, b scored) int { return cmp.Compare(b.score, a.score) })
		for place, s := range order[:min(limit, len(order))] {
			if s.score > 0 {
				s.rank = min(s.rank, place)
			}
		}
	}
	var candidates []*series
	for _, s := range all {
		if s.name == nil && s.rank < limit {
			candidates = append(candidates, s)
		}
	}
	slices.SortFunc(candidates, func(a, b *series) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(b.held, a.held))
	})
	return candidates
}
