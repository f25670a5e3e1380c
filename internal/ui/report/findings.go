package report

import (
	"fmt"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// The shares above which a finding becomes a warning.
const (
	costlyShare    = 0.05
	truncatedShare = 0.01
	fullShare      = 0.9
)

// wholeShare is the coverage that needs no mention.
const wholeShare = 0.99

// maxNamed limits the processes that one finding names.
const maxNamed = 5

// Finding is one line of the sampler's report on itself.
type Finding struct {
	Label string `json:"label"`
	Text  string `json:"text"`
	// Warning is set when the figures or the target suffer.
	Warning bool `json:"warning,omitempty"`
}

// Findings is the sampler's report on itself. What did not happen is mostly left out.
func Findings(r *model.Profile) []Finding {
	return append(listNotices(r), listSamplerFindings(r)...)
}

func listSamplerFindings(r *model.Profile) []Finding {
	var findings []Finding
	add := func(label string, warning bool, format string, args ...any) {
		findings = append(findings, Finding{label, fmt.Sprintf(format, args...), warning})
	}
	for _, comment := range r.Comments {
		add("Note", false, "%s", comment)
	}
	findings = append(findings, listExits(r, false)...)
	h := r.Health
	if h == nil {
		return append(findings, coverageFindings(r)...)
	}

	achieved := "none achieved"
	if h.Samples > 0 {
		achieved = human.Bytes(h.Bytes/float64(h.Samples)) + " achieved"
	}
	if !r.HasOnlyPages() {
		samples := human.Count(float64(h.Samples))
		if h.Calls > 0 { // the inline hook counts none
			samples += fmt.Sprintf(" from %s seen", count(h.Calls, "call", "calls"))
		}
		add("Samples", false, "%s; interval %s, %s", samples, human.Bytes(float64(r.Interval)), achieved)
	}
	if h.NoPages != "" {
		add("Pages", false, "not sampled: %s", human.Text(h.NoPages))
	} else if h.PageSamples > 0 {
		findings = append(findings, pageFinding(h))
	}
	if h.PeakRSS > 0 {
		add("Peak RSS", false, "%s in the largest process, by the kernel's count", human.Bytes(float64(h.PeakRSS)))
	}
	if h.Thinned > 0 {
		add("Thinned", false, "%s stand for others in a burst or above -max-rate: no bias, but wider intervals",
			count(h.Thinned, "sample", "samples"))
	}
	findings = append(findings, costFinding(r), dropFinding(h))
	if share := float64(h.Truncated) / float64(h.Samples); h.Truncated > 0 {
		add("Truncated", share > truncatedShare, "%s (%s) could not be unwound to the end; see [truncated]",
			count(h.Truncated, "stack", "stacks"), human.Percent(share))
	}
	if len(h.Tables) > 0 {
		findings = append(findings, tableFinding(h))
	}
	if h.FoldedProcesses+h.ExpiredSites > 0 {
		add("Summed up", false, "%s by name, and %s under [expired]; no bytes were lost",
			count(h.FoldedProcesses, "ended process", "ended processes"), count(h.ExpiredSites, "small stack", "small stacks"))
	}
	if h.Gaps > 0 {
		findings = append(findings, gapFinding(r))
	}
	return append(findings, coverageFindings(r)...)
}

func pageFinding(h *aggregate.Health) Finding {
	text := human.Count(float64(h.PageSamples)) + " sampled"
	for _, some := range []struct {
		count uint64
		what  string
	}{
		{h.PagesThinned, "stand for others in a burst or above -max-rate"},
		{h.PagesTruncated, "have a [truncated] stack"},
		{h.PagesUnchecked, "were too close to an exit to be checked"},
	} {
		if some.count > 0 {
			text += fmt.Sprintf("; %s %s", human.Count(float64(some.count)), some.what)
		}
	}
	return Finding{Label: "Pages", Text: text}
}

func costFinding(r *model.Profile) Finding {
	share := r.Health.Cost.Seconds() / max(r.Time.Sub(r.Start), time.Millisecond).Seconds()
	// A budget is for each process, so under one the sum over many is no cause for a warning.
	finding := Finding{Label: "Cost", Warning: share > costlyShare && (r.Health.Unbudgeted || len(r.Processes) == 1),
		Text: fmt.Sprintf("at least %s of CPU, %s of one core", span(r.Health.Cost), human.Percent(share))}
	if ratio := r.Health.CPURatio(); ratio > 0 {
		finding.Text += fmt.Sprintf(" and %s of the target's own CPU time", human.Percent(ratio))
	}
	var costly []string
	for _, process := range r.Processes {
		if process.Cost > costlyShare {
			costly = append(costly, fmt.Sprintf("%s in %s", human.Percent(process.Cost), process))
		}
	}
	if len(costly) > 0 {
		finding.Warning = true
		finding.Text += "; lately " + some(costly)
	}
	if finding.Warning {
		remedy := "raise -interval, or set -budget"
		if mayAdviseInline(r) {
			remedy = "use -hook inline, or set -budget"
		}
		finding.Text += ": " + remedy
	}
	return finding
}

// mayAdviseInline reports whether -hook inline would change anything. Where it was given, some
// processes still have uprobes: those that are quiet, or that cannot take the hook.
func mayAdviseInline(r *model.Profile) bool {
	given := r.Health.Hook == "inline" ||
		r.Health.Hook == "" && slices.ContainsFunc(r.Processes, func(p *model.Process) bool { return p.Hook == "inline" })
	return !given && slices.ContainsFunc(r.Processes, hasUprobes)
}

func gapFinding(r *model.Profile) Finding {
	total, remedy := "under 1ms", "start that program directly, with `allocprof -- PROGRAM`"
	if r.Health.GapTime >= time.Millisecond {
		total = span(r.Health.GapTime)
	}
	if mayAdviseInline(r) {
		remedy = "use -hook inline, or " + remedy
	}
	return Finding{"Gaps", fmt.Sprintf("%s, %s in all, in which a process ran before its probes were live. What it allocated then is missing: %s",
		human.Count(float64(r.Health.Gaps)), total, remedy), true}
}

func dropFinding(h *aggregate.Health) Finding {
	var drops []string
	for _, reason := range slices.Sorted(maps.Keys(h.Drops)) {
		if n := h.Drops[reason]; n > 0 {
			drops = append(drops, human.Text(reason)+" "+human.Count(float64(n)))
		}
	}
	if len(drops) == 0 {
		return Finding{Label: "Drops", Text: "none"}
	}
	return Finding{"Drops", strings.Join(drops, ", "), true}
}

// tableFinding names the fullest table, and any other that is over half full.
func tableFinding(h *aggregate.Health) Finding {
	share := func(name string) float64 { return float64(h.Tables[name].Used) / float64(max(h.Tables[name].Limit, 1)) }
	names := slices.Sorted(maps.Keys(h.Tables))
	slices.SortStableFunc(names, func(a, b string) int { return int(1e9 * (share(b) - share(a))) })
	finding := Finding{Label: "Tables", Text: "fullest:"}
	for i, name := range names {
		if i == 0 || share(name) > 0.5 {
			finding.Warning = finding.Warning || share(name) > fullShare
			finding.Text += fmt.Sprintf(" %s %s of %s,", name,
				human.Count(float64(h.Tables[name].Used)), human.Count(float64(h.Tables[name].Limit)))
		}
	}
	finding.Text = strings.TrimSuffix(finding.Text, ",")
	return finding
}

func coverageFindings(r *model.Profile) []Finding {
	var findings []Finding
	var total aggregate.Coverage
	var partial []string
	skipped, pagesOnly := map[string][]string{}, map[string][]string{}
	for _, process := range r.Processes {
		if process.Hook != aggregate.NoHook {
			total = total.Plus(process.Sampled)
		}
		switch {
		case process.Skipped != "":
			skipped[process.Skipped] = append(skipped[process.Skipped], process.String())
		case process.PagesOnly != "":
			pagesOnly[process.PagesOnly] = append(pagesOnly[process.PagesOnly], process.String())
		case process.Partial && process.HasCoverage():
			partial = append(partial, fmt.Sprintf("%s for %s of the time", process, human.Percent(process.Coverage)))
		case process.Partial:
			partial = append(partial, process.String())
		}
	}
	if note := CoverageNote(total); note != "" {
		findings = append(findings, Finding{Label: "Coverage", Text: note})
	}
	if len(partial) > 0 {
		findings = append(findings, Finding{"Partial", "sampled intermittently, to stay within -budget: " + some(partial) +
			". Allocated bytes cover only that time", false})
	}
	for _, reason := range slices.Sorted(maps.Keys(pagesOnly)) {
		findings = append(findings, Finding{Label: "Pages only", Text: some(pagesOnly[reason]) + ": " + reason})
	}
	for _, reason := range slices.Sorted(maps.Keys(skipped)) {
		findings = append(findings, Finding{Label: "Skipped", Text: some(skipped[reason]) + ": " + reason})
	}
	return findings
}

// CoverageNote says how much of the time was sampled, or nothing if nearly all of it was.
func CoverageNote(c aggregate.Coverage) string {
	if c.Share() >= wholeShare {
		return ""
	}
	return fmt.Sprintf("%s of the processes' time was sampled, and allocated bytes are of that time alone", human.Percent(c.Share()))
}

func some(names []string) string {
	if len(names) > maxNamed {
		return fmt.Sprintf("%s and %d more", strings.Join(names[:maxNamed], ", "), len(names)-maxNamed)
	}
	return strings.Join(names, ", ")
}

// Overhead gives the present cost to the costliest process and the drops so far, in a few words,
// and says whether either needs attention.
func Overhead(h *aggregate.Health) (text string, warning bool) {
	var cost, cpuRatio float64
	for _, target := range h.Targets {
		if target.Cost > cost {
			cost, cpuRatio = target.Cost, target.CPURatio
		}
	}
	var drops uint64
	for _, n := range h.Drops {
		drops += n
	}
	text = "cost " + human.Percent(cost)
	if cpuRatio > 0 {
		text += " (" + human.Percent(cpuRatio) + " of its CPU)"
	}
	return text + " · " + count(drops, "drop", "drops"), cost > costlyShare || drops > 0
}

func hasUprobes(p *model.Process) bool { return p.Hook == "uprobe" }
