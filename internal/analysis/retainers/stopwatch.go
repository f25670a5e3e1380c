package retainers

import (
	"sync"
	"time"
)

// stopwatch finds the step to blame for a long pause, which need not be the one that ran out of time.
type stopwatch struct {
	mutex            sync.Mutex
	current, slowest string
	since            time.Time
	record           time.Duration
}

// begin ends the step before.
func (s *stopwatch) begin(step string) {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.lap()
	s.current, s.since = step, time.Now()
}

func (s *stopwatch) longest() string {
	s.mutex.Lock()
	defer s.mutex.Unlock()
	s.lap()
	return s.slowest
}

func (s *stopwatch) lap() {
	if elapsed := time.Since(s.since); s.current != "" && elapsed >= s.record {
		s.slowest, s.record = s.current, elapsed
	}
}
