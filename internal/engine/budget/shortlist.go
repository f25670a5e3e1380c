package budget

import (
	"math"
	"slices"
	"time"
)

const (
	// Every trap walks all links on its file, and removing them is quadratic. So only this many
	// processes of a file have uprobes, and this many of the host.
	maxPerFile, maxListed = 8, 32
	// SmallHost is the most processes among which even those that do not grow get a free place.
	SmallHost = 64
	// LeastGrowth is what a process must have grown by to count as growing.
	LeastGrowth = 8 << 20
	// growthMemory is the time constant with which growth is forgotten.
	growthMemory = 10 * time.Minute
)

// Growth is by how much a process has lately grown. The zero Growth has seen no size.
type Growth struct {
	Bytes float64
	size  uint64
	at    time.Time
}

// Observe takes in the present size.
func (g *Growth) Observe(size uint64, now time.Time) {
	if !g.at.IsZero() {
		kept := g.Bytes * math.Exp(-now.Sub(g.at).Seconds()/growthMemory.Seconds())
		g.Bytes = max(kept+float64(size)-float64(g.size), 0)
	}
	g.size, g.at = size, now
}

// Candidate is a process that could have uprobes.
type Candidate interface {
	comparable
	Growth() float64
}

// Shortlist holds the processes of a whole host that have uprobes, with the files that those are on.
type Shortlist[P Candidate, File comparable] map[P][]File

// Place says whether there is one for a process, and which must leave for that, if any.
func (s Shortlist[P, File]) Place(p P, files []File, smallHost bool) (found bool, evicted []P) {
	if _, listed := s[p]; listed {
		return true, nil
	}
	growing := p.Growth() >= LeastGrowth
	if !growing && !smallHost {
		return false, nil
	}
	var rivals, all []P
	for other, its := range s {
		if all = append(all, other); slices.ContainsFunc(its, func(f File) bool { return slices.Contains(files, f) }) {
			rivals = append(rivals, other)
		}
	}
	if len(rivals) < maxPerFile {
		if rivals = all; len(all) < maxListed {
			return true, nil
		}
	}
	weakest := slices.MinFunc(rivals, func(a, b P) int { return int(math.Copysign(1, a.Growth()-b.Growth())) })
	// Leaving forgets a live heap, so near equals must not keep changing places.
	if !growing || p.Growth() < 2*weakest.Growth() {
		return false, nil
	}
	return true, []P{weakest}
}
