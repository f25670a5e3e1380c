package main

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"time"

	"github.com/allocprof/allocprof"
	"github.com/allocprof/allocprof/internal/analysis/retainers"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/ui/console"
	"github.com/allocprof/allocprof/internal/ui/tui"
	"github.com/allocprof/allocprof/symbolize"
)

// session is one profiling run.
type session struct {
	*options
	console  console.Console
	log      *slog.Logger
	profiler *allocprof.Profiler
	finder   retainers.Finder
	// pids are the processes that were asked for, or the command's.
	pids  []int
	child *job.Command
}

func runProfile(args []string) error {
	o, err := parseOptions(args)
	if err != nil {
		return err
	}
	if o.showVersion {
		fmt.Println("allocprof", version)
		return nil
	}
	s := newSession(o)
	defer s.close()
	ctx, stop := job.StopContext()
	defer stop()
	if err := s.sinks.Open(); err != nil {
		return err
	}
	warning, err := s.attach(ctx)
	if err != nil {
		return err
	}
	if warning != "" {
		s.log.Warn(warning)
	}
	err = s.run(ctx)
	if s.child == nil {
		return err
	}
	if err != nil {
		s.log.Error(err.Error()) // now, as the command may run on for long
		err = job.ExitStatus(1)
	}
	return cmp.Or(s.child.Wait(ctx), err)
}

func newSession(o *options) *session {
	s := &session{options: o}
	s.log = s.console.Logger(o.logFormat)
	symbols := symbolize.Options{DebuginfodURLs: strings.Fields(os.Getenv("DEBUGINFOD_URLS")), CacheDir: os.Getenv("CACHE_DIRECTORY")}
	s.config.Symbols, s.config.Log = symbols, s.log
	s.finder.Symbols, s.finder.Log = symbols, s.log
	s.sinks.Log, s.sinks.Version = s.log, version
	s.sinks.Debuginfod, s.sinks.StdoutTaken = len(symbols.DebuginfodURLs) > 0, len(o.command) > 0
	return s
}

func (s *session) close() {
	if s.profiler != nil {
		s.profiler.Close()
	}
	s.sinks.Close()
}

func (s *session) startProfiler() (err error) {
	config := s.config
	config.MaxRate = cmp.Or(config.MaxRate, allocprof.Unlimited)
	config.Died, config.NoResident = s.sinks.Died, !s.resident
	if s.profiler, err = allocprof.Start(config); err == nil {
		s.sinks.Profiler, s.finder.Profiler = s.profiler, s.profiler
	}
	return err
}

// run profiles until the time is up, the targets end or ctx does, and then writes the results.
func (s *session) run(ctx context.Context) error {
	ctx, stop := context.WithCancel(ctx)
	defer stop()
	if s.duration > 0 {
		defer time.AfterFunc(s.duration, stop).Stop()
	}
	go func() {
		<-s.profiler.Ended()
		stop()
	}()
	s.sinks.Start(stop)
	if s.child == nil && s.logFormat == "text" {
		inject := func(pid int) error { return s.profiler.Inject(ctx, pid) }
		s.console.Display(ctx, s.profiler, s.plain, tui.Options{Save: s.sinks.SaveNow, Inject: inject, ByProcess: s.config.All, View: s.sinks.View})
	} else {
		<-ctx.Done()
	}

	var retainersErr error
	if s.retainers {
		retainersErr = s.reportRetainers()
	}
	s.profiler.Stop()
	return cmp.Or(s.sinks.Finish(s.logFormat == "text"), retainersErr)
}
