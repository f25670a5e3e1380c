package tracker

import (
	"cmp"
	"time"

	"github.com/allocprof/allocprof/internal/hook"
)

// Event is something that has happened to a process.
type Event interface{ apply(*step) }

// The events of a process's life.
type (
	// Requested says that the user asked for this very process.
	Requested struct{}
	// Holding says that it is a command, which stands still whenever it has mapped a file.
	Holding struct{}
	// Released ends the hold, once it has had its turn.
	Released struct{}
	// Mapped is a new file with an allocator or heap USDTs. Unseen says that calls into it are missed.
	Mapped struct {
		At     time.Time
		Unseen bool
	}
	// Changed asks for another look by then: at its names, its threads, or files that were missed.
	Changed struct{ By time.Time }
	// Streaming says that the program has begun to report by itself, through that hook.
	Streaming struct {
		Hook hook.Traits
		// FromStart says that the hook has missed nothing since the fork or exec.
		FromStart bool
	}
	// Sandboxed says that the children that it forks from now on need an attach.
	Sandboxed struct{}
	// Unreached says that the program ends with a hook that has never reported. If it exits, its life is a gap.
	Unreached struct{}
	// Stalled says that its hook has stopped reporting, and needs an Update.
	Stalled struct{}
	Execed  struct{ At time.Time }
	Exited  struct{ At time.Time }
	// Stopped is the end of the run. It goes to every process, and to each child that is forked later.
	Stopped struct{}
)

func (Requested) apply(s *step) {
	s.role = max(s.role, Named)
	s.dueBy(s.now)
}

func (Holding) apply(s *step) {
	s.role, s.due, s.budget = Starting, time.Time{}, s.config.CommandBudget
}

func (Released) apply(s *step) { s.role = Named }

func (e Mapped) apply(s *step) {
	if s.skipReason == ErrExcluded || s.load == windowed {
		return
	}
	s.skipReason = nil
	s.dueBy(e.At)
	if e.Unseen && s.role != Starting {
		s.gapStart = cmp.Or(s.gapStart, e.At)
		if s.attachment != nil {
			s.attachment.outdated = true
		}
	}
}

// A process in windows gets a look at each.
func (e Changed) apply(s *step) {
	if s.load != windowed {
		s.dueBy(e.By)
	}
}

func (e Streaming) apply(s *step) {
	if s.skipReason == ErrExcluded {
		return
	}
	if s.streams, s.skipReason = true, nil; s.attachment == nil {
		s.carries = e.Hook
	}
	s.hasReported = true
	if !s.dueIfStreaming.IsZero() {
		s.due, s.dueIfStreaming = s.dueIfStreaming, time.Time{}
	}
	if e.FromStart && s.sampled == 0 {
		s.gapStart, s.liveSince = time.Time{}, s.began
	}
}

func (Sandboxed) apply(s *step) { s.sandboxed = true }

func (Unreached) apply(s *step) { s.unreached = true }

func (Stalled) apply(s *step) {
	s.streams, s.gapStart = false, cmp.Or(s.gapStart, s.now)
	s.do(ForgetBlocks{})
	s.dueBy(s.now)
}

func (e Execed) apply(s *step) {
	s.endGap(e.At)
	s.program = program{began: e.At, loaded: e.At.Add(loadTime)}
	if s.startsWindowed {
		s.load = windowed
	}
	s.due = e.At
	if s.config.Host {
		s.due = e.At.Add(SettleTime)
	}
	switch {
	case s.state == Vforked:
		s.state = Found
	case s.state == Attaching:
		s.attachment.stale = true
	case s.attachment != nil:
		s.keepAcrossExec()
	}
}

// keepAcrossExec leaves links in place where it can: if the new program has the same allocator,
// they see its first call.
func (s *step) keepAcrossExec() {
	s.attachment.live, s.attachment.stale = false, false
	if s.attachment.window != nil || s.config.Host {
		s.detach(Detach{})
	}
}

func (e Exited) apply(s *step) {
	if s.unreached && s.gapStart.IsZero() {
		s.unreachedTime = e.At.Sub(s.began)
	}
	s.endGap(e.At)
	s.pauseCoverage(e.At)
	attaching := s.state == Attaching
	s.state = Gone
	if !attaching {
		s.windUp()
	}
}

// windUp goes on until a process that is gone has no attachment, and then releases it.
func (s *step) windUp() {
	if s.attachment != nil {
		s.detach(Detach{})
	} else if s.detaches == 0 {
		if s.unreachedTime > 0 && !s.hasReported {
			s.do(CountGap{s.unreachedTime})
		}
		s.do(Release{})
	}
}

// The live blocks are the result of the run, so none is forgotten.
func (Stopped) apply(s *step) {
	s.stopping, s.due = true, time.Time{}
	s.endGap(s.now)
	if s.state != Attaching {
		s.restore()
	}
}

func (s *step) endGap(at time.Time) {
	// Without BPF, a fork and its exec are heard of as one instant.
	if !s.gapStart.IsZero() && !at.Equal(s.gapStart) {
		s.do(CountGap{max(at.Sub(s.gapStart), 0)})
	}
	s.gapStart = time.Time{}
}

func (s *step) pauseCoverage(at time.Time) {
	s.sampled, _ = s.Sampled(at)
	s.liveSince = time.Time{}
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
