package diff

import (
	"fmt"
	"maps"
	"slices"

	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// Two runs of one job differ in peak RSS by up to this much, from huge pages and read-ahead.
const rssNoiseBytes, rssNoiseShare = 4 << 20, 0.02

// rssComparison is a change in one of the kernel's counts.
type rssComparison struct {
	name          string
	before, after float64
	// isBounds is set if before is an upper bound and after is a lower bound.
	isBounds bool
	// excess is the growth less the limit and the noise.
	excess float64
	// coversHeap is set if the peak of each heap fits into its peak RSS, so that its blocks can be taken as resident.
	coversHeap bool
}

// compareRSS returns the first of the kernel's counts that grew beyond the limit, or else the change in peak RSS.
// It returns nil for a measure of pages, which are the kernel's count already, and if a file has no peak RSS.
func (r *Result) compareRSS(limit flagvalue.Growth) *rssComparison {
	a, b := r.A.Health, r.B.Health
	if r.Measure.OfPages || a == nil || b == nil || a.PeakRSS == 0 || b.PeakRSS == 0 {
		return nil
	}
	peak := r.comparePeakRSS(limit)
	for _, c := range []*rssComparison{peak, r.compareJobMemory(limit), r.compareFinalRSS(limit)} {
		if c.isOverLimit() {
			return c
		}
	}
	return peak
}

// getAllowedGrowth returns the bytes by which a kernel's count may rise from baseBytes.
func (r *Result) getAllowedGrowth(limit flagvalue.Growth, baseBytes float64) float64 {
	allowed := limit.Bytes + limit.Share*baseBytes + max(rssNoiseBytes, rssNoiseShare*baseBytes)
	if r.Measure != model.Peak { // only growth that the samples cannot see counts against another measure
		before, after := r.A.Total(), r.B.Total()
		allowed += max(after.Peak.Bytes-before.Peak.Bytes, after.Live.Bytes-before.Live.Bytes, 0)
	}
	return allowed
}

// comparePeakRSS compares the largest process, or the processes of the name that grew most beyond the limit.
func (r *Result) comparePeakRSS(limit flagvalue.Growth) *rssComparison {
	a, b := r.A.Health, r.B.Health
	allowed := r.getAllowedGrowth(limit, float64(a.PeakRSS))
	// The ring grows while allocprof lags behind, as on a loaded machine.
	allowed += max(float64(b.PeakRingBytes)-float64(a.PeakRingBytes), 0)
	worst := &rssComparison{name: "peak RSS", before: float64(a.PeakRSS), after: float64(b.PeakRSS)}
	for _, comm := range slices.Sorted(maps.Keys(b.PeakRSSByComm)) {
		before, after := float64(a.PeakRSSByComm[comm].Bytes), float64(b.PeakRSSByComm[comm].Bytes)
		if a.PeakRSSByComm[comm].Final && after-before > max(worst.after-worst.before, allowed) {
			worst = &rssComparison{name: "peak RSS of " + human.Text(comm), before: before, after: after}
		}
	}
	worst.excess = worst.after - worst.before - allowed
	worst.coversHeap = r.A.Total().Peak.Bytes <= float64(a.PeakRSS) && r.B.Total().Peak.Bytes <= float64(b.PeakRSS)
	return worst
}

// compareJobMemory compares the total that B sustained with the most that A can have held, so that
// neither the timing of polls nor the overlap of processes decides. It returns nil if A has no bounds.
func (r *Result) compareJobMemory(limit flagvalue.Growth) *rssComparison {
	before, after := r.A.Health.JobPeakUpper, r.B.Health.JobPeakLower
	if before == 0 {
		return nil
	}
	c := &rssComparison{name: "the anonymous memory of all processes together", before: float64(before), after: float64(after), isBounds: true}
	c.excess = c.after - c.before - r.getAllowedGrowth(limit, c.before)
	return c
}

// compareFinalRSS finds growth in live memory that an earlier spike hides from peak RSS.
// It returns nil for another measure, and unless both files have the kernel's last count.
func (r *Result) compareFinalRSS(limit flagvalue.Growth) *rssComparison {
	c := &rssComparison{name: "final anonymous RSS", before: findLargestFinalRSS(r.A, true), after: findLargestFinalRSS(r.B, false)}
	if r.Measure != model.Live || c.before == 0 || c.after == 0 {
		return nil
	}
	c.excess = c.after - c.before - r.getAllowedGrowth(limit, c.before)
	return c
}

// findLargestFinalRSS returns the highest last reading of RssAnon and VmSwap. An entry that sums
// several ended processes is only an upper bound, and counts if includeFolded is set.
func findLargestFinalRSS(p *model.Profile, includeFolded bool) (bytes float64) {
	for _, process := range p.Processes {
		if process.Account != nil && (includeFolded || process.Count == 0) {
			bytes = max(bytes, float64(process.Account.Now.Anon+process.Account.Now.Swap))
		}
	}
	return bytes
}

// isOverLimit is false for nil.
func (c *rssComparison) isOverLimit() bool { return c != nil && c.excess > 0 }

func (c *rssComparison) String() string {
	if c.isBounds {
		return fmt.Sprintf("%s rose from at most %s to at least %s", c.name, human.Bytes(c.before), human.Bytes(c.after))
	}
	return describeChange(c.name, c.before, c.after-c.before)
}
