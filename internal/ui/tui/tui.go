// Package tui is the live, top-like view of a profile in a terminal.
package tui

import (
	"context"
	"fmt"
	"time"

	tea "charm.land/bubbletea/v2"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// Options connects the view to the rest of the run.
type Options struct {
	// Save writes the profile so far to a file. It is called when the user asks.
	Save func() (path string, err error)
	// Inject injects the inline hook into a process. It is called when the user asks, and may be nil.
	Inject func(pid int) error
	// Messages are shown at the bottom of the screen, the latest only. It may be nil.
	Messages <-chan string
	// ByProcess starts with a row for each process, not for each stack.
	ByProcess bool
	// View is how the rows start out.
	View report.Options
}

// New returns the view for a program of the caller's own.
func New(source model.Source, options Options) tea.Model { return newScreen(source, options) }

// Run shows the view on the terminal of standard input and output, until the user quits or ctx
// ends. The terminal is as it was when Run returns. Signals are left to the caller.
func Run(ctx context.Context, source model.Source, options Options) error {
	program := tea.NewProgram(New(source, options), tea.WithoutSignalHandler(), tea.WithFPS(20))
	done := make(chan struct{})
	defer close(done)
	go func() {
		for messages := options.Messages; ; {
			select {
			case text, open := <-messages:
				if open {
					program.Send(message(text))
				} else {
					messages = nil
				}
			case <-ctx.Done():
				program.Quit()
				return
			case <-done:
				return
			}
		}
	}()
	if _, err := program.Run(); err != nil {
		return fmt.Errorf("show the live view: %w: pipe the output for plain text", err)
	}
	return nil
}

// message is a line for the bottom of the screen.
type message string

// reading is a new report, and what it took to make.
type reading struct {
	report *model.Profile
	took   time.Duration
}

// read makes a report after a delay. A large profile is read less often, so that the view
// takes at most a twentieth of a core.
func read(source model.Source, delay time.Duration) tea.Cmd {
	return tea.Tick(delay, func(time.Time) tea.Msg {
		began := time.Now()
		return reading{model.Take(source), time.Since(began)}
	})
}

func (r reading) nextDelay() time.Duration { return max(time.Second, 20*r.took) }
