package model

import (
	"fmt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// Measure is one way to weigh a stack. Its definition below is all that the files, metrics and views know of it.
type Measure struct {
	// Name is the word for it in flags, routes and JSON.
	Name string `json:"key"`
	// Label, Title, Hint and WhenEmpty are the page's words.
	Label     string `json:"label"`
	Title     string `json:"title"`
	Hint      string `json:"hint"`
	WhenEmpty string `json:"whenEmpty"`
	Storage   `json:"-"`
}

// Storage says where a measure is kept, and under which names it leaves allocprof.
type Storage struct {
	// Site finds it in a site. The measures of a diff have row instead.
	Site func(*aggregate.Site) *aggregate.Estimate
	row  func(*Row) *aggregate.Estimate
	// Objects and Space are its pprof sample types, in count and in bytes. Either may be empty.
	Objects, Space string
	// Variance is the key of its variance in a file's details. Without one, the whole estimate is there under Name.
	Variance string
	// Rate, if set, finds its recent change in bytes a second, and RateKey is the key of that in the details.
	Rate    func(*aggregate.Site) *float64
	RateKey string
	// OfPages is set if the sites of pages have it, and not those of blocks.
	OfPages bool
	// Cumulative is set for a counter. The others are gauges.
	Cumulative bool
	// BytesMetric and ObjectsMetric are its Prometheus series, if any. A gauge's are split by SplitBy, if set.
	BytesMetric, ObjectsMetric Metric
	SplitBy                    *labelset.StackLabel
	// Heading replaces "Top stacks by NAME bytes" in the summary, where a Minor measure gets fewer rows.
	Heading string
	Minor   bool
}

// Metric is a Prometheus series.
type Metric struct{ Name, Help string }

// The measures of each kind of profile, the default first.
var (
	HeapMeasures = []*Measure{Live, Allocated, Peak, ShortLived, Resident}
	DiffMeasures = []*Measure{Added, Freed, Kept}
	// GoMeasures are those of Go's heap profile, in the order that scrapers and Pyroscope expect.
	GoMeasures = []*Measure{Allocated, Live}
)

// The table of measures.
var (
	Live = &Measure{"live", "Live", "Live bytes by stack", "not yet freed",
		"No sampled block is live. Allocated has those that were freed.", Storage{
			Site: func(s *aggregate.Site) *aggregate.Estimate { return &s.Live },
			Rate: func(s *aggregate.Site) *float64 { return &s.Growth }, RateKey: "growth",
			Objects: "inuse_objects", Space: "inuse_space", Variance: "inuse_variance",
			BytesMetric:   Metric{"allocprof_inuse_bytes", "Estimated bytes allocated since the attach and not freed, in running processes."},
			ObjectsMetric: Metric{"allocprof_inuse_objects", "Estimated blocks allocated since the attach and not freed, in running processes."},
		}}
	Allocated = &Measure{"allocated", "Allocated", "Allocated bytes by stack", "freed or not", "No allocation was sampled.", Storage{
		Site: func(s *aggregate.Site) *aggregate.Estimate { return &s.Allocated },
		Rate: func(s *aggregate.Site) *float64 { return &s.AllocRate }, RateKey: "alloc_rate",
		Objects: "alloc_objects", Space: "alloc_space", Variance: "alloc_variance", Cumulative: true,
		BytesMetric:   Metric{"allocprof_alloc_bytes_total", "Estimated bytes allocated."},
		ObjectsMetric: Metric{"allocprof_alloc_objects_total", "Estimated blocks allocated."},
	}}
	Peak = &Measure{"peak", "Peak", "Live bytes at the heap's peak", "when the heap was largest", "No sampled block has been live yet.", Storage{
		Site: func(s *aggregate.Site) *aggregate.Estimate { return &s.Peak }, Space: "peak_space", Heading: "Live at the peak", Minor: true,
	}}
	ShortLived = &Measure{"short_lived", "Short-lived", "Short-lived bytes by stack", "freed soon after birth",
		"No sampled block was freed soon after it was allocated.", Storage{
			Site:    func(s *aggregate.Site) *aggregate.Estimate { return &s.ShortLived },
			Heading: fmt.Sprintf("Short-lived: freed within %s", aggregate.ShortLife), Cumulative: true, Minor: true,
		}}
	Resident = &Measure{"resident", "Resident", "Resident bytes by the stack that touched them", "pages in memory", "No page is resident.", Storage{
		Site: func(s *aggregate.Site) *aggregate.Estimate { return &s.Resident },
		Rate: func(s *aggregate.Site) *float64 { return &s.ResidentGrowth }, RateKey: "resident_growth",
		Space: "resident_space", Variance: "resident_variance", SplitBy: labelset.Memory, OfPages: true,
		BytesMetric: Metric{"allocprof_resident_bytes", "Estimated resident bytes, by the stack that made them so, in running processes."},
	}}

	Retained = &Measure{"retained", "Retained", "Retained bytes by holder", "from each root to what it holds", "The scan found no blocks.", Storage{
		Site: Live.Site, Objects: Live.Objects, Space: Live.Space,
	}}

	Changed = &Measure{"change", "Change", "Change by stack", "from the first to the second", "Nothing changed.", Storage{
		row: func(r *Row) *aggregate.Estimate { return &r.Changed }, Objects: "change_objects", Space: "change_space", Heading: "Top stacks by change",
	}}
	Added = &Measure{"added", "Added", "Added bytes by stack", "only in the second", "Nothing was added.", Storage{
		row: func(r *Row) *aggregate.Estimate { return &r.Added }, Objects: "added_objects", Space: "added_space",
	}}
	Freed = &Measure{"freed", "Freed", "Freed bytes by stack", "only in the first", "Nothing was freed.", Storage{
		row: func(r *Row) *aggregate.Estimate { return &r.Freed }, Objects: "freed_objects", Space: "freed_space",
	}}
	Kept = &Measure{"kept", "Kept", "Kept bytes by stack", "in both", "Nothing was kept.", Storage{
		row: func(r *Row) *aggregate.Estimate { return &r.Kept }, Objects: "kept_objects", Space: "kept_space",
	}}
)

// Of finds the measure in a row.
func (m *Measure) Of(row *Row) *aggregate.Estimate {
	if m.row != nil {
		return m.row(row)
	}
	return m.Site(&row.Site)
}

// Bytes is a row's weight.
func (m *Measure) Bytes(row *Row) float64 { return m.Of(row).Bytes }
