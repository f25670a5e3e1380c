package e2e

import (
	"errors"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/loader"
)

var hooks = []string{"uprobe", "inline"}

func eachHook(t *testing.T, test func(t *testing.T, hook string)) {
	for _, hook := range hooks {
		t.Run(hook, func(t *testing.T) { test(t, hook) })
	}
}

func eachMechanism(t *testing.T, test func(t *testing.T, mechanism string)) {
	testenv.Root(t)
	mechanisms, err := loader.Mechanisms()
	if err != nil || len(mechanisms) == 0 {
		t.Fatalf("no mechanism: %v", err)
	}
	for _, mechanism := range mechanisms {
		t.Run(string(mechanism), func(t *testing.T) { test(t, string(mechanism)) })
	}
}

// launchExact records every allocation of a command, and checks what the command expects.
func launchExact(t *testing.T, flags []string, command ...string) samples {
	t.Helper()
	result, got := launch(t, exact(1, flags...), command...)
	checkTruth(t, result.stdout, got, 1)
	return got
}

func TestEstimatorIsUnbiased(t *testing.T) {
	binary := build(t, "sequence.c")
	for _, c := range []struct {
		interval, batches, rounds int
		sizes                     string
	}{
		{100, 2, 15000, "50"},
		{100, 6, 15000, "1000000 1"},
		{100, 6, 15000, "99 1"},
		{10, 2, 15000, "100 1"},
		{4096, 2, -3000, "1500"}, // thousands of threads, each gone before an interval has passed
	} {
		t.Run(fmt.Sprintf("%s at %d", c.sizes, c.interval), func(t *testing.T) {
			eachHook(t, func(t *testing.T, hook string) {
				program := start(t, binary, append([]string{fmt.Sprint(c.batches), fmt.Sprint(c.rounds)}, strings.Fields(c.sizes)...)...)
				run := attach(t, program.Process.Pid, exact(c.interval, "-hook", hook)...)
				for range c.batches {
					program.Advance("batch")
					run.heap() // empties the ring, which holds a whole batch
				}
				checkTruth(t, program.Advance("done"), run.stop(), c.interval)
			})
		})
	}
}

// saved returns the total that a finished run found allocated, with its variance.
func (s *session) saved() (total aggregate.Estimate, health *aggregate.Health) {
	s.t.Helper()
	saved, err := exporter.ReadFile(filepath.Join(s.folder, "heap.pb.gz"))
	if err != nil {
		s.t.Fatal(err)
	}
	for _, process := range saved.Snapshot.Processes {
		for _, site := range process.Sites {
			total = total.Plus(site.Allocated)
		}
	}
	return total, saved.Health
}

func TestThinningIsUnbiasedAndReported(t *testing.T) {
	const blocks, size = 200000, 8192
	binary := build(t, "sequence.c")
	eachHook(t, func(t *testing.T, hook string) {
		program := start(t, binary, "1", fmt.Sprint(blocks), fmt.Sprint(size))
		run := attach(t, program.Process.Pid, "-hook", hook, "-interval", "4096", "-max-rate", "2000")
		program.Advance("batch")
		got := run.stop()
		total, h := run.saved()
		// Every block is above the interval, so all the variance is the thinning's. However fast the
		// flood, docs/accuracy.md bounds it by the estimate.
		deviation, widest := math.Sqrt(total.Variance), total.Bytes*math.Sqrt(3.0/(8*64))
		if off := math.Abs(float64(got.total("alloc_space")) - blocks*size); off > 6*deviation || deviation > widest {
			t.Errorf("%d bytes ± %.0f, want %d", got.total("alloc_space"), deviation, blocks*size)
		}
		if h.Thinned == 0 || h.Samples >= blocks || !strings.Contains(run.log(), "thinn") {
			t.Errorf("%d samples, %d thinned, and the summary says:\n%s", h.Samples, h.Thinned, run.log())
		}
	})
}

func TestEveryMechanismCountsAlike(t *testing.T) {
	c, cxx := build(t, "edges.c"), build(t, "throwing.cc")
	eachMechanism(t, func(t *testing.T, mechanism string) {
		eachHook(t, func(t *testing.T, hook string) {
			checkWhole(t, launchExact(t, []string{"-hook", hook, "-mechanism", mechanism}, c))
			launchExact(t, []string{"-hook", hook, "-mechanism", mechanism}, cxx)
		})
	})
}

func TestEveryAllocator(t *testing.T) {
	for _, library := range []string{"libjemalloc.so.2", "libtcmalloc_minimal.so.4", "libmimalloc.so.2"} {
		t.Run(library, func(t *testing.T) {
			c, cxx := build(t, "edges.c", library), []string{build(t, "throwing.cc", library)}
			if strings.Contains(library, "mimalloc") {
				cxx = append(cxx, "no exceptions") // Debian's build aborts where it should throw
			}
			eachHook(t, func(t *testing.T, hook string) {
				checkWhole(t, launchExact(t, []string{"-hook", hook}, c))
				launchExact(t, []string{"-hook", hook}, cxx...)
			})
		})
	}
}

