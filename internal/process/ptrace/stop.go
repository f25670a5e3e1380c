// Package ptrace stops every thread of a process for a moment, in a way that the process
// outlives: if the tracer dies, the kernel resumes the threads with their signals intact,
// and the tracer cannot be suspended meanwhile.
//
// The package never calls wait. A stop that is collected loses its signal when the tracer dies,
// and a child's exit status belongs to whoever started it. For its part, the parent must not be
// blocked in wait meanwhile if it is this process, for it would take a stop for an exit.
package ptrace

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	pollInterval = 20 * time.Microsecond
	// Stopped threads wait for one that is blocked in the kernel, as in vfork, for minBlockedWait.
	// That doubles with each attempt, or a process that always waits for a disk would never stop.
	minBlockedWait, maxBlockedWait = 10 * time.Millisecond, 80 * time.Millisecond
	// maxRunningWait is the same for one that runs in the kernel, or waits for a CPU.
	maxRunningWait = 250 * time.Millisecond
	// noOtherWaits disables these timeouts, for when no other thread is stopped meanwhile.
	noOtherWaits = 0
)

// Thread is a stopped thread. Its methods work only on the goroutine that WithStopped gave it to.
type Thread struct {
	TID int
	// Regs holds the registers as of the latest stop.
	Regs Regs
	// Since is when WithStopped took the thread from its work.
	Since time.Time

	// stopper is nil unless WithStopped stopped the thread.
	stopper *stopper
	// wait is set if the thread will repeat its call with the time that remains. Regs then shows the original call.
	wait *timedWait
	// countdown is set if the kernel will restart the call with a timeout in memory.
	countdown *countdown
	// repeatsSleep is set if the thread repeats its sleep, since it may not call restart_syscall.
	repeatsSleep bool
}

// slowThread is the error for a thread that the others must not wait for.
type slowThread int

func (tid slowThread) Error() string {
	return fmt.Sprintf("thread %d does not stop, as in vfork or in a wait for a disk", int(tid))
}

// WithStopped stops all threads of p, calls f, and resumes them. ctx bounds the wait for them to
// stop. If one is slow to stop, the others run on until it has. Blocked calls keep their deadlines.
func WithStopped(ctx context.Context, p *proc.Process, f func([]*Thread) error) error {
	return withStopped(ctx, p, false, f)
}

func withStopped(ctx context.Context, p *proc.Process, restartCalls bool, f func([]*Thread) error) error {
	reaping, stopReaping := context.WithCancel(ctx)
	var reaper sync.WaitGroup
	defer reaper.Wait() // the caller may close p next
	defer stopReaping()
	reaper.Go(func() { reapKilled(reaping, p) })
	mayUnwind := mayUnwindThreads(p)
	var slow slowThread
	for wait := minBlockedWait; ; wait = min(2*wait, maxBlockedWait) {
		s := &stopper{process: p, restartCalls: restartCalls, mayUnwind: mayUnwind, blockedWait: wait, seen: map[int]bool{}}
		s.getMappings = sync.OnceValues(p.Maps)
		err := Trace(func() error {
			err := s.stopAll(ctx, int(slow))
			if err == nil {
				err = f(s.threads)
			}
			for _, t := range s.threads {
				t.release(unix.PTRACE_DETACH)
			}
			return err
		})
		if !errors.As(err, &slow) {
			return err
		}
		select {
		case <-ctx.Done():
			return fmt.Errorf("%v: %w", slow, context.Cause(ctx))
		case <-time.After(4 * wait): // so that the process runs for most of the time
		}
	}
}

// stopper is one attempt to stop a process.
type stopper struct {
	process      *proc.Process
	restartCalls bool
	mayUnwind    bool
	blockedWait  time.Duration
	seen         map[int]bool
	threads      []*Thread
	getMappings  func() ([]proc.Mapping, error)
}

