package memimage

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	// Bits of an entry in /proc/PID/pagemap. The frame is zero without CAP_SYS_ADMIN.
	pagePresent = 1 << 63
	pageSwapped = 1 << 62
	pageOfFile  = 1 << 61
	pageGuard   = 1 << 58
	pageFrame   = 1<<55 - 1

	pagesPerRead = 4 << 10
	wordsPerJob  = 256 << 10
	maxCopiers   = 8
)

// Buffer is room for a copy. It is made ready beforehand, as touching new memory takes longer
// than filling it.
type Buffer struct {
	*room
	zeroFrame uint64
	shared    sharedFiles
}

// extent is a range of pages to copy.
type extent struct {
	Range
	nonResident bool
	// file, if set, has the pages at fileOffset. Otherwise they are read from the process.
	file       *os.File
	fileOffset uint64
}

// NewBuffer inspects the shared mappings of p, which should still be running. Call Reserve before Copy.
func NewBuffer(p *proc.Process) (*Buffer, error) {
	frame, err := zeroFrame()
	if err != nil {
		return nil, err
	}
	shared, err := inspectSharedFiles(p)
	return &Buffer{zeroFrame: frame, shared: shared}, err
}

// Close closes the files of the shared mappings. The last copy stays valid.
func (b *Buffer) Close() { b.shared.close() }

// EstimateSize returns about how many bytes a copy of p takes.
func (b *Buffer) EstimateSize(p *proc.Process) (uint64, error) {
	status, err := p.ReadFile("status")
	// RssShmem counts a page once for each view.
	return field(status, "RssAnon:") + field(status, "VmSwap:") + min(field(status, "RssShmem:"), b.shared.sumMemoryBytes()), err
}

// field returns a size from a file in /proc that has lines such as "Rss: 12 kB".
func field(file []byte, name string) uint64 {
	var kibibytes uint64
	_, value, _ := strings.Cut(string(file), "\n"+name)
	fmt.Sscan(value, &kibibytes)
	return kibibytes << 10
}

// CheckRoom refuses to take so much memory that the kernel might kill the target to find it.
func CheckRoom(bytes uint64) error {
	meminfo, err := os.ReadFile("/proc/meminfo")
	if available := field(meminfo, "MemAvailable:"); err == nil && bytes > available/10*9 {
		return fmt.Errorf("needs %s of memory, and %s is available: free some first",
			human.Bytes(float64(bytes)), human.Bytes(float64(available)))
	}
	return err
}

// Reserve allocates about size bytes. A copy that turns out larger takes more.
func (b *Buffer) Reserve(size uint64) (err error) {
	b.room, err = newRoom((size + size/64 + 4<<20) / 8)
	if err == nil {
		b.touch()
	}
	return err
}

// zeroFrame finds the page that stands in for all memory that was read but never written.
func zeroFrame() (uint64, error) {
	page, err := unix.Mmap(-1, 0, int(PageSize), unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_POPULATE)
	if err != nil {
		return 0, err
	}
	defer unix.Munmap(page)
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return 0, err
	}
	defer pagemap.Close()
	entry := make([]uint64, 1)
	_, err = pagemap.ReadAt(asBytes(entry), int64(uint64(uintptr(unsafe.Pointer(&page[0])))/PageSize*8))
	return entry[0] & pageFrame, err
}

func asBytes(words []uint64) []byte {
	return unsafe.Slice((*byte)(unsafe.Pointer(unsafe.SliceData(words))), 8*len(words))
}

// Copy copies the written pages of p, which should be stopped, and overwrites the buffer's
// previous copy. It returns as soon as ctx ends, even if a read hangs; the buffer is then spent.
// begin is told of each step as it starts, in words for the user, and from another goroutine.
func (b *Buffer) Copy(ctx context.Context, p *proc.Process, begin func(step string)) (*Image, error) {
	im, done := &Image{}, make(chan error, 1)
	go func() {
		err := b.list(ctx, p, im, begin)
		if err == nil {
			begin("copying " + human.Bytes(float64(im.Size())))
			err = fill(ctx, p, im)
		}
		done <- err
	}()
	select {
	case err := <-done:
		return im, err
	case <-ctx.Done():
		return nil, context.Cause(ctx)
	}
}

