package web

import (
	"cmp"
	"slices"
	"strconv"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// processTable lists the processes, the largest first and the skipped ones last.
type processTable struct {
	Columns []string     `json:"columns"`
	Rows    []processRow `json:"rows"`
}

type processRow struct {
	PID       string `json:"pid"`
	Name      string `json:"name"`
	Allocator string `json:"allocator"`
	Hook      string `json:"hook"`
	// Figures has one for each column, which is empty if it is not known.
	Figures []string `json:"figures"`
	Status  string   `json:"status"`
	Caution bool     `json:"caution"`
}

func newProcessTable(p *model.Profile) (t processTable) {
	var measures []*model.Measure
	for _, m := range []*model.Measure{model.Resident, model.Live, model.Allocated} {
		if slices.Contains(p.Measures, m) {
			measures, t.Columns = append(measures, m), append(t.Columns, m.Label)
		}
	}
	t.Columns = append(t.Columns, "CPU cost", "Of its CPU time", "Coverage")
	rank := func(sum *model.Row) float64 {
		if sum.Process.Skipped != "" || len(measures) == 0 {
			return -1
		}
		return measures[0].Bytes(sum)
	}
	sums := p.ByProcess()
	slices.SortStableFunc(sums, func(a, b model.Row) int { return cmp.Compare(rank(&b), rank(&a)) })
	for i := range sums {
		t.Rows = append(t.Rows, newProcessRow(&sums[i], measures))
	}
	return t
}

func newProcessRow(sum *model.Row, measures []*model.Measure) processRow {
	p := sum.Process
	row := processRow{Name: p.String(), Allocator: p.Allocator, Hook: p.Hook, Status: status(p), Caution: p.Partial && p.Skipped == "" || p.ExitStatus.IsKilled()}
	if p.PID != 0 {
		row.PID, row.Name = strconv.Itoa(p.PID), p.Comm
	}
	add := func(known bool, text string) {
		if !known {
			text = ""
		}
		row.Figures = append(row.Figures, text)
	}
	for _, m := range measures {
		unknown := p.Skipped != "" || p.Partial && m == model.Live || p.Hook == aggregate.NoHook && !m.OfPages
		add(!unknown, human.Bytes(m.Bytes(sum)))
	}
	cost, known := p.KnownCost()
	add(known, human.Percent(cost))
	add(p.KnownCPURatio() > 0, human.Percent(p.KnownCPURatio()))
	add(p.HasCoverage(), human.Percent(p.Coverage))
	return row
}

func status(p *model.Process) string {
	switch {
	case p.Skipped != "":
		return "skipped: " + p.Skipped
	case p.Exited:
		return p.ExitStatus.String()
	case p.PagesOnly != "":
		return "pages only: " + p.PagesOnly
	case p.Partial:
		return "over budget: no live heap"
	}
	return "profiled"
}