func TestMusl(t *testing.T) {
	binary := testenv.BuildMusl(t, "testdata/edges.c")
	eachHook(t, func(t *testing.T, hook string) {
		checkWhole(t, launchExact(t, []string{"-hook", hook}, binary))
	})
}

func TestStaticProgramFallsBackToUprobes(t *testing.T) {
	binary := build(t, "edges.c", "-static")
	result, got := launch(t, exact(1), binary)
	checkTruth(t, result.stdout, got, 1)
	if !strings.Contains(result.stderr, "using uprobes") || !strings.Contains(result.stderr, "static") {
		t.Errorf("auto did not say why it uses uprobes:\n%s", result.stderr)
	}
	checkRefusal(t, invoke(t, "-hook", "inline", "--", binary), "static", "-hook uprobe")
}

func TestWrappedAndUnknownAllocators(t *testing.T) {
	launchExact(t, []string{"-allocator", "malloc=pool_get(_,size), free=pool_put"}, build(t, "own_allocators.c"))
}

func TestAnyProgramsUSDTs(t *testing.T) {
	program := start(t, build(t, "own_allocators.c", "-DUSDTS"))
	run := attach(t, program.Process.Pid)
	checkTruth(t, program.Advance("done"), run.stop(), 1)
	if !strings.Contains(run.log(), "usdt hook") {
		t.Errorf("the program's own probes were not chosen:\n%s", run.log())
	}
}

func TestThreadsThatReuseAddresses(t *testing.T) {
	binary := build(t, "flood.c")
	eachHook(t, func(t *testing.T, hook string) {
		program := start(t, binary, "1000")
		run := attach(t, program.Process.Pid, exact(4096, "-hook", hook)...)
		program.Advance("filled")
		checkTruth(t, program.Advance("done"), run.stop(), 4096)
	})
}

func TestFullRingIsCountedAndMakesNoLeak(t *testing.T) {
	// Thinning absorbs about 33,000 deep calls, and the rest fill the ring.
	const rounds, deep = 5000, 120000
	program := start(t, build(t, "flood.c"), fmt.Sprint(rounds), fmt.Sprint(deep))
	run := attach(t, program.Process.Pid, "-interval", "4096", "-max-rate", "1000000000", "-budget", "none")
	program.Advance("filled")
	if live := run.heap().under("early").total("inuse_objects"); live != 2000 {
		t.Fatalf("%d early blocks are live, want 2000", live)
	}
	run.freeze()
	program.Advance("done")
	run.Process.Signal(syscall.SIGCONT)
	got := run.stop()
	ours := slices.Concat(got.under("early"), got.under("churned"), got.under("deep"), got.under("[lost]"))
	// Deep blocks, whose number is an estimate, have 4096 bytes. The few others are libc's own, for the threads.
	if excess, want := ours.total("alloc_space")-4096*ours.total("alloc_objects"), int64(2000*(5000-4096)+6*rounds*(6000-4096)); excess > want || excess < want-mib/2 {
		t.Errorf("the blocks have %d bytes above their first 4096, want %d", excess, want)
	}
	if live := ours.total("inuse_space"); live > 64<<10 || got.under("[lost]").total("alloc_space") == 0 {
		t.Errorf("%d bytes are live and %d lost, want none and many", live, got.under("[lost]").total("alloc_space"))
	}
	// Each block that arrived was certain to be sampled, but nothing says that of the lost ones.
	if total, _ := run.saved(); total.Margin() < mib {
		t.Errorf("with samples lost, the total is %.0f ± %.0f", total.Bytes, total.Margin())
	}
	for _, reason := range []string{"ring_full_stack", "ring_full_sample", "lost_free"} {
		if !strings.Contains(run.log(), reason) {
			t.Errorf("the summary does not show %s:\n%s", reason, run.log())
		}
	}
}

func TestStacksAreWhole(t *testing.T) {
	binary, plugin := build(t, "depths.c"), build(t, "plugin.c", "-shared", "-fPIC")
	eachHook(t, func(t *testing.T, hook string) {
		// The program is gone, and its plugin unloaded, before any sample is read.
		result, got := launch(t, []string{"-hook", hook}, binary, plugin)
		checkTruth(t, result.stdout, got, mib)
		checkWhole(t, got)
		if len(got.under("descend")) == 0 {
			t.Error("no stack holds descend")
		}
		for _, s := range got.under("descend") {
			if s.stack[0] != "descend" || slices.Index(s.stack, "main") != 301 {
				t.Errorf("want 301 frames of descend, then main: %v", s.stack)
			}
		}
	})
}

func TestDeletedFilesKeepTheirNames(t *testing.T) {
	binary := build(t, "lives.c")
	program := start(t, binary, "steady")
	for _, file := range []string{binary, filepath.Join(filepath.Dir(binary), "libc.so.6")} {
		// An upgrade, or worse.
		if err := errors.Join(os.Remove(file), syscall.Mkfifo(file, 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	run := attach(t, program.Process.Pid)
	checkTruth(t, program.Advance("done"), run.stop(), mib)
}
