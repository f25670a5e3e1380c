package web

import (
	"cmp"
	"maps"
	"slices"
	"strconv"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// document is all that the page shows of one scope (page/document.js). Every figure, interval and
// rank is in it, so that the page has none to work out.
type document struct {
	Title    string           `json:"title"`
	Kind     string           `json:"kind"`
	Live     bool             `json:"live"`
	Start    int64            `json:"start"`
	Time     int64            `json:"time"`
	Scope    string           `json:"scope"`
	Overhead string           `json:"overhead"`
	File     int              `json:"file"`
	Choices  choices          `json:"choices"`
	Health   []report.Finding `json:"health"`
	Account  *report.Account  `json:"account,omitempty"`

	Processes processTable `json:"processes"`
	Holders   []holder.Row `json:"holders"`
	Tables    []*table     `json:"tables"`
	// Opening is the measure to show first.
	Opening    string               `json:"opening"`
	Suspects   []suspect            `json:"suspects"`
	Timelines  map[string]*timeline `json:"timelines"`
	AgeBuckets []string             `json:"ageBuckets"`
}

// choices are the scopes that the reader can go to. A process is its PID and its name.
type choices struct {
	Files   []string    `json:"files"`
	PIDs    [][2]string `json:"pids"`
	Threads []string    `json:"threads"`
}

type suspect struct {
	Stack    int    `json:"stack"`
	Measure  string `json:"measure"`
	Who      string `json:"who"`
	Evidence string `json:"evidence"`
}

// timedMeasures are those that have a timeline.
var timedMeasures = []*model.Measure{model.Live, model.Resident}

// document takes a whole profile, and its part in the scope. It leaves the Timelines to the caller.
func (v *viewer) document(whole, p *model.Profile, s scope, stacks *dictionary) *document {
	d := &document{
		Title: p.Title(), Kind: p.Subject(), Live: p.Running(), Scope: report.Scope(whole), Start: milliseconds(p.Start), Time: milliseconds(p.Time),
		File: max(slices.Index(v.files, whole), 0), Choices: v.choices(whole, s), Health: report.Findings(p), Account: report.AccountOf(p),
		Processes: newProcessTable(p), Holders: holder.Rows(p.Holders, p.Estimated), Timelines: map[string]*timeline{}, AgeBuckets: report.Buckets(),
	}
	if d.Live {
		d.Overhead, _ = report.Overhead(p.Health)
	}
	g := group(p, s.byThread, stacks)
	for _, measure := range p.Measures {
		t := g.table(measure)
		if slices.Contains(p.Measures, model.Allocated) && g.total.Allocated.Bytes == 0 && !measure.OfPages {
			t.WhenEmpty = model.Allocated.WhenEmpty + " " + report.AdviceForNoSample(p)
		}
		// A running profile does not jump to another measure as its first samples come in.
		if d.Tables = append(d.Tables, t); d.Opening == "" && (d.Live || len(t.Rows.Size) > 0) {
			d.Opening = measure.Name
		}
	}
	d.Opening = cmp.Or(d.Opening, p.Measures[0].Name)
	for _, leak := range model.Suspects(g.groups) {
		measure, _ := leak.Held()
		path := g.pathsOf(leak, model.LeakRate)[0]
		who := g.who(&leak.Row)
		if s.byThread {
			who += ", thread " + leak.Key.Thread
		}
		d.Suspects = append(d.Suspects, suspect{stacks.add(path, g.who(path), leak.Key.Thread), measure.Name, who, report.Evidence(&leak.Row)})
	}
	return d
}

// choices are sorted by name, so that a list that is open does not change as the figures do.
func (v *viewer) choices(whole *model.Profile, s scope) (c choices) {
	for _, p := range v.files {
		c.Files = append(c.Files, p.File)
	}
	names := map[int]*model.Process{}
	for _, process := range whole.Processes {
		if process.PID != 0 && process.Skipped == "" {
			names[process.PID] = process // after an exec, the last program
		}
	}
	for _, process := range slices.SortedFunc(maps.Values(names), func(a, b *model.Process) int {
		return cmp.Or(cmp.Compare(a.Comm, b.Comm), cmp.Compare(a.PID, b.PID))
	}) {
		c.PIDs = append(c.PIDs, [2]string{strconv.Itoa(process.PID), process.String()})
	}
	process, _ := scope{pid: s.pid}.narrow(whole)
	nameOf, threads := process.ThreadNames(), map[string]bool{s.thread: true}
	for i := range process.Rows {
		if process.Rows[i].Thread != "" {
			threads[nameOf(&process.Rows[i])] = true
		}
	}
	delete(threads, "")
	c.Threads = slices.Sorted(maps.Keys(threads))
	return c
}
