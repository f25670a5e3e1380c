package allocprof

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"syscall"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/hook/uprobe/textguard"
	"github.com/allocprof/allocprof/internal/process/launch"
	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/internal/process/sigstate"
)

// Command is a program to start. It inherits this process's standard streams and working
// directory, and the ignored and blocked signals with which this process was started.
type Command struct {
	// Path is not looked up. Args includes the program's name, and is Path alone by default.
	Path string
	Args []string
	// Env and User are this process's by default.
	Env  []string
	User *syscall.Credential

	// Attached, if set, is called once the hook is live, before the program's main. It must be quick.
	Attached func(aggregate.ProcessInfo)
	// Trace, if set, is for a caller that goes on to trace the command. It must call hold on an OS
	// thread that ends before it returns. hold leaves the command stopped under that thread's ptrace.
	Trace func(pid int, hold func() error) error
}

// ErrNotStarted means that a command ended before its first instruction, and has said why itself.
var ErrNotStarted = launch.ErrEnded

// Run starts a command, profiles it and its descendants from their first allocation, and waits for its
// end. If ctx ends before the command's main begins, that never runs.
func (p *Profiler) Run(ctx context.Context, c Command) (syscall.WaitStatus, error) {
	if c.Path == "" {
		return 0, errors.New("run a command: it has no Path")
	}
	signals, err := sigstate.GetInherited()
	if err != nil {
		p.options.Log.Warn("the command may lose ignored and blocked signals: build allocprof with the Go release in its go.mod", "error", err)
	}
	command := &launch.Command{Path: c.Path, Args: c.Args, Env: c.Env, User: c.User, Signals: signals, Mapped: p.engine.Sync, Trace: c.Trace}
	if len(c.Args) == 0 {
		command.Args = []string{c.Path}
	}
	if c.Env == nil {
		command.Env = os.Environ()
	}
	if c.Trace == nil {
		command.Trace = func(_ int, hold func() error) error { return ptrace.Trace(hold) }
	}
	var inject, coming bool // the inline hook is on its way into the command
	var pid int
	var preloadErr, refusal error
	if p.options.Hook != Uprobe && p.options.Hook != None {
		command.Env, inject, preloadErr = p.inline.Prepare(c.Path, command.Env)
		coming = preloadErr == nil
	}
	if err := p.fallBack("preloaded", preloadErr); err != nil {
		return 0, err
	}
	if !coming && p.kernel != nil && p.options.Hook != None {
		textguard.Preload() // the command is held for a limited time
	}
	if inject {
		command.Patch = func() { refusal = inline.InjectHeld(pid) }
	}
	command.Started = func(started int) error {
		pid = started
		return p.engine.Hold(pid, coming)
	}
	command.MayRunUnheld = p.kernel == nil && !inject
	command.Loaded = func(stopped bool) error {
		// A Ctrl-C that came before the command did has not reached it.
		if err := cmp.Or(ctx.Err(), p.fallBack("injected", refusal)); err != nil {
			return err
		}
		info, err := p.engine.Release(pid, stopped)
		if err == nil && p.options.Hook == Inline && info.Hook != inline.Name {
			err = fmt.Errorf("profile %s: it did not load the inline hook: use -hook uprobe", c.Path)
		}
		if err == nil && c.Attached != nil {
			c.Attached(info)
		}
		return err
	}
	command.Overdue = func() {
		p.options.Log.Warn("the command was let go before its hook was live, as allocprof was blocked or slow: its first allocations are missing")
	}
	status, err := command.Run()
	p.engine.NoteCommandPeakRSS(command.PeakRSS)
	p.engine.NoteExit(pid, status)
	return status, err
}

// fallBack tells of an error that leaves a command to uprobes, or returns it if they are not allowed.
func (p *Profiler) fallBack(way string, err error) error {
	if err != nil && p.kernel == nil {
		return fmt.Errorf("the inline hook cannot be %s: %w; and for uprobes: %w", way, err, p.Unprivileged())
	} else if err != nil && p.options.Hook == Inline {
		return fmt.Errorf("the inline hook cannot be %s: %w: use -hook uprobe", way, err)
	} else if err != nil {
		p.options.Log.Info(fmt.Sprintf("using uprobes, which cost more, as the inline hook cannot be %s: %v", way, err))
	}
	return nil
}
