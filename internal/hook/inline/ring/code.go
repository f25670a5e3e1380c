package ring

import (
	"errors"
	"math"
	"slices"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// Without BPF, a sample is named by the first list of mappings after it. The process writes one before
// each dlclose. For the samples after its last list, the server reads /proc.

func isMaps(c cell) bool { return c.kind == kindMaps }

// countListed returns the length of the queue up to its last list of mappings.
func (r *ring) countListed() int {
	for index, c := range slices.Backward(r.queue) {
		if isMaps(c) {
			return index + 1
		}
	}
	return 0
}

// readWithCode is read for a process that sends its mappings.
func (r *ring) readWithCode(until uint64, d *decoder, to hook.Receiver) {
	listed, collected, loads := r.countListed(), len(r.queue), r.header.loads.Load()
	hasNewCode := r.header.unloads.Load() != 0 || loads != r.listedLoads
	if !hasNewCode || !slices.ContainsFunc(r.queue[listed:], func(c cell) bool { return c.kind == kindSample && c.time <= until }) {
		r.read(until, collected, d, to)
		return
	}
	mappings, err := readCode(r.pid, r.inode)
	// If code was unloaded before /proc was read, the process has by now sent the right list.
	r.collect()
	if relisted := r.countListed(); relisted > listed {
		r.read(until, relisted, d, to)
	} else {
		r.read(until, listed, d, to)
		if err == nil {
			r.listedLoads = loads
			to.OnCode(hook.Code{PID: r.pid, Time: cputime.Monotonic(), Mappings: mappings})
		}
		r.read(until, collected-listed, d, to)
	}
	if until == math.MaxUint64 {
		r.read(until, len(r.queue), d, to)
	}
}

// readCode returns the executable mappings of a process, if it still maps the ring with that inode.
func readCode(pid int, ringInode uint64) ([]proc.Mapping, error) {
	p, err := proc.Open(pid)
	if err != nil {
		return nil, err
	}
	defer p.Close()
	mappings, err := p.Maps()
	if !slices.ContainsFunc(mappings, func(m proc.Mapping) bool { return m.Shared && m.Inode == ringInode }) {
		return nil, errors.Join(err, proc.ErrGone)
	}
	return slices.DeleteFunc(mappings, func(m proc.Mapping) bool { return !m.Exec }), nil
}

// Mappings is as for hook.Stream.
func (s *Server) Mappings(pid int) ([]proc.Mapping, error) {
	var inode uint64
	s.newest(pid, func(r *ring) { inode = r.inode })
	mappings, err := readCode(pid, inode)
	isStable := false
	s.newest(pid, func(r *ring) { isStable = r.inode == inode && r.header.unloads.Load() == 0 })
	if err == nil && !isStable {
		return nil, errors.New("the process has unloaded code")
	}
	return mappings, err
}
