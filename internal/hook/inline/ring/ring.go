package ring

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/hook"
)

// ring is that of one program, from when it is accepted until it is closed.
type ring struct {
	file
	*reader
	born uint64
	// announced is set once Opened has been handed over. A corrupt ring is read no more.
	announced, corrupt, closed bool
	collectedBytes             int
	reported                   losses
	// paidUntil is the time by which its records so far would have come at the rate that it is allowed.
	paidUntil uint64
	// listedLoads is the count of dlopen calls when the server last read the process's mappings.
	listedLoads uint64
}

// losses is a copy of a header's counts.
type losses struct {
	samples, bytes     [len(lossReasons)]uint64
	frees              uint64
	sandboxed, corrupt bool
}

// newRing takes a ring that was not there at the time `after`.
func newRing(pid int, f file, after uint64) *ring {
	r := &ring{file: f, reader: newReader(pid, f.mapped, after)}
	r.born = r.plausible(r.header.born, cputime.Monotonic())
	return r
}

func (r *ring) collect() {
	if r.corrupt || r.closed {
		return
	}
	taken, err := r.take(cputime.Monotonic)
	r.collectedBytes, r.corrupt = r.collectedBytes+taken, err != nil
}

// collectAtRate leaves a flood in the ring, where an honest writer thins it, so that no process
// can take the reader from the others. A rate of 0 sets no limit.
func (r *ring) collectAtRate(perSecond int) {
	const burst, freesPerRecord = 200_000, 16
	if perSecond == 0 {
		r.collect()
		return
	}
	now, period, known := cputime.Monotonic(), uint64(time.Second)/uint64(perSecond), len(r.queue)
	if r.paidUntil = max(r.paidUntil, now); r.paidUntil-now > burst*period {
		return
	}
	r.collect()
	for _, c := range r.queue[known:] {
		if c.kind == kindFree {
			r.paidUntil += period / freesPerRecord
		} else {
			r.paidUntil += period * uint64(1+c.bytes>>14)
		}
	}
}

func (r *ring) announce(traits hook.Traits, to hook.Receiver) {
	name, origin := r.header.name, r.header.origin
	opened := hook.Opened{
		PID: r.pid, Parent: int(int32(r.header.parent)), Time: r.born, Comm: unix.ByteSliceToString(name[:]), Hook: traits,
		FromStart: origin != sinceAttach, Execed: origin == sinceExec,
	}
	if len(r.queue) > 0 && r.queue[0].kind == kindMaps {
		opened.Mappings = r.mappings(r.queue[0])
		r.release(&r.queue[0])
		r.queue = r.queue[1:]
	}
	r.announced = true
	to.OnOpened(opened)
}

// raise moves a copy up to its count, and returns by how much. A limit keeps a scribble from swamping the run's totals.
func raise(copied *uint64, count, limit uint64) uint64 {
	before := *copied
	if count <= before {
		return 0
	}
	*copied = count
	return min(count-before, limit)
}

func (r *ring) reportLosses(report hook.Reporter, to hook.Receiver) {
	const maxCount, maxBytes = 1 << 32, 1 << 48
	lost, seen := hook.Lost{PID: r.pid}, &r.reported
	for i, reason := range lossReasons {
		if samples := raise(&seen.samples[i], r.header.losses[i].samples.Load(), maxCount); samples > 0 {
			report.Drop(reason, samples)
			lost.Samples += float64(samples)
		}
		lost.Bytes += float64(raise(&seen.bytes[i], r.header.losses[i].bytes.Load(), maxBytes))
	}
	if frees := raise(&seen.frees, r.header.lostFrees.Load(), maxCount); frees > 0 {
		report.Drop(dropFree, frees)
		lost.Frees = true
	}
	if !seen.sandboxed && r.header.sandboxed.Load() != 0 {
		seen.sandboxed, lost.Children = true, true
	}
	if r.corrupt && !seen.corrupt {
		seen.corrupt, lost.Frees = true, true
		report.Drop(dropCorrupt, 1)
		report.Warn(fmt.Sprint("corrupt ", r.pid), "a process has overwritten the memory that it reports through, so it is profiled no further: use -hook uprobe", "process", r.pid)
	}
	if lost != (hook.Lost{PID: r.pid}) {
		to.OnLost(lost)
	}
}
