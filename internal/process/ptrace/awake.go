package ptrace

import (
	"fmt"
	"os"
	"os/signal"
	"sync"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A tracee waits for its tracer, so this process must not be suspended while it traces. Job
// control's stop signals are caught, and raised again when the last tracer has ended. SIGSTOP
// cannot be caught: kernel timers, which a heartbeat keeps postponing, undo it with SIGCONT.

const heartbeat = 50 * time.Millisecond

// wakeDelays has spares for a SIGSTOP that comes before the next heartbeat. A periodic timer would
// not do: a stop signal discards a pending SIGCONT, and with it the timer's next period.
var wakeDelays = []time.Duration{2 * heartbeat, 8 * heartbeat, 32 * heartbeat, 128 * heartbeat}

// stopGuard keeps this process from being suspended. All tracers share one.
type stopGuard struct {
	tracers int
	// stopRequested is closed when a stop signal is caught, and ended once it has had its effect.
	stopRequested, ended chan struct{}
	released             chan struct{}
}

var (
	guardLock sync.Mutex
	guard     *stopGuard
)

func acquireGuard() (*stopGuard, error) {
	guardLock.Lock()
	defer guardLock.Unlock()
	if guard == nil {
		g := &stopGuard{stopRequested: make(chan struct{}), ended: make(chan struct{}), released: make(chan struct{})}
		started := make(chan error)
		onOwnThread(func() { g.run(started) })
		if err := <-started; err != nil {
			return nil, fmt.Errorf("set the timer that bounds a pause: %w", err)
		}
		guard = g
	}
	guard.tracers++
	return guard, nil
}

// release suspends the process if this was the last tracer and a stop signal came meanwhile.
func (g *stopGuard) release() {
	guardLock.Lock()
	defer guardLock.Unlock()
	g.tracers--
	if g.tracers == 0 {
		close(g.released)
		<-g.ended
		guard = nil
	}
}

func (g *stopGuard) run(started chan<- error) {
	defer close(g.ended)
	// The timers signal this thread, which blocks SIGCONT, so any that is delivered is somebody else's.
	maskSignal(unix.SIG_BLOCK, unix.SIGCONT)
	timers, err := newWakeTimers()
	if err != nil {
		started <- err
		return
	}
	signals := make(chan os.Signal, 16)
	caught := catchStops(signals)
	started <- nil

	var pending os.Signal
	requestStop := sync.OnceFunc(func() { close(g.stopRequested) })
	beats := time.Tick(heartbeat)
	for held := true; held; {
		select {
		case <-beats:
			timers.postpone()
		case pending = <-signals:
			if pending != unix.SIGCONT {
				requestStop()
			}
		case <-g.released:
			held = false
		}
	}
	timers.close()
	signal.Stop(signals)
	for len(signals) > 0 {
		pending = <-signals
	}
	restoreStops(caught, pending)
}

// catchStops leaves alone the signals that the program handles or ignores, and returns the rest.
func catchStops(signals chan<- os.Signal) (caught []unix.Signal) {
	signal.Notify(signals, unix.SIGCONT)
	goHandler := sigaction(unix.SIGCONT, nil)
	for _, stop := range []unix.Signal{unix.SIGTSTP, unix.SIGTTIN, unix.SIGTTOU} {
		if sigaction(stop, nil).handler == defaultAction.handler {
			signal.Notify(signals, stop)
			sigaction(stop, &goHandler) // Go installs it only once
			caught = append(caught, stop)
		}
	}
	return caught
}

// restoreStops brings back the default action, which os/signal cannot, and lets it take pending.
func restoreStops(caught []unix.Signal, pending os.Signal) {
	for _, stop := range caught {
		if stop == unix.SIGTSTP {
			signal.Ignore(stop) // so that a later Notify by the program installs Go's handler
		}
		// Queued first: if the terminal stops us too, one SIGCONT answers both.
		maskSignal(unix.SIG_BLOCK, stop)
		if stop == pending {
			unix.Tgkill(os.Getpid(), unix.Gettid(), stop)
		}
		sigaction(stop, &defaultAction)
	}
	for _, stop := range caught {
		maskSignal(unix.SIG_UNBLOCK, stop)
	}
}

// signalAction is the kernel's struct sigaction.
type signalAction struct {
	handler uintptr
	_       [3]uint64
}

var defaultAction signalAction

// sigaction and maskSignal cannot fail on a signal that can be caught.
func sigaction(s unix.Signal, action *signalAction) (old signalAction) {
	unix.RawSyscall6(unix.SYS_RT_SIGACTION, uintptr(s), uintptr(unsafe.Pointer(action)), uintptr(unsafe.Pointer(&old)), sigsetBytes, 0, 0)
	return old
}

func maskSignal(how int, s unix.Signal) {
	var set unix.Sigset_t
	set.Val[0] = 1 << (s - 1)
	unix.PthreadSigmask(how, &set, nil)
}

// wakeTimers are POSIX timers, one for each of wakeDelays.
type wakeTimers []int32

func newWakeTimers() (timers wakeTimers, err error) {
	const sigevThreadID = 4
	event := struct {
		_                   uint64
		signal, notify, tid int32
		_                   [11]int32
	}{signal: int32(unix.SIGCONT), notify: sigevThreadID, tid: int32(unix.Gettid())}
	for range wakeDelays {
		var id int32
		if _, _, errno := unix.RawSyscall(unix.SYS_TIMER_CREATE, unix.CLOCK_MONOTONIC, uintptr(unsafe.Pointer(&event)), uintptr(unsafe.Pointer(&id))); errno != 0 {
			timers.close()
			return nil, errno
		}
		timers = append(timers, id)
	}
	timers.postpone()
	return timers, nil
}

// postpone and close cannot fail on timers that exist.
func (timers wakeTimers) postpone() {
	for i, id := range timers {
		setting := unix.ItimerSpec{Value: unix.NsecToTimespec(int64(wakeDelays[i]))}
		unix.RawSyscall6(unix.SYS_TIMER_SETTIME, uintptr(id), 0, uintptr(unsafe.Pointer(&setting)), 0, 0, 0)
	}
}

func (timers wakeTimers) close() {
	for _, id := range timers {
		unix.RawSyscall(unix.SYS_TIMER_DELETE, uintptr(id), 0, 0)
	}
}
