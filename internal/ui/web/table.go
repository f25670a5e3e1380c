package web

import (
	"math"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// table is a profile by one measure: all of its rows in their order, each followed by the stacks that it sums.
type table struct {
	*model.Measure
	Notes []string `json:"notes"`
	// Times are those of the two moments of a change.
	Times      []int64 `json:"times,omitempty"`
	Signed     bool    `json:"signed"`
	HasMargins bool    `json:"hasMargins"`
	HasObjects bool    `json:"hasObjects"`
	// Total has one entry. Magnitude is the sum of the members' bytes without their signs.
	Total     figures `json:"total"`
	Magnitude float64 `json:"magnitude"`
	Rows      struct {
		figures
		// A row has Size members, from First on.
		First []int    `json:"first"`
		Size  []int    `json:"size"`
		Who   []string `json:"who"`
	} `json:"rows"`
	Members struct {
		figures
		Stack []int `json:"stack"`
	} `json:"members"`
}

type figures struct {
	Bytes   []int64 `json:"bytes"`
	Margin  []int64 `json:"margin"`
	Objects []int64 `json:"objects"`
	// Noise is 1 for a figure that is marked with "~".
	Noise []int `json:"noise"`
}

// grouped is a profile's groups with their paths, which are the same for every measure.
type grouped struct {
	*model.Profile
	groups []*model.Group
	paths  map[*model.Group][]model.Row
	total  *model.Row
	stacks *dictionary
}

func group(p *model.Profile, byThread bool, stacks *dictionary) *grouped {
	return &grouped{p, report.Options{ByThread: byThread}.Groups(p), map[*model.Group][]model.Row{}, p.Total(), stacks}
}

// pathsOf returns those that have a figure, the largest first.
func (g *grouped) pathsOf(group *model.Group, figure func(*model.Row) float64) []*model.Row {
	if len(group.Members) == 1 {
		return group.Members
	}
	if g.paths[group] == nil {
		for _, path := range group.Paths(figure) {
			g.paths[group] = append(g.paths[group], *path)
		}
	}
	return model.Ranked(g.paths[group], figure)
}

func (g *grouped) who(row *model.Row) string {
	if g.Kind == model.KindDiff {
		return diff.Who(row.Process)
	}
	return row.Process.String()
}

func (g *grouped) table(measure *model.Measure) *table {
	t := &table{Measure: new(*measure), Signed: measure == model.Changed, HasObjects: !measure.OfPages && !g.Compared.OfPages()}
	add := func(f *figures, row *model.Row) {
		e := *measure.Of(row)
		if !measure.HasInterval() {
			e.Variance = 0
		}
		f.add(e, g.Estimated || measure == model.Changed && model.Noise(e))
		t.Signed, t.HasMargins = t.Signed || e.Bytes < 0, t.HasMargins || e.Variance > 0
	}
	add(&t.Total, g.total)
	for _, group := range model.Top(g.groups, measure.Bytes) {
		paths := g.pathsOf(group, measure.Bytes)
		add(&t.Rows.figures, &group.Row)
		t.Rows.First, t.Rows.Size = append(t.Rows.First, len(t.Members.Stack)), append(t.Rows.Size, len(paths))
		t.Rows.Who = append(t.Rows.Who, g.who(&group.Row))
		for _, path := range paths {
			add(&t.Members.figures, path)
			t.Members.Stack = append(t.Members.Stack, g.stacks.add(path, g.who(path), group.Key.Thread))
			t.Magnitude += math.Abs(measure.Bytes(path))
		}
	}
	if g.Compared != nil && measure == model.Changed {
		t.Title = g.Compared.Title()
	}
	if inTurn := g.RanInTurn(); measure == model.Live && inTurn != nil {
		t.Label, t.Hint, t.Notes = inTurn.Label(), "never live at once", []string{inTurn.Note()}
	}
	if measure.OfPages && g.LiveAtExit && len(g.Processes) > 1 && slices.ContainsFunc(g.Processes, func(p *model.Process) bool { return p.Exited }) {
		t.Hint = "with what each held at its exit"
	}
	return t
}

func (f *figures) add(e aggregate.Estimate, marked bool) {
	noise := 0
	if marked {
		noise = 1
	}
	f.Bytes, f.Margin = append(f.Bytes, whole(e.Bytes)), append(f.Margin, whole(e.Margin()))
	f.Objects, f.Noise = append(f.Objects, whole(e.Objects)), append(f.Noise, noise)
}
