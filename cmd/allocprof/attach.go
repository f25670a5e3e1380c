package main

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"syscall"

	"github.com/allocprof/allocprof"
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/job"
	"github.com/allocprof/allocprof/internal/process/pidlist"
	"github.com/allocprof/allocprof/internal/process/sudo"
	"github.com/allocprof/allocprof/loader"
)

// attach returns once the hooks are live, or a signal has cut that short. The warning is of children that are left out.
func (s *session) attach(ctx context.Context) (warning string, err error) {
	switch {
	case len(s.command) > 0:
		err = s.startCommand(ctx)
	case s.config.All:
		err = s.watchAll(ctx)
	default:
		warning, err = s.watchProcesses(ctx)
	}
	if stop := job.StopSignal(ctx); err != nil && stop != 0 {
		return "", job.ExitStatus(128 + int(stop))
	}
	return warning, err
}

func (s *session) watchProcesses(ctx context.Context) (warning string, err error) {
	if s.pids, err = s.processes.PIDs(); err != nil {
		return "", err
	}
	if err := s.startProfiler(); err != nil {
		return "", err
	}
	warning = pidlist.ChildrenWarning(s.pids)
	infos, err := s.profiler.Watch(ctx, s.pids...)
	if err == nil {
		s.announce(infos...)
	}
	return warning, err
}

func (s *session) watchAll(ctx context.Context) error {
	if err := s.startProfiler(); err != nil {
		return err
	}
	profiled, skipped, err := s.profiler.WatchAll(ctx)
	if err == nil {
		s.sinks.Subject = "all"
		s.log.Info(fmt.Sprintf("attached to this host: %d processes so far, and %d skipped; any allocator, %s hook, %s", profiled, skipped, s.config.Hook, s.sampling()))
	}
	return err
}

// startCommand returns once the command's hook is live and its main is about to run.
func (s *session) startCommand(ctx context.Context) error {
	path, err := job.LookPath(s.command[0])
	if err != nil {
		return err
	}
	if err := s.startProfiler(); err != nil {
		return err
	}
	command := allocprof.Command{Path: path, Args: s.command}
	command.User, command.Env = sudo.Identity()
	if s.retainers {
		command.Trace = s.finder.WatchExit()
	}
	s.child, err = job.Start(func(started func(int, func())) (syscall.WaitStatus, error) {
		command.Attached = func(info aggregate.ProcessInfo) {
			s.pids = []int{info.PID}
			started(info.PID, func() { s.announce(info) })
		}
		return s.profiler.Run(ctx, command)
	})
	return err
}

func (s *session) announce(infos ...aggregate.ProcessInfo) {
	const maxListed = 3
	var described []string
	for _, info := range infos[:min(len(infos), maxListed)] {
		described = append(described, describe(info))
	}
	if len(infos) > maxListed {
		described = append(described, fmt.Sprintf("and %d more", len(infos)-maxListed))
	}
	s.sinks.Subject = fmt.Sprintf("%s-%d", infos[0].Comm, infos[0].PID)
	s.log.Info("attached to " + strings.Join(described, "; ") + ", " + s.sampling())
	if err := s.profiler.Unprivileged(); errors.Is(err, loader.ErrLockdown) {
		s.log.Info("running without BPF, and so without the account of RSS: " + err.Error())
	} else if err != nil {
		s.log.Info("running without privileges: root would add the account of RSS by page, and programs that cannot load the inline hook")
	}
}

func describe(info aggregate.ProcessInfo) string {
	if info.Hook == aggregate.NoHook {
		return fmt.Sprintf("%d (%s): pages only", info.PID, human.Text(info.Comm))
	}
	return fmt.Sprintf("%d (%s): %s allocator, %s hook", info.PID, human.Text(info.Comm), info.Allocator, info.Hook)
}

func (s *session) sampling() string {
	text := "interval " + human.Bytes(float64(s.config.Interval))
	share := s.profiler.WatchBudget()
	if len(s.command) > 0 {
		share = s.config.Budget
	}
	if share > 0 {
		text += fmt.Sprintf(", budget %.4g%%", 100*share)
	}
	return text
}
