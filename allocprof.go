// Package allocprof is a sampling heap profiler for other processes on Linux.
//
// Start loads it, Watch attaches it to a process, Snapshot returns what that has allocated and still
// holds, and Close lets go. It needs root, or the capabilities that `allocprof check` lists, except for
// Run and for a process of the same user that has the inline hook.
//
// A snapshot is of package aggregate, and package exporter turns it into pprof or Prometheus metrics.
package allocprof

import (
	"context"
	"errors"
	"io"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/engine"
	"github.com/allocprof/allocprof/internal/hook/inline"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
	"github.com/allocprof/allocprof/loader"
	"github.com/allocprof/allocprof/symbolize"
)

// Profiler is one run. Its methods are safe for concurrent use.
type Profiler struct {
	options Options
	engine  *engine.Engine
	symbols *symbolize.Symbolizer
	kernel  *uprobe.Kernel
	inline  *inline.Hook
	// blindPages is why only faults are seen, if it is so.
	blindPages error
}

// Start loads the BPF programs, if it may. It touches no other process yet.
func Start(options Options) (*Profiler, error) {
	p := &Profiler{options: options.withDefaults()}
	config, err := p.options.engineConfig()
	if err != nil {
		return nil, err
	}
	p.symbols = symbolize.New(p.options.Symbols)
	config.Symbols, config.Hooks = p.symbols, p.hooks(config)
	if p.engine, err = engine.Start(config); err != nil {
		p.symbols.Close()
		return nil, err
	}
	if p.kernel == nil {
		return p, nil
	}
	if note := uprobe.KernelNote(); note != "" {
		p.options.Log.Warn(note)
	}
	return p, nil
}

// Watch profiles running processes, and the children that they start from now on. It attaches to none
// unless all can be profiled, and returns once their hooks are live.
func (p *Profiler) Watch(ctx context.Context, pids ...int) ([]aggregate.ProcessInfo, error) {
	if len(pids) == 0 {
		return nil, errors.New("watch processes: no PID was given")
	}
	return p.engine.Watch(ctx, pids)
}

// WatchAll profiles every process, and needs Options.All. It returns once those that run now are
// attached or skipped, with their numbers.
func (p *Profiler) WatchAll(ctx context.Context) (profiled, skipped int, err error) {
	return p.engine.WatchAll(ctx)
}

// Examine says how Watch would profile a process, or why it would not. It changes nothing in it.
func (p *Profiler) Examine(pid int) (info aggregate.ProcessInfo, notes []string, err error) {
	return p.engine.Examine(pid)
}

// Inject injects the inline hook into a process that is profiled with uprobes, typically because it
// has exceeded its budget. It returns once the hook is live. The process's threads are stopped meanwhile.
func (p *Profiler) Inject(ctx context.Context, pid int) error { return p.engine.Inject(ctx, pid) }

// WatchBudget returns the share of a core that hooks may take from a running process, or 0 for no limit.
func (p *Profiler) WatchBudget() float64 {
	share, _ := p.options.getBudgets()
	return float64(share)
}

// Ended is closed once every process that was given to Watch, or started by Run, has exited.
func (p *Profiler) Ended() <-chan struct{} { return p.engine.Ended() }

// Sync returns once all that the processes have done so far is in the heaps. Snapshot calls it.
func (p *Profiler) Sync() { p.engine.Sync() }

// Snapshot copies the heaps as they are now, or as they were at Stop.
func (p *Profiler) Snapshot(options aggregate.SnapshotOptions) *aggregate.Snapshot {
	return p.engine.Snapshot(options)
}

// Resolve names a frame of a snapshot, with the calls that were inlined into it.
func (p *Profiler) Resolve(key string, offset uint64) []symbolize.Line {
	return p.symbols.Resolve(key, offset)
}

// Symbols returns the symbolizer behind Resolve, which Close closes.
func (p *Profiler) Symbols() *symbolize.Symbolizer { return p.symbols }

// WriteProfile writes the heaps as a gzipped pprof, with these labels on every sample.
func (p *Profiler) WriteProfile(w io.Writer, labels map[string]string) error {
	snapshot := p.Snapshot(aggregate.SnapshotOptions{LiveAtExit: !p.options.All, Lifetimes: true, History: true, Resident: true})
	health := p.Health()
	return exporter.WriteProfile(w, snapshot, exporter.ProfileOptions{Names: p, Labels: labels, Health: &health, Details: true, Types: exporter.AllTypes})
}

// Health returns the profiler's report on itself, at most a second old. It must not be changed.
func (p *Profiler) Health() aggregate.Health {
	health := p.engine.Health()
	health.Hook, health.PeakRingBytes = string(p.options.Hook), p.inline.Server().PeakRingBytes()
	return health
}

// Healthy returns an error if the profiler is stuck.
func (p *Profiler) Healthy() error { return p.engine.Healthy() }

// Unprivileged returns why BPF is not in use, or nil if it is. Without it there are no uprobes and no pages.
func (p *Profiler) Unprivileged() error { return p.engine.Unprivileged() }

// TrapCosts returns what each kind of uprobe takes from a process on this machine.
func (p *Profiler) TrapCosts() (costs loader.Traps[time.Duration]) {
	if p.kernel != nil {
		costs = p.kernel.Prices.Traps
	}
	return costs
}

// BlindPages returns why pages that become resident without a fault have no stack here, or nil if they do.
func (p *Profiler) BlindPages() error { return p.blindPages }

// Stop freezes the heaps, and takes the hooks out of every process. The results can still be read.
func (p *Profiler) Stop() { p.engine.Close() }

// Close is Stop, and releases what Resolve and WriteProfile need.
func (p *Profiler) Close() {
	p.Stop()
	p.symbols.Close()
	p.engine.CloseFiles()
}
