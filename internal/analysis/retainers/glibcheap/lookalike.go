package glibcheap

import (
	"cmp"
	"fmt"
	"slices"
	"sort"

	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
)

// Any page of the program's own memory may begin with two words that read like the header of a
// mapped chunk. Of all such candidates, the true ones do not overlap and add up to malloc's totals.
// If several sets do, the one with the most evidence is taken.

// maxChoices bounds the search for that set.
const maxChoices = 1 << 19

// choose returns the true chunks among candidates, which are sorted.
func (w *walker) choose(candidates []mappedChunk, want mappedTotal) (chunks []mappedChunk, err error) {
	noSet := heapwalk.Invalid("malloc's count and size of mapped chunks do not match the headers found")
	if uint64(len(candidates)) < want.count || want.count == 0 && !want.fits(0, 0) {
		return nil, noSet
	}
	if want.count == 0 {
		return nil, nil
	}
	takeCost, skipCost := costs(w.evidence(candidates), int(want.count))

	// Dijkstra's search. A state has decided on the candidates before next.
	type state struct {
		next         int
		count, bytes uint64
	}
	type route struct {
		from state
		cost int
		tied bool
	}
	routes := map[state]route{{}: {}}
	byCost := [][]state{{{}}}
	reach := func(to, from state, cost int) {
		if to.count > want.count || to.bytes > want.bytes || to.count+uint64(len(candidates)-to.next) < want.count {
			return
		}
		if known, ok := routes[to]; ok && known.cost <= cost {
			known.tied = known.tied || known.cost == cost
			routes[to] = known
			return
		}
		routes[to] = route{from: from, cost: cost}
		for len(byCost) <= cost {
			byCost = append(byCost, nil)
		}
		byCost[cost] = append(byCost[cost], to)
	}
	var ends []state
	for cost := 0; cost < len(byCost) && len(ends) == 0; cost++ {
		for i := 0; i < len(byCost[cost]); i++ {
			s := byCost[cost][i]
			switch {
			case len(routes) > maxChoices:
				return nil, fmt.Errorf("%w: malloc counts %d, and %d pages begin like one", ErrLookalikes, want.count, len(candidates))
			case routes[s].cost != cost:
			case s.next < len(candidates):
				c := candidates[s.next]
				after := sort.Search(len(candidates), func(j int) bool { return candidates[j].Start >= c.End })
				reach(state{s.next + 1, s.count, s.bytes}, s, cost+skipCost(s.next, s.next+1))
				reach(state{after, s.count + 1, s.bytes + c.Len()}, s, cost+takeCost[s.next]+skipCost(s.next+1, after))
			case want.fits(s.count, s.bytes):
				ends = append(ends, s)
			}
		}
	}
	if len(ends) == 0 {
		return nil, noSet
	}
	// A set that goes against the evidence may add up by chance.
	ambiguous := len(ends) > 1 || routes[ends[0]].cost > 0
	for s := ends[0]; s.next > 0; s = routes[s].from {
		r := routes[s]
		ambiguous = ambiguous || r.tied
		if r.from.count < s.count {
			chunks = append(chunks, candidates[r.from.next])
		}
	}
	if ambiguous {
		w.Notes = append(w.Notes, "other data reads like the header of a large block, and may have been taken for one in the place of a true or damaged one")
	}
	slices.Reverse(chunks)
	return chunks, nil
}

// costs makes it free to take the count candidates with the most evidence and to skip the others,
// so that the search tries that first. skip gives the cost of those from one index up to another.
func costs(evidence []int, count int) (take []int, skip func(from, to int) int) {
	ranked := slices.SortedFunc(slices.Values(evidence), func(a, b int) int { return cmp.Compare(b, a) })
	twiceThreshold := ranked[count-1] + ranked[min(count, len(ranked)-1)]
	skipped := []int{0}
	for i, e := range evidence {
		take = append(take, max(0, twiceThreshold-2*e))
		skipped = append(skipped, skipped[i]+max(0, 2*e-twiceThreshold))
	}
	return take, func(from, to int) int { return skipped[to] - skipped[from] }
}

// evidence scores each candidate. Unless a true chunk has leaked, something points at its block,
// or just past a header of the program's own. And it was mapped on its own, so a row of such chunks
// mostly reaches the edge of a mapping on each side.
func (w *walker) evidence(candidates []mappedChunk) []int {
	const forPointer, forNearPointer, forEdge = 3, 2, 1
	const near = 128
	byPage := map[uint64]int{}
	for i, c := range candidates {
		byPage[c.block.Start/memimage.PageSize] = i
	}
	scores := make([]int, len(candidates))
	for _, run := range w.im.Runs {
		for _, word := range run.Words {
			if word%8 != 0 || word < candidates[0].Start {
				continue
			}
			i, ok := byPage[word/memimage.PageSize]
			switch offset := word - candidates[i].block.Start; {
			case ok && offset == 0:
				scores[i] = forPointer
			case ok && offset <= near:
				scores[i] = max(scores[i], forNearPointer)
			}
		}
	}

	reachesBack, reachesOn := map[uint64]bool{}, map[uint64]bool{}
	for _, m := range w.im.Mappings {
		reachesBack[m.Start], reachesOn[m.End] = true, true
	}
	for i, c := range candidates {
		if reachesBack[c.Start] {
			reachesBack[c.End] = true
			scores[i] += forEdge
		}
	}
	for i, c := range slices.Backward(candidates) {
		if reachesOn[c.End] {
			reachesOn[c.Start] = true
			scores[i] += forEdge
		}
	}
	return scores
}
