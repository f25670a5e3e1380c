package diff

import (
	"fmt"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
)

// matchHolders makes a row of each group's own blocks, under the path that holder.Compare gives it.
func (r *Result) matchHolders() {
	r.Holders = holder.Compare(r.A.Holders, r.B.Holders)
	r.processes = []*model.Process{{}}
	names := model.NewPathNamer()
	var add func(c *holder.Change, holders []string)
	add = func(c *holder.Change, holders []string) {
		path := append([]string{c.Name}, holders...)
		if before, after := c.Before.Own, c.After.Own; before != (holder.Amount{}) || after != (holder.Amount{}) {
			row := &Row{names: names.Namer}
			row.Process = r.processes[0]
			row.Stack, row.Site.Stack = names.Stack(path)
			row.Before = aggregate.Estimate{Objects: before.Objects, Bytes: before.Bytes}
			row.After = aggregate.Estimate{Objects: after.Objects, Bytes: after.Bytes}
			row.splitNetChange()
			r.Rows = append(r.Rows, row)
		}
		for _, held := range c.Holds {
			add(held, path)
		}
	}
	for _, root := range r.Holders.Holds {
		add(root, nil)
	}
}

func (r *Result) explainHolders() {
	r.Notes = append(r.Notes, "Compared by holder: blocks replaced at equal totals do not show.")
	for _, p := range []*model.Profile{r.A, r.B} {
		if p.Estimated {
			r.Notes = append(r.Notes, fmt.Sprintf("%s is estimated from samples, with no known margin: a small change may be noise.", p.File))
		}
	}
}
