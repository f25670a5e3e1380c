package ring

import (
	"fmt"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
)

const (
	// MaxRings limits those that are open at once. A process has one more for each exec since the last Read.
	MaxRings         = 8192
	maxRingsOfOnePID = 64

	// A look costs some 100 µs. The pause shortens while much comes, so that a writer stays in its first segment.
	minPause, maxPause = 2 * time.Millisecond, 100 * time.Millisecond
	bytesPerLook       = SegmentBytes / 2
	ringsPerLook       = backlog / 16
	upkeepPause        = uint64(time.Second)
)

// Config holds what a Server needs to know of a run.
type Config struct {
	Interval uint64
	// MaxRate is the records a second that are taken from one ring, or 0 for no limit.
	MaxRate int
	// Segments is the size of a ring.
	Segments int
	// SendsMaps says that the processes list their own code.
	SendsMaps bool
	Hook      hook.Traits
	Report    hook.Reporter
	// Wake has Collect called soon.
	Wake func()
}

// Server accepts the rings of a run, and is their hook.Stream. Listen, Running and Mappings may be called from any goroutine.
type Server struct {
	// Socket names the socket, which anybody can list. Token is the secret that comes with a ring.
	Socket, Token uint64

	config     Config
	decoder    decoder
	discarded  chan int
	pollerFile *os.File
	// acceptedAt is when the sockets were last looked at, and keptAt the time of the last upkeep.
	acceptedAt, keptAt uint64
	pause              time.Duration
	all                []*ring
	peakRingBytes      atomic.Uint64

	// mu guards the rest. It is never held while events are handed over.
	mu        sync.Mutex
	poller    int
	listeners map[fileID]*listener
	waiting   []connection
	accepted  int
	closing   bool
	// rings are by PID, oldest first.
	rings map[int][]*ring
	count int
}

// NewServer listens nowhere yet.
func NewServer(config Config) (*Server, error) {
	poller, err := unix.EpollCreate1(unix.EPOLL_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("listen for rings: %w", err)
	}
	s := &Server{
		Socket: rand.Uint64(), Token: rand.Uint64() | 1, config: config, decoder: decoder{interval: config.Interval, report: config.Report},
		poller: poller, pause: maxPause, discarded: make(chan int, backlog), listeners: map[fileID]*listener{}, rings: map[int][]*ring{},
	}
	for _, reason := range append(lossReasons[:], dropCorrupt, dropRefused) {
		config.Report.Drop(reason, 0)
	}
	if s.pollerFile, err = wakeOnConnections(poller, s.wake); err != nil {
		return nil, fmt.Errorf("listen for rings: %w", err)
	}
	go func() {
		for fd := range s.discarded {
			unix.Close(fd)
		}
	}()
	return s, nil
}

func (s *Server) wake() { s.config.Wake() }

// Close is as for hook.Stream.
func (s *Server) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closing = true
	for _, l := range s.listeners {
		s.closeListener(l)
	}
	for _, c := range s.waiting {
		s.discard(c.fd)
	}
	for _, rings := range s.rings {
		for _, r := range rings {
			r.close()
		}
	}
	s.listeners, s.rings = nil, nil
	close(s.discarded)
	s.pollerFile.Close()
}

func (s *Server) add(pid, sent int) error {
	if s.count == MaxRings || len(s.rings[pid]) == maxRingsOfOnePID {
		return fmt.Errorf("%d rings are open, or %d of one process", MaxRings, maxRingsOfOnePID)
	}
	f, err := openFile(sent, s.config.Segments)
	if err != nil {
		return err
	}
	s.rings[pid] = append(s.rings[pid], newRing(pid, f, s.acceptedAt))
	s.count++
	return nil
}

func (s *Server) remove(r *ring) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.count--
	r.close()
	r.closed = true
	if s.rings[r.pid] = slices.DeleteFunc(slices.Clone(s.rings[r.pid]), func(other *ring) bool { return other == r }); len(s.rings[r.pid]) == 0 {
		delete(s.rings, r.pid)
	}
}

