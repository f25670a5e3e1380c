package diff

import (
	"cmp"
	"fmt"
	"math"
	"slices"

	"github.com/allocprof/allocprof/internal/model"
)

// Group is a line of the table: the change at one of the user's frames, by any path.
type Group struct {
	// Row has the sums, and the stack of the first path.
	Row
	Key model.Key
	// Paths are the stacks that changed, the largest change first.
	Paths []*Row
}

// Groups returns those that changed, in the order of every other view.
func (r *Result) Groups() []*Group {
	var groups []*Group
	byKey := map[model.Key]*Group{}
	for _, row := range r.Rows {
		key := row.Key()
		key.Thread = row.Thread
		g := byKey[key]
		if g == nil {
			g = &Group{Key: key}
			g.Stack, g.Site.Stack, g.Thread, g.Process = row.Stack, row.Site.Stack, row.Thread, row.Process
			byKey[key], groups = g, append(groups, g)
		}
		if g.add(row); r.changed(row) {
			g.Paths = append(g.Paths, row)
		}
		if row.Process != g.Process {
			g.Process = &model.Process{}
		}
	}
	groups = slices.DeleteFunc(groups, func(g *Group) bool { return !r.changed(&g.Row) })
	slices.SortFunc(groups, func(x, y *Group) int {
		if x.Change() == 0 && y.Change() == 0 {
			return cmp.Or(byChange(&x.Row, &y.Row), x.Key.Compare(y.Key))
		}
		return cmp.Or(cmp.Compare(math.Abs(y.Change()), math.Abs(x.Change())), x.Key.Compare(y.Key))
	})
	return groups
}

// changed also holds where blocks were replaced at an equal total.
func (r *Result) changed(row *Row) bool {
	return row.Change() != 0 || r.ByBlock && row.Added.Bytes >= 0.5 || math.Abs(row.AllocatedChange()) >= 0.5
}

func byChange(x, y *Row) int {
	return cmp.Or(cmp.Compare(math.Abs(y.Change()), math.Abs(x.Change())), cmp.Compare(y.Added.Bytes, x.Added.Bytes),
		cmp.Compare(math.Abs(y.AllocatedChange()), math.Abs(x.AllocatedChange())), cmp.Compare(y.Kept.Bytes, x.Kept.Bytes))
}

// Who names the process of a sum of rows, of which each has only a program's name.
func Who(process *model.Process) string {
	if process.Count > 0 {
		return fmt.Sprintf("%d programs", process.Count)
	}
	return process.Comm
}
