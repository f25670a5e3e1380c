package aggregate

import (
	"cmp"
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

// Whatever is thinned, evicted or folded, the pasts add up to what was live at each moment that is kept.
func TestPastsAddUpToEveryMoment(t *testing.T) {
	for name, c := range map[string]struct {
		options                Options
		stacks, ticks, perTick int
		moments                func(int) bool
	}{
		"small tables": {Options{MaxSites: 64, MaxExited: 2}, 100, 500, 20, func(n int) bool { return n == maxMoments }},
		"many points":  {Options{}, 1000, 100, 4000, func(n int) bool { return n >= minMoments && n < 100 }},
	} {
		now, random, file := time.Unix(1, 0), rand.New(rand.NewPCG(1, 2)), &File{ID: "f", Key: "f"}
		c.options.Now = func() time.Time { return now }
		h := New(c.options)
		processes := []*Process{h.Start(ProcessInfo{PID: 1}), h.Start(ProcessInfo{PID: 2}), h.Start(ProcessInfo{PID: 3})}
		for tick := range c.ticks {
			for range c.perTick {
				p, stack := processes[random.IntN(3)], uint64(random.IntN(c.stacks))
				key := BlockKey{Address: 1 + stack}
				if p.Free(key, time.Time{}); random.IntN(4) > 0 {
					p.Alloc(Allocation{Key: key, Size: 1 + random.Uint64N(1000), Probability: 0.5, Frames: []Frame{{file, stack}}})
				}
			}
			if tick%30 == 7 {
				processes[0].Exit()
				processes[0] = h.Start(ProcessInfo{PID: 10 + tick})
			}
			now = now.Add(time.Second)
			h.Tick()
		}
		snapshot := h.Snapshot(SnapshotOptions{History: true, LiveAtExit: true})
		for i, moment := range snapshot.History {
			var live, left, final float64
			points := 0
			for _, p := range snapshot.Processes {
				for _, site := range p.Sites {
					s := cmp.Or(site.History, &SiteHistory{})
					at := moment.Time.Sub(snapshot.Start)
					live, left, final = live+s.Past.At(at).Held.Bytes, left+s.Left.At(at).Held.Bytes, final+site.Live.Bytes
					points += max(len(s.Past)-1, 0)
				}
			}
			if math.Abs(live-moment.Live.Bytes) > 0.5 || i == len(snapshot.History)-1 && math.Abs(live+left-final) > 0.5 {
				t.Fatalf("%s, moment %d: %v live and %v left, want %v live and at the end %v in all", name, i, live, left, moment.Live.Bytes, final)
			}
			if points > maxPoints*3/2 || !c.moments(len(snapshot.History)) {
				t.Fatalf("%s: %d points at %d moments", name, points, len(snapshot.History))
			}
		}
	}
}
