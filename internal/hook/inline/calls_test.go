package inline

import (
	"os/exec"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/testenv"
)

const poolFunctions = "malloc=pool_get, realloc=pool_resize, free=pool_put"

// buildWith links a program to a library that is built from another source.
func buildWith(t *testing.T, source, library string) string {
	return testenv.Build(t, source, "-Wl,--no-as-needed", testenv.Build(t, library, "-shared", "-fPIC"))
}

func startWithPool(t testing.TB, cmd *exec.Cmd) subject {
	s := start(t, cmd)
	check(t, Inject(s.process, must(allocator.ParseFunctions(poolFunctions))(t)))
	return s
}

func TestCallsCountAfterOneThatDidNotReturn(t *testing.T) {
	program := buildWith(t, "testdata/escapes.cc", "testdata/pool.c")
	for _, way := range []string{"longjmp", "exit"} {
		t.Run(way, func(t *testing.T) {
			s := startWithPool(t, exec.Command(program, way))
			profile(t, s.process, exact).requireExpected(s.Advance("done"))
		})
	}
}

func TestFibersThatSwitchInsideTheAllocator(t *testing.T) {
	const fibers, interval = 50, 4096
	pool, wrapper := buildWith(t, "testdata/fibers.c", "testdata/pool.c"), buildWith(t, "testdata/fibers.c", "testdata/wrapper.c")
	for name, way := range map[string]struct {
		program string
		start   starter
	}{"pool": {pool, startWithPool}, "injected": {wrapper, startInjected}, "preloaded": {wrapper, startPreloaded}} {
		for _, threads := range []string{"1", "2"} {
			t.Run(name+"/"+threads, func(t *testing.T) {
				s := way.start(t, exec.Command(way.program, threads, "3"))
				profile(t, s.process, exact).requireExpected(s.Advance("done"))

				s = way.start(t, exec.Command(way.program, threads, "200"))
				r := profile(t, s.process, Settings{Interval: interval})
				s.Advance("done")
				r.requireEstimate(1000, interval, fibers*200)
				r.requireEstimate(1500, interval, fibers*200)
				r.requireExact(1016, 0, 0)
			})
		}
	}
}

func TestAddressIsReusedBeforeReallocReturns(t *testing.T) {
	s := startWithPool(t, exec.Command(buildWith(t, "testdata/handoff.c", "testdata/pool.c")))
	profile(t, s.process, exact).requireExpected(s.Advance("done"))
}

func TestFunctionsOfNewerAllocators(t *testing.T) {
	requireEveryCall(t, buildWith(t, "testdata/newer_user.c", "testdata/newer.c"), "")
}
