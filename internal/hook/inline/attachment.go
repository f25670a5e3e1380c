package inline

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/hook/uprobe"
	"github.com/allocprof/allocprof/internal/process/proc"
)

var errStalled = errors.New("it has failed to send its ring, as after a change of its namespaces, root, limits or seccomp filter")

// attachment is the control of the library in a process's present program. If that can have no ring,
// it is also uprobes on the library's USDTs.
type attachment struct {
	hook *Hook
	// endpoint is set while the server listens for the process.
	endpoint *ring.Endpoint

	mu      sync.Mutex
	links   *uprobe.Links
	enabled *enabled
	// lost sums the samples that the libraries of all its programs could not report.
	lostBytes, lostSamples uint64
}

// enabled is the library in one program, once it samples.
type enabled struct {
	*Control
	process string
	execs   int
	drops   Drops
	reach   Reach
	// unreached counts the allocators that it does not see, and that the user has been told of.
	unreached int
	bypassed  bool
	// streams is set while it reports through a ring, and stalled once that has failed.
	streams, stalled bool
}

func (a *attachment) reachOf(t hook.Target) (Reach, bool) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.enabled == nil || a.enabled.execs != t.Execs {
		return Reach{}, false
	}
	return a.enabled.reach, true
}

func (a *attachment) Update(t hook.Target, _ hook.Settings) (outcome hook.Outcome, err error) {
	if _, ok := a.reachOf(t); ok {
		return a.refresh(t, a.enabled)
	}
	if old := a.swap(nil); old != nil {
		old.Close()
	}
	fromStart := a.hook.preloading.Load() && a.hook.Serves(t)
	library, control, err := a.open(t)
	if t.Held && t.Recipe != nil && errors.Is(err, ErrNotReady) {
		a.hook.SetRecipe(t) // for its very first samples; it is set again once the library has started
	}
	// The kernel may keep a user out of their own process, which then needs nothing from us anyway.
	if errors.Is(err, os.ErrPermission) && a.hook.Server().Running(t.Process.PID) {
		return hook.Outcome{Streams: true}, nil
	} else if err != nil {
		return outcome, err
	}
	e := &enabled{Control: control, process: t.Name, execs: t.Execs}
	if t.Inherited && control.isSet("forking") && !control.isSet("ring") {
		control.Close()
		return outcome, hook.ErrNotReady // the child has yet to reset its variables, and to try to make a ring
	}
	// After a fork that the library has not observed, it takes its parent's attachment for its own.
	wasIdle := !control.isSet("interval") || t.Inherited && control.isSet("attached")
	hasMissed := control.isSet("missed") || control.Drops().Undelivered > 0
	if a.hook.kernel != nil {
		control.renewWaitDeadline()
	}
	settings, noRing := a.prepareRing(t, control)
	e.streams = noRing == nil
	if e.streams && a.links != nil {
		control.Close()
		return outcome, hook.ErrRenew // the last program's probes would report each sample again
	}
	outcome = hook.Outcome{Streams: e.streams, MissedSinceStart: a.reachAllocators(t, e) && fromStart && !isInjected(library)}
	if e.streams {
		err = cmp.Or(control.image.setRecipe(t.Recipe), control.Enable(settings))
	} else {
		err = a.trap(t, e, noRing)
	}
	if err != nil {
		a.hook.disable(control, t.Name)
		return hook.Outcome{}, err
	}
	if fromStart || t.Inherited {
		hasMissed = hasMissed || control.isSet("missed") // its wait may have timed out meanwhile
		if hasMissed {
			a.hook.report.Warn("missed "+t.Comm, "a process has the inline hook but could not send a ring, as in another namespace, root or seccomp filter, so its allocations before the attach are missing", "process", t.Name)
		}
		outcome.MissedSinceStart = outcome.MissedSinceStart || hasMissed || wasIdle
	}
	a.swap(e)
	return outcome, nil
}

