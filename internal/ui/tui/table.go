package tui

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

const processWidth, threadWidth, usualFrames = 18, 15, 8

// table gives the titles of the columns, and then exactly rows lines.
func (m *screen) table(rows int) []string {
	titles := []string{"", "", "MEMORY"}
	for i, order := range m.orders() {
		if titles[i] = order.title; i == m.order {
			titles[i] = "▼" + order.title
		}
	}
	header := figureColumns(titles[0], "95%", titles[1], titles[2])
	switch m.listing {
	case processList:
		header += processColumns("PROCESS", "HOOK", "COST", "SEEN")
	case threadList:
		header += m.whose("PROCESS", "") + "THREAD"
	case pathList:
		header += m.whose("PROCESS", "THREAD") + "CALLERS of " + m.opened.Function
	default:
		header += m.whose("PROCESS", "THREAD") + "FUNCTION ← CALLERS"
	}

	lines := []string{bold(header)}
	if len(m.entries) == 0 {
		advice := "No allocation has been sampled yet. Put the program to work."
		if m.filter != "" {
			advice = "Nothing matches the filter."
		} else if m.Thread != "" {
			advice = "No sample is from this thread yet. Press t for those that have some."
		}
		lines = append(lines, "", "  "+advice)
	}
	for i := m.firstShown; i < min(len(m.entries), m.firstShown+rows); i++ {
		line := m.row(&m.entries[i])
		if i == m.cursor {
			line = inverse(pad(ansi.Strip(line), m.width))
		}
		lines = append(lines, line)
	}
	return exactly(lines, rows+1)
}

func figureColumns(live, margin, growth, rate string) string {
	return fmt.Sprintf("%9s %-10s %9s %8s  ", live, margin, growth, rate)
}

func processColumns(name, hook, cost, coverage string) string {
	return fmt.Sprintf("%s %-6s %6s %6s", pad(name, processWidth), hook, cost, coverage)
}

// abbreviateExit says in at most 6 columns how a process ended.
func abbreviateExit(p *model.Process) string {
	switch {
	case p.ExitStatus.Kind == aggregate.OOMKilled:
		return "OOM"
	case p.ExitStatus.IsKilled():
		return "killed"
	}
	return "exited"
}

func (m *screen) row(e *entry) string {
	live, margin, growth, last := human.Bytes(e.Live.Bytes), report.Margin(e.Live), report.Change(e.Growth), human.Bytes(e.AllocRate)
	if m.pages {
		live, margin, growth, last = human.Bytes(e.Resident.Bytes), report.Margin(e.Resident), report.Change(e.ResidentGrowth), string(e.Memory())
	} else if e.Process.Exited {
		live, margin, growth = "-", abbreviateExit(e.Process), "-"
	} else if e.Process.Hook == aggregate.NoHook {
		live, margin, growth = "-", "pages only", "-"
	} else if e.Process.Partial {
		live, margin, growth = "-", "partial", "-"
	} else if e.Live.Bytes == 0 {
		margin = ""
	}
	if m.pages && m.listing == threadList {
		last = "" // a thread has several kinds
	}
	line := figureColumns(live, margin, growth, last)
	leak := ""
	if e.Suspect != nil {
		leak = alarming("LEAK?") + " "
	}

	process := e.Process
	switch {
	case process.Skipped != "":
		return faint(figureColumns("-", "", "-", "-") + pad(process.String(), processWidth) + " skipped")
	case m.listing == processList && process.Watched:
		return line + processColumns(leak+process.String(), process.Hook, human.Percent(process.Cost), human.Percent(process.Coverage))
	case m.listing == processList:
		return line + faint(processColumns(process.String(), abbreviateExit(process), human.Percent(process.MeanCost), human.Percent(process.Coverage)))
	case m.listing == threadList:
		return line + m.whose(process.String(), "") + leak + bold(e.key.Thread)
	}
	return line + m.whose(process.String(), cmp.Or(e.key.Thread, m.opened.Thread)) + leak + m.calls(e)
}

// whose gives the columns for the process and the thread, where they tell lines apart.
func (m *screen) whose(process, thread string) (columns string) {
	if len(m.report.Processes) > 1 {
		columns = pad(process, processWidth) + " "
	}
	if m.ByThread && m.listing != threadList {
		columns += pad(thread, threadWidth) + " "
	}
	return columns
}

// calls gives a row's head and its callers, or their number where it has several paths. A path
// leaves out the head, which they all share, and ends with what that calls.
func (m *screen) calls(e *entry) string {
	frames := e.Own()
	var callers strings.Builder
	for _, frame := range frames[1:min(len(frames), m.Frames.Or(usualFrames))] {
		if callers.WriteString(" ← " + frame.Function); e.group == nil && frame.Line > 0 {
			fmt.Fprintf(&callers, ":%d", frame.Line)
		}
	}
	if e.group == nil {
		if owner := e.Owner(); owner > 0 {
			callers.WriteString(faint("  via " + e.Frames[owner-1].Function))
		}
		return strings.TrimLeft(callers.String(), " ")
	}
	head := bold(frames[0].Function)
	if line := e.key.Line; line > 0 {
		head += faint(fmt.Sprintf(":%d", line))
	}
	if paths := len(m.pathsOf(e)); paths > 1 {
		return head + faint(fmt.Sprintf(" ← %s paths", human.Count(float64(paths))))
	}
	return head + faint(callers.String())
}
