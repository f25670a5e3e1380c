package loader

import (
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
)

// maxRecipes limits the processes that have one.
const maxRecipes = 4096

// recipes holds each output until its sample comes, which another thread's may do first.
type recipes struct {
	supported bool
	pending   []capture
	// taken is the last sample's, and its memory is used again.
	taken []byte
}

type capture struct {
	time, sp uint64
	output   []byte
}

// SetRecipe has a followed process's samples save what its runtimes need, as Captured. Its future
// children do so too, and exec ends it. program is in the form of bpf/recipe.h; nil removes it.
func (s *Sampler) SetRecipe(pid int, program []byte) error {
	var recipe bpfRecipe
	switch {
	case program == nil:
		s.remove(s.shared[bpfMapRecipes], uint32(pid))
		return nil
	case !s.recipes.supported:
		return errors.New("reading them at a probe or a page fault needs Linux 6.1")
	case copy(unsafe.Slice((*byte)(unsafe.Pointer(&recipe)), unsafe.Sizeof(recipe)), program) < len(program):
		return fmt.Errorf("a recipe has at most %d instructions", len(recipe.Instructions))
	}
	if err := s.shared[bpfMapRecipes].Update(uint32(pid), &recipe, ebpf.UpdateAny); err != nil {
		return fmt.Errorf("add it to a table of %d processes: %w", maxRecipes, err)
	}
	return nil
}

// configureRecipes cuts them out for a kernel before 6.1. That may lack bpf_loop and, on arm64,
// refuses a program that has both functions and tail calls.
func (s *Sampler) configureRecipes(supported bool, cpus int) {
	const workspacesPerCPU = 4
	s.spec.Maps[bpfMapWorkspaces].MaxEntries = uint32(workspacesPerCPU * cpus)
	table := s.spec.Maps[bpfMapRecipes]
	table.MaxEntries, s.recipes.supported = maxRecipes, supported
	s.spec.Maps[bpfMapSeenHashes].MaxEntries = 1
	if supported {
		return
	}
	table.MaxEntries, table.Flags = 1, 0
	for _, program := range s.spec.Programs {
		removeLoops(program)
		removeTailCalls(program)
	}
}

// removeLoops removes every call of bpf_loop, and the functions that exist for one. Besides a recipe,
// only the sum of per-CPU RSS counters uses it, and those came in Linux 6.2.
func removeLoops(program *ebpf.ProgramSpec) {
	removed := []string{"capture", "run_step", "add_remainders"}
	var function string
	program.Instructions = slices.DeleteFunc(program.Instructions, func(in asm.Instruction) bool {
		function = cmp.Or(in.Symbol(), function)
		return slices.Contains(removed, function)
	})
	for i, in := range program.Instructions {
		isRemoved := slices.Contains(removed, in.Reference())
		switch {
		case in.IsFunctionCall() && isRemoved, in.IsBuiltinCall() && in.Constant == int64(asm.FnLoop):
			program.Instructions[i] = asm.Mov.Imm(asm.R0, 0)
		case in.IsLoadOfFunctionPointer() && isRemoved:
			program.Instructions[i] = asm.LoadImm(in.Dst, 0, asm.DWord)
		}
	}
}

// removeTailCalls is safe on kernels that have no private stacks, which the calls exist to avoid.
func removeTailCalls(program *ebpf.ProgramSpec) {
	for i, in := range program.Instructions {
		if in.IsBuiltinCall() && in.Constant == int64(asm.FnTailCall) {
			program.Instructions[i] = asm.Mov.Imm(asm.R0, 0)
		}
	}
}

func (r *recipes) keep(record []byte) {
	const maxPending = 256 // a sample may have been dropped
	if len(r.pending) == maxPending {
		r.pending = slices.Delete(r.pending, 0, maxPending/2)
	}
	var e *bpfCaptureEvent // the record is shorter
	machine := record[unsafe.Offsetof(e.Machine):]
	output := append(r.taken[:0], machine[unsafe.Offsetof(e.Machine.Output):]...)
	sp := binary.NativeEndian.Uint64(machine[unsafe.Offsetof(e.Machine.State.StackPointer):])
	r.pending, r.taken = append(r.pending, capture{as[bpfEvent](record).Time, sp, output}), nil
}

// take returns the output for a sample's stack_copy.
func (r *recipes) take(time uint64, stack []byte) []byte {
	sp := as[bpfStackCopy](stack).Registers[spWord]
	for i, c := range slices.Backward(r.pending) {
		if c.time == time && c.sp == sp {
			r.pending, r.taken = slices.Delete(r.pending, i, i+1), c.output
			return c.output
		}
	}
	return nil
}