// stopAll begins with the thread first, unless that is 0. It lists the threads again and again,
// since one that still ran may have started another.
func (s *stopper) stopAll(ctx context.Context, first int) error {
	if tids, err := s.process.Threads(); err == nil && slices.Contains(tids, first) {
		if err := s.stop(ctx, []int{first}); err != nil {
			return err
		}
		for _, t := range s.threads {
			t.Since = time.Now()
		}
	}
	for known := -1; known != len(s.seen); {
		known = len(s.seen)
		tids, err := s.process.Threads()
		if err != nil {
			return err
		}
		if err := s.stop(ctx, tids); err != nil {
			return err
		}
	}
	if len(s.threads) == 0 {
		return proc.ErrGone
	}
	return nil
}

func (s *stopper) stop(ctx context.Context, tids []int) error {
	tids = slices.DeleteFunc(tids, func(tid int) bool { return s.seen[tid] })
	if len(tids) == 0 {
		return nil
	}
	blocked := s.readBlockedCalls(tids)
	var seized []*Thread
	var refused error
	for _, tid := range tids {
		s.seen[tid] = true
		t := &Thread{TID: tid, Since: time.Now(), stopper: s}
		if err := t.request(unix.PTRACE_SEIZE, 0); err == nil {
			t.discardStartIfWoken(blocked[tid])
			t.interrupt()
			seized = append(seized, t)
		} else if !t.exited() {
			refused = t.attachError(err)
			break
		}
	}
	wait := s.blockedWait
	if len(s.threads)+len(seized) == 1 {
		wait = noOtherWaits
	}
	// Whatever fails, each thread that was interrupted must have its call restarted.
	stopped, err := awaitStops(ctx, seized, wait)
	for _, t := range stopped {
		s.resumeWait(t, blocked[t.TID])
	}
	s.threads = append(s.threads, stopped...)
	return cmp.Or(refused, err)
}

// awaitStops returns the threads that have stopped, even with an error, and leaves out those that
// exited. Unless blockedWait is noOtherWaits, it soon gives up with a slowThread.
func awaitStops(ctx context.Context, threads []*Thread, blockedWait time.Duration) (stopped []*Thread, err error) {
	pending := slices.Clone(threads)
	for start := time.Now(); len(pending) > 0 && err == nil; {
		waited := time.Since(start)
		pending = slices.DeleteFunc(pending, func(t *Thread) bool {
			isStopped, failed := t.poll()
			if isStopped {
				stopped = append(stopped, t)
			}
			err = cmp.Or(err, failed)
			return isStopped
		})
		if len(pending) == 0 {
			break
		}
		// To read a state is slow, so only the first is read until the wait is long.
		tid := slowThread(pending[0].TID)
		switch {
		case pending[0].exited():
			pending = pending[1:]
		case ctx.Err() != nil:
			err = fmt.Errorf("%v: %w", tid, context.Cause(ctx))
		case blockedWait != noOtherWaits && waited > blockedWait:
			if i := slices.IndexFunc(pending, (*Thread).isBlocked); i >= 0 {
				err = slowThread(pending[i].TID)
			} else if waited > maxRunningWait {
				err = tid
			}
			sleep(pollInterval)
		case waited > minBlockedWait:
			sleep(time.Millisecond)
		default:
			sleep(pollInterval)
		}
	}
	return stopped, err
}

// awaitStop is awaitStops for one thread.
func (t *Thread) awaitStop(ctx context.Context) error {
	stopped, err := awaitStops(ctx, []*Thread{t}, noOtherWaits)
	if err == nil && len(stopped) == 0 {
		return proc.ErrGone
	}
	return err
}

// poll reads the registers, which like every request but PTRACE_INTERRUPT fails until the stop.
func (t *Thread) poll() (stopped bool, err error) {
	size, err := t.regset(unix.PTRACE_GETREGSET, unix.NT_PRSTATUS, t.Regs.bytes())
	switch {
	case errors.Is(err, unix.ESRCH):
		return false, nil
	case err != nil:
		return false, fmt.Errorf("read the registers of thread %d: %w", t.TID, err)
	case size != len(t.Regs.bytes()):
		return false, errors.New("not a 64-bit process")
	}
	t.hideInterruption()
	return true, nil
}

