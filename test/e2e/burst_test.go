package e2e

import (
	"fmt"
	"math"
	"strings"
	"syscall"
	"testing"
)

// The worst reader is one that does not run at all.
func TestBurstLosesNoStack(t *testing.T) {
	t.Parallel()
	eachHook(t, testBurst)
}

func testBurst(t *testing.T, hook string) {
	const threads, each, size = 32, 3125, 5000
	program := start(t, build(t, "burst.c"), fmt.Sprint(threads), fmt.Sprint(each))
	run := attach(t, program.Process.Pid, "-hook", hook, "-interval", "4096", "-max-rate", "1000000000")
	program.Advance("started")
	run.heap()
	run.freeze()
	program.Advance("done")
	run.Process.Signal(syscall.SIGCONT)
	got := run.stop()
	checkWhole(t, got.under("in_burst"))
	total, health := run.saved()
	for reason, count := range health.Drops {
		if count > 0 {
			t.Errorf("%d drops of %s", count, reason)
		}
	}
	// Copies of up to 2 KiB make each step of thinning S > 80 samples, for a relative variance of at
	// most 3/(8S). With the thread-local variables in them, a step would be 8.
	deviation := math.Sqrt(total.Variance)
	if off := math.Abs(float64(got.under("in_burst").total("alloc_space")) - threads*each*size); off > 6*deviation || deviation > total.Bytes*math.Sqrt(3.0/(8*80)) {
		t.Errorf("%d bytes ± %.0f, want %d\n%s", got.under("in_burst").total("alloc_space"), deviation, threads*each*size, run.log())
	}
	if health.Thinned == 0 || !strings.Contains(run.log(), "thinn") {
		t.Errorf("%d samples were thinned, and the summary says:\n%s", health.Thinned, run.log())
	}
}
