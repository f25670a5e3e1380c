package hook

import (
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/loader"
)

// Env is what the engine gives to its hooks.
type Env struct {
	// Sampler is nil if BPF may not be used.
	Sampler *loader.Sampler
	Reporter
	// Release detaches in the background, and calls done once the engine has read the last events.
	Release func(detach, done func())
	// AfterEvents calls f once the engine has read every event up to now.
	AfterEvents func(f func())
	// Wake has the Stream looked at soon.
	Wake func()
}

// Set is the hooks of a run.
type Set struct {
	// Allowed is in order of preference. Others are never chosen, but a process may carry one.
	Allowed, Others []Hook
	// Pages, if set, runs on every process beside its chosen hook. Its attachments must be quick.
	// Otherwise NoPages says why.
	Pages   Hook
	NoPages error
	// Stream brings the events that do not come from the kernel.
	Stream Stream
}

// Choose returns the first hook that serves the target and has not declined it, or nil.
func (s Set) Choose(t Target, declined []Hook) Hook {
	for _, h := range s.Allowed {
		if !slices.Contains(declined, h) && h.Serves(t) {
			return h
		}
	}
	return nil
}

// Named returns a hook of that name, which must be in the set.
func (s Set) Named(name string) Hook {
	all := slices.Concat(s.Allowed, s.Others)
	return all[slices.IndexFunc(all, func(h Hook) bool { return h.Traits().Name == name })]
}

// MakeWay takes every other hook out of the target, since two may not share an allocator's code.
func (s Set) MakeWay(t Target, name string) error {
	done := []string{name}
	for _, h := range slices.Concat(s.Allowed, s.Others) {
		if other := h.Traits().Name; !slices.Contains(done, other) {
			done = append(done, other)
			if err := h.Remove(t); err != nil {
				return fmt.Errorf("take out the %s hook, to make way for the %s hook: %w", other, name, err)
			}
		}
	}
	return nil
}
