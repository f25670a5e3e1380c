package inline

import (
	"math"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
)

func hasRing(t *testing.T, p *proc.Process) bool {
	return slices.ContainsFunc(must(p.Maps())(t), func(m proc.Mapping) bool { return m.Path == "/memfd:"+ring.Name })
}

func forkChild(t *testing.T, s subject) int {
	return must(strconv.Atoi(strings.TrimSpace(s.Advance("forked"))))(t)
}

func TestChildHasARingOfItsOwnWhileTheProfilerIsStopped(t *testing.T) {
	eachWayIn(t, func(t *testing.T, start starter) {
		s := start(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "fork:700000:20"))
		parent := profile(t, s.process, Settings{Interval: 600000})
		parent.stop()
		child := parent.of(forkChild(t, s))
		s.Await("allocated")
		s.Advance("done")
		child.requireExact(700000, 20, 0)
		parent.requireExact(700000, 0, 0)
		parent.requireExact(700001, 1, 1)
	})
}

func TestProcessGivesUpItsRingWhenTheProfilerHasGone(t *testing.T) {
	s := startInjected(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:77:1", "fork:700000:20"))
	r := profile(t, s.process, exact)
	s.Advance("done")
	r.requireExact(77, 1, 0)
	r.die()
	child := openProcess(t, forkChild(t, s))
	if s.Await("allocated"); hasRing(t, child) {
		t.Error("the child has made a ring")
	}
	s.Advance("done")
	r.Close()
	check(t, Unpatch(s.process))
	if hasRing(t, s.process) {
		t.Error("the ring is still mapped after Unpatch")
	}
}

func TestSamplesSurviveWhatAProgramDoes(t *testing.T) {
	program := testenv.Build(t, "testdata/faults.c")
	for _, fault := range []string{"signals", "stranded", "close", "user", "network"} {
		t.Run(fault, func(t *testing.T) {
			s := startPreloaded(t, exec.Command(program, fault))
			r := profile(t, s.process, exact)
			r.requireExpected(s.Advance("done"))
		})
	}
}

func TestProcessThatCannotReachTheProfilerIsFoundStalled(t *testing.T) {
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/faults.c"), "isolated"))
	r := profile(t, s.process, exact)
	if r.Stalled() {
		t.Error("it is stalled too early")
	}
	if s.Advance("done"); !r.Stalled() {
		t.Error("it is not stalled")
	}
}

func TestScribblingHarmsNeitherSide(t *testing.T) {
	program, pr := testenv.Build(t, "testdata/faults.c"), newProfiler(t, exact)
	pr.stop()
	for seed := range 5 {
		s := startPreloaded(t, exec.Command(program, "scribble", strconv.Itoa(seed)))
		pr.attach(s.process)
		s.Advance("done")
	}
	s := startPreloaded(t, exec.Command(program, "none"))
	pr.attach(s.process).requireExpected(s.Advance("done"))
	if !pr.hasDropped("inline_ring_corrupt") {
		t.Error("no ring was found corrupt")
	}
}

// A stopped profiler is the worst case: the ring must hold the whole burst.
func TestBurstLosesNoStack(t *testing.T) {
	const size, count = 600001, 100000
	program := testenv.Build(t, "testdata/faults.c")
	for _, maxRate := range []int{0, 1000, 1e6} {
		s := startPreloaded(t, exec.Command(program, "burst"))
		r := profile(t, s.process, Settings{Interval: 512 << 10, MaxRate: maxRate})
		r.stop()
		s.Advance("done")
		seen := r.seen(size)
		if math.Abs(seen.objects-count) > 5*math.Sqrt(r.variance) || seen.live != 0 || r.stackless+r.replaced != 0 || r.lost != (hook.Lost{}) {
			t.Errorf("at rate %d: saw %+v, %d with no stack, %d out of order, and lost %+v", maxRate, seen, r.stackless, r.replaced, r.lost)
		}
		if r.threads["worker"] != seen.made {
			t.Errorf("at rate %d: the %d samples are of the threads %v", maxRate, seen.made, r.threads)
		}
	}
}
