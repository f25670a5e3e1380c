package engine

import (
	"errors"
	"os"
	"sync"
	"syscall"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/loader"
)

// kernel is what the engine needs of BPF when it samples no pages. *loader.Sampler has the contracts.
type kernel interface {
	Drain(deadline time.Time, handle func(loader.Event))
	Wake()
	Crowded() bool
	SetRecipe(pid int, recipe []byte) error
	Follow(pid int) error
	Unfollow(pid int)
	LiveLimit() int
	NeedsSweep() bool
	TakeCutOffs() bool
	TakeError() error
	Drops() map[string]uint64
	Mechanism() loader.Mechanism
	Close() error
}

// poller stands in for the kernel where BPF may not be used. Its events are those that the engine
// has found out by itself.
type poller struct {
	woken  chan struct{}
	mu     sync.Mutex
	events []loader.ProcessEvent
}

func newPoller() *poller { return &poller{woken: make(chan struct{}, 1)} }

func (k *poller) Drain(deadline time.Time, handle func(loader.Event)) {
	if wait := time.Until(deadline); wait > 0 {
		select {
		case <-k.woken:
		case <-time.After(wait):
		}
	}
	k.mu.Lock()
	events := k.events
	k.events = nil
	k.mu.Unlock()
	for i := range events {
		handle(&events[i])
	}
}

func (k *poller) Wake() {
	select {
	case k.woken <- struct{}{}:
	default:
	}
}

// postExit goes by way of the reader, which first takes the process's last samples.
func (k *poller) postExit(pid int, status syscall.WaitStatus) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.events = append(k.events, loader.ProcessEvent{Change: loader.Exited, PID: pid, Time: cputime.Monotonic(), Status: status})
	k.Wake()
}

func (*poller) Crowded() bool               { return false }
func (*poller) SetRecipe(int, []byte) error { return nil }
func (*poller) Follow(int) error            { return nil }
func (*poller) Unfollow(int)                {}
func (*poller) LiveLimit() int              { return 1 << 20 }
func (*poller) NeedsSweep() bool            { return false }
func (*poller) TakeCutOffs() bool           { return false }
func (*poller) TakeError() error            { return nil }
func (*poller) Drops() map[string]uint64    { return map[string]uint64{} }
func (*poller) Mechanism() loader.Mechanism { return "" }
func (*poller) Close() error                { return nil }

// isOutOfReach tells an error of loader.Load that privileges or another kernel would mend.
func isOutOfReach(err error) bool {
	_, noProbes := loader.Mechanisms()
	return noProbes != nil || errors.Is(err, os.ErrPermission) || errors.Is(err, loader.ErrLockdown)
}
