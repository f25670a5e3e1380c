// Package tracker decides what to do with each process, and when. It is a state machine: events go
// in and actions come out, with no I/O and an injected clock.
//
// A process that is attached, turns busy and exits goes like this:
//
//	event        actions                  state
//	(Add)                                 Found
//	Due          Identify                 Found
//	Identified   Choose                   Found
//	Chosen       Attach                   Attaching
//	Updated                               Attached
//	CutOff       Detach, ForgetBlocks     Detaching
//	Detached                              OverBudget
//	Exited       Release                  Gone
//
// Identify, Choose, Attach and Detach are each answered by one event. The last two take time, and
// any other event may come meanwhile.
package tracker

import (
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/hook"
)

const (
	// SettleTime is how long a program is left alone on a whole host. Most that start are over by
	// then, and attaching to each would cost more than all the rest.
	SettleTime = 500 * time.Millisecond
	// A child with inherited breakpoints pays for them at once, so it only gets the time to exec.
	execGrace = 15 * time.Millisecond
	// ringGrace is how long a forked child gets to open its stream. One that cannot waits for an attach.
	ringGrace = 5 * time.Millisecond
	// loadTime is how long a new program gets to load its libraries before its code is patched.
	loadTime = 50 * time.Millisecond
)

// Config holds the settings of a run.
type Config struct {
	// Host is set if every process is profiled, and not only those that were named.
	Host bool
	// CommandBudget replaces Budget for a command and its descendants.
	Budget, CommandBudget budget.Share
	Now                   func() time.Time
	// Pause draws the time from one window to the next.
	Pause func() time.Duration
}

// Tracker holds what all processes share. It and its processes belong to one goroutine.
type Tracker struct {
	config   Config
	windows  budget.WindowPace
	stopping bool
}

// New returns a Tracker with no process.
func New(config Config) *Tracker { return &Tracker{config: config} }

// Add returns a running process that was found just now. It is due at once.
func (t *Tracker) Add() *Process {
	now := t.config.Now()
	return &Process{due: now, found: now, budget: t.config.Budget, program: program{began: now, loaded: now}}
}

// Birth describes a fork.
type Birth struct {
	At time.Time
	// SharesMemory is set after vfork.
	SharesMemory bool
}

// Fork returns a child of parent, which is nil if it is not known.
func (t *Tracker) Fork(parent *Process, birth Birth) *Process {
	at := birth.At
	child := &Process{due: at, found: at, budget: t.config.Budget, program: program{began: at, loaded: at.Add(loadTime)}}
	if parent != nil {
		child.budget = parent.budget
		// Otherwise a server that forks for each request would get a new allowance with each child.
		child.startsWindowed = !t.config.Host && parent.load == windowed && parent.attachment == nil
	}
	if t.config.Host {
		child.due = at.Add(SettleTime)
	}
	if birth.SharesMemory {
		child.state, child.due = Vforked, time.Time{}
		return child
	}
	if parent == nil {
		return child
	}
	child.carries = parent.carries
	if a := parent.attachment; a != nil {
		child.carries = a.hook
	}
	child.inherited, child.sandboxed = child.carries != hook.Traits{}, parent.sandboxed
	switch {
	case child.startsWindowed:
		child.load = windowed
	case parent.streams && !parent.sandboxed && parent.gapStart.IsZero():
		child.streams, child.liveSince = true, at
		child.expectStream(t.config.Host)
	case parent.streams && !parent.sandboxed:
		child.streams, child.gapStart = true, at
		if t.config.Host {
			child.expectStream(true)
		}
	case child.inherited && !child.carries.Traps && parent.gapStart.IsZero():
		// Its first sample waits for the attach, whose Outcome says whether it has missed any.
		child.due = at
		if t.config.Host {
			child.due = at.Add(execGrace)
		}
	case t.config.Host && child.inherited:
		child.gapStart, child.due = at, at.Add(execGrace)
	case !t.config.Host && (child.inherited || parent.load != calm || !parent.gapStart.IsZero()):
		child.gapStart = at
	}
	return child
}

// expectStream plans an early attach, in case the child cannot open its stream. If it can, it needs
// an attachment only to be stopped, so most are left to exec or end first.
func (p *Process) expectStream(isHost bool) {
	grace := ringGrace
	if isHost {
		grace = execGrace
	}
	p.dueIfStreaming = later(p.due, p.loaded)
	p.due = p.began.Add(grace)
}

// Handle applies an event to a process, and returns what to do, in order.
func (t *Tracker) Handle(p *Process, event Event) []Action {
	s := &step{Tracker: t, Process: p, now: t.config.Now()}
	// These end work that has begun, which must be wound up whatever has happened since.
	_, updated := event.(Updated)
	_, detached := event.(Detached)
	_, stopped := event.(Stopped)
	if updated || detached || p.state != Gone && (stopped || !t.stopping) {
		event.apply(s)
		s.settle()
	}
	return s.actions
}

// step is the handling of one event.
type step struct {
	*Tracker
	*Process
	now     time.Time
	actions []Action
}

func (s *step) do(action Action) { s.actions = append(s.actions, action) }

// settle names the state that the process has come to rest in. The other three are entered and
// left by their own events.
func (s *step) settle() {
	switch {
	case s.state == Gone || s.state == Attaching || s.state == Vforked:
	case s.attachment == nil && s.detaches > 0:
		s.state = Detaching
	case s.skipReason != nil:
		s.state = Skipped
	case s.role == Starting:
		s.state = Held
	case s.isLive():
		s.state = Attached
	case s.load != calm:
		s.state = OverBudget
	default:
		s.state = Found
	}
}

// dueBy makes the process due at that time, or earlier.
func (s *step) dueBy(when time.Time) {
	if s.dueIfStreaming.After(when) {
		s.dueIfStreaming = when
	}
	if s.due.IsZero() || s.due.After(when) {
		s.due = when
	}
}
