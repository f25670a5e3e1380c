package allocprof

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/engine"
	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/loader"
	"github.com/allocprof/allocprof/symbolize"
)

// The defaults of Options.
const (
	DefaultInterval = 512 << 10
	DefaultMaxRate  = 1000
	// DefaultBudget applies with All, and DefaultWatchBudget to the processes given to Watch.
	DefaultBudget      = 0.02
	DefaultWatchBudget = 0.05
)

// Unlimited lifts the limit of MaxRate or Budget.
const Unlimited = -1

// Options holds the settings of a run. Every zero field has a default.
type Options struct {
	// Interval is the mean number of bytes between samples. 1 records every allocation.
	Interval uint64
	// MaxRate is the samples a second from one process above which they are thinned, without bias.
	MaxRate int
	// Hook is Auto by default.
	Hook Hook
	// NoResident leaves pages unsampled, and so gives no account of RSS.
	NoResident bool
	// Budget is the share of a core that hooks may take from a process over any 10 s. By default it is
	// DefaultBudget with All. Otherwise it is DefaultWatchBudget for Watch, unless Hook is Uprobe or
	// Allocators is set, and Run has no limit.
	Budget float64
	// Allocators names the functions of allocators that are not known, as "malloc=pool_get,free=pool_put".
	Allocators []string
	// Mechanism forces a way to attach uprobes.
	Mechanism loader.Mechanism

	// All prepares for WatchAll.
	All bool
	// Include and Exclude choose among all processes, by "name=GLOB", "exe=GLOB" or "cgroup=GLOB".
	Include, Exclude []string
	// HostRoot is the folder under which the kubelet's var/log is; "/" by default.
	HostRoot string

	Symbols symbolize.Options
	// Log gets the warnings; slog.Default() by default.
	Log *slog.Logger
	// Died, if set, gets the last snapshot of a process that crashed or was killed, and reports whether
	// it kept it. The cause is "oom", "killed" or "crash". It is called for one process at a time.
	Died func(cause string, last *aggregate.Snapshot) bool
}

func (o Options) withDefaults() Options {
	o.Interval, o.MaxRate = cmp.Or(o.Interval, DefaultInterval), cmp.Or(o.MaxRate, DefaultMaxRate)
	o.Hook, o.Log = cmp.Or(o.Hook, Auto), cmp.Or(o.Log, slog.Default())
	o.MaxRate = max(o.MaxRate, 0) // from here on, 0 means no limit
	if o.Interval == 1 {
		o.MaxRate = 0
	}
	return o
}

// getBudgets returns the budget of running processes and that of commands. Zero means no limit.
func (o Options) getBudgets() (watchBudget, commandBudget budget.Share) {
	switch {
	case o.Budget != 0:
		explicit := budget.Share(max(o.Budget, 0))
		return explicit, explicit
	case o.All:
		return DefaultBudget, DefaultBudget
	case o.Hook == Uprobe || len(o.Allocators) > 0:
		return 0, 0
	}
	return DefaultWatchBudget, 0
}

func (o Options) engineConfig() (config engine.Config, err error) {
	config = engine.Config{
		Loader:   loader.Config{Interval: o.Interval, Mechanism: o.Mechanism, FollowAll: o.All, Pages: !o.NoResident, MaxPageRate: o.MaxRate},
		MayPoll:  !o.All && o.Mechanism == "" && (o.Hook == Auto || o.Hook == Inline),
		HostRoot: o.HostRoot, Log: o.Log, Died: o.Died,
	}
	config.Budget, config.CommandBudget = o.getBudgets()
	if o.MaxRate == 0 {
		config.Loader.RingBytes = 64 << 20 // nothing else absorbs a flood
	}
	if !slices.Contains([]Hook{Auto, Uprobe, Inline, None}, o.Hook) {
		return config, fmt.Errorf("there is no hook %q: give Auto, Uprobe, Inline or None", o.Hook)
	}
	if o.Hook == None && o.NoResident {
		return config, errors.New("with no hook and no pages, nothing is sampled: allow one of them")
	}
	for _, text := range o.Allocators {
		functions, failed := allocator.ParseFunctions(text)
		config.Functions, err = append(config.Functions, functions...), cmp.Or(err, failed)
	}
	if o.Hook == Inline && slices.ContainsFunc(config.Functions, func(f allocator.Function) bool { return f.Resets }) {
		return config, errors.New("the inline hook does not see a pool's reset: use -hook uprobe")
	}
	for _, rule := range o.Include {
		err = cmp.Or(err, config.Filter.Include.Set(rule))
	}
	for _, rule := range o.Exclude {
		err = cmp.Or(err, config.Filter.Exclude.Set(rule))
	}
	return config, err
}
