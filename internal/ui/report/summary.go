package report

import (
	"fmt"
	"io"
	"math"
	"strings"

	"github.com/charmbracelet/x/ansi"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

const (
	summaryWidth = 100
	// The peak's stacks are listed only if the heap has since shrunk by this factor.
	peakFactor = 1.25
)

// Summary writes the end of a run as plain text: the account of RSS, leak suspects, the top stacks, and the sampler's
// report on itself. What a process held when it exited counts as live.
func (o Options) Summary(w io.Writer, source model.Source) error {
	r, err := o.Choose(model.TakeWith(source, aggregate.SnapshotOptions{Lifetimes: true, LiveAtExit: true, Resident: true}))
	if err != nil {
		return err
	}
	return o.WriteText(w, r)
}

// StatusLine says in under 80 columns how a run is going. It names no stacks, so it is cheap.
func StatusLine(source model.Source) string {
	snapshot, health := source.Snapshot(aggregate.SnapshotOptions{Resident: true}), source.Health()
	var live, rate, resident float64
	for _, process := range snapshot.Processes {
		for _, site := range process.Sites {
			live, rate, resident = live+site.Live.Bytes, rate+site.AllocRate, resident+site.Resident.Bytes
		}
	}
	overhead, _ := Overhead(&health)
	figures := fmt.Sprintf("live %s · allocating %s/s", human.Bytes(live), human.Bytes(rate))
	if blocks, _ := model.Split(snapshot); resident > 0 && len(blocks.Processes) == 0 {
		figures = "resident " + human.Bytes(resident)
	}
	return fmt.Sprintf("%s · %s · %s", span(snapshot.Time.Sub(snapshot.Start)), figures, overhead)
}

// WriteText writes a profile as Summary does, with the default Options.
func WriteText(w io.Writer, r *model.Profile) error { return Options{}.WriteText(w, r) }

// WriteText writes what Choose has returned as Summary does.
func (o Options) WriteText(w io.Writer, r *model.Profile) error {
	if r.Kind == model.KindRetainers {
		return writeHolders(w, r)
	}
	s := summary{Options: o, report: r, groups: o.Groups(r), total: r.Total(), numbers: map[model.Key]int{}}
	if r.HasThreads() || o.ByThread {
		s.threadName = r.ThreadNames()
	}
	s.writeNotices()
	s.account()
	s.headline()
	s.suspects()
	for i, measure := range s.sections() {
		if s.top(measure); i == 0 {
			s.threads(measure)
		}
	}
	s.findings()
	_, err := io.WriteString(w, s.String())
	return err
}

type summary struct {
	strings.Builder
	Options
	report     *model.Profile
	groups     []*model.Group
	total      *model.Row
	hasAccount bool
	// threadName is nil where threads are not worth naming.
	threadName func(*model.Row) string
	// numbers has the rows written so far.
	numbers map[model.Key]int
}

func (s *summary) line(format string, args ...any) {
	s.WriteString(strings.TrimRight(fmt.Sprintf(format, args...), " ") + "\n")
}

func (s *summary) title(what, whose string) {
	if r := s.report; r.Time.After(r.Start) && !r.Start.IsZero() {
		s.line("%s of %s over %s", what, whose, Elapsed(r))
	} else {
		s.line("%s of %s", what, whose)
	}
}

func (s *summary) writeNotices() {
	notices := listNotices(s.report)
	for _, notice := range notices {
		s.line("%s", ansi.Wrap(notice.Text, summaryWidth, ""))
	}
	if len(notices) > 0 {
		s.line("")
	}
}

func (s *summary) account() {
	account := AccountOf(s.report)
	if account == nil {
		return
	}
	s.hasAccount = true
	s.title("Memory", account.Of)
	s.line("  %-18s %9s %9s", "", "now", "change")
	for _, line := range append([]AccountLine{account.Total}, account.Parts...) {
		s.line("  %s", ansi.Truncate(line.Text(), summaryWidth-2, "…"))
	}
	for _, text := range append(account.Notes, account.Cause) {
		s.line("%s", ansi.Wrap(text, summaryWidth, ""))
	}
	if account.Next != "" {
		s.line("Next: %s", account.Next)
	}
}

func (s *summary) headline() {
	r := s.report
	if r.HasOnlyPages() {
		if !s.hasAccount {
			s.title("Memory", r.Title())
		}
		return
	}
	if s.hasAccount {
		s.line("")
	}
	what := "Heap"
	if r.Compared != nil {
		what = r.Compared.Title()
	}
	s.title(what, r.Title())
	inTurn := r.RanInTurn()
	for _, measure := range r.Measures {
		if measure.OfPages {
			continue
		}
		total, note := *measure.Of(s.total), ""
		if measure == model.Peak && total.Bytes > 0 && r.PeakTime.After(r.Start) {
			note = ", after " + span(r.PeakTime.Sub(r.Start))
		}
		label := measure.Label
		if measure == model.Live && inTurn != nil {
			label = inTurn.Label()
		}
		amount := Amount(total)
		if measure == model.Peak && total.Bytes > 0 && len(ListOverBudget(r)) > 0 {
			amount = "at least " + amount
		} else if (measure == model.Live || measure == model.Peak) && IsLiveHeapMissing(r) {
			s.line("  %-12s not measured", strings.ToLower(label))
			continue
		}
		if measure == model.Changed {
			amount = SignedAmount(total)
		} else if !measure.HasInterval() {
			amount = human.Bytes(total.Bytes)
		}
		if !r.Compared.OfPages() {
			amount += " in " + blocks(total)
		}
		s.line("  %-12s %s%s", strings.ToLower(label), amount, note)
	}
	if inTurn != nil {
		s.line("%s", ansi.Wrap(inTurn.Note(), summaryWidth, ""))
	}
	if r.Running() && s.total.Allocated.Bytes == 0 {
		s.line("\nNo allocation was sampled. %s", AdviceForNoSample(r))
	}
}

func blocks(e aggregate.Estimate) string {
	return count(int64(math.Round(e.Objects)), "block", "blocks")
}

func (s *summary) findings() {
	const indent = 13
	if findings := listSamplerFindings(s.report); len(findings) > 0 {
		s.line("\n%s", map[string]string{"heap": "Sampler", "diff": "Notes", "retainers": "Notes"}[s.report.Subject()])
		for _, finding := range findings {
			if finding.Warning {
				finding.Text = "WARNING: " + finding.Text
			}
			s.line("  %-*s%s", indent-2, strings.ToLower(finding.Label),
				strings.ReplaceAll(ansi.Wrap(finding.Text, summaryWidth-indent, ""), "\n", "\n"+strings.Repeat(" ", indent)))
		}
	}
	s.line("\n%s", ansi.Wrap(Scope(s.report), summaryWidth, ""))
}