// refresh is Update for a program that samples already.
func (a *attachment) refresh(t hook.Target, e *enabled) (_ hook.Outcome, err error) {
	a.mu.Lock()
	fallsBack := e.streams && e.stalled
	e.streams = e.streams && !e.stalled
	a.mu.Unlock()
	if fallsBack {
		err = a.trap(t, e, errStalled)
	} else if !e.streams {
		err = a.probe(t)
	}
	if err == nil {
		a.reachAllocators(t, e)
	}
	return hook.Outcome{Streams: e.streams}, err
}

// prepareRing lets the process reach the server, and returns its settings. The error says why it can have no ring.
func (a *attachment) prepareRing(t hook.Target, control *Control) (Settings, error) {
	settings, hasRing := a.hook.settings, control.HasRing(a.hook.Server())
	if err := control.CheckRingCalls(); err != nil && !hasRing {
		return settings, err
	}
	if err := control.getRingError(); err != nil && !hasRing && a.hook.kernel != nil {
		return settings, err
	}
	endpoint, err := a.hook.Server().Listen(t.Process)
	if err != nil && hasRing {
		settings.Address, err = control.readAddress()
		return settings, err
	} else if err != nil {
		return settings, err
	}
	a.stopListening()
	a.endpoint, settings.Address = endpoint, endpoint.Address
	return settings, nil
}

func (a *attachment) stopListening() {
	if a.endpoint != nil {
		a.endpoint.Close()
		a.endpoint = nil
	}
}

// trap has the library report through its USDTs, since it can have no ring for that reason. It
// samples only once the probes are live.
func (a *attachment) trap(t hook.Target, e *enabled, reason error) error {
	if e.Gone() {
		return proc.ErrGone
	}
	if a.hook.kernel == nil {
		return hook.Unsupported(reason.Error() + ": run allocprof with sudo")
	}
	a.hook.report.Warn("no ring "+t.Comm, "the inline hook has no ring, so it reports through uprobes, at two traps a sample", "process", t.Name, "reason", reason)
	if err := a.probe(t); err != nil {
		return err
	}
	return e.Enable(a.hook.trapping)
}

func (a *attachment) probe(t hook.Target) error {
	a.mu.Lock()
	if a.links == nil {
		a.links = a.hook.kernel.NewLinks(false)
	}
	a.mu.Unlock()
	library, _ := libraryOf(t)
	err := a.links.Attach(t, []hook.Mapped{library}, hook.Settings{})
	if err == nil {
		a.links.Start(false)
	}
	return err
}

// open takes control of the library, and first injects it if that is needed.
func (a *attachment) open(t hook.Target) (library hook.Mapped, control *Control, err error) {
	library, mapped := libraryOf(t)
	if err = ErrDormant; a.hook.Serves(t) {
		control, err = Open(t.Process, library.Object.File, library.Region.Mapping)
	}
	if !errors.Is(err, ErrDormant) {
		return library, control, err
	}
	if !a.hook.mayInject(t) {
		return library, nil, hook.Declined{}
	}
	if err := Inject(t.Process, a.hook.functions, t.Files...); errors.Is(err, hook.ErrNotReady) {
		return library, nil, err
	} else if err != nil {
		return library, nil, hook.Declined{Reason: err}
	}
	if !mapped {
		return library, nil, hook.ErrNotReady // the next Update has the new mapping
	}
	control, err = Open(t.Process, library.Object.File, library.Region.Mapping)
	return library, control, err
}

// swap counts what each library has lost: it may be gone by the next Usage.
func (a *attachment) swap(fresh *enabled) (old *enabled) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.enabled != nil {
		a.enabled.streams = false
	}
	a.countDrops()
	old, a.enabled = a.enabled, fresh
	a.countDrops()
	return old
}

// countDrops leaves a library that streams to put its counts in its ring.
func (a *attachment) countDrops() {
	if a.enabled == nil || a.enabled.streams {
		return
	}
	now, before := a.enabled.Drops(), a.enabled.drops
	a.enabled.drops = now
	a.hook.report.Drop(ring.DropUndelivered, now.Undelivered-before.Undelivered)
	a.hook.report.Drop(ring.DropTableFull, now.TableFull-before.TableFull)
	a.lostSamples += now.Undelivered + now.TableFull - before.Undelivered - before.TableFull
	a.lostBytes += now.UndeliveredBytes + now.TableFullBytes - before.UndeliveredBytes - before.TableFullBytes
}

