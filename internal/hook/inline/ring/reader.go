package ring

import (
	"bytes"
	"errors"
	"math"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/sampling"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

var errCorrupt = errors.New("the process has overwritten its ring")

// maxWeight is more bytes than a process can map, and far fewer than would overflow a sum.
const maxWeight = 1 << 48

// cell is a record that has been checked, with its place.
type cell struct {
	record
	offset uint32
}

// reader takes the records out of one ring.
type reader struct {
	pid    int
	memory []byte
	header *header
	// queue is in the order of the records, whose times never fall. ahead counts those at its front
	// that the list of mappings in announcedCode serves.
	queue         []cell
	ahead         int
	announcedCode []proc.Mapping
	names         threadNames
	// takenAt is when the list was last taken.
	takenAt, latest uint64
	// consumed has the bytes of each segment that have been read. No segment from `reached` on has been used.
	consumed []uint32
	reached  int
	// queuedBytes cannot exceed the ring, unless the records overlap or form a loop.
	queuedBytes int
}

func newReader(pid int, memory []byte, now uint64) *reader {
	return &reader{pid: pid, memory: memory, header: at[header](memory, 0), consumed: make([]uint32, (len(memory)-headerBytes)/SegmentBytes), takenAt: now}
}

// take moves the published records to the queue, and returns their bytes. now reads the clock.
func (r *reader) take(now func() uint64) (taken int, err error) {
	if r.header.last.Load() == 0 {
		return 0, nil
	}
	first, before := len(r.queue), r.queuedBytes
	for offset := r.header.last.Swap(0); offset != 0; {
		c, ok := r.cellAt(offset)
		if r.queuedBytes += int(c.bytes); !ok || r.queuedBytes > len(r.memory) {
			r.queue, r.queuedBytes = r.queue[:first], before
			return 0, errCorrupt
		}
		r.queue, offset = append(r.queue, c), uint64(c.previous)
	}
	bound := uint64(math.MaxUint64)
	for i := range r.queue[first:] { // the newest comes first
		c := &r.queue[first+i]
		c.time = min(c.time, bound)
		if c.flags&flagBoundsTime != 0 {
			bound = c.time
		}
	}
	slices.Reverse(r.queue[first:])
	taking := now()
	for i := range r.queue[first:] {
		c := &r.queue[first+i]
		r.latest = max(r.latest, r.plausible(c.time, taking))
		c.time = r.latest
	}
	r.takenAt = taking
	return r.queuedBytes - before, nil
}

// plausible replaces a time from another clock, as in a time namespace.
func (r *reader) plausible(stated, now uint64) uint64 {
	if stated > now || stated+uint64(time.Second) < r.takenAt {
		return now
	}
	return stated
}

func (r *reader) cellAt(offset uint64) (c cell, ok bool) {
	if offset < headerBytes || offset >= uint64(len(r.memory)) || offset%cellAlign != 0 {
		return c, false
	}
	c = cell{*at[record](r.memory, uint32(offset)), uint32(offset)}
	needed := uint64(recordBytes) + uint64(c.length)
	if c.kind == kindSample {
		needed += uint64(bodyBytes)
	}
	room := SegmentBytes - (offset-headerBytes)%SegmentBytes
	return c, c.kind <= kindMaps && needed <= uint64(c.bytes) && uint64(c.bytes) <= room
}

// decoder turns records into events. It allocates nothing for a sample or a free.
type decoder struct {
	interval uint64
	report   hook.Reporter
	sample   loader.Sample
	freed    loader.Freed
}

// read hands over at most maxCount records of the queue, up to that time.
func (r *reader) read(until uint64, maxCount int, d *decoder, to hook.Receiver) {
	done, hasMoreLists := 0, true
	for ; done < min(maxCount, len(r.queue)) && r.queue[done].time <= until; done++ {
		if r.ahead == 0 && hasMoreLists {
			hasMoreLists = r.announceCode(r.queue[done:], to)
		}
		r.ahead = max(r.ahead-1, 0)
		switch c := &r.queue[done]; c.kind {
		case kindMaps:
			if len(r.announcedCode) > 0 && r.header.unloads.Load() != 0 {
				to.OnCode(hook.Code{PID: r.pid, Time: c.time, Mappings: r.announcedCode, Replaces: true})
			}
			r.announcedCode = nil
		case kindSample:
			if sample := d.decodeSample(r, c); float64(sample.Size)/sample.Probability < maxWeight {
				to.OnSample(sample)
			} else {
				d.report.Drop(dropCorrupt, 1)
			}
		case kindFree:
			d.freed = loader.Freed{PID: r.pid, Block: loader.Block{Address: c.block}, Time: c.time}
			to.OnFree(&d.freed)
		}
		r.release(&r.queue[done])
	}
	if r.queue = r.queue[:copy(r.queue, r.queue[done:])]; len(r.queue) == 0 && cap(r.queue) > 4096 {
		r.queue = nil
	}
}

// announceCode hands over the next list of mappings early, since it was made for the samples before
// it. It reports whether there was one.
func (r *reader) announceCode(queue []cell, to hook.Receiver) bool {
	r.ahead = slices.IndexFunc(queue, isMaps) + 1
	if r.ahead == 0 {
		return false
	}
	c := queue[r.ahead-1]
	r.announcedCode = r.mappings(c)
	to.OnCode(hook.Code{PID: r.pid, Time: c.time, Mappings: r.announcedCode})
	return true
}

func (r *reader) mappings(c cell) []proc.Mapping {
	text := bytes.Clone(r.memory[c.offset+recordBytes:][:c.length])
	mappings, _ := proc.ParseMaps(bytes.NewReader(text)) // without them, its stacks are counted as truncated
	return slices.DeleteFunc(mappings, func(m proc.Mapping) bool { return !m.Exec || m.End <= m.Start })
}

func (d *decoder) decodeSample(r *reader, c *cell) *loader.Sample {
	body, s := *at[sampleBody](r.memory, c.offset+recordBytes), &d.sample
	*s = loader.Sample{PID: r.pid, Time: c.time, Block: loader.Block{Address: c.block}, Size: body.size, MovedFrom: loader.Block{Address: body.movedFrom}, Thread: body.thread}
	if s.Thread[0] == 0 {
		s.Thread = r.names.get(r.pid, body.threadID, r.header.name)
	}
	s.Probability, s.Thinned = sampling.Probability(body.size, body.weight, d.interval)
	if c.flags&flagReplaces != 0 {
		s.Replaces = s.Block
	}
	if c.flags&flagHasStack == 0 {
		d.report.Drop(dropStack, 1)
		return s
	}
	for i, number := range savedRegisters {
		s.Registers[number] = body.saved[i]
	}
	s.Registers[spRegister], s.PC, s.AtReturn = body.sp, body.pc, true
	s.Stack = r.memory[c.offset+recordBytes+bodyBytes:][:c.length:c.length]
	s.Captured = r.part(c, body.capturedAt, body.capturedBytes)
	s.Far = loader.FarStack{Start: body.farStart, Data: r.part(c, body.farAt, body.farBytes)}
	if c.flags&flagNotCaptured != 0 {
		d.report.Drop(dropCapture, 1)
	}
	return s
}

// part returns nothing if it is not all within the cell.
func (r *reader) part(c *cell, at, bytes uint32) []byte {
	end := uint64(at) + uint64(bytes)
	if end > uint64(c.bytes) {
		return nil
	}
	return r.memory[c.offset:][at:end:end]
}

// release empties the cell's segment, if no other cell of it is unread.
func (r *reader) release(c *cell) {
	segment := int(c.offset-headerBytes) / SegmentBytes
	r.reached, r.queuedBytes = max(r.reached, segment+1), r.queuedBytes-int(c.bytes)
	r.consumed[segment] += c.bytes
	if used := &r.header.used[segment]; used.Load() == r.consumed[segment] && used.CompareAndSwap(r.consumed[segment], 0) {
		r.consumed[segment] = 0
	}
}

// trim gives back the pages that a burst has taken from the process. Writers skip a segment meanwhile.
func (r *reader) trim() {
	for ; r.reached > 1; r.reached-- {
		used := &r.header.used[r.reached-1]
		if !used.CompareAndSwap(0, SegmentBytes) {
			return
		}
		unix.Madvise(r.memory[headerBytes+(r.reached-1)*SegmentBytes:][:SegmentBytes], unix.MADV_REMOVE) // else they just stay
		used.Store(0)
	}
}
