package retainers

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const (
	// maxTrackedWait bounds the wait for the profiler where MaxPause is long, as at an exit.
	maxTrackedWait = 10 * time.Second
	// hopelessRate is a speed of copying, in bytes a second, that no machine reaches.
	hopelessRate = 50 << 30
)

// ErrPauseLimit means that the process could not be copied within Options.MaxPause.
var ErrPauseLimit = errors.New("the pause would exceed its limit")

type thread struct {
	id          int
	sp, pointer uint64
	registers   []uint64
}

// moment is all that is read during one pause.
type moment struct {
	image   *memimage.Image
	threads []thread
	tracked []aggregate.Block
	// running counts the threads that were in no system call, and unsettled those inside the allocator.
	running, unsettled int
	// exiting means that all threads but one have just been killed.
	exiting bool
	// isCore means that the moment cannot be repeated, and that the process may have crashed.
	isCore bool
	steps  stopwatch
}

type pauser struct {
	process *proc.Process
	options Options
	buffer  *memimage.Buffer
	files   *modules
}

func newPauser(p *proc.Process, options Options, files *modules) (*pauser, error) {
	buffer, err := memimage.NewBuffer(p)
	if err != nil {
		return nil, err
	}
	if err := reserveBuffer(buffer, p, options.MaxPause); err != nil {
		buffer.Close()
		return nil, err
	}
	return &pauser{p, options, buffer, files}, nil
}

func reserveBuffer(buffer *memimage.Buffer, p *proc.Process, maxPause time.Duration) error {
	size, err := buffer.EstimateSize(p)
	if err != nil {
		return err
	}
	if float64(size)/hopelessRate > maxPause.Seconds() {
		return explainLimit(ErrPauseLimit, maxPause, "copying "+human.Bytes(float64(size)))
	}
	return buffer.Reserve(size)
}

func explainLimit(err error, limit time.Duration, step string) error {
	return fmt.Errorf("%w of %v, and the longest step is %s: allow more with `allocprof retainers -max-pause`", err, limit, step)
}

// pause overwrites the image of the pause before. It adds its length to result.
func (p *pauser) pause(ctx context.Context, result *Result) (*moment, error) {
	ctx, cancel := context.WithTimeoutCause(ctx, p.options.MaxPause, ErrPauseLimit)
	defer cancel()
	var m moment
	result.Time = time.Now()
	m.steps.begin("stopping the threads")
	var err error
	if m.exiting = p.options.Exiting != nil; m.exiting {
		err = p.read(ctx, []*ptrace.Thread{p.options.Exiting}, &m)
	} else {
		err = ptrace.WithStopped(ctx, p.process, func(threads []*ptrace.Thread) (err error) {
			// The process ran on during any wait for a thread that was slow to stop.
			result.Time = threads[0].Since
			m.steps.begin("waiting for threads to leave malloc")
			if m.unsettled, err = p.settle(ctx, threads); err != nil {
				return err
			}
			return p.read(ctx, threads, &m)
		})
	}
	result.Pause += time.Since(result.Time)
	result.Pauses++
	if errors.Is(err, ErrPauseLimit) {
		err = explainLimit(err, p.options.MaxPause, m.steps.longest())
	}
	return &m, err
}

func (p *pauser) read(ctx context.Context, threads []*ptrace.Thread, m *moment) error {
	m.steps.begin(fmt.Sprintf("reading the registers of %d threads", len(threads)))
	for _, t := range threads {
		state, err := readThread(t)
		if err != nil {
			return fmt.Errorf("read the registers of thread %d: %w", t.TID, err)
		}
		m.threads = append(m.threads, state)
		if _, waits := t.Syscall(); !waits {
			m.running++
		}
	}
	return p.copy(ctx, m)
}

// copy gets the memory and the tracked blocks side by side, and waits for neither beyond ctx.
func (p *pauser) copy(ctx context.Context, m *moment) (err error) {
	tracked := make(chan []aggregate.Block, 1)
	if p.options.Tracked == nil {
		close(tracked)
	} else {
		go func() { tracked <- p.options.Tracked() }()
	}
	if m.image, err = p.buffer.Copy(ctx, p.process, m.steps.begin); err != nil {
		return err
	}
	m.steps.begin("collecting the sampled blocks")
	select {
	case m.tracked = <-tracked:
		return nil
	case <-ctx.Done():
		return context.Cause(ctx)
	case <-time.After(maxTrackedWait):
		return fmt.Errorf("the sampled blocks did not come within %v: is the output blocked?", maxTrackedWait)
	}
}

func readThread(t *ptrace.Thread) (thread, error) {
	pointer, err := t.ThreadPointer()
	state := thread{id: t.TID, sp: t.Regs.SP(), pointer: pointer, registers: slices.Clone(t.Regs.Words())}
	if _, inSyscall := t.Syscall(); err != nil || inSyscall && !vectorsSurviveCalls {
		return state, err
	}
	vectors, err := t.VectorRegs()
	state.registers = append(state.registers, vectors...)
	return state, err
}
