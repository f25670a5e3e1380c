package report

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

const (
	// figuresWidth is the room to the left of a stack, and framesWidth that of the stack.
	figuresWidth   = 28
	framesWidth    = summaryWidth - figuresWidth - 3
	usualFrames    = 6
	mainRows       = 5
	sideRows       = 3
	leastPageShare = 0.01
	// namedThreads limits those that a row names.
	namedThreads = 3
)

func (s *summary) suspects() {
	suspects := model.Suspects(s.groups)
	if len(suspects) == 0 {
		return
	}
	s.line("\nLeak suspects: old blocks or pages that keep growing")
	for _, g := range suspects[:min(len(suspects), mainRows)] {
		measure, held := g.Held()
		s.row(g, model.LeakRate, fmt.Sprintf("%9s in %s", Change(g.Suspect.Grown), span(g.Suspect.Over)),
			fmt.Sprintf("%9s %s", human.Bytes(held.Bytes), measure.Name))
	}
	if more := len(suspects) - mainRows; more > 0 {
		s.line("  and %d more", more)
	}
}

// ranked leaves out the pages that the account has, and that blocks say more about.
func (s *summary) ranked(measure *model.Measure) []*model.Group {
	return slices.DeleteFunc(model.Top(s.groups, measure.Bytes), func(g *model.Group) bool {
		return s.hasAccount && (g.GivesWay() || !g.HasStack())
	})
}

// sections orders the measures. Pages come first only if their largest row is above that of the live blocks.
func (s *summary) sections() []*model.Measure {
	largest := func(m *model.Measure) float64 {
		if rows := s.ranked(m); len(rows) > 0 {
			return m.Bytes(&rows[0].Row)
		}
		return 0
	}
	measures := slices.DeleteFunc(slices.Clone(s.report.Measures), func(m *model.Measure) bool {
		return m == model.Peak && s.total.Peak.Bytes <= peakFactor*s.total.Live.Bytes
	})
	if i := slices.Index(measures, model.Resident); i > 0 {
		place := 1
		if largest(model.Resident) > largest(measures[0]) {
			place = 0
		}
		measures = slices.Insert(slices.Delete(measures, i, i+1), place, model.Resident)
	}
	return measures
}

func (s *summary) top(measure *model.Measure) {
	limit, groups := mainRows, s.ranked(measure)
	if measure.Minor {
		limit = sideRows
	}
	if measure.OfPages && len(s.numbers) > 0 {
		// Below larger findings, the few pages that every process touches are only noise.
		small := slices.IndexFunc(groups, func(g *model.Group) bool { return g.Resident.Bytes < leastPageShare*s.total.Resident.Bytes })
		if small >= 0 {
			limit = min(limit, small)
		}
	}
	if len(groups) == 0 || limit == 0 {
		return
	}
	s.line("\n%s", cmp.Or(measure.Heading, "Top stacks by "+measure.Name+" bytes"))
	for _, g := range groups[:min(limit, len(groups))] {
		remark := blocks(*measure.Of(&g.Row))
		if measure.OfPages || s.report.Compared.OfPages() {
			remark = Kind(&g.Row)
		}
		s.row(g, measure.Bytes, s.figures(measure, *measure.Of(&g.Row)), fmt.Sprintf("%24s", remark))
	}
	s.rest(measure, groups[min(limit, len(groups)):], "other row", "other rows")
	if slices.ContainsFunc(groups[:min(limit, len(groups))], func(g *model.Group) bool { return g.IsHint() }) {
		s.line("A hint only touched those pages first. A heap reuses its pages, so other code may be holding them.")
	}
}

func (s *summary) threads(measure *model.Measure) {
	threads := model.Top(s.report.Threads(), measure.Bytes)
	if s.threadName == nil || len(threads) < 2 {
		return
	}
	s.line("\nThreads by %s bytes; -thread NAME shows one", measure.Name)
	for _, g := range threads[:min(mainRows, len(threads))] {
		s.line("%-*s    %s", figuresWidth-1, s.figures(measure, *measure.Of(&g.Row)), ansi.Truncate(g.Key.Thread, framesWidth, "…"))
	}
	s.rest(measure, threads[min(mainRows, len(threads)):], "other thread", "other threads")
}

func (s *summary) rest(measure *model.Measure, groups []*model.Group, one, many string) {
	var sum aggregate.Estimate
	for _, g := range groups {
		sum = sum.Plus(*measure.Of(&g.Row))
	}
	if len(groups) > 0 {
		s.line("%-*s    %s", figuresWidth-1, s.figures(measure, sum), count(len(groups), one, many))
	}
}

