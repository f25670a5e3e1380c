package engine

import (
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/internal/model/jobmemory"
	"github.com/allocprof/allocprof/internal/stack/callstack"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/internal/stack/runtimes/known"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/loader"
)

// collector turns samples into the model.
type collector struct {
	heap     *aggregate.Heap
	totals   totals
	stacks   *callstack.Builder
	pageRoom pages.Room
	// polled has the processes with a runtime that asks for it.
	polled map[*process]struct{}
	// earlyBytes is the size of all processes' early events.
	earlyBytes int
	// The same moment on the two clocks.
	epoch      time.Time
	epochKtime uint64
}

// totals are the counts of the whole run.
type totals struct {
	calls, samples, thinned, truncated, gaps                  uint64
	bytes                                                     float64
	pageSamples, pagesThinned, truncatedPages, uncheckedPages uint64
	gapTime, cost                                             time.Duration
	// meteredCost is the part of cost that arose during meteredCPU of the processes' own CPU time.
	meteredCost, meteredCPU time.Duration
	// peakRSS is that of the largest process, and endedPeakRSS has those of the programs that have ended, by name.
	peakRSS      uint64
	endedPeakRSS map[string]aggregate.PeakRSS
	job          jobmemory.Job
	exits        map[aggregate.ExitKind]uint64
}

func newCollector(options aggregate.Options, files *codemap.Files) (collector, error) {
	stacks, err := callstack.NewBuilder(files, known.Runtimes)
	return collector{
		heap: aggregate.New(options), stacks: stacks, pageRoom: pages.Room{Limit: options.MaxBlocks}, polled: map[*process]struct{}{},
		totals: totals{endedPeakRSS: map[string]aggregate.PeakRSS{}, exits: map[aggregate.ExitKind]uint64{}},
		epoch:  time.Now(), epochKtime: cputime.Monotonic(),
	}, err
}

func (c *collector) wallTime(ktime uint64) time.Time {
	return c.epoch.Add(time.Duration(ktime - c.epochKtime))
}

// modelOf returns the program's part of the model. It is made on first use, so that the many
// processes that never give a sample leave no record.
func (c *collector) modelOf(p *process) *aggregate.Process {
	if p.model == nil {
		p.published = p.described()
		p.model = c.heap.Start(p.published)
	}
	return p.model
}

func (e *Engine) onSample(sample *loader.Sample) {
	p := e.processes[sample.PID]
	// A process has no space once it is excluded or, on a whole host, has exec'd; the ring may lag behind.
	if p == nil || p.space == nil || e.closing || !e.admits(p, sample) {
		return
	}
	model, at, bytes := e.modelOf(p), e.wallTime(sample.Time), float64(sample.Size)/sample.Probability
	if sample.Replaces != (loader.Block{}) {
		model.Free(aggregate.BlockKey(sample.Replaces), at)
	}
	allocation := aggregate.Allocation{
		Key: aggregate.BlockKey(sample.Block), MovedFrom: aggregate.BlockKey(sample.MovedFrom),
		Size: sample.Size, Probability: sample.Probability, Thinned: sample.Thinned, Untracked: sample.Untracked || sample.Time < p.trackedFrom,
		Frames: e.stackOf(sample, p), Thread: unix.ByteSliceToString(sample.Thread[:]), Time: at,
	}
	if sample.Pool.Change == 0 {
		model.Alloc(allocation)
	} else {
		e.applyPoolCall(p, &sample.Pool, new(allocation))
	}
	p.sampledBytes += bytes
	e.totals.samples++
	e.totals.bytes += bytes
	if sample.Thinned {
		e.totals.thinned++
	}
}

func (e *Engine) stackOf(sample *loader.Sample, p *process) []aggregate.Frame {
	thread := &callstack.Thread{
		Time: sample.Time, Registers: unwind.Registers{PC: sample.PC, R: sample.Registers},
		Stack: sample.Stack, Far: unwind.Far(sample.Far), Captured: sample.Captured, AtReturn: sample.AtReturn, AtExit: sample.AtExit,
		InPool: sample.Pool.Change == loader.GrowPool,
	}
	var truncated uint64
	frames, _ := e.framesOf(p, &truncated, thread)
	if truncated > 0 && e.rereadCode(p, sample.Time) {
		return e.stackOf(sample, p)
	}
	e.totals.truncated += truncated
	sample.Unwound(e.stacks.Reached())
	return frames
}

// framesOf serves every kind of sample.
func (c *collector) framesOf(p *process, truncated *uint64, thread *callstack.Thread) (frames []aggregate.Frame, inAllocator bool) {
	frames, inAllocator = c.stacks.Frames(thread, p.space, &p.runtimes)
	if frames[len(frames)-1] == aggregate.Truncated {
		*truncated++
	}
	return frames, inAllocator
}

func (e *Engine) onFree(freed *loader.Freed) {
	if p := e.processes[freed.PID]; p != nil && p.model != nil && !e.closing {
		p.model.Free(aggregate.BlockKey(freed.Block), e.wallTime(freed.Time))
	}
}
