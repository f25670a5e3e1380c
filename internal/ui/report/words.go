package report

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// Margin gives an estimate's 95% interval, as in "± 1.2 MiB".
func Margin(e aggregate.Estimate) string { return "± " + human.Bytes(e.Margin()) }

// Amount gives an estimate with its 95% interval, if it has one.
func Amount(e aggregate.Estimate) string {
	if e.Variance <= 0 {
		return human.Bytes(e.Bytes)
	}
	return human.Bytes(e.Bytes) + " " + Margin(e)
}

// Change gives a size with its sign.
func Change(bytes float64) string {
	if bytes >= 0.5 {
		return "+" + human.Bytes(bytes)
	}
	return human.Bytes(bytes)
}

// SignedAmount gives a change with its sign, its interval, and "~" if sampling alone could explain it.
func SignedAmount(e aggregate.Estimate) string {
	text := Change(e.Bytes)
	if e.Variance > 0 {
		text += " " + Margin(e)
	}
	if model.Noise(e) {
		text += " ~"
	}
	return text
}

// Evidence says why a stack is a leak suspect.
func Evidence(row *model.Row) string {
	s, what := row.Suspect, "old blocks"
	if row.Memory() != "" {
		what = "resident pages"
	}
	return fmt.Sprintf("%s grew by %s in %s (%s/s)", what, human.Bytes(s.Grown), span(s.Over), human.Bytes(s.Rate()))
}

// Elapsed is how long the run had lasted.
func Elapsed(r *model.Profile) string { return span(r.Time.Sub(r.Start)) }

func span(d time.Duration) string {
	if d < time.Millisecond {
		return d.Round(time.Microsecond).String()
	}
	if d < time.Second {
		return d.Round(time.Millisecond).String()
	}
	return d.Round(time.Second).String()
}

// Buckets names the buckets of a histogram of ages or lifetimes.
func Buckets() []string {
	var histogram aggregate.Histogram
	names := make([]string, len(histogram))
	for i := range len(names) - 1 {
		switch bound := histogram.Bound(i); {
		case bound >= time.Hour:
			names[i] = fmt.Sprintf("<%dh", bound/time.Hour)
		case bound >= time.Minute:
			names[i] = fmt.Sprintf("<%dm", bound/time.Minute)
		default:
			names[i] = "<" + bound.String()
		}
	}
	names[len(names)-1] = "longer"
	return names
}

// Scope says what the figures cover.
func Scope(r *model.Profile) string {
	if r.Kind == model.KindRetainers {
		return "Each block counts once, under the holder that alone keeps it alive. " +
			"How a group divides among allocation stacks is estimated from samples."
	}
	if r.Kind == model.KindDiff {
		return "Added, freed and kept are from the first file to the second. ± is the 95% interval."
	}
	if !r.Running() && r.Run == "" && len(r.Rows) > 0 && r.Processes[0].Comm == "" {
		return "Another tool wrote this file, and its figures are that tool's. ± is the 95% interval, worked out from mean block sizes."
	}
	if r.HasOnlyPages() {
		return "Stacks cover only the pages that became resident since the attach. ± is the 95% interval."
	}
	return "Live bytes cover only what was allocated since the attach. ± is the 95% interval."
}

func count[N int | int64 | uint64](n N, one, many string) string {
	if math.Abs(float64(n)) == 1 {
		return fmt.Sprint(n, " ", one)
	}
	return human.Count(float64(n)) + " " + many
}

// AdviceForNoSample says what to do about a profile that is empty.
func AdviceForNoSample(r *model.Profile) string {
	// Uprobes count every call, sampled or not.
	noCall := r.Health != nil && r.Health.Calls == 0 &&
		!slices.ContainsFunc(r.Processes, func(p *model.Process) bool { return p.Skipped == "" && p.Hook != aggregate.NoHook && !hasUprobes(p) })
	switch {
	case r.Health != nil && r.Health.Gaps > 0:
		return "The hook had gaps, and any that fell in one was missed."
	case noCall || r.Interval == 1:
		return "Put the program to work, or run for longer."
	}
	return "Put the program to work, run for longer, or use a smaller -interval."
}
