// Package engine runs the pipeline: it follows processes, attaches hooks to them as the tracker
// decides, and turns their samples into the model.
//
// Three kinds of goroutine share the work. The reader empties the kernel's rings, and does nothing
// slow. The loop owns all state, and handles events in their order. Jobs attach and detach, each on a
// copy of what it needs. Exported methods hand their work to the loop.
package engine

import (
	"context"
	"errors"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/idle"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/filter"
	"github.com/allocprof/allocprof/internal/process/labels"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/loader"
	"github.com/allocprof/allocprof/symbolize"
)

// Config holds the settings of a run.
type Config struct {
	Loader loader.Config // with FollowAll, every process is profiled
	Hooks  func(hook.Env) (hook.Set, error)
	// MayPoll lets the run go on without BPF, if that is out of reach.
	MayPoll bool
	// CommandBudget replaces Budget for a command and its descendants.
	Budget, CommandBudget budget.Share
	// Functions names the entry points of an allocator that we do not know.
	Functions []allocator.Function
	Filter    filter.Filter
	// HostRoot is where the kubelet's folders are looked for.
	HostRoot string
	Symbols  *symbolize.Symbolizer
	Log      *slog.Logger
	// Died, if set, gets the last profile of a process that crashed or was killed, and reports
	// whether it kept it. It is called on a goroutine of its own, for one process at a time.
	Died func(cause string, last *aggregate.Snapshot) bool
}

// Engine is a run. Its methods are safe for concurrent use.
type Engine struct {
	config Config
	// kernel is the sampler or, for the reason in noBPF, the poller. The other is nil.
	kernel     kernel
	sampler    *loader.Sampler
	poller     *poller
	noBPF      error
	emptySpace *codemap.Space

	loop    *loop
	hooks   hook.Set
	catalog *hook.Catalog
	files   *codemap.Files
	labels  *labels.Reader

	tracker   *tracker.Tracker
	processes map[int]*process
	families  map[familyKey]*family
	queue     workQueue
	shortlist budget.Shortlist[*process, *hook.File]
	pagePace  budget.PagePace
	// named counts the processes that were asked for and still run; ended closes when none does.
	named int
	ended chan struct{}
	// unbudgeted is set if one of them has no budget.
	unbudgeted bool
	// closing freezes the model, and leaves the loop only hooks to remove.
	closing bool

	collector
	upkeep      upkeep
	report      *reporter
	postmortems postmortems
	health      atomic.Pointer[aggregate.Health]
	healthTime  atomic.Pointer[time.Time]
	// labelSets lets processes with equal labels share one map.
	labelSets  map[string]map[string]string
	close      sync.Once
	closeFiles sync.Once
}

// Start loads the BPF programs and starts the loop. It probes no other process yet.
func Start(config Config) (_ *Engine, err error) {
	e := &Engine{
		config: config, catalog: hook.NewCatalog(config.Functions), labels: labels.NewReader(config.HostRoot),
		files:     codemap.NewFiles(config.Symbols, config.Functions, hook.IsLibrary),
		tracker:   tracker.New(tracker.Config{Host: config.Loader.FollowAll, Budget: config.Budget, CommandBudget: config.CommandBudget, Now: time.Now, Pause: budget.Pause}),
		processes: map[int]*process{}, families: map[familyKey]*family{}, queue: workQueue{planned: map[*process]struct{}{}},
		shortlist: budget.Shortlist[*process, *hook.File]{}, ended: make(chan struct{}), report: newReporter(config.Log),
	}
	e.unbudgeted = config.Budget == 0
	e.upkeep.active, e.labelSets = map[*process]struct{}{}, map[string]map[string]string{}
	options := aggregate.Options{Interval: config.Loader.Interval}
	pause := 50 * time.Millisecond
	if e.host() {
		idle.SlackenTimers()
		pause = tracker.SettleTime * 4 / 5 // this is also when new processes are heard of
		// On a host that runs all day, ended processes must not keep their files open for ever.
		options.Retention = 5 * time.Minute
		options.MaxStacks, options.MaxSites = 32<<10, 64<<10
	}
	if err = e.openKernel(); err != nil {
		return nil, err
	}
	options.MaxBlocks = e.kernel.LiveLimit()
	if e.collector, err = newCollector(options, e.files); err == nil {
		e.loop, err = newLoop(e.kernel, e.poller == nil, pause, e)
	}
	if err != nil {
		return nil, errors.Join(err, e.kernel.Close())
	}
	e.files.Notify(func() { e.loop.later(e.releaseFiles) })
	e.postmortems.start(config.Died)
	e.hooks, err = config.Hooks(hook.Env{Sampler: e.sampler, Reporter: e.report, Release: e.startJob, AfterEvents: e.loop.later, Wake: e.kernel.Wake})
	e.loop.stream = e.hooks.Stream
	e.tick(time.Now())
	e.publishHealth()
	e.loop.start()
	if err != nil {
		e.Close()
		return nil, err
	}
	return e, nil
}

