package engine

import (
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"syscall"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

// maxPendingDeaths limits the last profiles that wait to be written. Any more are dropped.
const maxPendingDeaths = 16

type death struct {
	cause string
	last  *aggregate.Snapshot
}

// postmortems hands on the last profiles of processes that died, and counts those that were kept.
type postmortems struct {
	deaths  chan death // nil if nobody wants them
	writing sync.WaitGroup
	mu      sync.Mutex
	kept    map[string]uint64
	dropped atomic.Uint64
}

func (m *postmortems) start(keep func(cause string, last *aggregate.Snapshot) bool) {
	m.kept = map[string]uint64{"oom": 0, "killed": 0, "crash": 0}
	if keep == nil {
		return
	}
	m.deaths = make(chan death, maxPendingDeaths)
	m.writing.Go(func() {
		for d := range m.deaths {
			if !keep(d.cause, d.last) {
				m.dropped.Add(1)
				continue
			}
			m.mu.Lock()
			m.kept[d.cause]++
			m.mu.Unlock()
		}
	})
}

func (m *postmortems) stop() {
	if m.deaths != nil {
		close(m.deaths)
	}
	m.writing.Wait()
}

func (m *postmortems) counts() map[string]uint64 {
	m.mu.Lock()
	defer m.mu.Unlock()
	return maps.Clone(m.kept)
}

func (m *postmortems) offer(model *aggregate.Process, paged bool, exit *loader.ProcessEvent) {
	cause := causeOfDeath(exit)
	if cause == "" || model == nil || m.deaths == nil {
		return
	}
	select {
	case m.deaths <- death{cause, model.Snapshot(aggregate.SnapshotOptions{LiveAtExit: true, Lifetimes: true, Resident: paged})}:
	default:
		m.dropped.Add(1)
	}
}

// causeOfDeath is empty for an exit that the process or its operator chose. SIGKILL is not one: it
// is how a supervisor or a userspace OOM killer ends a process that has grown too large.
func causeOfDeath(exit *loader.ProcessEvent) string {
	crashes := []syscall.Signal{syscall.SIGSEGV, syscall.SIGABRT, syscall.SIGBUS, syscall.SIGILL, syscall.SIGFPE, syscall.SIGTRAP, syscall.SIGSYS}
	switch {
	case exit.OOMKilled:
		return "oom"
	case exit.Status.Signal() == syscall.SIGKILL:
		return "killed"
	case slices.Contains(crashes, exit.Status.Signal()):
		return "crash"
	}
	return ""
}
