package tracker

import (
	"errors"
	"time"

	"github.com/allocprof/allocprof/internal/engine/budget"
	"github.com/allocprof/allocprof/internal/hook"
)

// State is where a process is in its life. docs/architecture.md has the diagram.
type State int

const (
	// Found is waiting for its turn, or for its hook to load.
	Found State = iota
	// Vforked shares its parent's memory, and any hook in it, until it calls exec.
	Vforked
	// Held is a command that stands still while its libraries are loaded.
	Held
	Attaching
	Attached
	// OverBudget is waiting for its next window, or for a cheaper hook.
	OverBudget
	// Skipped has no hook on its allocator, for its SkipReason.
	Skipped
	Detaching
	Gone
)

func (s State) String() string {
	return [...]string{"found", "vforked", "held", "attaching", "attached", "over budget", "skipped", "detaching", "gone"}[s]
}

// Role is why a process is followed.
type Role int

const (
	// Other is a descendant of a named process, or any process of the host.
	Other Role = iota
	Named
	// Starting is a command that is named, and has not been released yet.
	Starting
)

// load is how a process stands with its budget.
type load int

const (
	calm load = iota
	// busy has been cut off, and gets a cheaper hook.
	busy
	// windowed has been cut off, and is sampled only now and then.
	windowed
)

// The SkipReasons that are allocprof's own choice.
const (
	ErrExcluded       hook.Unsupported = "excluded by a filter"
	ErrNotShortlisted hook.Unsupported = "uprobes go only to the few processes that grow most"
)

// Process is the tracker's record of one process.
type Process struct {
	state State
	due   time.Time
	role  Role
	found time.Time
	program
	attachment *attachment
	// detaches counts the earlier attachments that are still coming off.
	detaches int
	meter    budget.Meter
	budget   budget.Share
	// startsWindowed is set if the parent was over its budget at the fork. It also applies after an exec.
	startsWindowed bool
}

// program is the part of a process that an exec replaces.
type program struct {
	// began is the fork, the exec, or when the process was found. It has its libraries by loaded.
	began, loaded time.Time
	skipReason    error
	load          load
	// carries is the hook that is in its code; inherited says that this came by a fork.
	carries   hook.Traits
	inherited bool
	// Allocations have gone unseen since gapStart.
	gapStart time.Time
	// streams is set while it reports by itself, with or without an attachment. Unless it is
	// sandboxed, its children do so from their fork.
	streams, sandboxed bool
	// dueIfStreaming replaces the due time of a forked child that opens its stream before anything else is planned.
	dueIfStreaming time.Time
	// hasReported is set once it has opened a stream or had a live attachment. unreached is set if it ends without.
	hasReported, unreached bool
	// unreachedTime is the life of such a program. It is a gap, unless an Update under way at its exit succeeds.
	unreachedTime time.Duration
	// sampled is for how long it had been attached before liveSince.
	sampled   time.Duration
	liveSince time.Time
}

// attachment is the tracker's record of a hook.Attachment.
type attachment struct {
	hook hook.Traits
	// upgradable says that a cheaper hook would take over from this one after a cut-off.
	upgradable bool
	// live is set while it samples the present program, and stale if an exec came during an Update.
	live, stale bool
	// asked is when the last Update was asked for, and outdated says that an unseen file has come since.
	asked    time.Time
	outdated bool
	window   *window
}

// window is a short attachment to a process that is too busy to follow all the time.
type window struct {
	began           time.Time
	allowance, cost time.Duration
}

func (p *Process) isLive() bool { return p.attachment != nil && p.attachment.live }

// FollowsBlocks reports whether its allocations and frees are being sampled.
func (p *Process) FollowsBlocks() bool { return p.streams || p.isLive() && p.attachment.window == nil }

// Streams reports whether what it sends by a hook.Stream counts.
func (p *Process) Streams() bool { return p.streams }

// HasReported reports whether the program has opened a stream, or has had a live attachment.
func (p *Process) HasReported() bool { return p.hasReported }

func (p *Process) State() State      { return p.state }
func (p *Process) Role() Role        { return p.role }
func (p *Process) SkipReason() error { return p.skipReason }

// Budget returns the share of a core that hooks may take from the process, or 0 for no limit.
func (p *Process) Budget() budget.Share { return p.budget }

// Found returns when the process was forked, or first seen.
func (p *Process) Found() time.Time { return p.found }

// Began returns when its present program began, as far as is known.
func (p *Process) Began() time.Time { return p.began }

// Busy reports whether the program has used up its budget, and Windowed whether it is therefore
// sampled only in windows.
func (p *Process) Busy() bool     { return p.load != calm }
func (p *Process) Windowed() bool { return p.load == windowed }

// Carries names the hook that is in the program's code, and says whether that came by a fork.
func (p *Process) Carries() (name string, inherited bool) { return p.carries.Name, p.inherited }

// Due returns when the process must get a Due event, or zero if nothing is planned.
func (p *Process) Due() time.Time {
	if p.state == Attaching || p.state == Vforked || p.state == Gone {
		return time.Time{}
	}
	return p.due
}

// Urgent reports whether the process traps, goes unseen or stands still until it is attached.
func (p *Process) Urgent() bool { return p.inherited && !p.streams || p.role == Starting }

// Sampled returns for how long the program has been attached, and for how long it has been known.
func (p *Process) Sampled(now time.Time) (sampled, known time.Duration) {
	sampled = p.sampled
	if !p.liveSince.IsZero() {
		sampled += max(now.Sub(p.liveSince), 0)
	}
	return sampled, max(now.Sub(p.began), sampled)
}

// Cost returns the share of a core that hooks have lately taken from the process.
func (p *Process) Cost(now time.Time) float64 {
	return float64(p.meter.Spent(now)) / float64(min(max(now.Sub(p.found), time.Second), budget.Span))
}

// RecentCost returns the CPU time that hooks have taken from the process in the last budget.Span.
func (p *Process) RecentCost(now time.Time) time.Duration { return p.meter.Spent(now) }

// Retryable reports whether a reason to skip a process may pass by itself, as when a table is full.
func Retryable(skipReason error) bool {
	_, final := errors.AsType[hook.Unsupported](skipReason)
	return skipReason != nil && !final
}
