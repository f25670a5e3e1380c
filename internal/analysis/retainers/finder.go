package retainers

import (
	"context"
	"fmt"
	"log/slog"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/symbolize"
)

// Profiler knows the stacks of the blocks that it sampled.
type Profiler interface {
	exporter.Resolver
	Snapshot(aggregate.SnapshotOptions) *aggregate.Snapshot
	Sync()
}

// Finder analyzes a run's processes: on request, or a command as it exits.
type Finder struct {
	// Profiler may be nil.
	Profiler Profiler
	Symbols  symbolize.Options
	Log      *slog.Logger
	// atExit ends the watch for the command's exit, and returns nothing if that has not come.
	atExit func() (*Result, error)
}

// Find returns what WatchExit caught, or else pauses the process and analyzes it.
func (f *Finder) Find(ctx context.Context, pid int, maxPause time.Duration) (*Result, error) {
	if f.atExit != nil {
		if result, err := f.atExit(); result != nil || err != nil {
			return result, err
		}
	}
	p, err := proc.Open(pid)
	if err != nil {
		return nil, fmt.Errorf("find retainers in %d: %w: check the PID with ps", pid, err)
	}
	defer p.Close()
	if f.Profiler != nil {
		f.Profiler.Sync() // if it is blocked on the terminal, wait now and not in the pause
	}
	return Analyze(ctx, p, f.options(pid, maxPause))
}

// WatchExit returns a function that stays a command's tracer, to analyze it as it exits.
func (f *Finder) WatchExit() func(pid int, hold func() error) error {
	// A command that Ctrl-C has reached gets this long to die of it.
	const grace = 200 * time.Millisecond
	var result *Result
	var err error
	ctx, cancel := context.WithCancel(context.Background())
	done := make(chan struct{})
	f.atExit = func() (*Result, error) {
		time.AfterFunc(grace, cancel)
		<-done
		return result, err
	}
	return func(pid int, hold func() error) error {
		defer close(done)
		p, failed := proc.Open(pid)
		if failed != nil {
			return failed
		}
		defer p.Close()
		var held bool
		start := func() error {
			err := hold()
			held = err == nil
			return err
		}
		failed = ptrace.RunToExit(ctx, p, start, func(exiting *ptrace.Thread) {
			options := f.options(pid, time.Hour) // nothing is kept waiting but the exit
			options.Exiting = exiting
			result, err = Analyze(context.Background(), p, options)
		})
		if failed != nil && held {
			f.Log.Warn("the command's exit will not be caught for -retainers: end the run before it", "reason", failed)
			return nil
		}
		return failed
	}
}

func (f *Finder) options(pid int, maxPause time.Duration) Options {
	options := Options{MaxPause: maxPause, Symbols: f.Symbols}
	if f.Profiler != nil {
		options.Tracked = func() []aggregate.Block { return f.liveBlocks(pid) }
		options.Names = f.Profiler
		pages := f.Profiler.Snapshot(aggregate.SnapshotOptions{Resident: true, Keep: only(pid)})
		options.Account = model.FromSnapshot(pages, f.Profiler).Account()
	}
	return options
}

func only(pid int) func(aggregate.ProcessInfo) bool {
	return func(info aggregate.ProcessInfo) bool { return info.PID == pid }
}

func (f *Finder) liveBlocks(pid int) (blocks []aggregate.Block) {
	for _, process := range f.Profiler.Snapshot(aggregate.SnapshotOptions{Blocks: true, Keep: only(pid)}).Processes {
		if !process.Exited {
			blocks = append(blocks, process.Blocks...)
		}
	}
	return blocks
}
