package tui

import (
	"fmt"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// processLines is the room for the details of a process or a thread.
const processLines = 3

// detail gives a rule with a title, and then exactly room lines on the selected entry.
func (m *screen) detail(room int) []string {
	var title string
	var lines []string
	if e := m.selected(); e != nil {
		title = fmt.Sprintf(" %s blocks live · %s allocated ", human.Count(e.Live.Objects), report.Amount(e.Allocated))
		if m.pages {
			title = fmt.Sprintf(" %s resident ", report.Amount(e.Resident))
		}
		if m.listing <= pathList && e.Memory() != "" && e.HasStack() {
			title += "· " + report.Verb(e.Memory()) + " "
		}
		if e.Suspect != nil {
			title = " " + alarming("Leak suspect:") + " " + report.Evidence(e.Row) + " "
		}
		switch m.listing {
		case processList:
			lines = m.processDetail(e.Process)
		case threadList:
			lines = m.threadDetail(e.group)
		default:
			lines = m.frameLines(m.stackOf(e), room)
		}
	}
	rule := faint("──") + title + faint(strings.Repeat("─", max(m.width-2-ansi.StringWidth(title), 0)))
	return append([]string{rule}, exactly(lines, room)...)
}

func (m *screen) frameLines(stack model.Stack, room int) []string {
	first, owner := m.firstFrame, stack.Owner()
	if !m.expanded && len(stack.Frames) > room {
		first = max(owner-1, 0)
	}
	var lines []string
	for i := first; i < len(stack.Frames); i++ {
		if left := len(stack.Frames) - i; !m.expanded && len(lines) == room-1 && left > 1 {
			return append(lines, faint(fmt.Sprintf("     … %d more: press enter", left)))
		}
		text := stack.Frames[i].Fit(m.width - 5)
		if i == owner {
			text = bold(text)
		}
		lines = append(lines, faint(fmt.Sprintf("%3d  ", i))+text)
	}
	return lines
}

// threadDetail gives a thread's largest rows.
func (m *screen) threadDetail(thread *model.Group) (lines []string) {
	rows := model.Top(thread.Rows(), m.figure())
	for _, g := range rows[:min(len(rows), processLines)] {
		lines = append(lines, fmt.Sprintf("%9s  %s", human.Bytes(m.figure()(&g.Row)), g.Head().Fit(m.width-11)))
	}
	return lines
}

func (m *screen) processDetail(p *model.Process) []string {
	text := fmt.Sprintf("%s: allocator %s, hook %s.", p, p.Allocator, p.Hook)
	switch {
	case p.Skipped != "":
		text = fmt.Sprintf("%s is skipped: %s", p, p.Skipped)
	case p.PagesOnly != "":
		text = fmt.Sprintf("%s has only its pages sampled: %s", p, p.PagesOnly)
	case p.Exited:
		text += " It " + p.ExitStatus.String() + ", so it has no live bytes. Its cost is the mean over its life."
	case p.Partial:
		text += " It is sampled intermittently, to stay within -budget, so it has no live bytes."
	}
	return strings.Split(ansi.Wrap(text, m.width, ""), "\n")
}
