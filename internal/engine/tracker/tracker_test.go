package tracker

import (
	"errors"
	"fmt"
	"iter"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/hook"
)

var (
	trapping = hook.Traits{Name: "trapping", Traps: true}
	patching = hook.Traits{Name: "patching", Patches: true}
)

// world stands in for the engine, its hooks and the kernel, and fails the test on an action that
// could harm a process or give a wrong number.
type world struct {
	*Tracker
	t         *testing.T
	now       time.Time
	processes []*subject
	// jobs are the Attach and Detach actions that have not been answered yet.
	jobs    []func()
	choose  func(*subject) Chosen
	update  func(*subject) error
	history []string
}

// subject is the truth about one process.
type subject struct {
	*Process
	chosen, hook       hook.Traits
	updating, detaches int
	// code is the hook that it has in its code, and blocks says that the model may hold live ones.
	code                     string
	blocks, window, excluded bool
	exited, released         bool
	gaps                     []time.Duration
}

func newWorld(t *testing.T, config Config) *world {
	w := &world{t: t, now: time.Unix(1000, 0), update: func(*subject) error { return nil }}
	w.choose = func(*subject) Chosen { return Chosen{Hook: trapping} }
	config.Now, config.Pause = func() time.Time { return w.now }, func() time.Duration { return 3 * time.Second }
	w.Tracker = New(config)
	return w
}

func (w *world) require(holds bool, problem string) {
	if !holds {
		w.t.Helper()
		w.t.Fatalf("%s, after %q", problem, w.history)
	}
}

func (w *world) add(p *Process) *subject {
	s := &subject{Process: p}
	w.processes = append(w.processes, s)
	return s
}

func (w *world) fork(parent *subject, birth Birth) *subject {
	birth.At = w.now
	child := w.add(w.Fork(parent.Process, birth))
	if !birth.SharesMemory {
		child.code = parent.code
	}
	if w.stopping {
		w.send(child, Stopped{})
	}
	return child
}

func (w *world) send(s *subject, event Event) {
	w.history = append(w.history, fmt.Sprintf("%T", event)[len("tracker."):])
	for _, action := range w.Handle(s.Process, event) {
		w.require(!s.released, "an action follows Release")
		w.act(s, action)
	}
}

func (w *world) act(s *subject, action Action) {
	switch action := action.(type) {
	case Identify:
		w.send(s, Identified{Excluded: s.excluded})
	case Choose:
		chosen := w.choose(s)
		s.chosen = chosen.Hook
		w.send(s, chosen)
	case Attach:
		w.attach(s, action)
	case Detach:
		w.detach(s, action)
	case Limit:
		w.require(s.hook.Traps, "a limit is set on no attachment")
	case ForgetBlocks:
		s.blocks = false
	case CountGap:
		s.gaps = append(s.gaps, action.Length)
	case Release:
		w.require(s.exited && s.hook.Name == "" && s.updating+s.detaches == 0, "it is released with work left")
		s.released = true
	}
}

func (w *world) attach(s *subject, action Attach) {
	w.require(s.updating == 0, "two Updates run at once")
	w.require(!s.exited && !w.stopping, "it is attached after the end")
	w.require(s.hook.Name == "" || s.hook.Name == s.chosen.Name, "two hooks are attached at once")
	w.require(!s.chosen.Patches || s.hook.Name != "" || s.detaches == 0, "its code is patched under a probe")
	w.require(s.hook.Name != "" || !s.blocks, "blocks outlive their attachment")
	w.require(action.Limited == (w.config.Budget > 0 && s.chosen.Traps), "the budget is not armed")
	s.hook, s.window, s.code = s.chosen, action.Window, s.chosen.Name
	s.updating++
	w.jobs = append(w.jobs, func() {
		err := w.update(s)
		s.updating--
		s.blocks = s.blocks || err == nil && !s.window && !s.exited && !s.attachment.stale
		w.send(s, Updated{At: w.now, Err: err})
	})
}

func (w *world) detach(s *subject, action Detach) {
	w.require(s.updating == 0, "it is detached during an Update")
	ended := s.hook
	s.hook = hook.Traits{}
	s.detaches++
	w.jobs = append(w.jobs, func() {
		s.detaches--
		for _, other := range w.processes { // the kernel takes inherited breakpoints out with any link
			if ended.Traps && other.code == ended.Name && other.hook.Name == "" {
				other.code = ""
			}
		}
		if action.Remove == s.code && s.hook.Name == "" {
			s.code = ""
		}
		w.send(s, Detached{Detach: action, CPU: time.Millisecond})
	})
}

