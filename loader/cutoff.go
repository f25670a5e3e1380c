package loader

import (
	"encoding/binary"
	"sync/atomic"
	"time"
)

// CutOffAfter detaches the process once further traps and samples, at these prices, have cost it
// `allowance`. It replaces any earlier allowance. The cut does not wait for Drain, but wakes it.
func (p *Process) CutOffAfter(allowance time.Duration, perTrap Traps[time.Duration], perSample time.Duration) {
	p.state.TrapCost = [...]uint32{
		bpfTrapTRAP_EMULATED: uint32(perTrap.Emulated), bpfTrapTRAP_STEPPED: uint32(perTrap.Stepped),
		bpfTrapTRAP_EXIT: uint32(perTrap.Exits), bpfTrapTRAP_RETURN: uint32(perTrap.Returns),
	}
	p.state.SampleCost = uint32(perSample)
	atomic.StoreInt64(&p.state.AlarmIn, int64(allowance))
	atomic.StoreUint32(&p.state.AlarmSet, 1)
	p.hasAllowance.Store(true)
}

// CutOff reports whether the process has used its allowance. Frees are missed from then on.
func (p *Process) CutOff() bool { return p.cutOff.Load() }

// TakeCutOffs reports whether any process has been cut off since the last call.
func (s *Sampler) TakeCutOffs() bool { return s.anyCutOff.Swap(false) }

func (s *Sampler) cutOffOnAlarms(closing <-chan struct{}) {
	record, err := s.alarms.Read()
	for ; err == nil; record, err = s.alarms.Read() {
		if p := s.owner(binary.NativeEndian.Uint64(record.RawSample)); p != nil {
			s.cutOff(p)
		}
	}
	if !isClosed(closing) {
		s.failures.add("wait for the budget's alarms, which are polled from now on", err)
		s.pollAllowances(closing)
	}
}

// pollAllowances keeps the budget without the alarms, from the counters that set them off.
func (s *Sampler) pollAllowances(closing <-chan struct{}) {
	for !isClosed(closing) {
		for slot := range s.processes {
			if p := s.processes[slot].Load(); p != nil && p.hasAllowance.Load() && atomic.LoadInt64(&p.state.AlarmIn) <= 0 {
				s.cutOff(p)
			}
		}
		time.Sleep(10 * time.Millisecond)
	}
}

func (s *Sampler) cutOff(p *Process) {
	if !p.cutOff.Swap(true) {
		go p.Detach()
		s.anyCutOff.Store(true)
		s.Wake()
	}
}
