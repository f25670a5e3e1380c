// Package hook is the one interface between the engine and the ways to see a process's allocations.
// Each way has a folder below this one, and the engine never asks which it has.
//
// A hook's samples and frees reach the engine as the loader's events, from the kernel or a Stream.
package hook

import (
	"errors"
	"time"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// Hook is a way to see allocations. Only Remove may be slow.
type Hook interface {
	Traits() Traits
	// Serves reports whether the hook can see the target's allocations, going by its files.
	Serves(Target) bool
	// Sees reports whether the target's first calls into a file that it has just mapped are seen.
	// current is its attachment of this hook, or nil.
	Sees(t Target, file Mapped, current Attachment) bool
	// Examine does the work of an attach that changes nothing in the target, and returns its warnings.
	Examine(Target) (warnings []string, err error)
	// New returns an attachment that has not touched any process yet.
	New() Attachment
	// Remove gives a process that has no attachment its own code back, as after a fork or a Stop.
	Remove(Target) error
}

// RecipeRunner is a Hook whose samples do not pass through BPF, so that it runs Target.Recipe itself.
type RecipeRunner interface {
	// SetRecipe is called, beside Update, when a process starts to stream or its recipe changes.
	SetRecipe(Target) error
}

// Traits is all that the engine knows of a hook.
type Traits struct {
	// Name is what users see. Hooks of one name can take over each other's attachments.
	Name string
	// Traps is set if only a detach limits the cost. A forked child then pays it too, unseen.
	Traps bool
	// PerCall is set if every call traps, and not only those that are sampled.
	PerCall bool
	// Patches is set if attaching rewrites code, so the program must be loaded and free of probes.
	Patches bool
	// PerSample and PerAllocation are the costs that Usage leaves out.
	PerSample, PerAllocation time.Duration
}

// Attachment is one hook on one process, from its first Update to Detach. Update and Detach may be
// slow, and are called one at a time. The other methods are quick, and may be called meanwhile.
type Attachment interface {
	// Update brings the attachment in line with the target's files and threads, and starts sampling.
	Update(Target, Settings) (Outcome, error)
	// Limit lets the hook cost the process so much more. Then it cuts itself off.
	Limit(allowance time.Duration)
	Usage() Usage
	// Stop ends sampling. It is never called during an Update.
	Stop()
	// Detach follows Stop, and returns the CPU time that it took.
	Detach() time.Duration
}

// Target is a process as it is at one moment. It does not change, so any goroutine may read it.
type Target struct {
	Process *proc.Process
	// Name is for messages, and Comm tells the processes of one program from others.
	Name, Comm string
	Executable string
	// Execs counts the programs that it ran before this one, and AnchorExits the loader's events of that name.
	Execs, AnchorExits int
	// Files holds the mappings of files that have an allocator or heap USDTs, by address.
	Files []Mapped
	// Recipe is what each sample must save for the process's runtimes, or nil: see package recipe.
	Recipe []byte
	// Carries names the hook that the program is attached with, or inherited. Inherited tells which.
	Carries   string
	Inherited bool
	// Busy is set once the process has used up its budget and, on a whole host, if it grows.
	Busy bool
	// Held is set while it stands at its start, under allocprof's ptrace.
	Held bool
	// InjectionRequested is set if the user has asked for an injection into this process during the run.
	InjectionRequested bool
}

// Settings says how an attachment samples.
type Settings struct {
	// Window asks for allocations only, which costs less.
	Window bool
	// Allowance is as for Limit, if Limited is set.
	Allowance time.Duration
	Limited   bool
}

// Outcome tells what an Update has found out.
type Outcome struct {
	// Streams says that samples come by the Stream, as those of a forked child will from its start.
	Streams bool
	// MissedSinceStart says that an allocator has gone unseen, whatever Sees has said.
	MissedSinceStart bool
}

// Usage is what an attachment has done so far. No count ever falls.
type Usage struct {
	// Cost is the CPU time that Calls, which are the trapped ones, took from the process.
	Cost  time.Duration
	Calls uint64
	// LostBytes and LostObjects estimate what the samples that never arrived stood for.
	LostBytes, LostObjects float64
	LostFrees              uint64
	// MissesFrees says that frees have got past the hook since the last Usage.
	MissesFrees bool
	// Stalled says that samples no longer get through, and asks for an Update.
	Stalled bool
	CutOff  bool
}

// The errors of Update that call for another try. After any other, the process is skipped.
var (
	// ErrNotReady asks for another Update soon.
	ErrNotReady = errors.New("the hook is still loading")
	// ErrRenew asks for a new attachment in this one's place.
	ErrRenew = errors.New("the attachment must be renewed")
)

// Declined is an error of Update that leaves the program to the next hook. Its Reason is nil if
// there is nothing to tell the user.
type Declined struct{ Reason error }

func (d Declined) Error() string {
	if d.Reason == nil {
		return "the hook is not in use"
	}
	return d.Reason.Error()
}

func (d Declined) Unwrap() error { return d.Reason }

// Unsupported is why a program is not profiled, where another try would change nothing.
type Unsupported string

func (u Unsupported) Error() string { return string(u) }

// ErrNoAllocator may yet pass, if the program maps another file.
const ErrNoAllocator Unsupported = "no allocator found, as in a stripped static program: profile a build with symbols, or name its functions with -allocator"

// Reporter takes what a hook has to tell. It is safe for concurrent use.
type Reporter interface {
	// Drop counts losses. A reason is shown from its first call on, also with a count of 0.
	Drop(reason string, count uint64)
	// Warn logs a message once for each key. details are as for slog.
	Warn(key, message string, details ...any)
	// Fail counts and logs an error that the run goes on after.
	Fail(effect string, err error)
}
