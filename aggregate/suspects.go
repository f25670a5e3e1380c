package aggregate

import (
	"math"
	"slices"
	"time"
)

// Suspect is the evidence for a leak: a site's old blocks have grown steadily, and still do.
type Suspect struct {
	// Grown is the bytes by which they grew in the last Over.
	Grown float64
	Over  time.Duration
}

// Rate is the growth in bytes a second.
func (s Suspect) Rate() float64 {
	if s.Over <= 0 {
		return 0
	}
	return s.Grown / s.Over.Seconds()
}

// trend follows a site's old bytes, those that have outlived a whole tick, at every time scale.
// Level k divides the process's life into epochs of 2^k ticks, and keeps the lowest value of each
// of the last few. Taking the lowest removes whatever comes and goes within an epoch.
type trend struct {
	levels          []level
	latest, highest float32
}

type level struct {
	floors [trendSteps + 1]float32 // oldest first
	// open is the lowest value so far in the epoch that has not ended.
	open float32
}

const (
	// trendSteps is the number of steps over which growth is judged.
	trendSteps = 4
	// A window is long enough if it is longShare of the process's life. One of at least lateWindow
	// will also do, if the site has never held more: that finds a late leak, but not a daily cycle.
	longShare  = 0.25
	lateWindow = 4 * time.Minute
	nearRecord = 0.95
	// Growth must be this share of the old bytes, and this many standard deviations of the sampling.
	leastShare      = 0.1
	leastDeviations = 3
	// A step stalls below stallPace of the window's mean pace, and one may. The last step must keep
	// lastPace, by lastDeviations, which a cache that has filled does not.
	lastDeviations = 1.5
	stallPace      = 0.25
	lastPace       = 0.4
)

func (t *trend) push(value float32, tick uint64) {
	t.latest, t.highest = value, max(t.highest, value)
	if value == 0 && t.levels == nil {
		return
	}
	for k := 0; ; k++ {
		if k == len(t.levels) {
			// The site was empty until now, and so was any epoch that began earlier.
			t.levels = append(t.levels, level{})
			if k == 0 || tick%(1<<k) != 0 {
				t.levels[k].open = value
			}
		}
		l := &t.levels[k]
		l.open = min(l.open, value)
		if tick%(1<<k) != 0 {
			return
		}
		value, l.open = l.open, math.MaxFloat32
		copy(l.floors[:], l.floors[1:])
		l.floors[trendSteps] = value
	}
}

var emptyLevel level

// window returns the floors of level k that are judged, and the ticks since the last of them.
func (t *trend) window(k int, tick uint64) (floors []float32, sinceLast uint64) {
	l := &emptyLevel // one that is missing is from before the site had blocks
	if k < len(t.levels) {
		l = &t.levels[k]
	}
	// Under growth, an epoch's floor is the value at its first tick.
	epoch := uint64(1) << k
	if sinceLast = epoch - 1 + tick%epoch; sinceLast < epoch {
		return l.floors[:trendSteps], sinceLast + epoch
	}
	return l.floors[1:], sinceLast
}

// add takes in another site of the same process. A sum of floors is the floor of the sum wherever both grow.
func (t *trend) add(other *trend) {
	t.latest, t.highest = t.latest+other.latest, t.highest+other.highest
	for k, l := range other.levels {
		if k == len(t.levels) {
			t.levels = append(t.levels, level{})
		}
		for i, floor := range l.floors {
			t.levels[k].floors[i] += floor
		}
	}
}

// rise returns by how much, and over how many ticks, level k has grown steadily up to now.
// wander is the variance that each tick adds to the estimate, as sampled blocks replace each other.
// It cannot add up to more than the estimate's own variance.
func (t *trend) rise(k int, tick uint64, wander, variance float64) (bytes, ticks float64, steady bool) {
	epoch := uint64(1) << k
	floors, sinceLast := t.window(k, tick)
	bytes, ticks = float64(t.latest-floors[0]), float64((trendSteps-1)*epoch+sinceLast)
	pace := bytes / ticks
	noise := math.Sqrt(2 * min(wander*float64(sinceLast), variance))
	if pace <= 0 || float64(t.latest-floors[trendSteps-1])-lastDeviations*noise < lastPace*pace*float64(sinceLast) {
		return 0, 0, false
	}
	stalls, least := 0, stallPace*pace*float64(epoch)
	for i := range trendSteps - 1 {
		step := float64(floors[i+1] - floors[i])
		if step < least {
			stalls++
		}
		if step < -least || stalls > 1 {
			return 0, 0, false
		}
	}
	if first := float64(floors[1] - floors[0]); first < least {
		// The growth began later than the window.
		bytes, ticks = bytes-first, ticks-float64(epoch)
	}
	return bytes, ticks, true
}