func (w *world) exec(s *subject) {
	if !s.exited {
		if s.blocks = false; !s.hook.Traps {
			s.code = ""
		}
		w.send(s, Execed{At: w.now})
	}
}

func (w *world) exit(s *subject) {
	s.exited, s.blocks = true, false
	w.send(s, Exited{At: w.now})
}

func (w *world) stop() {
	for _, s := range w.processes {
		w.send(s, Stopped{})
	}
}

// finishJob answers the oldest job, if there is one.
func (w *world) finishJob() {
	if len(w.jobs) > 0 {
		job := w.jobs[0]
		w.jobs = w.jobs[1:]
		job()
	}
}

func (w *world) fireTimers() {
	for _, s := range w.processes {
		if due := s.Due(); !due.IsZero() && !due.After(w.now) {
			w.send(s, Due{})
		}
	}
}

// pass lets time go by, in which every job takes a millisecond.
func (w *world) pass(span time.Duration) {
	for end := w.now.Add(span); w.now.Before(end); {
		w.fireTimers()
		next := end
		for _, s := range w.processes {
			if due := s.Due(); !due.IsZero() && due.Before(next) {
				next = due
			}
		}
		if len(w.jobs) > 0 {
			next = w.now
		}
		w.now = later(next, w.now.Add(time.Millisecond))
		w.finishJob()
	}
}

func (w *world) attached() *subject {
	s := w.add(w.Add())
	w.pass(time.Second)
	w.require(s.State() == Attached, "it was not attached")
	return s
}

func permutations(n int) iter.Seq[[]int] {
	return func(yield func([]int) bool) {
		if n == 0 {
			yield(nil)
			return
		}
		for shorter := range permutations(n - 1) {
			for at := range n {
				if !yield(slices.Insert(slices.Clone(shorter), at, n-1)) {
					return
				}
			}
		}
	}
}

// Each order of the events is tried from an attach that is under way. Two of the steps let work
// finish, so that the others come before, during and after it.
func TestEveryOrderOfEvents(t *testing.T) {
	work := func(w *world, _ *subject) { w.finishJob(); w.fireTimers() }
	steps := []func(*world, *subject){
		func(w *world, s *subject) {
			if !s.exited {
				w.fork(s, Birth{})
			}
		},
		(*world).exec,
		(*world).exit,
		func(w *world, s *subject) { w.send(s, Mapped{At: w.now, Unseen: true}) },
		func(w *world, s *subject) { w.send(s, CutOff{}) },
		func(w *world, _ *subject) { w.stop() },
		work, work,
	}
	upgrading := func(s *subject) Chosen {
		if s.Busy() || s.code == patching.Name {
			return Chosen{Hook: patching}
		}
		return Chosen{Hook: trapping, Upgradable: true}
	}
	for _, host := range []bool{false, true} {
		for _, upgrades := range []bool{false, true} {
			for order := range permutations(len(steps)) {
				w := newWorld(t, Config{Host: host, Budget: 0.02})
				if upgrades {
					w.choose = upgrading
				}
				s := w.add(w.Add())
				w.fireTimers()
				for _, step := range order {
					w.now = w.now.Add(20 * time.Millisecond)
					steps[step](w, s)
				}
				w.pass(time.Minute)
				for _, s := range w.processes {
					w.require(s.hook.Name == "" && s.detaches == 0, "an attachment outlives the run")
					w.require(s.exited || s.code == "", "a process that runs on keeps a hook in its code")
					w.require(s.released == (s.State() == Gone), "it is gone, but not released")
				}
			}
		}
	}
}

// With no exit and no stop, every order must end with each process sampled.
func TestEveryOrderEndsAttached(t *testing.T) {
	work := func(w *world, _ *subject) { w.finishJob(); w.fireTimers() }
	steps := []func(*world, *subject){
		func(w *world, s *subject) { w.fork(s, Birth{}) },
		(*world).exec,
		func(w *world, s *subject) { w.send(s, Mapped{At: w.now, Unseen: true}) },
		func(w *world, s *subject) { w.send(s, CutOff{}) },
		func(w *world, s *subject) { w.send(s, Changed{By: w.now}) },
		work, work,
	}
	for _, host := range []bool{false, true} {
		for order := range permutations(len(steps)) {
			w := newWorld(t, Config{Host: host, Budget: 0.02})
			s := w.add(w.Add())
			w.fireTimers()
			for _, step := range order {
				w.now = w.now.Add(20 * time.Millisecond)
				steps[step](w, s)
			}
			w.pass(time.Minute)
			for _, s := range w.processes {
				w.require(s.State() == Attached && !s.window && s.gapStart.IsZero(), "a quiet process ends up "+s.State().String())
			}
		}
	}
}

