package tui

import (
	"fmt"
	"slices"
	"strings"
	"time"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// The terminal's own palette suits light and dark themes alike. Under NO_COLOR, bubbletea drops
// the colours and keeps the rest.
var (
	bold     = ansi.NewStyle().Bold().Styled
	faint    = ansi.NewStyle().Faint().Styled
	inverse  = ansi.NewStyle().Reverse(true).Styled
	accent   = ansi.NewStyle().ForegroundColor(ansi.Cyan).Styled
	alarming = ansi.NewStyle().Bold().ForegroundColor(ansi.Red).Styled
	warning  = ansi.NewStyle().Bold().ForegroundColor(ansi.Yellow).Styled
)

// fixedLines are the two at the top, the titles of the columns, the rule, the message and the keys.
const fixedLines = 6

// layout divides the rest of the screen between the table's rows and the selected stack's frames.
func (m *screen) layout() (rows, frames int) {
	room := max(m.height-fixedLines-len(m.renderInjectionOffer())-len(m.accountLines()), 0)
	switch {
	case m.expanded:
		rows = min(room, 1)
	case m.listing == processList || m.listing == threadList:
		rows = max(room-processLines, room/2)
	default:
		rows = (room + 1) / 2
	}
	return rows, room - rows
}

func (m *screen) View() tea.View {
	lines := []string{bold("allocprof") + faint("  reading the heap…")}
	if m.report != nil {
		rows, frames := m.layout()
		lines = slices.Concat([]string{m.titleLine()}, m.renderInjectionOffer(), m.accountLines(), []string{m.totalsLine()}, m.table(rows))
		lines = append(append(lines, m.detail(frames)...), m.messageLine(), m.keysLine())
	}
	for i, line := range lines {
		lines[i] = ansi.Truncate(line, m.width, "…")
	}
	view := tea.NewView(strings.Join(lines[:min(len(lines), m.height)], "\n"))
	view.AltScreen = true
	return view
}

func (m *screen) titleLine() string {
	overhead, warn := report.Overhead(m.report.Health)
	if warn {
		overhead = warning(overhead)
	}
	title := fmt.Sprintf("%s  %s  %s", bold("allocprof"), m.report.Title(), faint(report.Elapsed(m.report)))
	return pad(title, m.width-ansi.StringWidth(overhead)-1) + " " + overhead
}

// accountLines gives the parts side by side, by their change, and the cause. A low screen gets only the first line.
func (m *screen) accountLines() []string {
	const leastHeight = 20
	a := m.account
	if a == nil || m.expanded {
		return nil
	}
	text := fmt.Sprintf("%s %s, %s:", faint(a.Total.Label), bold(human.Bytes(a.Total.Bytes)), bold(report.Change(a.Total.Change)))
	lines := []string{text}
	for _, part := range a.Parts {
		if part.Change == 0 || part.Inner {
			continue
		}
		text = "  " + faint(part.Label) + " " + report.Change(part.Change)
		if last := &lines[len(lines)-1]; ansi.StringWidth(*last+text) <= m.width {
			*last += text
		} else {
			lines = append(lines, text)
		}
	}
	if m.height < leastHeight {
		return lines[:1]
	}
	if text = a.Cause; a.Next != "" {
		text += " Next: " + a.Next
	}
	return append(lines, strings.Split(ansi.Wrap(text, m.width, ""), "\n")...)
}

func (m *screen) totalsLine() string {
	total := m.report.Total()
	if m.pages {
		figures := fmt.Sprintf("%s %s  ", faint("resident"), bold(human.Bytes(total.Resident.Bytes)))
		return figures + accent(sparkline(m.report.Timeline(model.Resident, 0), m.exits(), m.width-ansi.StringWidth(figures)))
	}
	if report.IsLiveHeapMissing(m.report) {
		return fmt.Sprintf("%s not measured  %s %s/s", faint("live"), faint("alloc"), human.Bytes(total.AllocRate))
	}
	figures := fmt.Sprintf("%s %s  %s %s  %s %s/s  ", faint("live"), bold(report.Amount(total.Live)),
		faint("peak"), human.Bytes(total.Peak.Bytes), faint("alloc"), human.Bytes(total.AllocRate))
	return figures + accent(sparkline(m.report.Timeline(model.Live, 0), m.exits(), m.width-ansi.StringWidth(figures)))
}

func (m *screen) exits() (times []time.Time) {
	for _, p := range m.report.Processes {
		if p.Exited {
			times = append(times, p.ExitTime)
		}
	}
	return times
}

// sparkline draws the whole history, from zero to its highest point, in at most width columns.
// Where it falls as a process exits, it has a cross, since nothing was freed.
func sparkline(history model.Timeline, exits []time.Time, width int) string {
	moments := len(history.Times)
	width = min(width, moments)
	if width < 2 {
		return ""
	}
	highest := 1.0
	for _, live := range history.Total {
		highest = max(highest, live)
	}
	bars := []rune("▁▂▃▄▅▆▇█")
	first, length := history.Times[0], history.Times[moments-1].Sub(history.Times[0])
	var line strings.Builder
	lastBar, lastTime := 0, first
	// Older moments lie further apart, so columns go by time, each with its highest moment.
	for column, next := 0, 0; column < width; column++ {
		end := first.Add(time.Duration(float64(length) * (float64(column) + 0.5) / float64(width-1)))
		bytes, at := history.Total[max(next-1, 0)], history.Times[max(next-1, 0)]
		for start := next; next < moments && !history.Times[next].After(end); next++ {
			if live := history.Total[next]; next == start || live > bytes {
				bytes, at = live, history.Times[next]
			}
		}
		bar := int(max(bytes, 0)/highest*float64(len(bars)-1) + 0.5)
		if bar < lastBar && slices.ContainsFunc(exits, func(exit time.Time) bool { return !exit.Before(lastTime) && !exit.After(at) }) {
			line.WriteRune('×')
		} else {
			line.WriteRune(bars[bar])
		}
		lastBar, lastTime = bar, at
	}
	return line.String()
}

// messageLine has the filter, or else the latest message, or else what most needs saying.
func (m *screen) messageLine() string {
	switch {
	case m.typing:
		return "filter: " + m.filter + inverse(" ")
	case m.message != "":
		return warning(m.message)
	case m.filter != "":
		return "filter: " + bold(m.filter)
	}
	if len(m.report.Comments) > 0 {
		return warning(m.report.Comments[0])
	}
	for _, finding := range report.Findings(m.report) {
		if finding.Warning {
			return warning(finding.Label+": ") + strings.ReplaceAll(finding.Text, "\n", " ")
		}
	}
	if len(m.exits()) > 0 {
		return faint("Figures are of running processes. × marks a fall that an exit caused.")
	}
	if m.pages {
		return faint("A page counts under the stack that first touched it since the attach.")
	}
	return faint("Live bytes cover only what was allocated since the attach.")
}

func (m *screen) keysLine() string {
	var keys []string
	switch {
	case m.typing:
		keys = []string{"enter keep", "esc clear"}
	case m.expanded:
		keys = []string{"q quit", "↑↓ scroll", "esc back", "w save"}
	case m.listing == processList:
		keys = []string{"q quit", "enter its rows", "s sort", "/ filter", "p back", "w save"}
	case m.listing == threadList:
		keys = []string{"q quit", "enter its rows", "s sort", "T split rows", "t back", "w save"}
	case m.pid != 0 || m.Thread != "" || m.filter != "" || m.listing == pathList:
		keys = []string{"q quit", "enter open", "s sort", "/ filter", "t threads", "esc back", "w save"}
	default:
		keys = []string{"q quit", "enter open", "s sort", "/ filter", "p processes", "t threads", "w save"}
	}
	if m.hasBoth() && !m.typing && !m.expanded {
		keys = slices.Insert(keys, 1, map[bool]string{false: "m pages", true: "m blocks"}[m.pages])
	}
	if !m.typing && len(m.listInjectable()) > 0 {
		keys = slices.Insert(keys, 1, "i inject")
	}
	for i, key := range keys {
		name, action, _ := strings.Cut(key, " ")
		keys[i] = bold(name) + " " + faint(action)
	}
	return strings.Join(keys, "  ")
}

// pad cuts or fills text to exactly width columns.
func pad(text string, width int) string {
	text = ansi.Truncate(text, max(width, 0), "…")
	return text + strings.Repeat(" ", max(width-ansi.StringWidth(text), 0))
}

// exactly cuts or fills lines to a number.
func exactly(lines []string, n int) []string { return append(lines, make([]string, n)...)[:n] }
