package aggregate

import (
	"math"
	"slices"
	"time"
)

const (
	maxMoments   = 360
	momentStacks = 64
	// recentHistory is the age up to which moments are about evenly spaced. Beyond it, their
	// spacing grows in proportion to their age.
	recentHistory = time.Minute
)

// Moment is the heap of all running processes at one tick.
type Moment struct {
	Time time.Time
	Live Estimate
	// Allocated is the bytes allocated from the start until then, by ended processes too.
	Allocated float64
	// Stacks holds the 64 stacks with the most live bytes, the largest first. Site.History has every one.
	Stacks []StackLive
	// Unlisted is the most that any stack outside Stacks held; zero if the list is whole.
	Unlisted float64
	// Usage sums the kernel's counts. Memory that processes share is in it once, as far as is known.
	Usage Usage
}

// StackLive is what was live at one stack, in all processes.
type StackLive struct {
	Stack *Stack
	Live  Estimate
}

// moment is a Moment with the references that keep its stacks' files open.
type moment struct {
	Moment
	at   time.Duration
	held []*stack
}

func (h *Heap) remember(now time.Duration) {
	m := moment{Moment: Moment{Time: h.start.Add(now), Live: h.live.Estimate, Allocated: h.allocated}, at: now}
	m.Usage = h.usage.total(len(h.running) == 1)
	for _, s := range h.active {
		s.stack.live = s.stack.live.Plus(s.live.Estimate)
	}
	var blocks ranking
	for _, s := range h.active {
		if live := s.stack.live; live.Bytes > 0 && !s.isPages() {
			blocks.offer(s.stack, live)
		}
		s.stack.live = Estimate{}
	}
	m.Stacks, m.Unlisted, m.held = blocks.largest, blocks.unlisted, blocks.held
	for _, st := range m.held {
		st.refs++
	}
	if h.history = append(h.history, m); len(h.history) > maxMoments {
		h.thinHistory(now)
	}
	h.recordPasts(now)
}

// ranking is the largest stacks so far, and the most that any other holds.
type ranking struct {
	largest  []StackLive
	held     []*stack
	unlisted float64
}

func (r *ranking) offer(st *stack, live Estimate) {
	i := len(r.largest)
	for i > 0 && r.largest[i-1].Live.Bytes < live.Bytes {
		i--
	}
	if len(r.largest) == momentStacks {
		last := momentStacks - 1
		r.unlisted = max(r.unlisted, min(live.Bytes, r.largest[last].Live.Bytes))
		if i > last {
			return
		}
		r.largest, r.held = r.largest[:last], r.held[:last]
	}
	r.largest, r.held = slices.Insert(r.largest, i, StackLive{&st.Stack, live}), slices.Insert(r.held, i, st)
}

// thinHistory drops the moment that leaves the smallest gap for its age, never the first or last.
func (h *Heap) thinHistory(now time.Duration) {
	drop, least := 0, math.Inf(1)
	for i := 1; i < len(h.history)-1; i++ {
		gap := h.history[i+1].at - h.history[i-1].at
		if cost := float64(gap) / float64(now-h.history[i].at+recentHistory); cost < least {
			drop, least = i, cost
		}
	}
	for _, st := range h.history[drop].held {
		h.stacks.release(st)
	}
	h.history = slices.Delete(h.history, drop, drop+1)
}
