package inline

import (
	"errors"
	"fmt"
	"math"
	"os"
	"os/exec"
	"strings"
	"sync"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/usdt"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/loader"
)

var exact = Settings{Interval: 1}

func TestMain(m *testing.M) {
	if pid := os.Getenv(injectorVariable); pid != "" {
		injectForEver(pid)
	}
	folder, err := os.MkdirTemp("", "allocprof-store")
	if err != nil {
		panic(err)
	}
	defer os.RemoveAll(folder)
	storeFolder = folder
	m.Run()
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func requireError(t testing.TB, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

// subject is a test program at its first pause.
type subject struct {
	*testenv.Program
	process *proc.Process
}

func openProcess(t testing.TB, pid int) *proc.Process {
	process := must(proc.Open(pid))(t)
	t.Cleanup(func() { process.Close() })
	return process
}

func start(t testing.TB, cmd *exec.Cmd) subject {
	t.Helper()
	testenv.Root(t)
	program := testenv.StartProgram(t, cmd)
	return subject{program, openProcess(t, cmd.Process.Pid)}
}

func startInjected(t testing.TB, cmd *exec.Cmd) subject {
	t.Helper()
	s := start(t, cmd)
	check(t, Inject(s.process, nil))
	return s
}

// startPreloaded starts the program as a service would: with the library, and no profiler.
func startPreloaded(t testing.TB, cmd *exec.Cmd) subject {
	t.Helper()
	cmd.Env = append(cmd.Environ(), preloadVariable+"="+must(store())(t))
	return start(t, cmd)
}

type starter func(testing.TB, *exec.Cmd) subject

var waysIn = map[string]starter{"preloaded": startPreloaded, "injected": startInjected}

func eachWayIn(t *testing.T, test func(*testing.T, starter)) {
	for name, start := range waysIn {
		t.Run(name, func(t *testing.T) { test(t, start) })
	}
}

// tally is what was seen of the allocations of one size.
type tally struct {
	made, live int
	objects    float64
}

// recorder is a small profiler's view of one process.
type recorder struct {
	*Control
	*profiler
	pid int
}

func findLibrary(t testing.TB, p *proc.Process) (library *objfile.File, mapping proc.Mapping) {
	t.Helper()
	testenv.Eventually(t, "the library", func() bool {
		for _, m := range must(p.Maps())(t) {
			if isLibrary(m) {
				library, mapping = must(objfile.New(must(p.OpenMapped(m))(t), m.Path))(t), m
			}
		}
		return library != nil
	})
	t.Cleanup(func() { library.Close() })
	return library, mapping
}

func usdtSites(library *objfile.File) (sites []loader.Site) {
	actions := map[string]loader.Action{"alloc": loader.USDTAlloc, "free": loader.USDTFree,
		"realloc_begin": loader.USDTReallocBegin, "realloc_end": loader.USDTReallocEnd}
	for _, probe := range usdt.Probes(library) {
		site := loader.Site{Action: actions[probe.Name]}
		site.Offset, _ = library.Offset(probe.Addr)
		site.Semaphore, _ = library.Offset(probe.Semaphore)
		for _, arg := range probe.Args {
			site.Operands = append(site.Operands, loader.Operand{InRegister: true, Register: arg.Register, Bytes: 8})
		}
		sites = append(sites, site)
	}
	return sites
}

// sharedSampler is loaded once, for that takes longer than most tests.
var sharedSampler = sync.OnceValues(func() (*loader.Sampler, error) {
	return loader.Load(loader.Config{Interval: 1, RingBytes: 256 << 20})
})

func profile(t testing.TB, p *proc.Process, s Settings) *recorder {
	t.Helper()
	return newProfiler(t, s).attach(p)
}

// of is for a process that needs no attach.
func (pr *profiler) of(pid int) *recorder { return &recorder{profiler: pr, pid: pid} }

// attach uses probes if the process can have no ring, as the hook does.
func (pr *profiler) attach(p *proc.Process) *recorder {
	t, r, settings := pr.t, pr.of(p.PID), pr.settings
	t.Helper()
	library, mapping := findLibrary(t, p)
	var err error
	testenv.Eventually(t, "the library to start", func() bool {
		r.Control, err = Open(p, library, mapping)
		return !errors.Is(err, ErrNotReady)
	})
	check(t, err)
	t.Cleanup(func() { r.Close() })
	if r.HasRing(settings.Server) || r.CheckRingCalls() == nil {
		settings.Address = must(settings.Server.Listen(p))(t).Address
	} else {
		settings.Server = nil
		pr.probe(p, library)
	}
	check(t, r.Enable(settings))
	return r
}

func (pr *profiler) probe(p *proc.Process, library *objfile.File) {
	t, sampler := pr.t, must(sharedSampler())(pr.t)
	probes, process := must(sampler.Prepare(usdtSites(library), nil))(t), must(sampler.NewProcess(p.PID))(t)
	pr.locked(func() { pr.sampler = sampler })
	t.Cleanup(func() {
		process.Stop()
		process.Detach()
		pr.locked(pr.drain)
		process.Close()
		probes.Close()
	})
	check(t, process.Attach(probes, library.OS(), p.PID))
	process.Start(loader.Sampling{})
}

func (r *recorder) seen(size uint64) (seen tally) {
	r.locked(func() {
		r.drain()
		seen = r.tallies[sizeIn{r.pid, size}]
	})
	return seen
}

func (r *recorder) requireExact(size uint64, made, live int) {
	r.t.Helper()
	if got := r.seen(size); got != (tally{made, live, float64(made)}) {
		r.t.Errorf("size %d: saw %+v, want %d made and %d live", size, got, made, live)
	}
}

// requireExpected compares with the lines that a program printed.
func (r *recorder) requireExpected(printed string) {
	r.t.Helper()
	if printed == "" {
		r.t.Fatal("the program expects nothing")
	}
	for line := range strings.Lines(printed) {
		var size uint64
		var made, live int
		must(fmt.Sscanf(line, "expect %d %d %d", &size, &made, &live))(r.t)
		r.requireExact(size, made, live)
	}
}

// requireEstimate allows five standard deviations of a count that was sampled at the interval.
func (r *recorder) requireEstimate(size, interval uint64, count float64) {
	r.t.Helper()
	chance := -math.Expm1(-float64(size) / float64(interval))
	slack := 5 * math.Sqrt(count*(1-chance)/chance)
	if got := r.seen(size); math.Abs(got.objects-count) > slack || got.live != 0 {
		r.t.Errorf("size %d: saw %+v, want %.0f ± %.0f objects and none live", size, got, count, slack)
	}
}