// evidence is a copy of what sites are judged by, beside their Lifetimes.
type evidence struct {
	trend
	live Estimate
	// ticks counts those of the process, and period is their mean length.
	ticks  uint64
	period time.Duration
	// mostGrowth is the most that the kernel's counts bear out.
	mostGrowth float64
}

// evidence returns nil for a site that cannot be a suspect, or part of one.
func (s *site) evidence() *evidence {
	p := s.process
	if p.ticks <= trendSteps || s.trend.levels == nil || p.ended || s.isHint() || s.stack.Frames[0] == Profiler {
		return nil
	}
	e := &evidence{s.trend, s.live.Estimate, p.ticks, (p.heap.lastTick - p.started) / time.Duration(p.ticks), s.mostGrowth()}
	e.levels = slices.Clone(e.levels)
	return e
}

// JudgeTogether looks for a leak in the sum of some sites of one process, all of blocks or all of
// pages, from a Snapshot with Lifetimes. If it finds one, it gives each site its part as its Suspect.
// A leak that takes many paths may be too small to show in any one of them.
func JudgeTogether(sites []*Site) {
	var sum evidence
	var lifetimes Lifetimes
	var judged []*Site
	for _, s := range sites {
		if s.Lifetimes == nil || s.evidence == nil {
			continue
		}
		e := s.evidence
		sum.add(&e.trend)
		sum.live, sum.ticks, sum.period, sum.mostGrowth = sum.live.Plus(e.live), e.ticks, e.period, e.mostGrowth
		lifetimes.Ages.Add(s.Lifetimes.Ages)
		lifetimes.Freed.Add(s.Lifetimes.Freed)
		judged = append(judged, s)
	}
	found, k := sum.judge(&lifetimes)
	if found == nil {
		return
	}
	rises, total := make([]float64, len(judged)), 0.0
	for i, s := range judged {
		floors, _ := s.evidence.window(k, sum.ticks)
		rises[i] = max(float64(s.evidence.latest-floors[0]), 0)
		total += rises[i]
	}
	for i, s := range judged {
		if s.Suspect = nil; rises[i] > 0 {
			s.Suspect = &Suspect{Grown: found.Grown * (rises[i] / total), Over: found.Over}
		}
	}
}

// judgeStacks takes each stack's threads together, as blocks that only change threads are no leak. The sites are sorted.
func judgeStacks(sites []Site) {
	var threads []*Site
	for i := range sites {
		if threads = append(threads, &sites[i]); i+1 == len(sites) || sites[i+1].Stack.ID != sites[i].Stack.ID {
			JudgeTogether(threads)
			threads = threads[:0]
		}
	}
}

// judge returns the longest window that shows a leak, with its level.
func (e *evidence) judge(lifetimes *Lifetimes) (found *Suspect, level int) {
	if e.latest == 0 || e.live.Bytes == 0 {
		return nil, 0
	}
	// Variance is taken to be proportional to bytes.
	perByte := e.live.Variance / e.live.Bytes
	wander := perByte * lifetimes.Freed.olderThan(e.period) / float64(e.ticks)
	for k := range e.levels {
		grown, ticks, steady := e.rise(k, e.ticks, wander, e.live.Variance)
		if !steady {
			continue
		}
		over, old := time.Duration(ticks*float64(e.period)), float64(e.latest)
		long := ticks >= longShare*float64(e.ticks)
		late := over >= lateWindow && e.latest >= nearRecord*e.highest
		deviation := math.Sqrt(perByte * (old + old - grown))
		// More and more blocks that each live briefly are a rising load, not a leak.
		aged := lifetimes.Ages.olderThan(e.period<<k) >= grown/trendSteps
		if (long || late) && aged && grown >= leastShare*old && grown >= leastDeviations*deviation && grown <= e.mostGrowth {
			found, level = &Suspect{Grown: grown, Over: over}, k
		}
	}
	return found, level
}
