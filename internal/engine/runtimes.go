package engine

import (
	"fmt"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
)

// findRuntimes follows every change in the files that a process maps.
func (e *Engine) findRuntimes(p *process) {
	if p.space == nil || p.isLauncher() {
		return
	}
	fail := func(runtime string, err error) { e.warnOfRuntime(p, runtime, err) }
	if e.stacks.Update(&p.runtimes, p.space, p.handle, fail) && p.handle != nil {
		if err := e.kernel.SetRecipe(p.info.PID, p.runtimes.Program()); err != nil {
			fail(p.runtimes.Capturers(), err)
		}
		e.streamRecipe(p)
	}
	if p.runtimes.Poll(cputime.Monotonic()) {
		if len(e.polled) == 0 {
			e.pollRuntimesSoon()
		}
		e.polled[p] = struct{}{}
	}
}

// streamRecipe is for the samples that do not pass through the kernel.
func (e *Engine) streamRecipe(p *process) {
	if !p.Streams() || p.streamHook.Name == "" || p.runtimes.Program() == nil || p.handle == nil {
		return
	}
	if runner, ok := e.hooks.Named(p.streamHook.Name).(hook.RecipeRunner); ok {
		if err := runner.SetRecipe(e.target(p)); err != nil {
			e.warnOfRuntime(p, p.runtimes.Capturers(), err)
		}
	}
}

func (e *Engine) warnOfRuntime(p *process, runtime string, err error) {
	e.report.Warn("runtime "+runtime+" "+p.info.Comm, fmt.Sprintf("%s shows no %s frames: %v", p, runtime, err))
}

// endRuntimes is for the end of a program. The kernel has dropped its recipe, unless we set that too late.
func (e *Engine) endRuntimes(p *process) {
	if p.runtimes.Program() != nil {
		e.kernel.SetRecipe(p.info.PID, nil) // it cannot fail
	}
	p.runtimes.Close()
}

// pollRuntimesSoon also has the rings read, so that a runtime can name a sample before its process ends.
func (e *Engine) pollRuntimesSoon() {
	// A JVM takes a few milliseconds to end, and the shorter the run, the more its last samples weigh.
	interval := min(max(time.Since(e.epoch)/1000, 2*time.Millisecond), 20*time.Millisecond)
	if e.host() {
		interval = 100 * time.Millisecond
	}
	time.AfterFunc(interval, func() { e.loop.later(e.pollRuntimes) })
}

func (e *Engine) pollRuntimes() {
	for p := range e.polled {
		if !p.runtimes.Poll(cputime.Monotonic()) {
			delete(e.polled, p)
		}
	}
	if len(e.polled) > 0 && !e.closing {
		e.pollRuntimesSoon()
	}
}