// sleep is finer than time.Sleep, which an idle Go program rounds up to a millisecond.
func sleep(d time.Duration) {
	interval := unix.NsecToTimespec(int64(d))
	unix.Nanosleep(&interval, nil)
}

func (t *Thread) status() (string, error) {
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", t.TID))
	return string(status), err
}

// stat returns the fields of the thread's stat file from its state on, or only a state.
func (t *Thread) stat() []string {
	stat, err := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/stat", t.TID))
	fields := strings.Fields(string(stat[bytes.LastIndexByte(stat, ')')+1:]))
	switch {
	case errors.Is(err, os.ErrNotExist) || errors.Is(err, unix.ESRCH):
		return []string{"X"}
	case len(fields) == 0:
		return []string{"?"} // as when we are out of descriptors: it must not pass for dead, and be left running
	}
	return fields
}

func (t *Thread) exited() bool { return strings.ContainsAny(t.stat()[0], "ZX") }

func (t *Thread) isBlocked() bool { return t.stat()[0] == "D" }

// RunBriefly lets the threads run for a moment and stops them again, to get them out of code in
// which they must not stay. It returns proc.ErrGone if one of them exits meanwhile. Threads that a
// signal such as SIGSTOP has suspended stay as they are. If one is slow to stop again, and the
// error is passed on to WithStopped, that starts over.
func RunBriefly(ctx context.Context, threads []*Thread) error {
	threads = slices.DeleteFunc(slices.Clone(threads), (*Thread).isSuspended)
	for _, t := range threads {
		t.release(unix.PTRACE_CONT)
	}
	sleep(pollInterval)
	for _, t := range threads {
		t.interrupt()
	}
	stopped, err := awaitStops(ctx, threads, maxBlockedWait)
	for _, t := range stopped {
		if t.stopper != nil {
			t.stopper.resumeWait(t, nil)
		}
	}
	if err == nil && len(stopped) < len(threads) {
		return proc.ErrGone
	}
	return err
}

// interrupt, like restart and any change to a stopped thread, fails only if the thread has been
// killed, which the next wait for it shows.
func (t *Thread) interrupt() { t.request(unix.PTRACE_INTERRUPT, 0) }

// stopInfo has the ptrace event behind the stop, if any, in the second byte of its Code.
func (t *Thread) stopInfo() (info unix.Siginfo) {
	unix.Syscall6(unix.SYS_PTRACE, unix.PTRACE_GETSIGINFO, uintptr(t.TID), 0, uintptr(unsafe.Pointer(&info)), 0, 0)
	return info
}

// stopSignal returns the signal behind the stop, and whether the thread has yet to take it.
func (t *Thread) stopSignal() (signal unix.Signal, pending bool) {
	info := t.stopInfo()
	isSyscallStop := info.Signo == int32(unix.SIGTRAP) && info.Code == syscallStop
	return unix.Signal(info.Signo), info.Code>>8 <= 0 && !isSyscallStop
}

func (t *Thread) isSuspended() bool {
	signal, pending := t.stopSignal()
	return !pending && signal != unix.SIGTRAP
}

// release is restart for a thread that returns to its own work. It subtracts the length of the stop
// from the timeout of the thread's call.
func (t *Thread) release(request int) {
	if t.wait != nil {
		t.armWait(t.wait, nil) // if this fails, the earlier timeout applies
	}
	if t.countdown != nil {
		t.writeCountdown(t.countdown)
	}
	t.wait, t.countdown, t.repeatsSleep = nil, nil, false
	t.restart(request)
}

// restart ends the stop, and hands back the signal that the thread was about to take, if any.
func (t *Thread) restart(request int) {
	signal, pending := t.stopSignal()
	if !pending {
		signal = 0
	}
	t.request(request, uintptr(signal))
}

func (t *Thread) request(request int, data uintptr) error {
	if _, _, errno := unix.Syscall6(unix.SYS_PTRACE, uintptr(request), uintptr(t.TID), 0, data, 0, 0); errno != 0 {
		return errno
	}
	return nil
}
