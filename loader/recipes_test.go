package loader

import (
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestOldKernelsGetProgramsWithoutRecipes(t *testing.T) {
	testenv.Root(t)
	s := &Sampler{config: Config{Interval: 512 << 10, LiveBlocks: 1024}, types: btf.NewCache()}
	if err := s.configure(); err != nil {
		t.Fatal(err)
	}
	s.configureRecipes(false, 1)
	for name, program := range s.spec.Programs {
		if slices.ContainsFunc(program.Instructions, func(in asm.Instruction) bool {
			// On arm64, a program that has functions must have no tail call.
			return in.Reference() == "capture" || in.IsBuiltinCall() && (in.Constant == int64(asm.FnLoop) || in.Constant == int64(asm.FnTailCall))
		}) {
			t.Errorf("%s still has a call that Linux 5.15 may refuse", name)
		}
	}
	loaded, err := ebpf.NewCollectionWithOptions(s.spec, ebpf.CollectionOptions{Cache: s.types})
	if err != nil {
		t.Fatal(err)
	}
	loaded.Close()
	if err := s.SetRecipe(1, []byte{1}); err == nil || !strings.Contains(err.Error(), "Linux 6.1") {
		t.Errorf("SetRecipe gave %v", err)
	}
}
