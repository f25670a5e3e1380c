package report

import (
	"fmt"
	"math"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
)

// Growth of under leastGrowth, or under leastGrowthShare of the total, has no cause worth naming.
const leastGrowth, leastGrowthShare = 4 << 20, 0.02

// Account is the account of RSS as every view words it.
type Account struct {
	// Of says whose it is, which may be fewer processes than the profile has.
	Of    string      `json:"of"`
	Total AccountLine `json:"total"`
	// Parts add up to the Total, but for those that are Inner.
	Parts []AccountLine `json:"parts"`
	Notes []string      `json:"notes,omitempty"`
	Cause string        `json:"cause"`
	// Next is the command for the next depth, if there is one.
	Next string `json:"next,omitempty"`
}

// AccountLine is one part of it.
type AccountLine struct {
	Key    string  `json:"key"`
	Label  string  `json:"label"`
	Bytes  float64 `json:"bytes"`
	Change float64 `json:"change"`
	Margin float64 `json:"margin"`
	// Inner is set for a part of the line above.
	Inner bool `json:"inner,omitempty"`
	// Behind names the function that has the most of it.
	Behind string `json:"behind,omitempty"`
}

// AccountOf returns nil for a profile that has no pages.
func AccountOf(r *model.Profile) *Account {
	all := r
	r = r.Accounted()
	a := r.Account()
	if a == nil {
		return nil
	}
	line := func(key, label string, part model.Part) AccountLine {
		return AccountLine{Key: key, Label: label, Bytes: math.Round(part.Now.Bytes), Change: math.Round(part.Change), Margin: math.Round(part.Now.Margin())}
	}
	account := &Account{Of: r.Title(), Total: line("rss", "RSS", a.Total)}
	add := func(l AccountLine, behind string) {
		if l.Behind = behind; l.Bytes != 0 || l.Change != 0 {
			account.Parts = append(account.Parts, l)
		}
	}
	inner := func(l AccountLine) AccountLine {
		l.Inner = true
		return l
	}
	add(line("heap", "allocator's pages", a.Heap), "")
	add(inner(line("live", "live blocks", a.Live)), attributeBlocks(r, fairShare))
	add(inner(line("overhead", "headers, padding", a.Overhead)), "")
	add(inner(line("kept", "free, but kept", a.Kept)), "")
	if a.Live.Change+a.Kept.Change > 0 {
		add(inner(line("unhooked", "older, or unseen", a.Unhooked)), "")
	}
	add(line("runtime", labelRuntimeHeaps(r), a.Runtime), "")
	add(line("anon", "other anonymous", a.Anon), attributePages(r, a, aggregate.AnonMemory, fairShare))
	add(line("stack", "stacks", a.Stacks), attributePages(r, a, aggregate.StackMemory, fairShare))
	add(line("shared", "shared memory", a.Shared), attributePages(r, a, aggregate.SharedMemory, fairShare))
	add(line("files", "files", a.Files), "")
	add(line("allocprof", "allocprof's hook", a.Profiler), "")
	add(line("before_attach", "before the attach", a.Before), "")
	add(line("unexplained", "unexplained", a.Unexplained), "")

	note := func(bytes float64, format string) {
		if bytes >= max(leastGrowth, leastGrowthShare*a.Total.Now.Bytes) {
			account.Notes = append(account.Notes, fmt.Sprintf(format, human.Bytes(bytes)))
		}
	}
	if a.Several {
		account.Total.Label = "RSS without files"
	}
	note(a.Duplicate, "Pages that processes share count once, which leaves out %s.")
	note(a.Copied, "%s of the growth is copy-on-write after a fork.")
	note(a.Swap.Now.Bytes, "%s more is in swap.")
	if sampled := a.Heap.Now.Plus(a.Runtime.Now).Plus(a.Anon.Now).Plus(a.Stacks.Now).Plus(a.Shared.Now); a.Excess > 2*sampled.Margin() {
		note(a.Excess, "%s of the sampled pages were given back unseen, or only read; all stacks are scaled down alike.")
	}
	if a.LiveElsewhere > a.Live.Change {
		note(a.LiveElsewhere, "%s more of live blocks were never written or lie in older pages, so they explain no growth.")
	}
	if note := exitNote(r, all); note != "" {
		account.Notes = append(account.Notes, note)
	}
	account.Cause, account.Next = cause(r, a)
	return account
}

func exitNote(accounted, all *model.Profile) string {
	measured := slices.DeleteFunc(slices.Clone(all.Processes), func(p *model.Process) bool { return p.Account == nil })
	switch exited := accounted.Processes[0].Exited; {
	case exited && len(accounted.Processes) > 1:
		return "These processes ran together and had grown most. Each counts as it was at its exit."
	case len(measured) == len(accounted.Processes):
		return ""
	case exited:
		return "This is the process that had grown most at its exit."
	}
	return "Processes that have exited are left out."
}

// Text gives a line's figures in columns, and what is behind them.
func (l AccountLine) Text() string {
	label, margin := l.Label, ""
	if l.Inner {
		label = "  " + label
	}
	if l.Margin > 0 {
		margin = "± " + human.Bytes(l.Margin)
	}
	return fmt.Sprintf("%-18s %9s %9s %-10s %s", label, human.Bytes(l.Bytes), Change(l.Change), margin, l.Behind)
}
