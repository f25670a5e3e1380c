package loader

import (
	"debug/elf"
	"errors"
	"fmt"
	"math"
	"os/exec"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestIntegerMathsMatchesFloatingPoint(t *testing.T) {
	printed := testenv.Run(t, testenv.Build(t, "testdata/maths.c", "-Wno-unknown-pragmas"))
	if printed == "" {
		t.Fatal("nothing was printed")
	}
	for line := range strings.Lines(printed) {
		var random, interval, countdown, size, weight float64
		if _, err := fmt.Sscan(line, &random, &interval, &countdown, &size, &weight); err != nil {
			t.Fatalf("%q: %v", line, err)
		}
		// The logarithm has 24 fraction bits, and the weight 16.
		exact := -math.Log((2*random+1)/(1<<33)) * interval
		if slack := interval / (1 << 22); countdown < exact-slack || countdown > exact+1+slack {
			t.Errorf("%s: the countdown should be ceil(%v)", line, exact)
		}
		if exact := size / -math.Expm1(-size/interval); math.Abs(weight/(1<<16)-exact) > exact*1e-6+1.0/(1<<16) {
			t.Errorf("%s: the weight should be %v", line, exact)
		}
	}
}

func TestUprobeProgramsAvoidThePrivateStack(t *testing.T) {
	spec, err := loadBpf()
	if err != nil {
		t.Fatal(err)
	}
	for name, program := range spec.Programs {
		if program.SectionName != "uprobe" {
			continue
		}
		tailCalls := slices.ContainsFunc(program.Instructions, func(i asm.Instruction) bool {
			return i.IsBuiltinCall() && i.Constant == int64(asm.FnTailCall)
		})
		if !tailCalls {
			t.Errorf("%s makes no tail call", name)
		}
		for _, instruction := range program.Instructions {
			if m := spec.Maps[instruction.Reference()]; m != nil && (m.Type == ebpf.PerCPUArray || m.Type == ebpf.PerCPUHash) {
				t.Errorf("%s uses the per-CPU map %s, and uprobe programs can be preempted", name, m.Name)
			}
		}
	}
}

// probePool starts testdata/blocks.c, and probes its pool.
func probePool(t *testing.T, config Config) (*Sampler, *Process, *testenv.Program) {
	testenv.Root(t)
	binary := testenv.Build(t, "testdata/blocks.c")
	program := testenv.StartProgram(t, exec.Command(binary))
	file, err := objfile.Open(binary)
	must(t, err)
	t.Cleanup(func() { file.Close() })
	offsets := map[string]uint64{}
	for symbol := range file.Symbols(elf.SHT_SYMTAB) {
		offsets[string(symbol.Name)], _ = file.Offset(symbol.Addr)
	}
	s, err := Load(config)
	must(t, err)
	t.Cleanup(func() { s.Close() })
	probes, err := s.Prepare([]Site{
		{Action: Alloc, Offset: offsets["pool_get"], SizeArg: 1, ReturnProbe: true},
		{Action: Free, Offset: offsets["pool_put"], PointerArg: 1},
	}, nil)
	must(t, err)
	p, err := s.NewProcess(program.Process.Pid)
	must(t, err)
	t.Cleanup(func() { p.Detach() })
	must(t, p.Attach(probes, file.OS(), program.Process.Pid))
	p.Start(Sampling{})
	return s, p, program
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestFullLiveSetIsCountedAndMakesNoLeak(t *testing.T) {
	s, _, program := probePool(t, Config{Interval: 4096, LiveBlocks: 30})
	program.Advance("allocated")
	program.Advance("freed")
	live, untracked := map[Block]bool{}, uint64(0)
	s.Drain(time.Now(), func(event Event) {
		if sample, ok := event.(*Sample); ok && sample.Untracked {
			untracked++
		} else if ok {
			live[sample.Block] = true
		} else {
			delete(live, event.(*Freed).Block)
		}
	})
	if len(live) != 0 || untracked != 70 || s.Drops()["live_set_full"] != 70 {
		t.Errorf("%d blocks look live and %d are untracked; drops: %v", len(live), untracked, s.Drops())
	}
}

func TestStopEmptiesTheLiveSet(t *testing.T) {
	s, p, program := probePool(t, Config{Interval: 4096})
	program.Advance("allocated")
	count := func() (n int) {
		must(t, s.SweepLive(func(*Process, Block) { n++ }))
		return n
	}
	if n := count(); n != 100 {
		t.Fatalf("%d blocks are live, want 100", n)
	}
	p.Stop()
	var key bpfBlockKey
	if !s.NeedsSweep() || count() != 0 || s.shared[bpfMapLive].NextKey(nil, &key) == nil {
		t.Error("blocks outlived Stop")
	}
	s.Drain(time.Now(), func(event Event) {
		if !event.(*Sample).Untracked {
			t.Error("a sample from before Stop waits for a free that will not come")
		}
	})
}

func TestStopUntiesTheSlotFromItsProcess(t *testing.T) {
	s, p, _ := probePool(t, Config{Interval: 4096})
	must(t, errors.Join(s.Follow(p.pid), p.anchor(p.pid)))
	slot := func() int32 {
		var entry bpfFollowed
		must(t, s.shared[bpfMapFollowed].Lookup(uint32(p.pid), &entry))
		return entry.Slot
	}
	before := slot()
	if p.Stop(); before != int32(p.slot) || slot() != -1 {
		t.Errorf("the slot was %d and is %d", before, slot())
	}
}

func TestCutOffNeedsNoDrain(t *testing.T) {
	_, p, program := probePool(t, Config{Interval: 4096})
	p.CutOffAfter(50*time.Microsecond, Traps[time.Duration]{}, time.Microsecond)
	program.Advance("allocated")
	testenv.Eventually(t, "the cut-off", func() bool {
		p.mu.Lock()
		defer p.mu.Unlock()
		return p.detached
	})
	before := p.Counts()
	if program.Advance("freed"); !p.CutOff() || p.Counts() != before {
		t.Errorf("probes fired after the cut-off: %+v, then %+v", before, p.Counts())
	}
}
