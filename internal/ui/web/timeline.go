package web

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sort"
	"strconv"
	"time"

	"github.com/allocprof/allocprof/internal/analysis/diff"
	"github.com/allocprof/allocprof/internal/model"
)

const colouredSeries, maxExitMarks = 6, 50

// timeline is the live or the resident bytes over time.
type timeline struct {
	// IDs name the moments in the URL. Names is set if each is a file.
	IDs   []string `json:"ids"`
	Times []int64  `json:"times"`
	Names []string `json:"names"`
	// Offered has the moments that can be compared. In a saved report that may not be all.
	Offered []int    `json:"offered"`
	Total   []int64  `json:"total"`
	Left    []int64  `json:"left"`
	Series  []series `json:"series"`
	Exits   []exit   `json:"exits"`
}

type series struct {
	Name  string  `json:"name"`
	Bytes []int64 `json:"bytes"`
}

// exit marks the first moment after a process has exited.
type exit struct {
	Moment int    `json:"moment"`
	Text   string `json:"text"`
}

// moments are the times that the page can compare: those of a run's history, or several files.
type moments struct {
	measure *model.Measure
	ids     []string
	times   []time.Time
	// One of run and files is set. Both are narrowed to the scope.
	run   *model.Profile
	files []*model.Profile
}

// momentsOf takes a whole profile, and its part in the scope.
func (v *viewer) momentsOf(whole, part *model.Profile, s scope, measure *model.Measure) *moments {
	m := &moments{measure: measure}
	if !slices.Contains(v.heaps, whole) {
		m.run, m.times = part, part.Moments(measure)
		for _, t := range m.times {
			m.ids = append(m.ids, strconv.FormatInt(t.UnixMicro(), 10))
		}
		return m
	}
	for _, p := range v.heaps {
		if slices.Contains(p.Measures, measure) && !slices.Contains(m.ids, p.File) {
			narrowed, _ := s.narrow(p) // a process or thread that a file lacks held nothing then
			m.files, m.ids, m.times = append(m.files, narrowed), append(m.ids, p.File), append(m.times, p.Time)
		}
	}
	return m
}

// timeline returns nil if there is none to draw.
func (m *moments) timeline() *timeline {
	if len(m.ids) < 2 {
		return nil
	}
	t := &timeline{IDs: m.ids}
	var from model.Timeline
	if m.run != nil {
		from, t.Exits = m.run.Timeline(m.measure, colouredSeries), m.exitsInRun()
	} else {
		from, t.Exits, t.Names = model.TimelineOf(m.files, m.measure, colouredSeries), m.exitsInFiles(), m.ids
	}
	for i, when := range m.times {
		t.Times, t.Offered = append(t.Times, milliseconds(when)), append(t.Offered, i)
	}
	t.Total, t.Left = wholes(from.Total), wholes(from.Left)
	for _, one := range from.Series {
		t.Series = append(t.Series, series{one.Row.Head().Function, wholes(one.Bytes)})
	}
	return t
}

// exitsInRun marks those processes that the timeline has shown, the largest if there are many.
func (m *moments) exitsInRun() (exits []exit) {
	held, last := map[*model.Process]float64{}, map[int]*model.Process{}
	for i := range m.run.Rows {
		if row := &m.run.Rows[i]; row.Process.Exited && row.History != nil {
			for _, point := range slices.Concat(row.History.Past, row.History.Left) {
				held[row.Process] = max(held[row.Process], point.Held.Bytes)
			}
		}
	}
	for _, process := range m.run.Processes {
		last[process.PID] = process
	}
	exited := slices.DeleteFunc(slices.Clone(m.run.Processes), func(p *model.Process) bool {
		return held[p] == 0 || p.Count > 0 || last[p.PID] != p // an exec is no exit
	})
	slices.SortStableFunc(exited, func(a, b *model.Process) int { return cmp.Compare(held[b], held[a]) })
	for _, process := range exited[:min(len(exited), maxExitMarks)] {
		if at := sort.Search(len(m.times), func(i int) bool { return !m.times[i].Before(process.ExitTime) }); at < len(m.times) {
			exits = append(exits, exit{at, process.String() + " " + process.ExitStatus.String()})
		}
	}
	return exits
}

func (m *moments) exitsInFiles() (exits []exit) {
	for at := 1; at < len(m.files); at++ {
		before, after := m.files[at-1], m.files[at]
		if before.Run == "" || before.Run != after.Run {
			continue
		}
		was, is := before.RunningSet(), after.RunningSet()
		for _, sum := range model.Ranked(before.ByProcess(), m.measure.Bytes) {
			if pid := sum.Process.PID; was[pid] && !is[pid] && len(exits) < maxExitMarks {
				exits = append(exits, exit{at, sum.Process.String() + " exited"})
			}
		}
	}
	return exits
}

var errMomentsGone = errors.New("allocprof no longer has the two moments of this link: it was restarted, " +
	"or has thinned out its history since. Choose them again")

// change is the table of what changed from one moment to a later one.
func (m *moments) change(from, to string, byThread bool, stacks *dictionary) (*table, error) {
	first, second := slices.Index(m.ids, from), slices.Index(m.ids, to)
	if first < 0 || second < first {
		return nil, errMomentsGone
	}
	var before, after *model.Profile
	if m.run != nil {
		before, after = m.run.Between(m.times[first], m.times[second], m.measure)
	} else {
		before, after = m.files[first], m.files[second]
	}
	result, err := diff.CompareBy(before, after, m.measure, byThread)
	if err != nil {
		return nil, err
	}
	t := group(result.Profile(), byThread, stacks).table(model.Changed)
	t.WhenEmpty = fmt.Sprintf("The %s bytes are the same at both moments.", m.measure.Name)
	if m.run == nil {
		t.Hint, t.Notes = from+" → "+to, result.Notes
		t.Title += ", " + t.Hint
		return t, nil
	}
	t.Hint, t.Times = "", []int64{milliseconds(m.times[first]), milliseconds(m.times[second])}
	if result.LeftOut != "" {
		t.Notes = []string{result.LeftOut}
	}
	return t, nil
}

func wholes(figures []float64) []int64 {
	rounded := make([]int64, len(figures))
	for i, figure := range figures {
		rounded[i] = whole(figure)
	}
	return rounded
}

func milliseconds(t time.Time) int64 { return max(t.UnixMilli(), 0) }
