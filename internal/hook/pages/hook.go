// Package pages is the hook that samples the pages which become resident. It needs no allocator, and
// runs beside whichever hook sees a process's allocations. docs/pages.md has the method.
//
// The kernel reports what may have made a page resident. A Table takes that at its word, and a Check
// then reads in pagemap whether the page is there, and for how long.
package pages

import (
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/loader"
)

// What the BPF program adds to a fault, and to one that is sampled.
const perFault, perSample = 120 * time.Nanosecond, 3 * time.Microsecond

// Blind says what is missed where only faults can be seen.
const Blind = "pages that are populated, locked or moved by a system call are [unexplained]"

type pageHook struct{ sampler *loader.Sampler }

// Start puts the programs on the kernel's events. They ignore a process until it is attached.
// blind is as for loader.Sampler.StartPages.
func Start(sampler *loader.Sampler) (h hook.Hook, blind, err error) {
	if blind, err = sampler.StartPages(); err != nil {
		return nil, nil, err
	}
	return pageHook{sampler}, blind, nil
}

func (pageHook) Traits() hook.Traits {
	return hook.Traits{Name: aggregate.NoHook, PerSample: perSample, PerAllocation: perFault}
}

func (pageHook) Serves(hook.Target) bool                             { return true }
func (pageHook) Sees(hook.Target, hook.Mapped, hook.Attachment) bool { return true }
func (pageHook) Examine(hook.Target) ([]string, error)               { return nil, nil }
func (h pageHook) New() hook.Attachment                              { return &attachment{sampler: h.sampler} }

// Remove is for a child, which the kernel samples from its fork.
func (h pageHook) Remove(t hook.Target) error {
	h.sampler.IgnorePages(t.Process.PID)
	return nil
}

// attachment is one entry in a table of the kernel's, so all its methods are quick.
type attachment struct {
	sampler *loader.Sampler
	pid     int
}

func (a *attachment) Update(t hook.Target, _ hook.Settings) (hook.Outcome, error) {
	a.pid = t.Process.PID
	return hook.Outcome{}, a.sampler.SamplePages(a.pid)
}

func (a *attachment) Stop() { a.sampler.IgnorePages(a.pid) }

// A fault costs what it does whether or not it is sampled, so there is nothing to limit.
func (*attachment) Limit(time.Duration)   {}
func (*attachment) Usage() hook.Usage     { return hook.Usage{} }
func (*attachment) Detach() time.Duration { return 0 }
