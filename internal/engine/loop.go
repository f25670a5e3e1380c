package engine

import (
	"bytes"
	"context"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/stack/mmapwatch"
	"github.com/allocprof/allocprof/loader"
)

// The backlog holds what the reader has read while the loop was busy. When it is full the reader
// waits, and the kernel counts what its ring has no room for.
const maxBacklogEvents, maxBacklogBytes = 32 << 10, 32 << 20

// cpuCheck is the time between two looks for CPUs that have come online.
const cpuCheck = 5 * time.Second

// handler is what a loop drives. No two of its methods run at once.
type handler interface {
	onSample(*loader.Sample)
	onFree(*loader.Freed)
	onPoolCall(*loader.PoolCall)
	onPages(*loader.Pages)
	follows(pid int) bool
	onProcessEvent(*loader.ProcessEvent)
	onMapping(mmapwatch.Event)
	onOpened(hook.Opened)
	onCode(hook.Code)
	onLost(hook.Lost)
	onStreamEnd(pid int)
	// turn does what is due, and returns when it must next be called.
	turn() time.Time
}

// loop puts the events of the kernel and the stream, and the work of other goroutines, in one order.
// The reader passes all
// that may be slow to a second goroutine. While that has nothing to do, the reader itself unwinds each
// sample where it lies in the ring, since a copy of the stack costs as much as the unwinding. It does not
// when the ring is crowded: the first stack through a file may take milliseconds.
type loop struct {
	handler handler
	kernel  kernel
	// Either of these may be nil.
	watcher *mmapwatch.Watcher
	stream  hook.Stream
	// lostMappings is the watcher's count.
	lostMappings atomic.Uint64

	mu    sync.Mutex
	inbox []func()

	backlog      chan func()
	backlogBytes *semaphore.Weighted
	// pending counts the backlog and what is running from it. Only the reader raises it.
	pending  atomic.Int64
	needTurn bool
	timer    *time.Timer

	stopping atomic.Bool
	stopped  chan struct{}
}

// newLoop hears of new mappings after at most pause, if it is to watch them.
func newLoop(k kernel, watch bool, pause time.Duration, h handler) (l *loop, err error) {
	l = &loop{
		handler: h, kernel: k, stopped: make(chan struct{}),
		backlog: make(chan func(), maxBacklogEvents), backlogBytes: semaphore.NewWeighted(maxBacklogBytes),
	}
	if watch {
		l.watcher, err = mmapwatch.Open(k.Wake, pause)
	}
	return l, err
}

func (l *loop) start() {
	l.timer = time.AfterFunc(0, func() { l.later(func() {}) })
	go l.read()
	go func() {
		defer close(l.stopped)
		for work := range l.backlog {
			work()
			l.pending.Add(-1)
		}
	}()
}

func (l *loop) stop() {
	l.stopping.Store(true)
	l.kernel.Wake()
	<-l.stopped
	l.timer.Stop()
	if l.watcher != nil {
		l.watcher.Close()
	}
}

// later runs work on the loop, once every event up to now has been handled.
func (l *loop) later(work func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.inbox = append(l.inbox, work)
	l.kernel.Wake()
}

// do is later, and waits. It reports whether work ran, which it does not after stop.
func (l *loop) do(work func()) bool {
	done := make(chan struct{})
	select {
	case <-l.stopped:
		return false
	default:
	}
	l.later(func() {
		work()
		close(done)
	})
	select {
	case <-done:
	case <-l.stopped:
	}
	select {
	case <-done:
		return true
	default:
		return false
	}
}

func (l *loop) read() {
	defer close(l.backlog)
	for checked, next := time.Now(), time.Now(); !l.stopping.Load(); {
		l.kernel.Drain(next, l.onEvent)
		l.mu.Lock()
		inbox := l.inbox
		l.inbox = nil
		l.mu.Unlock()
		if l.watcher != nil && time.Since(checked) >= cpuCheck {
			l.watcher.FollowCPUs()
			checked = time.Now()
		}
		next = time.Now().Add(l.collectStream())
		// The kernel's ring comes first: a child's fork must be known before its first mmap or sample.
		now := cputime.Monotonic()
		l.kernel.Drain(time.Now(), l.onEvent)
		l.readMappings(now)
		l.readStream(0, now)
		for _, work := range inbox {
			l.pass(work)
		}
		if l.needTurn {
			l.pass(func() { l.timer.Reset(time.Until(l.handler.turn())) })
			l.needTurn = false
		}
	}
}

func (l *loop) idle() bool { return l.pending.Load() == 0 }

func (l *loop) pass(work func()) {
	l.needTurn = true
	l.pending.Add(1)
	l.backlog <- work
}

// passWithStack first takes the stack out of the ring.
func (l *loop) passWithStack(stack, far, captured *[]byte, work func()) {
	size := int64(len(*stack) + len(*far) + len(*captured))
	*stack, *far, *captured = bytes.Clone(*stack), bytes.Clone(*far), bytes.Clone(*captured)
	l.backlogBytes.Acquire(context.Background(), size) // fails only with its context
	l.pass(func() {
		work()
		l.backlogBytes.Release(size)
	})
}

func (l *loop) readMappings(until uint64) {
	if l.watcher != nil {
		l.watcher.Until(until, l.onMapping)
		l.lostMappings.Store(l.watcher.Lost())
	}
}

func (l *loop) onMapping(event mmapwatch.Event) {
	if event.Kind == mmapwatch.Cleared {
		l.endStream(event.PID, event.Time)
	} else {
		l.readStream(event.PID, event.Time)
	}
	if !l.idle() || l.handler.follows(event.PID) {
		l.pass(func() { l.handler.onMapping(event) })
	}
}

func (l *loop) onEvent(event loader.Event) {
	switch e := event.(type) {
	case *loader.Sample:
		l.readMappings(e.Time)
		l.passSample(e)
	case *loader.Pages:
		l.readMappings(e.Time)
		if l.idle() && !l.kernel.Crowded() {
			l.handler.onPages(e)
			return
		}
		pages := *e
		l.passWithStack(&pages.Stack, &pages.Far.Data, &pages.Captured, func() { l.handler.onPages(&pages) })
	case *loader.Freed:
		l.passFree(e)
	case *loader.PoolCall:
		if l.idle() {
			l.handler.onPoolCall(e)
			return
		}
		call := *e
		l.pass(func() { l.handler.onPoolCall(&call) })
	case *loader.ProcessEvent:
		l.readMappings(e.Time)
		switch e.Change {
		case loader.Forked:
			l.readStream(e.Parent, e.Time)
		case loader.Execed, loader.Exited:
			l.endStream(e.PID, e.Time)
		}
		change := *e
		l.pass(func() { l.handler.onProcessEvent(&change) })
	}
}

func (l *loop) passSample(e *loader.Sample) {
	if l.idle() && !l.kernel.Crowded() {
		l.handler.onSample(e)
		return
	}
	sample := *e
	l.passWithStack(&sample.Stack, &sample.Far.Data, &sample.Captured, func() { l.handler.onSample(&sample) })
}

func (l *loop) passFree(e *loader.Freed) {
	if l.idle() {
		l.handler.onFree(e)
		return
	}
	freed := *e
	l.pass(func() { l.handler.onFree(&freed) })
}
