package loader

import (
	"os"
	"strings"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"
)

func isNUMABalancingEnabled() bool {
	setting, err := os.ReadFile("/proc/sys/kernel/numa_balancing")
	return err == nil && strings.TrimSpace(string(setting)) != "0"
}

// makeUprobesSleepable lets the uprobe programs fault in the stack that they copy. NUMA balancing
// makes resident pages inaccessible until their next fault, which other programs cannot take.
// It needs Linux 6.1. mayTailCall is the result of canSleepableProgramsTailCall.
func (s *Sampler) makeUprobesSleepable(mayTailCall bool) error {
	for _, name := range []string{bpfProgOnSession, bpfProgOnProbe} {
		program := s.spec.Programs[name]
		program.Flags |= unix.BPF_F_SLEEPABLE
		for i, instruction := range program.Instructions {
			if !mayTailCall && instruction.Reference() == bpfMapNoPrograms {
				program.Instructions[i] = asm.LoadImm(instruction.Dst, 0, asm.DWord)
			}
		}
	}
	if err := s.spec.Variables[bpfVarIsTailCallUnreachable].Set(!mayTailCall); err != nil {
		return err
	}
	return s.spec.Variables[bpfVarAreUprobesSleepable].Set(true)
}

// canSleepableProgramsTailCall reports whether the verifier lets one refer to a program array.
func canSleepableProgramsTailCall() bool {
	array, err := ebpf.NewMap(&ebpf.MapSpec{Type: ebpf.ProgramArray, KeySize: 4, ValueSize: 4, MaxEntries: 1})
	if err != nil {
		return false
	}
	defer array.Close()
	program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.Kprobe, Flags: unix.BPF_F_SLEEPABLE, License: "MIT",
		Instructions: asm.Instructions{
			asm.LoadMapPtr(asm.R2, array.FD()), asm.Mov.Imm(asm.R3, 0), asm.FnTailCall.Call(),
			asm.Mov.Imm(asm.R0, 0), asm.Return(),
		},
	})
	if err != nil {
		return false
	}
	program.Close()
	return true
}