func TestGaps(t *testing.T) {
	const ms = time.Millisecond
	for name, test := range map[string]struct {
		run  func(*world, *subject) *subject
		want []time.Duration
	}{
		"a child traps until its attach": {func(w *world, s *subject) *subject { return w.fork(s, Birth{}) }, []time.Duration{ms}},
		"a child that streams misses nothing": {func(w *world, s *subject) *subject {
			w.send(s, Streaming{})
			return w.fork(s, Birth{})
		}, nil},
		"a child of a sandbox cannot stream": {func(w *world, s *subject) *subject {
			w.send(s, Streaming{})
			w.send(s, Sandboxed{})
			return w.fork(s, Birth{})
		}, []time.Duration{ms}},
		"a child that exits without a stream or an attach is a gap": {func(w *world, s *subject) *subject {
			w.send(s, Streaming{})
			child := w.fork(s, Birth{})
			w.send(child, Unreached{})
			child.exited = true
			w.send(child, Exited{At: w.now.Add(3 * ms)})
			return child
		}, []time.Duration{3 * ms}},
		"a program that sends its stream has missed nothing": {func(w *world, s *subject) *subject {
			w.send(s, Execed{At: w.now})
			w.send(s, Mapped{At: w.now, Unseen: true})
			w.send(s, Streaming{FromStart: true})
			return s
		}, nil},
		"a stream that stalls leaves a gap": {func(w *world, s *subject) *subject {
			w.send(s, Streaming{})
			w.send(s, Stalled{})
			return s
		}, []time.Duration{ms}},
		"a child of vfork is its parent's": {func(w *world, s *subject) *subject { return w.fork(s, Birth{SharesMemory: true}) }, nil},
		"a file that is mapped during an Update waits for the next": {func(w *world, s *subject) *subject {
			w.send(s, Changed{By: w.now})
			w.fireTimers()
			w.now = w.now.Add(ms)
			w.send(s, Mapped{At: w.now, Unseen: true})
			return s
		}, []time.Duration{2 * ms}},
		"a command that stands still misses nothing": {func(w *world, s *subject) *subject {
			w.send(s, Holding{})
			w.send(s, Mapped{At: w.now, Unseen: true})
			return s
		}, nil},
	} {
		w := newWorld(t, Config{})
		s := test.run(w, w.attached())
		if w.pass(time.Second); !slices.Equal(s.gaps, test.want) {
			t.Errorf("%s: the gaps are %v, want %v", name, s.gaps, test.want)
		}
	}
}

func TestBusyProcessGetsWindowsUntilItIsQuiet(t *testing.T) {
	w := newWorld(t, Config{Host: true, Budget: 0.02})
	s := w.attached()
	w.send(s, CutOff{})
	w.require(s.State() == Detaching && !s.blocks, "a cut-off must detach, and forget the live blocks")
	for range 600 {
		if w.pass(time.Second / 10); s.State() == Attached {
			w.require(s.window, "a busy process is followed")
			w.send(s, Charged{Cost: 50 * time.Millisecond})
			w.send(s, CutOff{})
		}
	}
	if sampled, known := s.Sampled(w.now); sampled <= time.Second || sampled > known/10 || s.Cost(w.now) > 0.02 {
		t.Errorf("it was sampled for %v of %v, at a cost of %v", sampled, known, s.Cost(w.now))
	}
	w.pass(time.Minute)
	w.require(s.State() == Attached && !s.Windowed(), "a quiet process stays in windows")
}

func TestDeclinedUpgradeLeavesWindows(t *testing.T) {
	w := newWorld(t, Config{Host: true, Budget: 0.02})
	declined := false
	w.choose = func(s *subject) Chosen {
		if s.Busy() && !declined {
			return Chosen{Hook: patching}
		}
		return Chosen{Hook: trapping, Upgradable: !declined}
	}
	s := w.attached()
	w.update = func(*subject) error {
		w.update, declined = func(*subject) error { return nil }, true
		return hook.Declined{Reason: errors.New("it is being debugged")}
	}
	w.send(s, CutOff{})
	w.pass(time.Second)
	w.require(declined && s.Windowed(), "a busy process that cannot be upgraded must get windows")
}

func TestExcludedChildGetsItsCodeBack(t *testing.T) {
	w := newWorld(t, Config{Host: true})
	child := w.fork(w.attached(), Birth{})
	child.excluded = true
	w.pass(2 * execGrace)
	w.require(child.code == "" && child.SkipReason() == ErrExcluded && len(child.gaps) == 0, "an excluded child keeps its breakpoints")
}
