// Package mmapwatch records executable mappings, execs and renames as they happen, so that a stack
// can be unwound after its process has gone. It reads the kernel's perf side-band, which places no
// probe and touches no process.
package mmapwatch

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/base/idle"
	"github.com/allocprof/allocprof/internal/base/perfevent"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// Kind is what happened.
type Kind int

const (
	// Mapped is a new executable mapping.
	Mapped Kind = iota
	// Cleared is the start of an exec: all earlier mappings are gone.
	Cleared
	// Renamed is a change of the process's comm.
	Renamed
)

// Event is a change in a process. Time is nanoseconds of CLOCK_MONOTONIC.
type Event struct {
	Kind    Kind
	PID     int
	Time    uint64
	Mapping proc.Mapping
	Comm    string
}

// Watcher holds a ring for each CPU. It belongs to one goroutine.
type Watcher struct {
	// rings is by CPU. The owner holds mu to change it, and the notifier to read it.
	rings   map[int]*ring
	mu      sync.Mutex
	pending []Event
	readAt  uint64
	lost    uint64
	// anyRing is an epoll set of the rings.
	anyRing   int
	stop      context.CancelFunc
	notifying sync.WaitGroup
	hurry     chan struct{}
}

// The rings get events of every process on the host, and a wake-up costs some 100 µs. So there is a long
// pause after each, except for a while after Hurry.
const (
	shortPause = time.Millisecond
	hurryFor   = 50 * time.Millisecond
)

// Open starts recording. It calls wake when there are events, and then not for longPause.
func Open(wake func(), longPause time.Duration) (_ *Watcher, err error) {
	ctx, stop := context.WithCancel(context.Background())
	w := &Watcher{rings: map[int]*ring{}, stop: stop, hurry: make(chan struct{}, 1)}
	defer func() {
		if err != nil {
			w.Close()
			err = fmt.Errorf("watch mappings: %w: %s", err, remedy(err))
		}
	}()
	if w.anyRing, err = unix.EpollCreate1(unix.EPOLL_CLOEXEC); err != nil {
		return nil, err
	}
	if _, err = w.openRings(); err != nil {
		return nil, err
	}
	w.notifying.Go(func() { w.notify(ctx, wake, longPause) })
	return w, nil
}

// openRings covers each online CPU that has no ring.
func (w *Watcher) openRings() (opened uint64, err error) {
	for cpu := 0; ; cpu++ {
		if w.rings[cpu] != nil {
			continue
		}
		r, err := openRing(cpu)
		switch {
		case errors.Is(err, unix.ENODEV): // offline
			continue
		case errors.Is(err, unix.EINVAL) && cpu > 0: // past the last
			return opened, nil
		case err != nil:
			return opened, err
		}
		w.rings[cpu] = r
		opened++
		if err := unix.EpollCtl(w.anyRing, unix.EPOLL_CTL_ADD, r.fd, &unix.EpollEvent{Events: unix.EPOLLIN}); err != nil {
			return opened, err
		}
	}
}

// FollowCPUs is to be called every few seconds. It covers the CPUs that have been added, and those
// that have been offline, as over a suspend: the kernel ends their events for good, with no notice.
func (w *Watcher) FollowCPUs() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for cpu, r := range w.rings {
		if !perfevent.IsEnabled(r.fd) {
			w.read(r)
			w.readAt = 0 // so that Until sorts those too
			r.close()
			delete(w.rings, cpu)
		}
	}
	opened, err := w.openRings()
	w.lost += opened
	if err != nil {
		w.lost++
	}
}

// Hurry says that a process that matters has changed, and may soon map more.
func (w *Watcher) Hurry() {
	select {
	case w.hurry <- struct{}{}:
	default:
	}
}

func (w *Watcher) notify(ctx context.Context, wake func(), longPause time.Duration) {
	var hurried time.Time
	for seen := uint64(0); ctx.Err() == nil; {
		// The poller has the rings only during a wait, or each event in a pause would wake it.
		// If no descriptor is to be had, the rings are read after each pause.
		if w.written() == seen {
			if waiter, err := idle.On(w.anyRing); err == nil {
				release := context.AfterFunc(ctx, func() { waiter.Close() })
				waiter.Until(func() bool { return w.written() != seen })
				release()
				waiter.Close()
			}
		}
		seen = w.written()
		wake()
		if time.Since(hurried) < hurryFor {
			time.Sleep(shortPause)
			continue
		}
		select {
		case <-w.hurry:
			hurried = time.Now()
		case <-time.After(longPause):
		case <-ctx.Done():
		}
	}
}

// written returns the bytes that the kernel has put in the rings so far.
func (w *Watcher) written() (sum uint64) {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, r := range w.rings {
		sum += atomic.LoadUint64(&r.header().Data_head)
	}
	return sum
}

// Close stops recording.
func (w *Watcher) Close() {
	w.stop()
	w.notifying.Wait()
	unix.Close(w.anyRing)
	for _, r := range w.rings {
		r.close()
	}
}

// Lost counts the events that did not fit in the rings, and one for each time that a CPU had none.
func (w *Watcher) Lost() uint64 { return w.lost }

// Until hands over, in order, the events up to a time in the past. Later ones wait their turn.
func (w *Watcher) Until(limit uint64, handle func(Event)) {
	if limit > w.readAt {
		w.readAt = cputime.Monotonic()
		for _, r := range w.rings {
			w.read(r)
		}
		slices.SortStableFunc(w.pending, func(a, b Event) int { return cmp.Compare(a.Time, b.Time) })
	}
	for len(w.pending) > 0 && w.pending[0].Time <= limit {
		event := w.pending[0]
		w.pending = w.pending[1:]
		handle(event)
	}
}

func (w *Watcher) read(r *ring) {
	page, data := r.header(), r.memory[os.Getpagesize():]
	head, tail := atomic.LoadUint64(&page.Data_head), page.Data_tail
	for tail < head {
		record := data[tail%uint64(len(data)):]
		size := int(binary.NativeEndian.Uint16(record[6:]))
		if size > len(record) {
			record = slices.Concat(record, data[:size-len(record)])
		}
		w.decode(record[:size])
		tail += uint64(size)
	}
	atomic.StoreUint64(&page.Data_tail, tail)
}

// decode follows the layouts in perf_event_open(2). Each record ends with its time.
func (w *Watcher) decode(record []byte) {
	u32 := func(at int) uint32 { return binary.NativeEndian.Uint32(record[at:]) }
	u64 := func(at int) uint64 { return binary.NativeEndian.Uint64(record[at:]) }
	text := func(at int) string { return string(record[at : at+bytes.IndexByte(record[at:], 0)]) }
	event := Event{PID: int(u32(8)), Time: u64(len(record) - 8)}
	switch kind := u32(0); {
	case kind == unix.PERF_RECORD_LOST:
		w.lost += u64(16)
		return
	case event.PID == 0: // in another PID namespace
		return
	case kind == unix.PERF_RECORD_MMAP2:
		event.Mapping = proc.Mapping{
			Start: u64(16), End: u64(16) + u64(24), Offset: u64(32), Read: true, Exec: true,
			Device: unix.Mkdev(u32(40), u32(44)), Inode: u64(48), Path: proc.CleanPath(text(72)),
		}
	case kind == unix.PERF_RECORD_COMM && u32(8) == u32(12): // the main thread's name
		event.Kind, event.Comm = Renamed, text(16)
		if binary.NativeEndian.Uint16(record[4:])&unix.PERF_RECORD_MISC_COMM_EXEC != 0 {
			event.Kind = Cleared
		}
	default:
		return
	}
	w.pending = append(w.pending, event)
}