// IsAnonymous reports whether a mapping is plain memory of the process's own.
func IsAnonymous(m *proc.Mapping) bool {
	return !m.Shared && (m.Path == "" || m.Path == "[heap]" || m.Path == "[stack]" ||
		m.Path == "/anon_hugepage" || m.Path == "/dev/zero" || strings.HasPrefix(m.Path, "[anon:"))
}

// MayHoldPointers leaves out code, devices, the inline hook's ring, and the gaps between a file's segments.
// Anonymous memory counts even if it is protected, since the process may have written it before.
func MayHoldPointers(m *proc.Mapping) bool {
	if IsAnonymous(m) {
		return true
	}
	return m.Read && m.Inode != 0 && (m.Write || !m.Exec) && proc.GuessStorage(m.Path) != proc.Device && !IsProfilerRing(m)
}

// list finds the pages to copy, and gives each run its room.
func (b *Buffer) list(ctx context.Context, p *proc.Process, im *Image, begin func(step string)) error {
	begin("listing the mappings")
	rollup, err := p.ReadFile("smaps_rollup")
	if err != nil {
		return err
	}
	im.RSS = field(rollup, "Rss:") + field(rollup, "Private_Hugetlb:")
	if im.Mappings, err = p.Maps(); err != nil {
		return err
	}
	pagemap, err := p.OpenFile("pagemap", os.O_RDONLY)
	if err != nil {
		return err
	}
	defer pagemap.Close()

	var space uint64
	for _, m := range im.Mappings {
		if MayHoldPointers(&m) && (m.Write || !m.Shared) {
			space += m.End - m.Start
		}
	}
	seek, step := seekByScan(pagemap), "searching "+human.Bytes(float64(space))+" of address space for the pages in use"
	if !canScan(pagemap) {
		seek, step = seekBySmaps(p), step+", which is slow before Linux 6.7"
	}
	begin(step)
	return b.findRuns(ctx, pagemap, seek, im)
}

func (b *Buffer) findRuns(ctx context.Context, pagemap io.ReaderAt, seek seeker, im *Image) error {
	entries := make([]uint64, pagesPerRead)
	findPages := func(m *proc.Mapping) ([]extent, error) { return b.findPages(ctx, pagemap, seek, m, entries) }
	var extents []extent
	for _, m := range im.Mappings {
		if m.Shared || !MayHoldPointers(&m) {
			continue
		}
		found, err := findPages(&m)
		if err != nil {
			return err
		}
		for _, e := range found {
			extents = appendExtent(extents, e)
		}
	}
	lister := sharedLister{findResident: findPages}
	for _, object := range b.shared.groupViews(im.Mappings) {
		if err := lister.list(object); err != nil {
			return err
		}
	}
	im.Skipped = lister.skipped
	extents = append(extents, lister.extents...)
	slices.SortFunc(extents, func(a, b extent) int { return cmp.Compare(a.Start, b.Start) })
	return b.allocateRuns(im, extents)
}

// findPages returns the pages of m that the pagemap shows in use. entries is scratch space.
func (b *Buffer) findPages(ctx context.Context, pagemap io.ReaderAt, seek seeker, m *proc.Mapping, entries []uint64) (extents []extent, err error) {
	for addr := m.Start; addr < m.End; {
		if ctx.Err() != nil {
			return nil, context.Cause(ctx)
		}
		if m.End-addr > pagesPerRead*PageSize {
			if addr = seek(m, addr); addr == m.End {
				break
			}
		}
		batch := entries[:min(pagesPerRead, (m.End-addr)/PageSize)]
		if _, err := pagemap.ReadAt(asBytes(batch), int64(addr/PageSize*8)); err != nil {
			return nil, err
		}
		for _, entry := range batch {
			if b.inUse(entry, m) {
				extents = appendExtent(extents, extent{Range: Range{addr, addr + PageSize}, nonResident: entry&pageSwapped != 0})
			}
			addr += PageSize
		}
	}
	return extents, nil
}

