// Package uprobe holds the two hooks that change nothing in a process but for the kernel's
// breakpoints: one on the allocator's functions, and one on a program's own heap USDTs.
package uprobe

import (
	"slices"

	"github.com/allocprof/allocprof/internal/binary/usdt"
	"github.com/allocprof/allocprof/internal/hook"
)

// Functions returns the hook that traps on every call of an allocator.
func (k *Kernel) Functions() hook.Hook { return &probeHook{k, "uprobe", true} }

// USDTs returns the hook for programs that do their own sampling, and emit OpenTelemetry's heap probes.
func (k *Kernel) USDTs() hook.Hook {
	k.Drop(dropNoFrees, 0)
	return &probeHook{k, "usdt", false}
}

const dropNoFrees = "usdt_without_free"

type probeHook struct {
	kernel    *Kernel
	name      string
	functions bool
}

func (h *probeHook) Traits() hook.Traits {
	return hook.Traits{Name: h.name, Traps: true, PerCall: h.functions, PerSample: h.kernel.Prices.Sample()}
}

func (h *probeHook) probes(file hook.Mapped) bool {
	if h.functions {
		return file.Allocator != nil
	}
	return len(file.USDTs) > 0 && !file.IsLibrary
}

func (h *probeHook) files(t hook.Target) []hook.Mapped {
	return slices.DeleteFunc(slices.Clone(t.Files), func(file hook.Mapped) bool { return !h.probes(file) })
}

// seesFrees is false for USDTs that lack the optional probe on free.
func (h *probeHook) seesFrees(t hook.Target) bool {
	return h.functions || slices.ContainsFunc(h.files(t), func(file hook.Mapped) bool {
		return slices.ContainsFunc(file.USDTs, func(probe usdt.Probe) bool { return probe.Name == "free" })
	})
}

// USDTs that give no live bytes serve only where nothing else would.
func (h *probeHook) Serves(t hook.Target) bool {
	return slices.ContainsFunc(t.Files, h.probes) && (h.seesFrees(t) || !t.HasAllocator())
}

func (h *probeHook) Sees(_ hook.Target, file hook.Mapped, current hook.Attachment) bool {
	if current == nil {
		return !h.probes(file) && file.Allocator == nil
	}
	return !h.probes(file) || !file.Region.Copied && current.(*attachment).covers(file.File)
}

func (h *probeHook) Examine(t hook.Target) (warnings []string, err error) {
	for _, file := range h.files(t) {
		pl := h.kernel.planOf(file.File)
		if _, err = pl.prepare(variant{functions: h.functions}); err == nil {
			err = pl.checkReachable(t, file, h.functions)
		}
		if err != nil {
			return nil, err
		}
		warnings = append(warnings, pl.warnings()...)
	}
	return warnings, nil
}

func (h *probeHook) New() hook.Attachment {
	return &attachment{Links: h.kernel.NewLinks(h.functions), hook: h}
}

// Remove attaches for a moment: only the removal of a link on the same sites takes the breakpoints
// out that a child has inherited.
func (h *probeHook) Remove(t hook.Target) (err error) {
	for _, file := range h.files(t) {
		if err := h.kernel.planOf(file.File).repairCopy(t, file); err != nil {
			return err
		}
	}
	if t.Inherited && t.Carries == h.name {
		links := h.kernel.NewLinks(h.functions)
		err = links.Attach(t, h.files(t), hook.Settings{})
		links.Stop()
		links.Detach()
	}
	return err
}

type attachment struct {
	*Links
	hook    *probeHook
	noFrees bool
}

func (a *attachment) Update(t hook.Target, settings hook.Settings) (hook.Outcome, error) {
	if err := a.Attach(t, a.hook.files(t), settings); err != nil {
		return hook.Outcome{}, err
	}
	noFrees := !a.hook.seesFrees(t)
	if noFrees && !a.noFrees {
		a.kernel.Drop(dropNoFrees, 1)
		a.kernel.Warn("frees "+t.Comm, t.Name+" has heap USDTs for allocations but none for frees, so it has no live bytes: build it with otel_memory:free")
	}
	a.noFrees = noFrees
	a.Start(settings.Window || noFrees)
	return hook.Outcome{}, nil
}
