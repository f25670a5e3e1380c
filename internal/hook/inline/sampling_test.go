package inline

import (
	"errors"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

var allocators = map[string][]string{
	"glibc": nil, "jemalloc": {"libjemalloc.so.2"}, "tcmalloc": {"libtcmalloc_minimal.so.4"}, "mimalloc": {"libmimalloc.so.2"},
}

func requireEveryCall(t *testing.T, program, allocator string) {
	eachWayIn(t, func(t *testing.T, start starter) {
		s := start(t, exec.Command(program, allocator))
		profile(t, s.process, exact).requireExpected(s.Advance("done"))
	})
}

func TestEveryFunctionCountsOnce(t *testing.T) {
	for name, flags := range allocators {
		t.Run(name, func(t *testing.T) {
			requireEveryCall(t, testenv.Build(t, "testdata/functions.c", flags...), name)
			requireEveryCall(t, testenv.Build(t, "testdata/operators.cc", flags...), name)
		})
	}
	t.Run("musl", func(t *testing.T) { requireEveryCall(t, testenv.BuildMusl(t, "testdata/functions.c"), "musl") })
}

func TestEstimatesHaveNoBias(t *testing.T) {
	const interval = 4096
	program := testenv.Build(t, "testdata/rounds.c")
	eachWayIn(t, func(t *testing.T, start starter) {
		s := start(t, exec.Command(program, "pairs:41:300000", "pairs:4095:5000", "nested:2000:5000", "threads:1000:2000", "pairs:4096:100"))
		r := profile(t, s.process, Settings{Interval: interval})
		for _, round := range []struct{ size, count uint64 }{{41, 300000}, {4095, 5000}, {2000, 10000}, {1000, 2000}} {
			s.Advance("done")
			r.requireEstimate(round.size, interval, float64(round.count))
		}
		s.Advance("done")
		r.requireExact(interval, 100, 0)
	})
}

// The exact tests never take a fast path, since each of their calls is a sample.
func TestFastPathsGiveEachBlockOneDraw(t *testing.T) {
	const interval, count = 4096, 10000
	programs := map[string]string{"musl": testenv.BuildMusl(t, "testdata/rounds.c")}
	for name, flags := range allocators {
		programs[name] = testenv.Build(t, "testdata/rounds.c", flags...)
	}
	for name, program := range programs {
		kinds := []string{"zeroed", "moved", "nested"}
		if allocators[name] != nil {
			kinds = append(kinds, "new")
		}
		size := func(round int) uint64 { return 1000 + 4*uint64(round) }
		var rounds []string
		for i, kind := range kinds {
			rounds = append(rounds, fmt.Sprint(kind, ":", size(i), ":", count))
		}
		t.Run(name, func(t *testing.T) {
			eachWayIn(t, func(t *testing.T, start starter) {
				s := start(t, exec.Command(program, rounds...))
				r := profile(t, s.process, Settings{Interval: interval})
				for i, kind := range kinds {
					s.Advance("done")
					r.requireEstimate(size(i), interval, map[bool]float64{false: count, true: 2 * count}[kind == "nested"])
				}
				r.requireEstimate(size(slices.Index(kinds, "moved"))/2, interval, count)
			})
		})
	}
}

func TestUnsampledNewStillThrows(t *testing.T) {
	for _, name := range []string{"jemalloc", "tcmalloc"} {
		program := testenv.Build(t, "testdata/exhausted.cc", allocators[name]...)
		eachWayIn(t, func(t *testing.T, start starter) {
			s := start(t, exec.Command(program))
			profile(t, s.process, Settings{Interval: maxInterval})
			s.Advance("done") // a null result or an uncaught exception ends it before
		})
	}
}

func TestFloodIsThinnedInTheProcess(t *testing.T) {
	const size, count = 1 << 20, 2000000
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:1048576:2000000"))
	r := profile(t, s.process, Settings{Interval: 512 << 10, MaxRate: 1000})
	began := time.Now()
	s.Advance("done")
	// The burst, the rate, and a step of 64 samples for each halving: 17 steps stand for four such floods.
	allowed := 10000 + 1000*time.Since(began).Seconds() + 64*17
	seen := r.seen(size)
	if float64(seen.made) > allowed || r.thinned == 0 || seen.live != 0 {
		t.Errorf("saw %+v, %d thinned; want at most %.0f samples, some thinned", seen, r.thinned, allowed)
	}
	if slack := 5 * math.Sqrt(r.variance); math.Abs(seen.objects-count) > slack {
		t.Errorf("the samples stand for %.0f allocations, want %d ± %.0f", seen.objects, count, slack)
	}
}

func TestNewSettingsEndOldCountdowns(t *testing.T) {
	s := startInjected(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:1:1", "pairs:2:10", "pairs:3:10", "pairs:0:10"))
	r := profile(t, s.process, exact)
	exactly := r.settings
	check(t, r.Enable(Settings{Interval: maxInterval, Server: exactly.Server}))
	s.Advance("done")
	check(t, r.Enable(exactly))
	s.Advance("done")
	r.requireExact(2, 10, 0)
	check(t, r.Disable())
	s.Advance("done")
	r.requireExact(3, 0, 0)
	check(t, r.Enable(exactly))
	s.Advance("done")
	if seen := r.seen(0); seen.made != 10 || seen.live != 0 {
		t.Errorf("saw %+v of the blocks of no bytes, want 10 and none live", seen)
	}
}

func TestSecondProfilerIsRefused(t *testing.T) {
	s := startInjected(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "pairs:77:5"))
	first := profile(t, s.process, exact)
	library, mapping := findLibrary(t, s.process)
	_, err := Open(s.process, library, mapping)
	if ejected := Unpatch(s.process); !errors.Is(err, ErrBusy) || !errors.Is(ejected, ErrBusy) {
		t.Fatalf("Open gave %v and Unpatch %v, want ErrBusy", err, ejected)
	}
	s.Advance("done")
	first.requireExact(77, 5, 0)
}

// pretendProbes enables the library with its semaphores raised but no probe, so that it can
// sample far more than a test could read.
func pretendProbes(t testing.TB, s subject, settings Settings) *Control {
	library, mapping := findLibrary(t, s.process)
	c := must(Open(s.process, library, mapping))(t)
	t.Cleanup(func() { c.Close() })
	semaphores := library.ELF.Section(".probes")
	check(t, c.image.write(c.image.base+semaphores.Addr, slices.Repeat([]byte{1, 0}, int(semaphores.Size/2))))
	check(t, c.Enable(settings))
	return c
}

func blocksHeld(t *testing.T, c *Control) uint64 {
	slots := must(c.image.array("blocks"))(t)
	for i, level := range must(c.image.array("mapped_levels"))(t) {
		if level != 0 {
			slots = append(slots, must(c.image.words(level, 1<<(18+3*i)))(t)...)
		}
	}
	return uint64(len(slices.DeleteFunc(slots, func(block uint64) bool { return block == 0 })))
}

func TestTableHoldsAMillionAndCountsTheRest(t *testing.T) {
	s := startPreloaded(t, exec.Command(testenv.Build(t, "testdata/rounds.c"), "hold:24:1000000", "hold:24:2600000"))
	c := pretendProbes(t, s, exact)
	held := func() uint64 { return blocksHeld(t, c) }
	// Each round also keeps its array of pointers.
	s.Advance("held")
	if got := held(); got != 1000001 || c.Drops() != (Drops{}) {
		t.Errorf("the table holds %d of a million blocks, with %+v", got, c.Drops())
	}
	s.Advance("done")
	s.Advance("held")
	if got, drops := held(), c.Drops(); drops.TableFull == 0 || got+drops.TableFull != 2600002 || drops.TableFullBytes != 24*drops.TableFull {
		t.Errorf("the table holds %d of 2,600,000 blocks, with %+v", got, drops)
	}
	s.Advance("done")
	if got := held(); got != 2 {
		t.Errorf("%d blocks are left after all but 2 were freed", got)
	}
}
