package allocprof

import (
	"errors"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/engine"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
)

// Hook is a way to see a process's allocations.
type Hook string

const (
	// Auto uses the inline hook or a program's own USDTs where they are loaded, and else uprobes.
	// It gives the inline hook to a command that Run starts.
	Auto Hook = "auto"
	// Uprobe traps on every call of the allocator, and leaves nothing in the process.
	Uprobe Hook = "uprobe"
	// Inline also injects the inline hook into a running process; with Options.All, only into a busy one that grows.
	Inline Hook = inline.Name
	// None leaves allocators alone, so that only pages are sampled.
	None Hook = aggregate.NoHook
)

// hooks lists the hooks of a run, the cheapest first.
func (p *Profiler) hooks(config engine.Config) func(hook.Env) (hook.Set, error) {
	return func(env hook.Env) (set hook.Set, err error) {
		o := p.options
		if env.Sampler != nil {
			if p.kernel, err = uprobe.NewKernel(env, o.MaxRate); err != nil {
				return hook.Set{}, err
			}
		}
		injection := inline.IntoCommands
		if o.Hook == Inline && o.All {
			injection = inline.IntoBusy
		} else if o.Hook == Inline {
			injection = inline.IntoAny
		}
		if o.Hook == Inline && len(config.Functions) > 0 && !slices.ContainsFunc(config.Functions, func(f allocator.Function) bool { return f.Role == allocator.Free }) {
			o.Log.Warn("the inline hook does not see a pool's blocks, so objects that never go to free stay live: use -hook uprobe, or name the pool's free")
		}
		// The default budget of Watch limits traps only, so that it does not override an explicit MaxRate.
		p.inline, err = inline.NewHook(env, p.kernel, inline.Settings{Interval: o.Interval, MaxRate: o.MaxRate}, config.CommandBudget, injection, config.Functions)
		if err != nil {
			return hook.Set{}, err
		}
		if set.Stream = p.inline.Server(); p.kernel == nil {
			set.Allowed, set.NoPages = []hook.Hook{p.inline, inline.Injector{Hook: p.inline}}, errors.New("pages are sampled only by root")
			return set, nil
		}
		cheap := []hook.Hook{p.inline, p.kernel.USDTs(), inline.Injector{Hook: p.inline}}
		switch o.Hook {
		case None:
			set.Others = append(cheap, p.kernel.Functions())
		case Uprobe:
			set.Allowed, set.Others = []hook.Hook{p.kernel.Functions()}, cheap
		default:
			set.Allowed = append(cheap, p.kernel.Functions())
			// Only uprobes split pools. A preloaded hook still comes first, as the two cannot share a process.
			if o.Hook == Auto && len(config.Functions) > 0 {
				set.Allowed, set.Others = []hook.Hook{p.inline, p.kernel.USDTs(), p.kernel.Functions()}, cheap[2:]
			}
		}
		return set, p.addPages(&set, env)
	}
}

// addPages fails only if the run would have nothing else.
func (p *Profiler) addPages(set *hook.Set, env hook.Env) error {
	if p.options.NoResident {
		set.NoPages = errors.New("-resident=false was given")
		return nil
	}
	set.Pages, p.blindPages, set.NoPages = pages.Start(env.Sampler)
	switch {
	case set.NoPages != nil && p.options.Hook == None:
		return set.NoPages
	case set.NoPages != nil:
		p.options.Log.Warn("only allocations are sampled, and not pages", "reason", set.NoPages)
	case p.blindPages != nil:
		p.options.Log.Warn(pages.Blind, "reason", p.blindPages)
	}
	return nil
}
