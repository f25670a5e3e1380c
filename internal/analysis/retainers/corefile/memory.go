package corefile

import (
	"context"
	"errors"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	wordsPerRead  = 128 << 10
	wordsPerChunk = 8 << 20
)

// ErrFiltered means that the core was written without the memory that a heap is in.
var ErrFiltered = errors.New("it was filtered, and has none of the process's own memory: set bit 0 of /proc/PID/coredump_filter, as the default 0x33 does, and dump it again")

// Memory is what a core has of its process's.
type Memory struct {
	// Image leaves out the pages that are all zeros, and its RSS is the size of the others.
	// Its Unreadable is the sum of the next two.
	*memimage.Image
	// Cut is the bytes that the file's end lacks. Omitted is the writable memory that was not dumped.
	Cut, Omitted uint64

	// chunk is where pages are being put, and run where the last run starts in it.
	chunk []uint64
	run   int
}

// Read copies the memory that may hold pointers. Call it after Load.
func (c *Core) Read(ctx context.Context) (*Memory, error) {
	// The main stack is always in use, and has the bytes that this entry points to.
	if stack, _ := c.segmentAt(c.auxv[auxRandom]); stack.Filesz == 0 {
		return nil, ErrFiltered
	}
	memory, buffer := &Memory{Image: &memimage.Image{Mappings: c.Mappings}}, make([]uint64, wordsPerRead)
	for _, m := range c.Mappings {
		s, _ := c.segmentAt(m.Start)
		if c.isOmitted(&m, s.Filesz) {
			memory.addOmitted(&m, m.End-m.Start-s.Filesz)
		}
		if !memimage.MayHoldPointers(&m) {
			continue
		}
		present := min(s.Filesz, c.Size-min(s.Off, c.Size)) &^ (memimage.PageSize - 1)
		memory.Cut += s.Filesz - present
		for at := c.skipHole(s.Off, 0, present); at < present; at = c.skipHole(s.Off, at, present) {
			words := buffer[:min(wordsPerRead, (present-at)/8)]
			if _, err := c.file.ReadAt(unsafe.Slice((*byte)(unsafe.Pointer(&words[0])), 8*len(words)), int64(s.Off+at)); err != nil {
				return nil, err
			}
			if err := errors.Join(memory.add(m.Start+at, words), context.Cause(ctx)); err != nil {
				return nil, err
			}
			at += 8 * uint64(len(words))
		}
	}
	memory.Unreadable, memory.chunk = memory.Cut+memory.Omitted, nil
	return memory, nil
}

// isOmitted is true of memory that the program or the filter kept out of the core. Linux also leaves
// out a mapping that was never touched, which looks the same. Only a file's globals are taken for that.
func (c *Core) isOmitted(m *proc.Mapping, dumped uint64) bool {
	return m.Write && dumped < m.End-m.Start && !c.isLoaded(m.End-memimage.PageSize) && !memimage.IsProfilerRing(m)
}

// addOmitted lists a disk file or a device as skipped, like those of a running process.
func (m *Memory) addOmitted(mapping *proc.Mapping, bytes uint64) {
	storage := proc.GuessStorage(mapping.Path)
	if mapping.Inode == 0 || storage == proc.SharedMemory {
		m.Omitted += bytes
		return
	}
	m.Skipped = append(m.Skipped, memimage.Skipped{Path: mapping.Path, Storage: storage, Bytes: bytes, Cause: memimage.NotDumped})
}

// skipHole returns the first page from at on, of the size bytes at offset, that the file stores.
func (c *Core) skipHole(offset, at, size uint64) uint64 {
	if at >= size {
		return size
	}
	data, err := unix.Seek(int(c.file.Fd()), int64(offset+at), unix.SEEK_DATA)
	if errors.Is(err, unix.ENXIO) {
		return size
	} else if err != nil {
		return at
	}
	return (uint64(data) - offset) &^ (memimage.PageSize - 1)
}

// add keeps the pages that are not all zeros.
func (m *Memory) add(addr uint64, words []uint64) error {
	for page := range slices.Chunk(words, int(memimage.PageSize/8)) {
		if addr += memimage.PageSize; !slices.ContainsFunc(page, func(word uint64) bool { return word != 0 }) {
			continue
		}
		start, last := addr-memimage.PageSize, len(m.Runs)-1
		isFull := len(m.chunk) == cap(m.chunk)
		if isFull {
			// Each is twice as large as the last, so that a small core takes little.
			size := min(max(2*cap(m.chunk), wordsPerRead), wordsPerChunk)
			if err := memimage.CheckRoom(8 * uint64(size)); err != nil {
				return err
			}
			m.chunk = make([]uint64, 0, size)
		}
		if isFull || m.Runs[last].Start+8*uint64(len(m.Runs[last].Words)) != start {
			m.Runs, m.run = append(m.Runs, memimage.Run{Start: start}), len(m.chunk)
		}
		m.chunk = append(m.chunk, page...)
		m.Runs[len(m.Runs)-1].Words, m.RSS = m.chunk[m.run:], m.RSS+memimage.PageSize
	}
	return nil
}