// figures gives a change with its sign and no share, as the total of changes may be anything.
func (s *summary) figures(measure *model.Measure, e aggregate.Estimate) string {
	margin := ""
	if measure.HasInterval() {
		margin = Margin(e)
	}
	switch {
	case measure == model.Changed && model.Noise(e):
		return fmt.Sprintf("%9s %-10s    ~", Change(e.Bytes), margin)
	case measure == model.Changed, s.report.Delta && !measure.Cumulative, e.Bytes < 0:
		return fmt.Sprintf("%9s %s", Change(e.Bytes), margin)
	}
	return fmt.Sprintf("%9s %-10s%4.0f%%", human.Bytes(e.Bytes), margin, 100*e.Bytes/measure.Bytes(s.total))
}

// row writes a group's largest path by some figure, with two lines of text to its left. A group that
// comes again is given by its number and its head.
func (s *summary) row(g *model.Group, figure func(*model.Row) float64, first, second string) {
	left, right := []string{first}, []string{g.Head().Fit(framesWidth)}
	if s.numbers[g.Key] == 0 {
		s.numbers[g.Key] = len(s.numbers) + 1
		left, right = append(left, second), s.pathLines(g, figure)
	}
	if where := s.where(g, figure); where != "" {
		right = append(right, ansi.Truncate(where, framesWidth, "…"))
	}
	for i := range max(len(left), len(right)) {
		label := ""
		if i == 0 {
			label = fmt.Sprintf("#%d", s.numbers[g.Key])
		}
		s.line("%-*s%3s  %s", figuresWidth-2, at(left, i), label, at(right, i))
	}
}

func at(lines []string, i int) string {
	if i < len(lines) {
		return lines[i]
	}
	return ""
}

// pathLines gives the frames from the head towards main, and then what the head calls.
func (s *summary) pathLines(g *model.Group, figure func(*model.Row) float64) (lines []string) {
	paths := slices.DeleteFunc(g.Paths(figure), func(path *model.Row) bool { return figure(path) == 0 })
	if len(paths) == 0 {
		paths = []*model.Row{&g.Row}
	}
	frames := paths[0].Own()
	shown := min(len(frames), s.Frames.Or(usualFrames))
	for _, frame := range frames[:shown] {
		lines = append(lines, frame.Fit(framesWidth))
	}
	if more := len(frames) - shown; more > 0 {
		lines = append(lines, fmt.Sprintf("… %d more", more))
	}
	lines = append(lines, s.callees(paths[0].Stack)...)
	if len(paths) > 1 {
		lines = append(lines, fmt.Sprintf("the largest of %s paths%s", human.Count(float64(len(paths))), share(", with ", figure(paths[0]), figure(&g.Row))))
	}
	return lines
}

// callees names the function that the head calls, or under -frames 0 all from there to the leaf.
func (s *summary) callees(stack model.Stack) (lines []string) {
	for _, frame := range slices.Backward(stack.Frames[:stack.Owner()]) {
		if lines = append(lines, "via "+frame.Fit(framesWidth-len("via "))); s.Frames != allFrames {
			break
		}
	}
	return lines
}

// where names a group's processes and threads, if the profile has others.
func (s *summary) where(g *model.Group, figure func(*model.Row) float64) string {
	var parts, names []string
	if len(s.report.Processes) > 1 {
		parts = append(parts, "in "+g.Process.String())
	}
	if s.threadName != nil {
		threads := model.Top(g.Threads(s.threadName), figure)
		for _, thread := range threads[:min(len(threads), namedThreads)] {
			name := thread.Key.Thread
			if len(threads) > 1 {
				name += share(" ", figure(&thread.Row), figure(&g.Row))
			}
			names = append(names, name)
		}
		if more := len(threads) - namedThreads; more > 0 {
			names = append(names, fmt.Sprintf("%d more", more))
		}
	}
	if len(names) > 0 {
		parts = append(parts, "on "+strings.Join(names, ", "))
	}
	return strings.Join(parts, ", ")
}

// share is empty where parts of both signs make it meaningless.
func share(prefix string, part, whole float64) string {
	if percent := math.Round(100 * part / whole); percent >= 0 && percent <= 100 {
		return fmt.Sprintf("%s%.0f%%", prefix, percent)
	}
	return ""
}
