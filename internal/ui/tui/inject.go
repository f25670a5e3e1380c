package tui

import (
	"slices"
	"strings"

	tea "charm.land/bubbletea/v2"
	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// listInjectable returns the processes that the key i injects into: those on the screen that have exceeded their budget.
func (m *screen) listInjectable() []*model.Process {
	if m.inject == nil || m.report == nil || m.wholeHost && m.pid == 0 {
		return nil
	}
	return slices.DeleteFunc(report.ListOverBudget(m.report), func(p *model.Process) bool { return p.Exited })
}

func (m *screen) injectInto(processes []*model.Process) tea.Cmd {
	return func() tea.Msg {
		for _, p := range processes {
			if err := m.inject(p.PID); err != nil {
				return message(err.Error())
			}
		}
		return message("Injected the inline hook. Live bytes cover what is allocated from now on.")
	}
}

// renderInjectionOffer returns the lines that offer the key i, if any process can use it.
func (m *screen) renderInjectionOffer() []string {
	processes := m.listInjectable()
	if len(processes) == 0 {
		return nil
	}
	subject := processes[0].String()
	if len(processes) > 1 {
		subject = (&model.Process{Count: len(processes)}).String()
	}
	offer := warning("No live heap:") + " press " + bold("i") + " to inject the inline hook into " + subject + ", which pauses it briefly."
	return strings.Split(ansi.Wrap(offer, m.width, ""), "\n")
}
