package tui

import (
	"cmp"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// listing is what the lines of the table are.
type listing int

const (
	rowList listing = iota
	// pathList has the stacks of the row that is opened.
	pathList
	processList
	threadList
)

// query chooses and orders the lines of the table.
type query struct {
	report.Options
	listing listing
	opened  model.Key
	// pid is the one process that is shown, or zero for all.
	pid    int
	filter string
	// pages lists resident pages in place of blocks.
	pages bool
	// order indexes orders.
	order int
}

// entry is a line of the table. Its group is set for a row or a thread.
type entry struct {
	*model.Row
	group *model.Group
	identity
	paths []*model.Row
}

// pathsOf opens a row. It does so once, as a row may have a hundred thousand stacks.
func (q query) pathsOf(e *entry) []*model.Row {
	if e.paths == nil {
		e.paths = e.group.Paths(q.figure())
	}
	return e.paths
}

// identity finds an entry again in the next reading.
type identity struct {
	key  model.Key
	pid  int
	path uint64
}

// order is a figure that the table can be sorted by, under its column's title.
type order struct {
	title  string
	figure func(*model.Row) float64
}

func (q query) orders() []order {
	if q.pages {
		return []order{
			{"RESIDENT", model.Resident.Bytes},
			{"GROWTH/s", func(row *model.Row) float64 { return row.ResidentGrowth }},
		}
	}
	return []order{
		{"LIVE", model.Live.Bytes},
		{"GROWTH/s", func(row *model.Row) float64 { return row.Growth }},
		{"ALLOC/s", func(row *model.Row) float64 { return row.AllocRate }},
	}
}

func (q query) figure() func(*model.Row) float64 { return q.orders()[q.order].figure }

// choose returns the part of a profile that the whole screen is of. It is empty while the
// process or the thread has no samples.
func (q query) choose(r *model.Profile) *model.Profile {
	if q.pid != 0 {
		part, err := r.Only(q.pid)
		if err != nil {
			part = r.Part(func(*model.Process) bool { return false })
		}
		r = part
	}
	r, _ = q.Choose(r)
	return r
}

func (q query) run(r *model.Profile) []entry {
	entries, figure := q.entries(r), q.figure()
	idle := func(e entry) float64 {
		if figure(e.Row) != 0 {
			return 0
		}
		return e.Allocated.Bytes
	}
	// Rows with equal figures keep the order of the other views.
	slices.SortStableFunc(entries, func(a, b entry) int {
		return cmp.Or(cmp.Compare(figure(b.Row), figure(a.Row)), cmp.Compare(idle(b), idle(a)), a.key.Compare(b.key), cmp.Compare(a.pid, b.pid))
	})
	return entries
}

func (q query) entries(r *model.Profile) (entries []entry) {
	matches := q.matcher()
	if q.listing == processList {
		for _, row := range r.ByProcess() {
			if matches(&row) {
				entries = append(entries, entry{Row: &row, identity: identity{pid: row.Process.PID}})
			}
		}
		return entries
	}
	part := *r
	part.Rows = slices.DeleteFunc(slices.Clone(r.Rows), func(row model.Row) bool {
		// A site of pages is kept for its past, after they have gone.
		return q.pages != (row.Memory() != "") || q.pages && row.Resident.Bytes == 0 || !matches(&row)
	})
	groups := q.Groups
	if q.listing == threadList {
		groups = (*model.Profile).Threads
	}
	for _, g := range groups(&part) {
		if q.listing != pathList {
			entries = append(entries, entry{Row: &g.Row, group: g, identity: identity{key: g.Key}})
		} else if g.Key == q.opened {
			for _, path := range g.Paths(q.figure()) {
				entries = append(entries, entry{Row: path, identity: identity{path: path.NameHash()}})
			}
		}
	}
	return entries
}

// matcher tests for the filter in a row's process, thread, functions and files, whatever the case.
func (q query) matcher() func(*model.Row) bool {
	filter := strings.ToLower(q.filter)
	contains := func(text string) bool { return strings.Contains(strings.ToLower(text), filter) }
	known := map[*model.Frame]bool{}
	inFrame := func(frame *model.Frame) bool {
		found, seen := known[frame]
		if !seen {
			found = contains(frame.Function) || contains(frame.Place())
			known[frame] = found
		}
		return found
	}
	return func(row *model.Row) bool {
		return filter == "" || contains(row.Process.String()) || contains(row.Thread) || slices.ContainsFunc(row.Frames, inFrame)
	}
}