func (e *Engine) openKernel() (err error) {
	e.sampler, err = loader.Load(e.config.Loader)
	if e.kernel = e.sampler; err != nil && e.config.MayPoll && isOutOfReach(err) {
		e.poller, e.noBPF = newPoller(), err
		e.kernel = e.poller
		e.emptySpace, err = emptySpace(e.files)
	}
	return err
}

func (e *Engine) host() bool { return e.config.Loader.FollowAll }

// Ended is closed once every process given to Watch or Hold has exited.
func (e *Engine) Ended() <-chan struct{} { return e.ended }

// Sync returns once every event up to now is in the model and, unless the whole host is profiled,
// the hooks that they call for are live.
func (e *Engine) Sync() {
	const maxWait = 10 * time.Second // for a process that keeps changing
	ctx, cancel := context.WithTimeout(context.Background(), maxWait)
	defer cancel()
	var busy []*process
	e.loop.do(func() {
		if !e.host() {
			busy = e.allProcesses()
		}
		busy = stillBusy(busy)
	})
	if len(busy) > 0 {
		e.await(ctx, func() bool {
			busy = stillBusy(busy)
			return len(busy) == 0
		})
	}
}

// Snapshot copies the model as it is now, or as it was at Close.
func (e *Engine) Snapshot(options aggregate.SnapshotOptions) (snapshot *aggregate.Snapshot) {
	if !e.host() {
		e.Sync()
	}
	if options.Resident = options.Resident && e.hooks.Pages != nil; options.Resident {
		e.refreshPages(snapshotAllowance)
	}
	// On the loop, since the reader would else wait for the model's lock.
	if !e.loop.do(func() { snapshot = e.heap.Snapshot(options) }) {
		snapshot = e.heap.Snapshot(options)
	}
	return snapshot
}

// Health returns the sampler's report on itself, at most a second old. It must not be changed.
func (e *Engine) Health() aggregate.Health {
	if time.Since(*e.healthTime.Load()) > time.Second && e.Healthy() == nil {
		e.do(func() error { // after Close, the last one stands
			e.publishHealth()
			return nil
		})
	}
	return *e.health.Load()
}

// Healthy returns an error if the loop is stuck.
func (e *Engine) Healthy() error {
	if time.Since(*e.upkeep.lastTick.Load()) > 15*time.Second {
		return errors.New("the event loop has not run for 15 s")
	}
	return nil
}

// Close freezes the model and removes every hook. Snapshot and Health go on working.
func (e *Engine) Close() {
	e.close.Do(func() {
		e.refreshPages(finalAllowance)
		if e.poller != nil {
			e.loop.do(e.pollExits)
		}
		e.loop.do(e.stop)
		e.await(context.Background(), func() bool { return e.queue.jobs == 0 })
		e.loop.stop()
		e.postmortems.stop()
		health := e.Health()
		health.Postmortems = e.postmortems.counts() // some are written after the last tick
		e.health.Store(&health)
		for _, p := range e.processes {
			p.runtimes.Close()
			p.release()
		}
		if e.hooks.Stream != nil {
			e.hooks.Stream.Close()
		}
		e.kernel.Close()
	})
}

// CloseFiles closes the files that frames are named from. It comes after Close, and after the symbolizer's.
func (e *Engine) CloseFiles() {
	e.closeFiles.Do(func() { e.files.Collect(nil, nil, nil, func(*codemap.Object) {}) })
}

func (e *Engine) stop() {
	now := time.Now()
	for _, p := range e.processes {
		if p.attachment != nil {
			e.measure(p, now)
		}
		e.checkQuiet(p)
		p.space.End()
	}
	e.dropMissedFrees(e.allProcesses()...)
	e.tick(now)
	e.publishHealth()
	e.warnOfSurvivors()
	if e.host() {
		e.warnOfMissingFunctions()
	}
	e.closing, e.upkeep.closedAt = true, now
	for _, p := range e.processes {
		e.send(p, tracker.Stopped{})
	}
	health := *e.health.Load() // only now are the gaps that were still open counted
	health.Gaps, health.GapTime = e.totals.gaps, e.totals.gapTime
	e.health.Store(&health)
}
