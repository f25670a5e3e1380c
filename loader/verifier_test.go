package loader

import (
	"cmp"
	"fmt"
	"maps"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"

	"github.com/allocprof/allocprof/internal/testenv"
)

// Verifiers differ in how many paths they prune, and give up at a million instructions. A program
// that is cheap on the kernels that we run will pass on those that we do not, and loads quickly.
func TestProgramsAreCheapToVerify(t *testing.T) {
	testenv.Root(t)
	const limit = 50_000
	s := &Sampler{config: Config{Interval: 512 << 10, LiveBlocks: 1024}, types: btf.NewCache()}
	if err := s.configure(); err != nil {
		t.Fatal(err)
	}
	for name := range s.spec.Programs {
		spec := s.spec.Copy()
		maps.DeleteFunc(spec.Programs, func(other string, _ *ebpf.ProgramSpec) bool { return other != name })
		loaded, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{
			Cache: s.types, Programs: ebpf.ProgramOptions{LogLevel: ebpf.LogLevelStats},
		})
		if err != nil {
			t.Errorf("%s: %v", name, explain("load BPF", err))
			continue
		}
		log := loaded.Programs[name].VerifierLog
		loaded.Close()
		var processed int
		_, count, _ := strings.Cut(log, "processed ")
		if _, err := fmt.Sscan(count, &processed); err != nil || processed > limit {
			t.Errorf("%s: want at most %d instructions processed: %s", name, limit, log)
		}
		t.Logf("%s: %d instructions processed", name, processed)
	}
}

// On Linux 6.1 the frames of a chain of calls, each rounded up to 32 bytes, must fit in 512.
func TestProgramsFitTheStackOfOlderKernels(t *testing.T) {
	spec, err := loadBpf()
	if err != nil {
		t.Fatal(err)
	}
	for name, program := range spec.Programs {
		frames, callees, function := map[string]int{}, map[string][]string{}, ""
		var previous asm.Instruction
		for _, in := range program.Instructions {
			function = cmp.Or(in.Symbol(), function)
			if in.IsFunctionReference() {
				callees[function] = append(callees[function], in.Reference())
			}
			depth := 1
			if in.OpCode.Mode() == asm.MemMode && (in.Dst == asm.RFP || in.Src == asm.RFP) {
				depth = -int(in.Offset)
			} else if previous.OpCode.ALUOp() == asm.Mov && previous.Src == asm.RFP && in.Dst == previous.Dst {
				depth = -int(in.Constant)
			}
			frames[function], previous = max(frames[function], (depth+31)&^31), in
		}
		var measureChain func(function string) int
		measureChain = func(function string) int {
			deepest := 0
			for _, callee := range callees[function] {
				deepest = max(deepest, measureChain(callee))
			}
			return frames[function] + deepest
		}
		if total := measureChain(name); total == 0 || total > 512 {
			t.Errorf("%s has frames of %v bytes", name, frames)
		}
	}
}
