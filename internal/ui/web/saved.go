package web

import (
	"io"
	"slices"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/internal/model"
)

// A saved report has no server to ask, so it holds the answers. These limits keep it small. Work is counted in rows and blocks.
const (
	// maxScopes and scopeWork are for the choices of a process or a thread, in all files together.
	maxScopes, scopeWork = 300, 300_000
	// changeWork is for the changes of one measure: once for the whole profile, and once for all the scopes.
	changeWork, leastWork = 100_000, 50
	// maxOffered and maxOfferedInScope limit the moments that can be compared.
	maxOffered, maxOfferedInScope = 24, 8
)

// savedAnswers has each answer under its route and the values of its query, one to a line.
type savedAnswers struct {
	Answers map[string]any `json:"answers"`
	Stacks  *dictionary    `json:"stacks"`
	Opening int            `json:"opening"`
	// FilesShareATimeline is set if the key of a change has no file.
	FilesShareATimeline bool `json:"filesShareATimeline"`

	timelines map[string]*timeline
}

// WriteReport writes one page that holds the profiles, and needs neither a server nor a network.
func WriteReport(w io.Writer, files []*model.Profile) error {
	v := newFileViewer(files)
	saved := &savedAnswers{map[string]any{}, newDictionary(), v.opening(), v.heaps != nil, map[string]*timeline{}}
	for i, whole := range files {
		scopes := v.scopesToSave(whole, strconv.Itoa(i))
		for n, s := range scopes {
			part, _ := s.narrow(whole)
			d := v.document(whole, part, s, saved.Stacks)
			d.Choices.keep(s, scopes)
			work := changeWork
			if n > 0 {
				work /= len(scopes) * len(files)
			}
			for _, measure := range timedMeasures {
				if t := saved.addChanges(v, whole, part, s, measure, work); t != nil {
					d.Timelines[measure.Name] = t
				}
			}
			saved.Answers[s.key("page")] = d
		}
	}
	return newPage(saved).write(w)
}

func (s scope) key(route string, more ...string) string {
	by := ""
	if s.byThread {
		by = "thread"
	}
	return strings.Join(append([]string{route, s.file, s.pid, s.thread, by}, more...), "\n")
}

// scopesToSave begins with the whole file. Its largest threads and processes follow, and then their combinations.
func (v *viewer) scopesToSave(whole *model.Profile, file string) []scope {
	scopes, work := []scope{{file: file}}, scopeWork/len(v.files)
	add := func(s scope, rows int) {
		if len(scopes) <= maxScopes/len(v.files) && rows <= work && !slices.Contains(scopes, s) {
			scopes, work = append(scopes, s), work-rows
		}
	}
	size := func(row *model.Row) float64 { return 1 + row.Live.Bytes + row.Peak.Bytes + row.Resident.Bytes }
	addThreads := func(p *model.Profile, pid string, most int) {
		if threads := model.Top(p.Threads(), size); len(threads) > 1 {
			add(scope{file: file, pid: pid, byThread: true}, len(p.Rows))
			for _, thread := range threads[:min(len(threads), most)] {
				add(scope{file: file, pid: pid, thread: thread.Key.Thread}, len(thread.Members))
			}
		}
	}
	addThreads(whole, "", maxScopes/len(v.files)/4+1)
	if len(whole.Processes) < 2 {
		return scopes
	}
	parts := whole.Each()
	largest := slices.DeleteFunc(model.Ranked(whole.ByProcess(), size), func(sum *model.Row) bool { return sum.Process.PID == 0 })
	for _, sum := range largest {
		add(scope{file: file, pid: strconv.Itoa(sum.Process.PID)}, len(parts[sum.Process].Rows))
	}
	for _, sum := range largest {
		addThreads(parts[sum.Process], strconv.Itoa(sum.Process.PID), maxScopes)
	}
	return scopes
}

// keep leaves the processes and threads that the report has.
func (c *choices) keep(from scope, saved []scope) {
	c.PIDs = slices.DeleteFunc(c.PIDs, func(pid [2]string) bool { return !slices.Contains(saved, scope{file: from.file, pid: pid[0]}) })
	c.Threads = slices.DeleteFunc(c.Threads, func(thread string) bool {
		return !slices.Contains(saved, scope{file: from.file, pid: from.pid, thread: thread})
	})
}

// addChanges saves the changes between as many moments as the work allows, and returns their timeline.
func (a *savedAnswers) addChanges(v *viewer, whole, part *model.Profile, s scope, measure *model.Measure, work int) *timeline {
	if v.heaps != nil {
		if s.file = ""; !slices.Contains(v.heaps, whole) {
			return nil
		}
	}
	if t, known := a.timelines[s.key(measure.Name)]; known {
		return t
	}
	m := v.momentsOf(whole, part, s, measure)
	t := m.timeline()
	if a.timelines[s.key(measure.Name)] = t; t == nil {
		return nil
	}
	each := leastWork + len(part.Rows)
	for _, process := range part.Processes {
		each += len(process.Blocks)
	}
	count := min(len(m.ids), maxOffered)
	if s != (scope{file: s.file}) {
		count = min(count, maxOfferedInScope)
	}
	for count > 2 && count*(count-1)/2*each > work {
		count--
	}
	t.Offered = nil
	for i := range count {
		t.Offered = append(t.Offered, i*(len(m.ids)-1)/(count-1))
	}
	for i, first := range t.Offered {
		for _, second := range t.Offered[i+1:] {
			change, err := m.change(m.ids[first], m.ids[second], s.byThread, a.Stacks)
			if err == nil { // else the page says that the report lacks it
				a.Answers[s.key("change", measure.Name, m.ids[first], m.ids[second])] = change
			}
		}
	}
	return t
}
