package spans

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

func TestAgreesWithLinearSearch(t *testing.T) {
	const space = 1 << 22
	random := rand.New(rand.NewPCG(1, 1))
	store := spill.NewStore(t.TempDir())
	defer store.Close()
	builder := NewBuilder(store.NewArena())
	var all []Span
	for _, count := range []int{0, 1, 100, 2 * spansPerRun} {
		for range count {
			start, size := random.Uint64N(space), random.Uint64N(64)
			if random.IntN(100) == 0 {
				size *= 1000
			}
			all = append(all, Span{start, start + size, uint64(len(all))})
			builder.Add(start, start+size, uint64(len(all)-1))
		}
		table, err := builder.Table()
		if err != nil {
			t.Fatal(err)
		}
		for range min(len(all), 50) {
			near := all[random.IntN(len(all))]
			for _, addr := range []uint64{near.Start - 1, near.Start, near.End - 1, near.End} {
				var want []Span
				for _, span := range all {
					if span.Start <= addr && addr < span.End {
						want = append(want, span)
					}
				}
				got := slices.SortedFunc(table.Covering(addr), func(a, b Span) int { return cmp.Compare(a.Value, b.Value) })
				if !slices.Equal(got, want) {
					t.Fatalf("at %d: got %v, want %v", addr, got, want)
				}
				inner, ok := table.Innermost(addr)
				if ok != (len(want) > 0) || slices.ContainsFunc(want, func(s Span) bool { return s.Start > inner.Start }) {
					t.Fatalf("at %d: innermost is %v of %v", addr, inner, want)
				}
			}
		}
	}
}
