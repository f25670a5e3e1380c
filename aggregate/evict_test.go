package aggregate

import (
	"math"
	"testing"
	"time"
)

// flood leaves a live block at each of n new stacks.
func (w *world) flood(p *Process, n int, size uint64) {
	for range n {
		w.alloc(p, 1e6+w.lastKey, size, 1)
	}
}

func TestAFullTableKeepsWhatIsLarge(t *testing.T) {
	for name, options := range map[string]Options{"stacks": {MaxStacks: 200}, "sites": {MaxSites: 200}} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(options)
			p := w.Start(ProcessInfo{PID: 1})
			w.alloc(p, 10, 5000, 1)
			p.Free(w.alloc(p, 20, 1<<30, 1), time.Time{})
			w.flood(p, 1000, 48)
			w.alloc(p, 30, 5<<20, 1)
			w.flood(p, 15000, 48)
			w.tick(time.Second)

			snapshot := w.Snapshot(SnapshotOptions{})
			const live = 5000 + 5<<20 + 16000*48
			check(t, "an early block", sum(snapshot, at(10)).Live.Bytes, 5000)
			check(t, "an idle stack", sum(snapshot, at(20)).Allocated.Bytes, 1<<30)
			check(t, "a late block", sum(snapshot, at(30)).Live.Bytes, 5<<20)
			total := sum(snapshot)
			check(t, "live and its growth", [2]float64{total.Live.Bytes, total.Growth}, [2]float64{live, live})
			check(t, "allocated and its rate", [2]float64{total.Allocated.Bytes, total.AllocRate}, [2]float64{live + 1<<30, live + 1<<30})
			var health Health
			w.AddHealth(&health)
			check(t, "drops", float64(health.Drops["stacks_full"]), sum(snapshot, Other).Live.Objects)
			checkTables(t, w.Heap)

			for _, key := range p.Keys() {
				p.Free(key, time.Time{})
			}
			check(t, "live after every free", sum(w.Snapshot(SnapshotOptions{})).Live, Estimate{})
		})
	}
}

// Between two rounds of eviction the leak gains less than any other stack holds.
func TestAFullTableNamesALeakOfSmallBlocks(t *testing.T) {
	const limit, steps, small, large = 200, 1200, 48, 100
	w := newWorld(Options{MaxStacks: limit})
	p := w.Start(ProcessInfo{PID: 1})
	w.flood(p, limit, 10*large)
	for range steps {
		w.alloc(p, 10, small, 1)
		w.flood(p, 25, large)
	}
	// Space-Saving errs by at most the total over the entries that compete.
	const total, competing = limit*10*large + steps*(small+25*large), (lowWater - sparedShare) * limit
	if got := sum(w.Snapshot(SnapshotOptions{}), at(10)).Live.Bytes; math.Abs(got-steps*small) > total/competing {
		t.Errorf("the leak has %v bytes of %v", got, steps*small)
	}
}