// Limit has nothing to do: the library limits its own rate.
func (a *attachment) Limit(time.Duration) {}

func (a *attachment) Usage() (usage hook.Usage) {
	a.mu.Lock()
	defer a.mu.Unlock()
	if a.links != nil {
		usage = a.links.Usage()
	}
	if a.enabled != nil && a.hook.kernel != nil {
		a.enabled.renewWaitDeadline()
	}
	if e := a.enabled; e != nil && e.streams && !e.stalled {
		e.stalled = e.Stalled()
		usage.Stalled = e.stalled
	}
	a.countDrops()
	usage.LostBytes += float64(a.lostBytes)
	usage.LostObjects += float64(a.lostSamples)
	// The blocks whose frees get past the jumps must not pass for leaks.
	if e := a.enabled; e != nil {
		before := e.bypassed
		if e.bypassed = e.Bypassed(e.reach); e.bypassed && !before {
			a.hook.report.Drop(dropBypassed, 1)
			a.hook.report.Warn("bypassed "+e.process, "another tool's probe has displaced the inline hook, so calls are missed and live blocks are forgotten: stop that tool, and attach again", "process", e.process)
		}
		usage.MissesFrees = e.bypassed || before
	}
	return usage
}

func (a *attachment) Stop() {
	if e := a.swap(nil); e != nil {
		a.hook.disable(e.Control, e.process)
	}
	if a.links != nil {
		a.links.Stop()
	}
}

func (a *attachment) Detach() time.Duration {
	if a.stopListening(); a.links == nil {
		return 0
	}
	return a.links.Detach()
}

// reachAllocators makes sure that the library sees each allocator in the process, or says which it
// does not. One that was loaded later, or into a namespace of its own, needs an injection.
// It reports whether any had gone unseen.
func (a *attachment) reachAllocators(t hook.Target, e *enabled) (missed bool) {
	report, remedy := a.hook.report, "use -hook inline or -hook uprobe"
	reach, err := e.Reach()
	missed = err == nil && len(unreached(t, reach)) > 0
	if missed && !t.Held && (a.hook.injection != IntoCommands || a.hook.mayInject(t)) {
		// A refusal is not kept, since it may come of a library that was unloaded meanwhile.
		if refusal := Inject(t.Process, a.hook.functions, t.Files...); refusal != nil {
			remedy = refusal.Error() + ": use -hook uprobe"
		}
		reach, err = e.Reach()
	}
	if err != nil {
		if !e.Gone() {
			report.Fail("the inline hook in "+t.Name+" may miss an allocator", err)
		}
		return missed
	}
	if reach.Bypassable {
		report.Warn("deepbind "+t.Name, "a library that is loaded with RTLD_DEEPBIND would get past the preloaded hook, and blocks that it frees would look leaked: if there is one, use -hook uprobe", "process", t.Name)
	}
	left := unreached(t, reach)
	if len(left) > e.unreached && !t.Process.IsExiting() {
		report.Drop(dropUnreached, uint64(len(left)-e.unreached))
		report.Warn("unreached "+t.Name+left[0].Path, "the inline hook does not see one of the allocators: "+remedy, "process", t.Name, "file", left[0].Region.Path)
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	e.reach, e.unreached = reach, len(left)
	return missed
}

func unreached(t hook.Target, reach Reach) []hook.Mapped {
	allocators := slices.DeleteFunc(slices.Clone(t.Files), func(file hook.Mapped) bool { return !file.HoldsAllocator() })
	libcs := 0
	for _, file := range allocators {
		if file.Allocator.IsLibc() {
			libcs++
		}
	}
	return slices.DeleteFunc(allocators, func(file hook.Mapped) bool {
		replaced := libcs == 1 && file.Allocator.IsLibc()
		return replaced || reach.Covers(file.Region.Mapping) || file.WasUnloaded(t.Process)
	})
}
