package engine

import (
	"errors"
	"fmt"
	"os"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

const (
	errGo     hook.Unsupported = "no allocator found in this Go program: for its objects, use its own heap profile, from runtime/pprof"
	errNoHook hook.Unsupported = "-hook none was given"
	errClass  hook.Unsupported = "a 32-bit process: allocprof profiles 64-bit programs only"
)

// choice is which hook a program gets.
type choice struct {
	chosen   hook.Hook
	declined []hook.Hook
	// deferred is set while a command's hook is on its way into it.
	deferred bool
	// reopened is set once its files have been opened anew, after a copy-up.
	reopened bool
	// allocators are the files that its uprobes would be on.
	allocators []*hook.File
}

func (e *Engine) choose(p *process, rationed bool) tracker.Chosen {
	err := e.readSpace(p)
	target := e.target(p)
	if p.chosen = e.hooks.Choose(target, p.declined); p.chosen == nil {
		if err == nil {
			err = e.whyNoHook(p)
		}
		return tracker.Chosen{Err: p.handle.OrGone(err)}
	}
	traits := p.chosen.Traits()
	if !traits.PerCall {
		delete(e.shortlist, p)
	} else if rationed && !e.enlist(p, target) {
		return tracker.Chosen{Err: tracker.ErrNotShortlisted}
	}
	target.Busy = e.mayInject(p)
	return tracker.Chosen{Hook: traits, Upgradable: traits.Traps && !e.hooks.Choose(target, p.declined).Traits().Traps}
}

func (e *Engine) whyNoHook(p *process) error {
	if errors.Is(e.noBPF, loader.ErrLockdown) {
		return hook.Unsupported(e.noBPF.Error())
	}
	if e.poller != nil && e.target(p).HasAllocator() {
		return hook.Unsupported("it does not have the inline hook, and uprobes need privileges: " + proc.Grant("CAP_BPF, CAP_PERFMON and CAP_SYS_PTRACE") + "; or start it with allocprof -- COMMAND, or use -hook inline")
	}
	err := whyNoAllocator(p)
	if len(e.hooks.Allowed) == 0 && err != errClass {
		return errNoHook
	}
	return err
}

// refusal returns nil where pages alone are a fair answer to a request for the process.
func (e *Engine) refusal(skipReason error) error {
	skipReason = e.blameMissingFunctions(skipReason)
	if e.hooks.Pages != nil && (skipReason == errNoHook || skipReason == errGo || skipReason == hook.ErrNoAllocator) {
		return nil
	}
	return skipReason
}

func whyNoAllocator(p *process) error {
	executable, err := p.handle.OpenFile("exe", os.O_RDONLY)
	if err != nil {
		return err
	}
	program, err := objfile.New(executable, p.handle.Executable())
	if errors.Is(err, objfile.ErrClass) {
		return errClass
	}
	if err != nil {
		return err
	}
	defer program.Close()
	if program.ELF.Section(".go.buildinfo") != nil {
		return errGo
	}
	for _, region := range p.space.Regions() {
		if region.Unopened() {
			return fmt.Errorf("no allocator found, but %s cannot be read: if it was deleted or upgraded, grant CAP_CHECKPOINT_RESTORE", region.Path)
		}
	}
	return hook.ErrNoAllocator
}

// blameMissingFunctions keeps an error from advising -allocator to a user who has given it.
func (e *Engine) blameMissingFunctions(err error) error {
	if names, _ := e.catalog.Missing(); err == hook.ErrNoAllocator && names != "" {
		return fmt.Errorf("no allocator found: -allocator names %s, which none of its files defines: check the spelling with nm, or profile a build with symbols", names)
	}
	return err
}

// missingFunctionsNote returns "" if all were found. It is no error, since a library may yet be loaded.
func (e *Engine) missingFunctionsNote() string {
	switch names, effect := e.catalog.Missing(); {
	case names == "":
		return ""
	case e.host():
		return fmt.Sprintf("-allocator names %s, which no process's files defined, so %s: check the spelling with nm", names, effect)
	default:
		return fmt.Sprintf("-allocator names %s, which no file loaded so far defines; unless a later one does, %s: check the spelling with nm", names, effect)
	}
}

func (e *Engine) warnOfMissingFunctions() {
	if note := e.missingFunctionsNote(); note != "" {
		e.config.Log.Warn(note)
	}
}
