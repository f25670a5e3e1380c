package aggregate

import (
	"math"
	"testing"
	"time"
)

// watched is a process whose coverage is reported before each tick.
type watched struct {
	*world
	*Process
	sampled, elapsed time.Duration
}

// second lets a second pass, of which a part is sampled, at so many bytes a second.
func (w *watched) second(sampled time.Duration, rate float64) {
	if sampled > 0 {
		w.Free(w.alloc(w.Process, 10, uint64(rate*sampled.Seconds()), 1), time.Time{})
	}
	w.sampled, w.elapsed = w.sampled+sampled, w.elapsed+time.Second
	w.Cover(w.sampled, w.elapsed)
	w.world.tick(time.Second)
}

func (w *watched) checkRate(t *testing.T, when string, want float64) {
	t.Helper()
	if got := sum(w.world.Snapshot(SnapshotOptions{})).AllocRate; !(math.Abs(got-want) <= want*1e-6) {
		t.Errorf("%s, the rate is %v, want %v", when, got, want)
	}
}

func TestRatesDivideByTheTimeSampled(t *testing.T) {
	w := &watched{world: newWorld(Options{}), sampled: time.Hour, elapsed: time.Hour}
	w.Process = w.Start(ProcessInfo{PID: 1})
	w.second(time.Second, 1000)
	w.checkRate(t, "after an hour without a sample", 1000)
	w.second(time.Second/4, 1000)
	w.second(0, 1000)
	w.checkRate(t, "after a gap", 1000)

	w.Update(ProcessInfo{PID: 1, Partial: true})
	w.second(time.Second/2, 1000)
	for _, pause := range []int{3, 1, 200} {
		w.second(5*time.Millisecond, 1e9)
		for range pause {
			w.second(0, 1e9)
		}
		w.checkRate(t, "between windows", 1e9)
	}
}

func TestACursorSeesEachSecondOnce(t *testing.T) {
	w := newWorld(Options{MaxExited: 1})
	var cursor Cursor
	first, second := w.Start(ProcessInfo{PID: 1}), w.Start(ProcessInfo{PID: 2})
	first.Cover(time.Second, 4*time.Second)
	check(t, "coverage at first", w.Snapshot(SnapshotOptions{Since: &cursor}).Coverage(), Coverage{1, 4})
	w.alloc(first, 10, 1, 1)
	first.Cover(3*time.Second, 10*time.Second)
	first.Exit()
	second.Exit()
	check(t, "coverage since", w.Snapshot(SnapshotOptions{Since: &cursor}).Coverage(), Coverage{2, 6})
	check(t, "share of the whole run", w.Snapshot(SnapshotOptions{}).Coverage().Share(), 0.3)
}
