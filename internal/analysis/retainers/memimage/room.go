package memimage

import (
	"runtime"
	"slices"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"
)

// releaseStep is the size of a huge page, which is given back whole.
const releaseStep = 2 << 20

// room is memory outside Go's heap, so that it can be given back piece by piece, and does not let
// as much garbage pile up before the next collection. Whoever has a slice of it keeps it reachable.
type room struct{ words []uint64 }

func newRoom(words uint64) (*room, error) {
	if err := CheckRoom(8 * words); err != nil {
		return nil, err
	}
	bytes, err := unix.Mmap(-1, 0, int(8*words), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return nil, err
	}
	unix.Madvise(bytes, unix.MADV_HUGEPAGE)
	r := &room{unsafe.Slice((*uint64)(unsafe.Pointer(&bytes[0])), words)}
	runtime.AddCleanup(r, func(bytes []byte) { unix.Munmap(bytes) }, bytes)
	return r, nil
}

// touch makes every page resident.
func (r *room) touch() {
	var workers sync.WaitGroup
	for part := range slices.Chunk(r.words, len(r.words)/min(runtime.GOMAXPROCS(0), maxCopiers)+1) {
		workers.Go(func() {
			for i := 0; i < len(part); i += int(PageSize / 8) {
				part[i] = 0
			}
		})
	}
	workers.Wait()
}

// discard gives back words of a room, from the start of a page. They then read as zero.
func discard(words []uint64) { unix.Madvise(asBytes(words), unix.MADV_DONTNEED) }

// Trim gives back the room that the copy did not need.
func (im *Image) Trim() {
	if im.room != nil {
		discard(im.room.words[im.Size()/8:])
	}
}

// Release gives back the copied pages, which then read as zero.
func (im *Image) Release() {
	if im.room != nil {
		discard(im.room.words)
	}
	im.Runs = nil
}

// ReleaseBelow may give back the pages below addr, while Readers go on with the rest.
func (im *Image) ReleaseBelow(addr uint64) {
	i := im.seek(addr)
	if im.room == nil || i == len(im.Runs) {
		return
	}
	// The runs follow one another in the room, and each has the rest of it as its capacity.
	run := &im.Runs[i]
	end := (len(im.room.words) - cap(run.Words) + int(max(addr, run.Start)-run.Start)/8) &^ (releaseStep/8 - 1)
	if end > im.released {
		discard(im.room.words[im.released:end])
		im.released = end
	}
}
