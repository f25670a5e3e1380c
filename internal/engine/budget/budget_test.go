package budget

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// A process that spends whatever it is allowed, at random moments, never exceeds its share.
func TestNoSpanExceedsTheBudget(t *testing.T) {
	const share = Share(0.02)
	random := rand.New(rand.NewPCG(1, 2))
	var meter Meter
	var history []charge
	var total time.Duration
	now := time.Unix(0, 0)
	for range 3000 {
		now = now.Add(time.Duration(random.Float64() * float64(2*time.Second)))
		cost := []time.Duration{share.Allowance(&meter, now), share.WindowAllowance(&meter, now), 0}[random.IntN(3)]
		meter.Charge(now, cost)
		history, total = append(history, charge{now, cost}), total+cost
		var spent time.Duration
		for i := len(history) - 1; i >= 0 && now.Sub(history[i].at) < Span; i-- {
			spent += history[i].cost
		}
		if spent > 200*time.Millisecond {
			t.Fatalf("spent %v in the 10 s up to %v", spent, now)
		}
	}
	if used := total.Seconds() / float64(now.Unix()); used < 0.005 {
		t.Errorf("only %.2f%% was allowed, of 2%%", 100*used)
	}
}

func TestOnlyQuietWindowsInARowEndTheWindows(t *testing.T) {
	var meter Meter
	for i, step := range []struct {
		cost time.Duration
		want bool
	}{{time.Millisecond, false}, {50 * time.Millisecond, false}, {0, false}, {time.Millisecond, true}} {
		if got := Share(0.02).EndWindow(&meter, step.cost, time.Second); got != step.want {
			t.Errorf("window %d: quiet is %v", i, got)
		}
	}
}

func TestPausesAreExponential(t *testing.T) {
	const n = 20000
	long := 0.0
	for range n {
		if Pause() > meanPause {
			long++
		}
	}
	if p := 1 / math.E; math.Abs(long-n*p) > 6*math.Sqrt(n*p*(1-p)) {
		t.Errorf("%v of %d pauses exceed the mean, want 1/e of them", long, n)
	}
}

func TestSampleRate(t *testing.T) {
	for _, c := range []struct {
		share       Share
		limit, want int
	}{{0, 0, 0}, {0, 5000, 5000}, {0.03, 500, 500}, {0.03, 5000, 1000}, {0.03, 0, 1000}} {
		if got := c.share.SampleRate(c.limit, 9999*time.Nanosecond); got != c.want {
			t.Errorf("%+v: got %d", c, got)
		}
	}
}
