// Package spill holds data that may be too large for memory: small pieces stay on the heap while
// there is room, and the rest go to one scratch file that has no name.
package spill

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"golang.org/x/sys/unix"
)

const (
	// MemoryLimit bounds a store's heap: its pieces, and the bookkeeping of all pieces.
	MemoryLimit   = maxHeapBytes + maxPieces*pieceOverhead
	maxHeapBytes  = 6 << 20
	maxHeapPiece  = 1 << 20
	maxPieces     = 48 << 10
	pieceOverhead = 128

	maxDiskBytes  = 8 << 30
	maxTmpfsBytes = 64 << 20 // a file there is memory by another name
	blockBytes    = 4096
)

// ErrFull is returned for a piece that there is no room for.
var ErrFull = errors.New("scratch space is full")

// Store is the space that arenas share. It is safe for concurrent use.
type Store struct {
	dir string

	mu        sync.Mutex
	file      *os.File
	fileEnd   int64
	fileLimit int64
	used      usage
}

type usage struct{ heap, file, pieces int64 }

// NewStore returns a store that makes its scratch file in dir, once it needs one.
func NewStore(dir string) *Store { return &Store{dir: dir, fileLimit: maxDiskBytes} }

// Use returns the bytes held in memory and in the scratch file, and the limit of the latter.
func (s *Store) Use() (memory, file, fileLimit int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.used.heap + s.used.pieces*pieceOverhead, s.used.file, s.fileLimit
}

// Close frees the scratch file.
func (s *Store) Close() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.file != nil {
		s.file.Close()
	}
}

func (s *Store) createFile() error {
	file, room := createIn(s.dir)
	if room < maxTmpfsBytes {
		// A read-only or full disk must not cost every file its names.
		file.Close()
		fd, err := unix.MemfdCreate("allocprof-scratch", unix.MFD_CLOEXEC)
		if err != nil {
			return fmt.Errorf("create a scratch file: %w", err)
		}
		file, room = os.NewFile(uintptr(fd), "scratch"), maxTmpfsBytes
	}
	s.file, s.fileLimit = file, room
	return nil
}

// createIn returns a file without a name and how far it may grow: 0 where dir is of no use.
func createIn(dir string) (file *os.File, room int64) {
	os.MkdirAll(dir, 0o700) // if it fails, so does the next
	file, err := os.CreateTemp(dir, "allocprof-scratch-")
	if err != nil {
		return nil, 0
	}
	os.Remove(file.Name())
	var disk unix.Statfs_t
	if unix.Fstatfs(int(file.Fd()), &disk) != nil || disk.Type == unix.TMPFS_MAGIC {
		return file, 0
	}
	return file, min(maxDiskBytes, int64(disk.Bavail)*disk.Bsize/2)
}

// Arena is one owner's pieces, which are released together. It never takes more than it leaves
// free, so one enormous owner cannot starve the others. It is not safe for concurrent use.
type Arena struct {
	store   *Store
	used    usage
	extents []extent
}

type extent struct{ offset, size int64 }

// NewArena returns an empty arena.
func (s *Store) NewArena() *Arena { return &Arena{store: s} }

// Keep copies the next size bytes of r, and returns a reader of the copy.
func (a *Arena) Keep(r io.Reader, size int64) (*io.SectionReader, error) {
	file, offset, err := a.reserve(size)
	if err != nil {
		return nil, err
	}
	if file == nil {
		data := make([]byte, size)
		_, err = io.ReadFull(r, data)
		return io.NewSectionReader(bytes.NewReader(data), 0, size), err
	}
	_, err = io.CopyN(io.NewOffsetWriter(file, offset), r, size)
	return io.NewSectionReader(file, offset, size), err
}

// reserve returns no file for a piece that belongs on the heap.
func (a *Arena) reserve(size int64) (file *os.File, offset int64, err error) {
	s := a.store
	s.mu.Lock()
	defer s.mu.Unlock()
	if size < 0 || size > maxDiskBytes || a.used.pieces+2 > maxPieces-s.used.pieces {
		return nil, 0, ErrFull
	}
	if size <= maxHeapPiece && s.used.heap+size <= maxHeapBytes {
		a.charge(usage{heap: size, pieces: 1})
		return nil, 0, nil
	}
	if s.file == nil {
		if err := s.createFile(); err != nil {
			return nil, 0, err
		}
	}
	size = (size + blockBytes - 1) &^ (blockBytes - 1) // only whole blocks can be given back
	if a.used.file+2*size > s.fileLimit-s.used.file {
		return nil, 0, fmt.Errorf("%w: make room on a writable disk at %s", ErrFull, s.dir)
	}
	a.charge(usage{file: size, pieces: 1})
	offset = s.fileEnd
	s.fileEnd += size
	a.extents = append(a.extents, extent{offset, size})
	return s.file, offset, nil
}

func (a *Arena) charge(change usage) {
	for _, used := range []*usage{&a.used, &a.store.used} {
		used.heap += change.heap
		used.file += change.file
		used.pieces += change.pieces
	}
}

// Release gives back every piece. Their readers must not be used again; the arena may be.
func (a *Arena) Release() {
	s := a.store
	for _, e := range a.extents {
		// Where holes cannot be punched the blocks stay taken, and so stay counted.
		if unix.Fallocate(int(s.file.Fd()), unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, e.offset, e.size) != nil {
			a.used.file -= e.size
		}
	}
	a.extents = nil
	s.mu.Lock()
	defer s.mu.Unlock()
	a.charge(usage{-a.used.heap, -a.used.file, -a.used.pieces})
}
