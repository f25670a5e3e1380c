package main

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"reflect"
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/analysis/retainers"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/sink/output"
)

const retainersUsage = `
allocprof retainers shows what keeps the heap alive: each group of blocks under the global, thread
or block that holds it, what nothing reaches, and how much of the RSS is free memory that malloc
keeps. The process is paused while its memory is copied.

Usage:
  allocprof retainers -p PID [flags]
  allocprof retainers -core FILE [flags]

Examples:
  sudo allocprof retainers -p 4312
  sudo allocprof retainers -p 4312 -o held.pb.gz    also for 'allocprof view'
  sudo allocprof retainers -p 4312 -d 1m            with the stacks that allocated in that minute
  allocprof retainers -core core.4312               from the kernel's core or gcore's, with no root
  allocprof diff held.pb.gz later.pb.gz             which holder grew`

func runRetainers(args []string) error {
	o, flags := defaultOptions(), newFlags("retainers", retainersUsage)
	maxPause := retainers.DefaultMaxPause
	flags.Var(&o.processes, "p", "the `process`: a PID or a name")
	core := flags.String("core", "", "read this core `file` in place of a process")
	sysroot := flags.String("sysroot", "", "with -core, look for the program and its libraries in this `folder` first")
	flags.StringVar(&o.sinks.Output, "o", "", "write a gzipped pprof to this `file`, with the paths of holders as its stacks")
	flags.Var(flagvalue.Duration(&o.duration), "d", "first profile for this `time`, so that sampled blocks carry their stacks")
	flags.Var(flagvalue.Duration(&maxPause), "max-pause", "give up if the process would be paused for more than this `time`")
	o.defineSampling(flags)
	stray, err := parseFlags(flags, args)
	if err != nil {
		return err
	}
	if len(stray) > 0 || (len(o.processes) == 0) == (*core == "") {
		return usagef("say which process with -p PID, or which core with -core FILE, and nothing else (see `allocprof retainers -h`)")
	}
	if *core != "" {
		return runOnCore(o, flags, *core, *sysroot)
	}
	if *sysroot != "" {
		return usagef("-sysroot is for -core: a running process's files are found through the process")
	}
	if o.duration == 0 && !reflect.DeepEqual(o.config, defaultOptions().config) {
		return usagef("the flags that say how to sample have no effect without -d: add that, or leave them out")
	}
	pids, err := o.processes.PIDs()
	if err != nil {
		return err
	}
	if len(pids) != 1 {
		return usagef("-p names %d processes %v: give one PID", len(pids), pids)
	}
	s := newSession(o)
	defer s.close()
	if err := s.sinks.OpenFile(); err != nil {
		return err
	}
	if o.duration > 0 {
		if err := s.sampleFirst(); err != nil {
			return err
		}
	}
	return s.writeRetainers(pids[0], maxPause, s.sinks.File)
}

func runOnCore(o *options, flags *flag.FlagSet, core, sysroot string) (err error) {
	flags.Visit(func(f *flag.Flag) {
		if !slices.Contains([]string{"core", "sysroot", "o"}, f.Name) {
			err = usagef("-%s needs a running process: leave it out, or use -p in place of -core", f.Name)
		}
	})
	if err != nil {
		return err
	}
	if output.Same(o.sinks.Output, core) {
		return usagef("-o %s would replace the core: choose another name", core)
	}
	s := newSession(o)
	defer s.close()
	if err := s.sinks.OpenFile(); err != nil {
		return err
	}
	ctx, stop := job.StopContext()
	result, err := retainers.AnalyzeCore(ctx, core, sysroot, s.finder.Symbols)
	stop()
	if err != nil {
		return err
	}
	return s.sinks.WriteAnalysis(result, s.sinks.File)
}

// sampleFirst profiles for the session's duration, which Ctrl-C cuts short.
func (s *session) sampleFirst() error {
	ctx, stop := job.StopContext()
	defer stop()
	if _, err := s.attach(ctx); err != nil {
		return err
	}
	select {
	case <-time.After(s.duration):
	case <-s.profiler.Ended():
	case <-ctx.Done():
	}
	return nil
}

// reportRetainers ends a run with -retainers. Its files go beside the run's profile.
func (s *session) reportRetainers() error {
	var failures []error
	for _, pid := range s.pids {
		kind := "retainers"
		if len(s.pids) > 1 {
			kind = fmt.Sprintf("%d.retainers", pid)
		}
		err := s.writeRetainers(pid, retainers.DefaultMaxPause, s.sinks.Beside(kind))
		if errors.Is(err, proc.ErrGone) {
			err = fmt.Errorf("find retainers in %d: it has exited: end the run sooner, with -d or Ctrl-C", pid)
		}
		failures = append(failures, err)
	}
	return cmp.Or(failures...)
}

func (s *session) writeRetainers(pid int, maxPause time.Duration, to *output.File) error {
	ctx, stop := job.StopContext()
	result, err := s.finder.Find(ctx, pid, maxPause)
	stop()
	if err != nil {
		return err
	}
	return s.sinks.WriteAnalysis(result, to)
}
