package main

import (
	"time"

	"github.com/allocprof/allocprof/internal/hook/preflight"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/loader"
)

const checkUsage = `
allocprof check says what this kernel and these privileges allow, and the remedy for what they do
not. It probes only allocprof itself. The exit status is 1 if profiling would fail.

Usage:
  allocprof check [-p PID] [flags]

Examples:
  sudo allocprof check
  sudo allocprof check -p nginx    also how it would be profiled`

func runCheck(args []string) error {
	o, flags := defaultOptions(), newFlags("check", checkUsage)
	o.defineSampling(flags)
	flags.Var(&o.processes, "p", "also say how these `processes` would be profiled")
	stray, err := parseFlags(flags, args)
	if err != nil {
		return err
	}
	if len(stray) > 0 {
		return usagef("unexpected %q: put -p before a PID", stray[0])
	}
	pids, err := o.processes.PIDs()
	if err != nil {
		return err
	}
	s, c := newSession(o), new(preflight.Checklist)
	defer s.close()
	start := func() (costs loader.Traps[time.Duration], err error) {
		if err = s.startProfiler(); err == nil {
			costs, err = s.profiler.TrapCosts(), s.profiler.Unprivileged()
		}
		return costs, err
	}
	canProfile := c.Host(o.config.Mechanism, start)
	c.CheckFiles()
	if canProfile {
		c.Pages(s.profiler.Health().NoPages, s.profiler.BlindPages())
		for _, pid := range pids {
			info, notes, err := s.profiler.Examine(pid)
			c.Process(describe(info), notes, err)
			c.CheckPerfMap(pid)
		}
	}
	if s.profiler == nil || s.profiler.Unprivileged() != nil {
		c.Unprivileged()
	}
	if c.Failed {
		return job.ExitStatus(1)
	}
	return nil
}