// appendExtent merges an extent of the process's memory with the last one where it can.
func appendExtent(extents []extent, e extent) []extent {
	last := len(extents) - 1
	if last < 0 || extents[last].End != e.Start || extents[last].nonResident != e.nonResident {
		return append(extents, e)
	}
	extents[last].End = e.End
	return extents
}

func (b *Buffer) inUse(entry uint64, m *proc.Mapping) bool {
	if entry&pagePresent == 0 {
		// In a shared mapping, a swap entry is a marker for a page that may not exist.
		return !m.Shared && entry&(pageSwapped|pageGuard) == pageSwapped
	}
	isZeroPage := b.zeroFrame != 0 && entry&pageFrame == b.zeroFrame
	return !isZeroPage && (m.Write || m.Shared || entry&pageOfFile == 0)
}

// allocateRuns gives each extent a run in the buffer.
func (b *Buffer) allocateRuns(im *Image, extents []extent) error {
	total := sumExtentBytes(extents) / 8
	if total > uint64(len(b.words)) {
		larger, err := newRoom(total)
		if err != nil {
			return err
		}
		b.room = larger
	}
	im.room = b.room
	rest := b.words
	for _, e := range extents {
		count := e.Len() / 8
		im.Runs = append(im.Runs, Run{Start: e.Start, Words: rest[:count], NonResident: e.nonResident, file: e.file, fileOffset: e.fileOffset})
		rest = rest[count:]
	}
	return nil
}

// fill reads /proc/PID/mem. process_vm_readv is faster, but it pins pages, which makes the kernel
// give the target its own copy of each one that it shared with its parent since a fork.
func fill(ctx context.Context, p *proc.Process, im *Image) error {
	mem, err := p.OpenFile("mem", os.O_RDONLY)
	if err != nil {
		return err
	}
	defer mem.Close()
	var jobs []Run
	for _, run := range im.Runs {
		for at := 0; at < len(run.Words); at += wordsPerJob {
			job := run
			job.Start += 8 * uint64(at)
			job.fileOffset += 8 * uint64(at)
			job.Words = run.Words[at:min(at+wordsPerJob, len(run.Words))]
			jobs = append(jobs, job)
		}
	}
	var next, unreadable atomic.Uint64
	var gone atomic.Bool
	var copiers sync.WaitGroup
	for range min(runtime.GOMAXPROCS(0), maxCopiers) {
		copiers.Go(func() {
			for i := next.Add(1) - 1; i < uint64(len(jobs)) && ctx.Err() == nil; i = next.Add(1) - 1 {
				if jobs[i].file != nil {
					unreadable.Add(readFile(jobs[i].file, jobs[i].fileOffset, asBytes(jobs[i].Words)))
					continue
				}
				missed, err := read(mem, jobs[i].Start, asBytes(jobs[i].Words))
				unreadable.Add(missed)
				if err != nil {
					gone.Store(true)
				}
			}
		})
	}
	copiers.Wait()
	im.Unreadable = unreadable.Load()
	if gone.Load() {
		return proc.ErrGone
	}
	return context.Cause(ctx)
}

// readFile returns the number of bytes that could not be read. Those beyond the file's end are zero.
func readFile(file *os.File, offset uint64, into []byte) (missed uint64) {
	n, err := file.ReadAt(into, int64(offset))
	clear(into[n:])
	if errors.Is(err, io.EOF) {
		return 0
	}
	return uint64(len(into) - n)
}

// read steps over the pages that cannot be read. It fails only if the memory is gone.
func read(mem *os.File, addr uint64, into []byte) (missed uint64, err error) {
	for at := uint64(0); at < uint64(len(into)); at += PageSize {
		n, err := mem.ReadAt(into[at:], int64(addr+at))
		if err == nil || errors.Is(err, io.EOF) {
			return missed, err
		}
		at += uint64(n) &^ (PageSize - 1)
		clear(into[at : at+PageSize])
		missed += PageSize
	}
	return missed, nil
}
