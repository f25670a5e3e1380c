package loader

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"sync/atomic"

	"github.com/cilium/ebpf"
)

// LiveLimit returns how many sampled blocks can be live at once, over all processes.
func (s *Sampler) LiveLimit() int { return int(s.config.LiveBlocks) }

// NeedsSweep reports whether the live set holds blocks of processes that ended, exec'd or stopped,
// or the table of pending calls may be full.
func (s *Sampler) NeedsSweep() bool {
	return s.stale.Load() || s.kernelDrops()[bpfDropDROP_UNPAIRED_CALL] != s.sweptUnpaired
}

// movingBit is set in the owner of a block whose realloc is pending.
const movingBit = 1 << uint64(bpfLimitsMOVING_BIT)

// SweepLive removes such blocks from the live set, and calls visit for each of the others.
func (s *Sampler) SweepLive(visit func(*Process, Block)) error {
	s.stale.Store(false)
	s.failures.add("sweep the pending calls", s.sweepCalls())
	err := each(s.shared[bpfMapLive], func(key bpfBlockKey, stamp uint64) {
		if p := s.currentOwner(key.Owner &^ movingBit); p != nil {
			visit(p, Block{key.Address, stamp})
		} else {
			s.removeLive(key)
		}
	})
	if err != nil {
		return fmt.Errorf("read the live set: %w", err)
	}
	return nil
}

// sweepCalls removes the calls of owners that are gone, and the oldest of the others until half the
// table is free. Calls that a longjmp or an exception left would otherwise fill it for good.
func (s *Sampler) sweepCalls() error {
	s.sweptUnpaired = s.kernelDrops()[bpfDropDROP_UNPAIRED_CALL]
	type entry struct {
		process *Process
		key     bpfCallKey
		call    bpfCall
	}
	var pending []entry
	calls := s.shared[bpfMapCalls]
	err := each(calls, func(key bpfCallKey, call bpfCall) {
		if p := s.currentOwner(key.Owner); p != nil {
			pending = append(pending, entry{p, key, call})
		} else {
			s.remove(calls, &key)
		}
	})
	slices.SortFunc(pending, func(a, b entry) int { return cmp.Compare(a.call.Time, b.call.Time) })
	for _, e := range pending[:max(len(pending)-maxCalls/2, 0)] {
		if !s.remove(calls, &e.key) {
			continue
		}
		s.evictedCalls.Add(1)
		if s.removeLive(bpfBlockKey{Owner: e.key.Owner | movingBit, Address: e.call.Old.Address}) {
			atomic.AddUint64(&e.process.state.LostFrees, 1)
		}
	}
	return err
}

// currentOwner returns the process, unless it has exec'd or stopped since it had this number.
func (s *Sampler) currentOwner(owner uint64) *Process {
	if p := s.owner(owner); p != nil && atomic.LoadUint64(&p.state.Owner) == owner {
		return p
	}
	return nil
}

// removeLive is remove_live of bpf/live.h.
func (s *Sampler) removeLive(key bpfBlockKey) bool {
	removed := s.remove(s.shared[bpfMapLive], &key)
	if removed {
		atomic.AddUint32(&s.filter[0].Count[key.Address*0x9e3779b97f4a7c15>>(64-bpfFilterFILTER_BITS)], ^uint32(0))
	}
	return removed
}

// remove reports whether the key was there.
func (s *Sampler) remove(table *ebpf.Map, key any) bool {
	err := table.Delete(key)
	s.failures.add("remove a stale entry", ignoreMissing(err))
	return err == nil
}

func each[K, V any](table *ebpf.Map, visit func(K, V)) error {
	const batch = 1024
	keys, values := make([]K, batch), make([]V, batch)
	var cursor ebpf.MapBatchCursor
	for {
		n, err := table.BatchLookup(&cursor, keys, values, nil)
		for i, key := range keys[:n] {
			visit(key, values[i])
		}
		if err != nil {
			return ignoreMissing(err)
		}
	}
}

func ignoreMissing(err error) error {
	if errors.Is(err, ebpf.ErrKeyNotExist) {
		return nil
	}
	return err
}
