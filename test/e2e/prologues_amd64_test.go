package e2e

import (
	"fmt"
	"testing"

	"golang.org/x/sys/cpu"

	"github.com/allocprof/allocprof/internal/testenv"
)

func startPrologues(t *testing.T) *testenv.Program {
	if !cpu.X86.HasAVX || !cpu.X86.HasBMI2 {
		testenv.Missing(t, "a processor with AVX and BMI2")
	}
	return start(t, build(t, "prologues_amd64.c"))
}

func TestInlineHookMovesVEXInstructions(t *testing.T) {
	for _, name := range []string{"after_vzeroupper", "after_load", "after_rotation"} {
		t.Run(name, func(t *testing.T) {
			program := startPrologues(t)
			s := attach(t, program.Process.Pid, exact(1, "-hook", "inline", "-allocator", "malloc="+name)...)
			program.Advance("done")
			if got := s.stop().under("calls_" + name).total("inuse_space"); got != 10*mib {
				t.Errorf("got %d bytes, want 10 MiB\n%s", got, s.log())
			}
		})
	}
}

func TestInlineHookRefusesAnUnknownInstruction(t *testing.T) {
	program := startPrologues(t)
	result := invoke(t, "-p", fmt.Sprint(program.Process.Pid), "-d", "1ms", "-hook", "inline", "-allocator", "malloc=with_unknown,free=free")
	checkRefusal(t, result, "with_unknown", "at +9 (d5 18 01 c8", "unknown instruction")
	program.Advance("done")
}
