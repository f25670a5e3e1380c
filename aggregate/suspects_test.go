package aggregate

import (
	"cmp"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

// workload says how many bytes should be live when a share of the run has passed, in units of the
// whole leak, and how much of them is replaced over the run.
type workload struct {
	level    func(share float64) float64
	turnover float64
	leak     bool
}

var workloads = map[string]workload{
	"leak":                {level: func(x float64) float64 { return x }, leak: true},
	"leak on a base":      {level: func(x float64) float64 { return 0.3 + x }, leak: true},
	"leak with turnover":  {level: func(x float64) float64 { return x }, turnover: 1, leak: true},
	"steady":              {level: func(float64) float64 { return 1 }},
	"steady turnover":     {level: func(float64) float64 { return 0.2 }, turnover: 4},
	"cache":               {level: func(x float64) float64 { return min(2*x, 1) }},
	"cache with eviction": {level: func(x float64) float64 { return min(2*x, 1) }, turnover: 2},
	"saturating cache":    {level: func(x float64) float64 { return 1 - math.Exp(-8*x) }},
	"one late step":       {level: func(x float64) float64 { return 0.1 + math.Floor(x+0.25) }},
	"rise and fall":       {level: func(x float64) float64 { return 1 - math.Abs(2*x-1) }},
}

// simulate runs a workload whose whole leak is about 400 samples, and returns its verdict.
func simulate(load workload, ticks int, period time.Duration, seed uint64) *Suspect {
	const probability, blocks = 0.1, 4000
	w, random := newWorld(Options{}), rand.New(rand.NewPCG(seed, 1))
	p := w.Start(ProcessInfo{PID: 1})
	var live []BlockKey
	var replaced float64
	free := func() {
		i := random.IntN(len(live))
		p.Free(live[i], time.Time{})
		live[i], live = live[len(live)-1], live[:len(live)-1]
	}
	for tick := range ticks {
		share := float64(tick+1) / float64(ticks)
		for ; replaced < share*load.turnover*blocks; replaced++ {
			if len(live) > 0 {
				free()
			}
		}
		want := int(load.level(share) * blocks)
		for len(live) > want {
			free()
		}
		for len(live) < want {
			var key BlockKey
			if random.Float64() < probability {
				key = w.alloc(p, 10, 100, probability)
			}
			live = append(live, key)
		}
		w.tick(period)
	}
	if suspects := suspectsOf(w); len(suspects) > 0 {
		return suspects[0].Suspect
	}
	return nil
}

// suspectsOf returns the leak suspects by their growth a second, the fastest first.
func suspectsOf(w *world) (suspects []Site) {
	for _, process := range w.Snapshot(SnapshotOptions{Lifetimes: true}).Processes {
		suspects = append(suspects, slices.DeleteFunc(process.Sites, func(s Site) bool { return s.Suspect == nil })...)
	}
	slices.SortFunc(suspects, func(a, b Site) int { return cmp.Compare(b.Suspect.Rate(), a.Suspect.Rate()) })
	return suspects
}

func TestSuspects(t *testing.T) {
	for name, load := range workloads {
		for _, run := range []struct {
			ticks  int
			period time.Duration
		}{{9, time.Second}, {10, time.Second}, {14, time.Second}, {31, time.Second}, {100, time.Second}, {300, time.Second}, {720, 20 * time.Minute}} {
			wrong, seeds := 0, 20
			for seed := range uint64(seeds) {
				if (simulate(load, run.ticks, run.period, seed) != nil) != load.leak {
					wrong++
				}
			}
			if wrong > 1 {
				t.Errorf("%s over %v: %d of %d verdicts are wrong", name, time.Duration(run.ticks)*run.period, wrong, seeds)
			}
		}
	}
}

// follow runs a site at full detail, with level giving the blocks that are live at each second.
func follow(seconds int, level func(second int) int) *Suspect {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	var live []BlockKey
	for second := range seconds {
		for len(live) < level(second) {
			live = append(live, w.alloc(p, 10, 1000, 1))
		}
		for ; len(live) > level(second); live = live[:len(live)-1] {
			p.Free(live[len(live)-1], time.Time{})
		}
		// Thinning the history is most of a tick's cost here, and plays no part.
		w.history = nil
		w.tick(time.Second)
	}
	p.Exit()
	return w.Snapshot(SnapshotOptions{Lifetimes: true, LiveAtExit: true}).Processes[0].Sites[0].Suspect
}

func TestSuspectsOverTenDays(t *testing.T) {
	const day = 86400
	slow := follow(10*day, func(second int) int { return 1 + second/3600 })
	if slow == nil || math.Abs(slow.Rate()*3600/1000-1) > 0.05 || slow.Over < 4*24*time.Hour {
		t.Errorf("a block an hour gives %+v", slow)
	}
	if late := follow(10*day, func(second int) int { return 100 + max(second-10*day+900, 0) }); late == nil || late.Over > time.Hour {
		t.Errorf("a leak in the last 15 minutes gives %+v", late)
	}
	// The run ends during a morning's rise.
	if daily := follow(10*day, func(second int) int { return 1100 + int(1000*math.Sin(2*math.Pi*float64(second)/day)) }); daily != nil {
		t.Errorf("a daily cycle gives %+v", daily)
	}
}

func TestARisingLoadIsNoLeak(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	var batches [][]BlockKey
	for second := range 300 {
		var batch []BlockKey
		for range second {
			batch = append(batch, w.alloc(p, 10, 1000, 1))
		}
		if batches = append(batches, batch); second >= 3 {
			for _, key := range batches[second-3] {
				p.Free(key, time.Time{})
			}
		}
		w.tick(time.Second)
	}
	check(t, "suspects", len(suspectsOf(w)), 0)
}

func TestSuspectsFollowARealloc(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	buffer := w.alloc(p, 20, 1, 1)
	for second := range uint64(10) {
		w.alloc(p, 10, 100, 1)
		p.Alloc(Allocation{Key: buffer, MovedFrom: buffer, Size: 5000 * (second + 1), Probability: 1, Frames: framesAt(20)})
		w.tick(time.Second)
	}
	suspects := suspectsOf(w)
	if len(suspects) != 2 || suspects[0].Stack.Frames[0] != at(20) || suspects[1].Suspect.Rate() != 100 {
		t.Fatalf("suspects: %+v", suspects)
	}
}
