package console

import (
	"context"
	"os"
	"time"

	"golang.org/x/term"

	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/ui/report"
	"github.com/allocprof/allocprof/internal/ui/tui"
)

func isTerminal(f *os.File) bool { return term.IsTerminal(int(f.Fd())) && os.Getenv("TERM") != "dumb" }

// Display shows a run as richly as the terminal allows, until ctx ends or the user quits.
// With plain, that is at most a status line.
func (c *Console) Display(ctx context.Context, source model.Source, plain bool, view tui.Options) {
	foreground := job.InForeground()
	if foreground && !plain && isTerminal(os.Stdin) && isTerminal(os.Stdout) {
		messages, restore := c.divert()
		view.Messages = messages
		err := tui.Run(ctx, source, view)
		restore()
		if err == nil || ctx.Err() != nil {
			return
		}
		c.Logger("text").Warn("the live view failed; profiling goes on", "error", err)
	}
	var tick <-chan time.Time
	if foreground && isTerminal(os.Stderr) {
		tick = time.Tick(time.Second)
		defer c.setStatus("")
	}
	for {
		select {
		case <-tick:
			c.setStatus(report.StatusLine(source))
		case <-ctx.Done():
			return
		}
	}
}
