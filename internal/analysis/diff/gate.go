package diff

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/flagvalue"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/ui/report"
)

// A failed gate blames the stacks that grew most, until they explain this share of all growth.
const blamedShare, maxBlamed = 0.9, 10

const leastPageBytes = 4096

// Verdict says whether a comparison's total, or the kernel's peak RSS, grew by more than a limit.
type Verdict struct {
	// Failed is set if the whole 95% interval of either growth is above the limit.
	Failed bool

	result *Result
	limit  flagvalue.Growth
	// excess is the measure's growth less the limit.
	excess aggregate.Estimate
	// rss is nil unless peak RSS was compared.
	rss *rssComparison
}

// Gate judges the total change. It returns an error in place of a pass if the files do not show enough of the memory.
func (r *Result) Gate(limit flagvalue.Growth) (*Verdict, error) {
	total, share := &r.Total, limit.Share
	excess := aggregate.Estimate{
		Bytes: total.Change() - limit.Bytes - share*total.Before.Bytes,
		// That of After - (1+share)*Before. The variance of the change accounts for samples that both have.
		Variance: max(0, (1+share)*(total.Changed.Variance+share*total.Before.Variance)-share*total.After.Variance),
	}
	if r.Measure.OfPages && excess.Bytes < leastPageBytes {
		excess.Bytes = min(excess.Bytes, 0) // a file rounds each stack's share of an exact total
	}
	v := &Verdict{result: r, limit: limit, excess: excess, rss: r.compareRSS(limit)}
	err := r.checkCoverage()
	if err != nil {
		v.excess = aggregate.Estimate{} // the measure can fail no more than it can pass
	}
	v.Failed = v.isMeasureOverLimit() || v.rss.isOverLimit()
	if v.Failed {
		return v, nil
	}
	if err = cmp.Or(err, v.checkPrecision()); err != nil {
		return nil, err
	}
	return v, nil
}

func (v *Verdict) isMeasureOverLimit() bool { return v.excess.Bytes > v.excess.Margin() }

// checkCoverage refuses files that would pass or fail only for lack of data.
func (r *Result) checkCoverage() error {
	for _, p := range []*model.Profile{r.A, r.B} {
		switch {
		case r.Measure != model.Resident && isOverBudget(p):
			remedy := "profile again with -hook inline or -budget none"
			if r.hasPages() {
				remedy = "give -measure resident, or " + remedy
			}
			return fmt.Errorf("%s has processes that exceeded -budget, and were sampled only intermittently: %s", p.File, remedy)
		case !slices.ContainsFunc(p.Rows, func(row model.Row) bool { return r.Measure.OfPages == (row.Memory() != "") }):
			return fmt.Errorf("%s has no %s samples to judge: check that the program was profiled, or give a smaller -interval", p.File, r.Measure.Name)
		}
	}
	return nil
}

// checkPrecision refuses a pass where samples that were thinned or lost could hide growth beyond
// the limit, unless the kernel's peak RSS rules that out.
func (v *Verdict) checkPrecision() error {
	r := v.result
	if r.Measure.OfPages || v.rss != nil && v.rss.coversHeap && !r.Measure.Cumulative {
		return nil
	}
	var lostBytes float64 // they count as allocated, and in no other measure
	for i := range r.B.Rows {
		if row := &r.B.Rows[i]; r.Measure != model.Allocated && row.Site.Stack.Frames[0] == aggregate.Lost {
			lostBytes += row.Allocated.Bytes
		}
	}
	isThinned := func(p *model.Profile) bool { return p.Health != nil && p.Health.Thinned > 0 }
	switch upperBound := v.excess.Bytes + v.excess.Margin() + lostBytes; {
	case upperBound <= 0:
		return nil
	case lostBytes > 0:
		return fmt.Errorf("%s lost the samples of %s, which could hide growth beyond the limit of %s: profile again with a larger -interval", r.B.File, human.Bytes(lostBytes), v.limit)
	case isThinned(r.A) || isThinned(r.B):
		return fmt.Errorf("%s changed by %s: the samples were thinned too heavily to judge the limit of %s: profile again with a higher -max-rate, or 0 for no limit",
			r.Measure.Name, report.SignedAmount(r.Total.Changed), v.limit)
	}
	return nil
}

// Write gives the verdict in a line, and after a failure the stacks to blame.
func (v *Verdict) Write(w io.Writer) error {
	total := &v.result.Total
	change := describeChange(v.result.Measure.Name, total.Before.Bytes, total.Change())
	var text strings.Builder
	switch {
	case v.Failed || v.result.Measure.OfPages:
	case v.rss != nil:
		fmt.Fprintf(&text, "The kernel's %s.\n", v.rss)
		if v.result.Measure == model.Live && !v.result.hasPages() {
			fmt.Fprintln(&text, "Final RSS is not judged, since only a file with pages records it, and only root can sample them.")
		}
	default:
		fmt.Fprintln(&text, "Only the sampled heap is judged, since a file does not record the kernel's peak RSS.")
	}
	switch {
	case v.isMeasureOverLimit():
		fmt.Fprintf(&text, "FAIL: %s, over the limit of %s. To blame:\n", change, v.limit)
		for _, c := range v.blamed() {
			fmt.Fprintf(&text, "%11s  %s\n", report.Change(c.bytes), c.title)
		}
	case v.Failed:
		fmt.Fprintf(&text, "FAIL: %s, over the limit of %s.\n", v.rss, v.limit)
		fmt.Fprintln(&text, v.result.explainRSSGrowth(change))
	case v.excess.Bytes > 0:
		fmt.Fprintf(&text, "PASS: %s, over the limit of %s only within sampling noise; a smaller -interval narrows it.\n", change, v.limit)
	default:
		fmt.Fprintf(&text, "PASS: %s, within the limit of %s.\n", change, v.limit)
	}
	_, err := io.WriteString(w, text.String())
	return err
}

// explainRSSGrowth says why the samples, whose total is described by change, lack the growth in RSS, and where to find it.
func (r *Result) explainRSSGrowth(change string) string {
	reason := "The samples do not show why, as " + change + ".\nThe growth is likely in a runtime's heap, a mapping, or a process with no hook."
	if isOverBudget(r.A) || isOverBudget(r.B) {
		reason = "The samples do not show why, because uprobes exceeded -budget."
	}
	if r.hasPages() {
		return reason + "\nRun diff with -measure resident for the breakdown of RSS."
	}
	return reason + "\nFor the breakdown of RSS, both files need pages, which only root can sample."
}

func isOverBudget(p *model.Profile) bool { return hasPartial(p) || len(report.ListOverBudget(p)) > 0 }

func describeChange(name string, before, change float64) string {
	text := name + " changed by " + report.Change(change)
	if before > 0 {
		text += fmt.Sprintf(" (%+.1f%%)", 100*change/before)
	}
	return text
}

func (v *Verdict) blamed() []contribution {
	grown := slices.DeleteFunc(v.result.listContributions(), func(c contribution) bool { return c.bytes <= 0 })
	slices.SortStableFunc(grown, func(x, y contribution) int { return cmp.Compare(y.bytes, x.bytes) })
	var unexplained float64
	for _, c := range grown {
		unexplained += blamedShare * c.bytes
	}
	for i, c := range grown {
		if unexplained <= 0 || i == maxBlamed {
			return grown[:i]
		}
		unexplained -= c.bytes
	}
	return grown
}
