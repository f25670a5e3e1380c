package inline

import (
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
)

// Name is what users call this hook.
const Name = "inline"

// What the hook adds to an allocation and its free, and to those of a sample. docs/overhead.md has the method.
const (
	perAllocation = 3 * time.Nanosecond
	perSample     = 3 * time.Microsecond
)

// attachTimeout bounds the delay of a sandboxed program while allocprof is stopped.
const attachTimeout = 500 * time.Millisecond

// waitLease bounds the total delay of a forking server once allocprof is dead or stopped. Each
// call of Usage, once a second, renews it.
const waitLease = 2 * time.Second

const (
	dropUnreached = "inline_unreached_allocator"
	dropBypassed  = "inline_bypassed"
)

// Injection says which processes may have the hook injected.
type Injection int

const (
	// IntoCommands is only for a command and its descendants, where preloading does not reach.
	IntoCommands Injection = iota
	IntoBusy
	IntoAny
)

// Hook serves the processes that have the library already.
type Hook struct {
	report hook.Reporter
	// kernel is for the processes that can have no ring. It is nil if BPF may not be used.
	kernel *uprobe.Kernel
	// trapping is the settings of those processes.
	settings, trapping Settings
	injection          Injection
	functions          []allocator.Function

	// command is set once Prepare has been called, and preloading if it has preloaded.
	command, preloading atomic.Bool
}

// Injector is the same hook for the processes that may be given the library.
type Injector struct{ *Hook }

// NewHook lowers the rate of samples to what the budget affords. functions is as for allocator.Find.
func NewHook(env hook.Env, kernel *uprobe.Kernel, settings Settings, share budget.Share, injection Injection, functions []allocator.Function) (_ *Hook, err error) {
	if err := settings.check(); err != nil {
		return nil, err
	}
	// Taken for a free, a reset would end the block that holds the pool.
	functions = slices.DeleteFunc(slices.Clone(functions), func(f allocator.Function) bool { return f.Resets })
	env.Drop(dropUnreached, 0)
	env.Drop(dropBypassed, 0)
	h := &Hook{report: env.Reporter, kernel: kernel, settings: settings, trapping: settings, injection: injection, functions: functions}
	if kernel != nil {
		h.settings.AttachTimeout = attachTimeout
		h.trapping.MaxRate = share.SampleRate(settings.MaxRate, 2*kernel.Prices.Emulated+kernel.Prices.Sample())
	}
	h.settings.MaxRate, h.settings.SendsMaps = share.SampleRate(settings.MaxRate, perSample), kernel == nil
	h.settings.Server, err = ring.NewServer(ring.Config{
		Interval: settings.Interval, MaxRate: readRate(h.settings.MaxRate), Segments: h.settings.segments(), SendsMaps: h.settings.SendsMaps,
		Hook: h.Traits(), Report: env.Reporter, Wake: env.Wake,
	})
	return h, err
}

// readRate is well above what a library that thins can send.
func readRate(maxRate int) int {
	if maxRate == 0 {
		return 0
	}
	return 10*maxRate + 5000
}

// Server brings the hook's samples.
func (h *Hook) Server() *ring.Server { return h.settings.Server }

func (h *Hook) Traits() hook.Traits {
	return hook.Traits{Name: Name, PerSample: perSample, PerAllocation: perAllocation}
}

func (i Injector) Traits() hook.Traits {
	traits := i.Hook.Traits()
	traits.Patches = true
	return traits
}

func isInjected(library hook.Mapped) bool { return strings.HasPrefix(library.Region.Path, "/memfd:") }

// libraryOf prefers one that was injected, which sees more than one that was preloaded.
func libraryOf(t hook.Target) (library hook.Mapped, ok bool) {
	for _, file := range t.Files {
		if file.IsLibrary && (!ok || isInjected(file)) {
			library, ok = file, true
		}
	}
	return library, ok
}

// executableOf returns the program's own file, if it has an allocator linked in.
func executableOf(t hook.Target) *hook.File {
	for _, file := range t.Files {
		if file.Region.Path == t.Executable && file.Allocator != nil {
			return file.File
		}
	}
	return nil
}

// A preloaded library does not see an allocator that is linked into the program.
func (h *Hook) Serves(t hook.Target) bool {
	library, ok := libraryOf(t)
	executable := executableOf(t)
	return ok && (t.Carries == Name || isInjected(library) || executable == nil || Reaches(executable.Object.File) == nil)
}

func (i Injector) Serves(t hook.Target) bool { return i.mayInject(t) }

func (h *Hook) mayInject(t hook.Target) bool {
	switch executable := executableOf(t); {
	case t.Held || !t.HasAllocator():
		return false
	case t.InjectionRequested:
		return true
	case h.injection == IntoCommands:
		return h.command.Load() && executable != nil && suitsInjection(executable.Object.File, executable.Allocator)
	}
	return h.injection == IntoAny || t.Busy
}

func (h *Hook) Sees(t hook.Target, file hook.Mapped, current hook.Attachment) bool {
	if current != nil && !file.IsLibrary {
		if reach, enabled := current.(*attachment).reachOf(t); enabled {
			return file.Allocator == nil || reach.Covers(file.Region.Mapping)
		}
	}
	if file.IsLibrary {
		// One that is preloaded has yet to send its ring. Under root it waits, and Update finds what it has missed.
		return isInjected(file) || h.kernel != nil && h.preloading.Load() && h.Serves(t)
	}
	// A service's own LD_PRELOAD samples nothing before the attach.
	library, ok := libraryOf(t)
	return file.Allocator == nil || ok && !isInjected(library) && h.preloading.Load() && h.Serves(t)
}

func (h *Hook) Examine(t hook.Target) ([]string, error) {
	if library, ok := libraryOf(t); ok {
		return nil, readLayout(library.Object.File).check(library.Path)
	}
	return nil, nil
}

func (h *Hook) New() hook.Attachment { return &attachment{hook: h} }

// Remove stops the library, and takes its jumps out of the allocator.
func (h *Hook) Remove(t hook.Target) error {
	if !slices.ContainsFunc(t.Files, func(file hook.Mapped) bool { return file.IsLibrary }) && t.Carries != Name {
		return nil
	}
	// One that cannot be opened is dormant, still loading, or another profiler's.
	if library, ok := libraryOf(t); ok {
		if control, err := Open(t.Process, library.Object.File, library.Region.Mapping); err == nil {
			h.disable(control, t.Name)
		}
	}
	return Unpatch(t.Process)
}

// disable also closes the control.
func (h *Hook) disable(control *Control, process string) {
	if err := control.Disable(); err != nil && !control.Gone() {
		h.report.Fail("the inline hook in "+process+" samples until it finds allocprof gone", err)
	}
	control.Close()
}
