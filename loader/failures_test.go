package loader

import (
	"os"
	"testing"
	"time"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestCutOffOutlivesItsAlarms(t *testing.T) {
	s, p, program := probePool(t, Config{Interval: 4096})
	must(t, s.alarms.Close())
	testenv.Eventually(t, "the error", func() bool { return s.TakeError() != nil })
	if p.CutOff() || s.TakeError() != nil || s.Drops()["sampler_error"] != 1 {
		t.Fatalf("cut off is %v, and the drops are %v", p.CutOff(), s.Drops())
	}
	p.CutOffAfter(50*time.Microsecond, Traps[time.Duration]{}, time.Microsecond)
	program.Advance("allocated")
	testenv.Eventually(t, "the cut-off", p.CutOff)
}

func TestCloseIsNoFailure(t *testing.T) {
	testenv.Root(t)
	s, err := Load(Config{Interval: 4096})
	must(t, err)
	must(t, s.Close())
	must(t, s.TakeError())
}

func TestZeroValuesAreRefused(t *testing.T) {
	s, p, _ := probePool(t, Config{Interval: 4096})
	second := func(_ any, err error) error { return err }
	empty, err := s.Prepare(nil, nil)
	must(t, err)
	for what, err := range map[string]error{
		"Config":     second(Load(Config{})),
		"RingBytes":  second(Load(Config{Interval: 1, RingBytes: 5000})),
		"Site":       second(s.Prepare([]Site{{}}, nil)),
		"Action":     second(s.Prepare([]Site{{Action: -1, Offset: 1}}, nil)),
		"Operand":    second(s.Prepare([]Site{{Action: USDTFree, Offset: 1, Operands: []Operand{{}}}}, nil)),
		"NewProcess": second(s.NewProcess(0)),
		"Follow":     s.Follow(0),
		"Probes":     p.Attach(&Probes{}, os.Stdin, p.pid),
		"file":       p.Attach(empty, nil, p.pid),
		"thread":     p.Attach(empty, os.Stdin, 0),
		"Reanchor":   p.Reanchor(0),
	} {
		if err == nil {
			t.Errorf("%s: no error", what)
		}
	}
}

func TestFullTableOfCallsIsCountedAndFreed(t *testing.T) {
	s, p, program := probePool(t, Config{Interval: 4096})
	calls := s.shared[bpfMapCalls]
	for i := range uint64(maxCalls) {
		must(t, calls.Put(&bpfCallKey{Owner: p.state.Owner, Sp: i}, &bpfCall{Time: i}))
	}
	program.Advance("allocated")
	if dropped := s.Drops()["unpaired_call"]; dropped != 100 || !s.NeedsSweep() {
		t.Fatalf("%d calls were dropped, want 100 and a sweep", dropped)
	}
	must(t, s.SweepLive(func(*Process, Block) {}))
	left := 0
	must(t, each(calls, func(_ bpfCallKey, call bpfCall) {
		if left++; call.Time < maxCalls/2 {
			t.Fatalf("call %d outlived younger ones", call.Time)
		}
	}))
	if dropped := s.Drops()["unpaired_call"]; left != maxCalls/2 || dropped != 100+maxCalls/2 || s.NeedsSweep() {
		t.Errorf("%d calls are left, and %d were dropped", left, dropped)
	}
}