// ringsOf includes every ring that was sent before that time.
func (s *Server) ringsOf(pid int, since uint64) []*ring {
	s.mu.Lock()
	defer s.mu.Unlock()
	if since > s.acceptedAt && len(s.listeners) > 0 {
		now := cputime.Monotonic()
		s.accept()
		s.acceptedAt = now
	}
	return s.rings[pid]
}

// Collect is as for hook.Stream.
func (s *Server) Collect() time.Duration {
	s.ringsOf(0, math.MaxUint64)
	s.mu.Lock()
	s.all = s.all[:0]
	for _, rings := range s.rings {
		s.all = append(s.all, rings...)
	}
	listening, accepted := len(s.listeners) > 0, s.accepted
	s.accepted = 0
	for _, l := range s.listeners {
		if l.directory != nil {
			l.directory.writeHeartbeat()
		}
	}
	s.mu.Unlock()

	most := 0
	for _, r := range s.all {
		r.collectAtRate(s.config.MaxRate)
		most, r.collectedBytes = max(most, r.collectedBytes), 0
	}
	switch load := max(float64(most)/bytesPerLook, float64(accepted)/ringsPerLook); {
	case !listening && len(s.all) == 0:
		return time.Hour
	case load > 1:
		s.pause = max(time.Duration(float64(s.pause)/load), minPause)
	case load < 0.5:
		s.pause = min(s.pause+s.pause/4, maxPause)
	}
	return s.pause
}

// Read is as for hook.Stream.
func (s *Server) Read(pid int, until uint64, to hook.Receiver) {
	if pid != 0 {
		for _, r := range s.ringsOf(pid, until) {
			r.collectAtRate(s.config.MaxRate)
			s.deliver(r, until, to)
		}
		return
	}
	upkeep := until-s.keptAt >= upkeepPause
	if upkeep {
		s.keptAt = until
	}
	for _, r := range s.all {
		s.deliver(r, until, to)
		switch {
		case r.closed || !r.announced:
		case r.header.left.Load() != 0:
			s.finish(r, to)
			to.OnLost(hook.Lost{PID: r.pid, Frees: true})
		case upkeep && !r.isMapped():
			s.finish(r, to)
		case upkeep:
			r.trim()
		}
	}
}

// deliver first ends the process's earlier rings, if this one is new.
func (s *Server) deliver(r *ring, until uint64, to hook.Receiver) {
	if r.closed || !r.announced && r.born > until {
		return
	}
	if !r.announced {
		for _, earlier := range s.ringsOf(r.pid, 0) {
			if earlier == r {
				break
			}
			left := earlier.header.left.Load() != 0
			if s.finish(earlier, to); left {
				to.OnLost(hook.Lost{PID: r.pid, Frees: true})
			}
		}
		r.announce(s.config.Hook, to)
	}
	if s.config.SendsMaps {
		r.readWithCode(until, &s.decoder, to)
	} else {
		r.read(until, len(r.queue), &s.decoder, to)
	}
	r.reportLosses(s.config.Report, to)
	s.peakRingBytes.Store(max(s.peakRingBytes.Load(), uint64(r.reached)*SegmentBytes))
}

// PeakRingBytes returns the most memory that any ring has added to its process's RSS. It may be called from any goroutine.
func (s *Server) PeakRingBytes() uint64 { return s.peakRingBytes.Load() }

// End is as for hook.Stream.
func (s *Server) End(pid int, at uint64, to hook.Receiver) {
	for _, r := range s.ringsOf(pid, at) {
		if r.born <= at || r.announced {
			s.finish(r, to)
		}
	}
}

func (s *Server) finish(r *ring, to hook.Receiver) {
	r.collect()
	s.deliver(r, math.MaxUint64, to)
	s.remove(r)
}

// newest calls f with a process's latest ring, if it is still mapped.
func (s *Server) newest(pid int, f func(*ring)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if rings := s.rings[pid]; len(rings) > 0 && rings[len(rings)-1].isMapped() {
		f(rings[len(rings)-1])
	}
}

// Running is as for hook.Stream.
func (s *Server) Running(pid int) (running bool) {
	s.newest(pid, func(*ring) { running = true })
	return running
}
