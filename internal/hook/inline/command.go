package inline

import (
	"debug/elf"
	"errors"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

// errLinkedIn marks a program that preloading does not reach, and that suits an injection.
type errLinkedIn struct{ error }

// Prepare arranges for a command to have the hook from its first allocation. It returns the command's
// environment, and whether InjectHeld must follow. The error says why there is no such way.
func (h *Hook) Prepare(program string, env []string) (_ []string, inject bool, err error) {
	h.command.Store(true)
	endpoint, err := h.settings.Server.Listen(nil) // it stays open until the server closes
	if err != nil {
		return env, false, err
	}
	if len(h.functions) > 0 {
		return env, false, errors.New("a preloaded library does not reach the functions that -allocator names")
	}
	settings := h.settings
	settings.Address = endpoint.Address
	preloaded, err := Preload(program, env, settings)
	if _, linkedIn := errors.AsType[errLinkedIn](err); linkedIn {
		return env, true, nil
	} else if err != nil {
		return env, false, err
	}
	h.preloading.Store(true)
	return preloaded, false, nil
}

// suitsInjection holds for a program with jemalloc or its like linked in. Some of those copy their
// code to huge pages as they start, which a jump survives and a breakpoint does not.
func suitsInjection(program *objfile.File, linkedIn *allocator.Allocator) bool {
	hasThreadPointer := slices.ContainsFunc(program.ELF.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP || p.Type == elf.PT_TLS })
	return linkedIn != nil && linkedIn.IsReplacement() && hasThreadPointer && !usesSanitizer(program) && program.ELF.Machine == ownFile().ELF.Machine
}

// InjectHeld is Inject for a command that this OS thread holds at its start.
func InjectHeld(pid int) error {
	p, err := proc.Open(pid)
	if err != nil {
		return err
	}
	defer p.Close()
	return inject(p, nil, nil, ptrace.WithHeld)
}
