package aggregate

import (
	"math"
	"time"
)

// ShortLife is the lifetime below which a block counts as short-lived.
const ShortLife = 100 * time.Millisecond

var histogramBounds = [...]time.Duration{
	time.Millisecond, 10 * time.Millisecond, ShortLife, time.Second, 10 * time.Second,
	time.Minute, 10 * time.Minute, time.Hour, 24 * time.Hour, math.MaxInt64,
}

// Histogram holds estimated bytes by duration. Bucket i has the durations below Bound(i) that no
// earlier bucket has.
type Histogram [len(histogramBounds)]float64

// Bound returns 1 ms, 10 ms, 100 ms, 1 s, 10 s, 1 min, 10 min, 1 h, 1 day, and for the last bucket
// the longest Duration.
func (Histogram) Bound(bucket int) time.Duration { return histogramBounds[bucket] }

// Add adds another histogram's bytes.
func (h *Histogram) Add(other Histogram) {
	for i, bytes := range other {
		h[i] += bytes
	}
}

func (h *Histogram) add(d time.Duration, bytes float64) {
	i := 0
	for i < len(h)-1 && d >= histogramBounds[i] {
		i++
	}
	h[i] += bytes
}

// olderThan returns the bytes in d's bucket and the later ones.
func (h *Histogram) olderThan(d time.Duration) (bytes float64) {
	for i, bound := range histogramBounds {
		if bound > d {
			bytes += h[i]
		}
	}
	return bytes
}

// Lifetimes says how long a site's blocks live.
type Lifetimes struct {
	// Ages holds the live bytes, by the time since their birth.
	Ages Histogram
	// Freed holds the freed bytes, by how long they lived. A realloc frees the old size.
	Freed Histogram
}

// ages returns the ages of the live blocks, by site.
func (p *Process) ages(now time.Duration) map[*site]*Histogram {
	bySite := map[*site]*Histogram{}
	add := func(b block) {
		ages := bySite[b.site]
		if ages == nil {
			ages = new(Histogram)
			bySite[b.site] = ages
		}
		ages.add(now-b.born, b.weight().Bytes)
	}
	for _, b := range p.blocks {
		add(b)
	}
	for _, b := range p.pages {
		add(b)
	}
	return bySite
}
