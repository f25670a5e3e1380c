package ring

import (
	"math"
	"math/rand/v2"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/loader"
)

// checker takes events, and fails on one that the model could not bear.
type checker struct {
	*testing.T
	blocks []uint64
	latest uint64
}

func (c *checker) at(time uint64) {
	if time < c.latest {
		c.Fatalf("time falls from %d to %d", c.latest, time)
	}
	c.latest = time
}

func (c *checker) OnSample(s *loader.Sample) {
	if c.at(s.Time); !(0 < s.Probability && s.Probability <= 1) || len(s.Stack) > SegmentBytes || s.PID != 7 {
		c.Fatalf("got a sample of process %d with probability %v and %d bytes of stack", s.PID, s.Probability, len(s.Stack))
	}
	c.blocks = append(c.blocks, s.Block.Address)
}

func (c *checker) OnFree(f *loader.Freed) {
	c.at(f.Time)
	c.blocks = append(c.blocks, f.Block.Address)
}

func (c *checker) OnCode(code hook.Code) {
	for _, m := range code.Mappings {
		if m.End <= m.Start {
			c.Fatalf("got the mapping %+v", m)
		}
	}
}

func (*checker) OnOpened(hook.Opened)        {}
func (*checker) OnLost(hook.Lost)            {}
func (*checker) Drop(string, uint64)         {}
func (*checker) Warn(string, string, ...any) {}
func (*checker) Fail(string, error)          {}

const cellBytes = 256

// written returns a ring that holds a record of each of these kinds, for the blocks 1, 2 and so on.
func written(kinds ...uint16) []byte {
	memory := make([]byte, headerBytes+SegmentBytes)
	h := at[header](memory, 0)
	for i, kind := range kinds {
		offset := headerBytes + h.used[0].Add(cellBytes) - cellBytes
		*at[record](memory, offset) = record{previous: uint32(h.last.Swap(uint64(offset))), bytes: cellBytes, kind: kind, flags: flagHasStack, length: 32, block: uint64(i + 1)}
		if kind == kindMaps {
			copy(memory[offset+recordBytes:], "1000-2000 r-xp 0 0:0 0 [anon:a]\n")
		}
	}
	return memory
}

func readAll(t *testing.T, memory []byte) (*ring, []uint64) {
	r, c := newRing(7, file{mapped: memory}, 0), &checker{T: t}
	r.collect()
	r.announce(hook.Traits{}, c)
	r.read(math.MaxUint64, len(r.queue), &decoder{interval: 4096, report: c}, c)
	r.reportLosses(c, c)
	return r, c.blocks
}

func TestRecordsComeInOrderAndEmptyTheirSegment(t *testing.T) {
	r, blocks := readAll(t, written(kindMaps, kindSample, kindVoid, kindFree, kindMaps, kindSample))
	if !slices.Equal(blocks, []uint64{2, 4, 6}) || r.corrupt || r.header.used[0].Load() != 0 {
		t.Errorf("got the blocks %v, with %d bytes still in use", blocks, r.header.used[0].Load())
	}
}

func TestCoarseTimesDoNotPassALaterBound(t *testing.T) {
	memory := written(kindSample, kindVoid, kindSample)
	for index, time := range []uint64{900, 500, 950} {
		at[record](memory, uint32(headerBytes+index*cellBytes)).time = time
	}
	at[record](memory, headerBytes+cellBytes).flags = flagBoundsTime
	r := newReader(7, memory, 0)
	if _, err := r.take(func() uint64 { return 1000 }); err != nil || r.queue[0].time != 500 || r.queue[2].time != 950 {
		t.Errorf("got %+v and %v, expected the times 500, 500 and 950", r.queue, err)
	}
}

func TestLoopOfRecordsIsCorrupt(t *testing.T) {
	memory := written(kindFree, kindFree)
	at[record](memory, headerBytes).previous = headerBytes + cellBytes
	if r, blocks := readAll(t, memory); !r.corrupt || len(blocks) > 0 {
		t.Errorf("got the blocks %v", blocks)
	}
}

func TestFloodIsLeftInTheRing(t *testing.T) {
	kinds := slices.Repeat([]uint16{kindSample}, 2000)
	r, c, sound := newRing(7, file{mapped: written()}, 0), &checker{T: t}, written(kinds...)
	for range 150 {
		copy(r.memory, sound)
		r.collectAtRate(1)
		r.read(math.MaxUint64, len(r.queue), &decoder{interval: 4096, report: c}, c)
	}
	if len(c.blocks) < 200_000 || len(c.blocks) > 200_000+len(kinds) {
		t.Errorf("%d records were taken, want the burst of 200,000", len(c.blocks))
	}
}

func TestFileThatCouldShrinkIsRefused(t *testing.T) {
	fd, err := unix.MemfdCreate(Name, unix.MFD_ALLOW_SEALING)
	if err != nil || unix.Ftruncate(fd, headerBytes+SegmentBytes) != nil {
		t.Fatal(err)
	}
	defer unix.Close(fd)
	if _, err := openFile(fd, 1); err == nil {
		t.Fatal("a file with no seal was mapped")
	}
	unix.FcntlInt(uintptr(fd), unix.F_ADD_SEALS, unix.F_SEAL_SHRINK)
	f, err := openFile(fd, 1)
	if err != nil {
		t.Fatal(err)
	}
	f.close()
}

// FuzzReader lays the input over a sound ring: each three bytes are a place and its new value.
func FuzzReader(f *testing.F) {
	random := rand.NewChaCha8([32]byte{})
	for size := range 300 {
		edits := make([]byte, size)
		random.Read(edits)
		f.Add(edits)
	}
	f.Fuzz(func(t *testing.T, edits []byte) {
		memory := written(kindMaps, kindSample, kindFree, kindSample, kindMaps, kindSample, kindFree)
		for ; len(edits) >= 3; edits = edits[3:] {
			place := int(edits[1])
			if cell := int(edits[0]) % 8; cell < 7 {
				place += headerBytes + cell*cellBytes
			}
			memory[place] = edits[2]
		}
		readAll(t, memory)
	})
}
