package report

import (
	"bufio"
	"encoding/json"
	"fmt"
	"io"
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/labelset"
)

// WriteFolded writes a line for each stack, "root;…;leaf BYTES", as flame graph tools read them.
// Where there are several processes, the root is the process's name. With ByThread, the thread's is next.
func (o Options) WriteFolded(w io.Writer, r *model.Profile, measure *model.Measure) error {
	threadName := r.ThreadNames()
	stacks := model.GroupBy(r.Rows, func(row *model.Row) model.Key {
		names := row.Functions()
		if o.ByThread {
			names = append(names, threadName(row))
		}
		if len(r.Processes) > 1 {
			names = append(names, row.Process.Comm)
		}
		slices.Reverse(names)
		for i, name := range names {
			// The format has no escapes, and Rust's array types hold a semicolon.
			names[i] = strings.ReplaceAll(name, ";", ",")
		}
		return model.Key{Function: strings.Join(names, ";")}
	})
	out := bufio.NewWriter(w)
	for _, stack := range model.Top(stacks, measure.Bytes) {
		if bytes := math.Round(measure.Bytes(&stack.Row)); bytes != 0 {
			fmt.Fprintf(out, "%s %.0f\n", stack.Key.Function, bytes)
		}
	}
	return out.Flush()
}

// WriteJSON writes the report: the summary's rows and threads, and the stacks, each in the order of a measure.
// Scripts take a stack for a call of the allocator, so one of pages is listed only for their measure, or as a suspect.
func (o Options) WriteJSON(w io.Writer, r *model.Profile, measure *model.Measure) error {
	// One byte more keeps the rows that have none.
	figure := func(row *model.Row) float64 { return math.Abs(measure.Bytes(row)) + 1 }
	stacks := slices.DeleteFunc(model.Ranked(r.Rows, figure), func(row *model.Row) bool {
		return row.Memory() != "" && !measure.OfPages && r.Kind != model.KindDiff && row.Suspect == nil
	})
	return writeJSON(w, r, model.Top(o.Groups(r), figure), model.Top(r.Threads(), figure), stacks)
}

// WriteSuspects is WriteJSON with the leak suspects as its rows. Each is also one stack, its largest, with the figures of all.
func WriteSuspects(w io.Writer, r *model.Profile) error {
	suspects := model.Suspects(r.Groups())
	stacks := make([]*model.Row, len(suspects))
	for i, g := range suspects {
		stacks[i] = &g.Row
	}
	return writeJSON(w, r, suspects, nil, stacks)
}

type jsonHeader struct {
	Kind      string                  `json:"kind"`
	Start     time.Time               `json:"start,omitzero"`
	Time      time.Time               `json:"time,omitzero"`
	Interval  uint64                  `json:"interval,omitzero"`
	Total     map[string]jsonEstimate `json:"total"`
	Account   *Account                `json:"account,omitempty"`
	Sampler   []Finding               `json:"sampler,omitempty"`
	Processes []*model.Process        `json:"processes"`
	Threads   []map[string]any        `json:"threads,omitempty"`
	Rows      []map[string]any        `json:"rows"`
}

type jsonEstimate struct {
	Bytes   float64 `json:"bytes"`
	Objects float64 `json:"objects"`
	Margin  float64 `json:"margin"`
}

// writeJSON writes a row at a time: with their frames spelled out, the rows can be very large.
func writeJSON(w io.Writer, r *model.Profile, groups, threads []*model.Group, rows []*model.Row) error {
	header, err := json.Marshal(jsonHeader{r.Subject(), r.Start, r.Time, r.Interval, estimates(r, r.Total()),
		AccountOf(r), Findings(r), append([]*model.Process{}, r.Processes...), jsonGroups(r, threads), jsonGroups(r, groups)})
	if err != nil {
		return err
	}
	// A bufio.Writer keeps its first error for Flush.
	out := bufio.NewWriter(w)
	fmt.Fprintf(out, "%s,\"stacks\":[\n", header[:len(header)-1])
	encoder, buckets := json.NewEncoder(out), Buckets()
	for i, row := range rows {
		if i > 0 {
			out.WriteByte(',')
		}
		if err := encoder.Encode(jsonRow(r, row, buckets)); err != nil {
			return err
		}
	}
	out.WriteString("]}\n")
	return out.Flush()
}

func estimates(r *model.Profile, row *model.Row) map[string]jsonEstimate {
	estimates := map[string]jsonEstimate{}
	for _, measure := range r.Measures {
		e := measure.Of(row)
		estimates[measure.Name] = jsonEstimate{math.Round(e.Bytes), math.Round(e.Objects), math.Round(e.Margin())}
	}
	return estimates
}

func jsonGroups(r *model.Profile, groups []*model.Group) []map[string]any {
	all := make([]map[string]any, len(groups))
	for i, g := range groups {
		key := g.Key
		all[i] = map[string]any{"function": key.Function, "file": key.File, "line": key.Line, "memory": key.Memory, "thread": key.Thread}
		maps.DeleteFunc(all[i], func(_ string, value any) bool { return reflect.ValueOf(value).IsZero() })
		if key.Thread = ""; key.Function != "" {
			all[i]["row"], all[i]["processes"] = key.Hex(), max(g.Process.Count, 1)
			addSuspect(all[i], g.Suspect)
		}
		for name, estimate := range estimates(r, &g.Row) {
			all[i][name] = estimate
		}
	}
	return all
}

func addSuspect(fields map[string]any, s *aggregate.Suspect) {
	if s != nil {
		fields["suspect"] = map[string]float64{"grown": math.Round(s.Grown), "seconds": s.Over.Seconds()}
	}
}

func jsonRow(r *model.Profile, row *model.Row, buckets []string) map[string]any {
	fields := map[string]any{"pid": row.Process.PID, "comm": row.Process.Comm,
		"function": row.Head().Function, "row": row.Key().Hex(), "frames": row.Frames}
	if row.Thread != "" {
		fields[labelset.Thread] = row.Thread
	}
	for _, label := range labelset.StackLabels {
		if value := label.Get(row.Site.Stack); value != "" {
			fields[label.Name] = value
		}
	}
	for name, estimate := range estimates(r, row) {
		fields[name] = estimate
	}
	if r.Running() {
		fields["rate"], fields["growth"] = math.Round(row.AllocRate), math.Round(row.Growth+row.ResidentGrowth)
	}
	if row.Lifetimes != nil {
		fields["ages"], fields["lifetimes"] = byBucket(row.Lifetimes.Ages, buckets), byBucket(row.Lifetimes.Freed, buckets)
	}
	if row.Origin != nil {
		fields["allocated_at"] = row.Origin
	}
	addSuspect(fields, row.Suspect)
	return fields
}

func byBucket(histogram aggregate.Histogram, buckets []string) map[string]float64 {
	bytes := map[string]float64{}
	for i, n := range histogram {
		if n > 0 {
			bytes[buckets[i]] = math.Round(n)
		}
	}
	return bytes
}
