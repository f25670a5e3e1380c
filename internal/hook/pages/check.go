package pages

import (
	"cmp"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// The bits of an entry of pagemap. The frame reads 0 without CAP_SYS_ADMIN.
const (
	present, fileOrShared, exclusive = 1 << 63, 1 << 61, 1 << 56
	frameMask                        = 1<<55 - 1
)

// One read covers pages that are at most maxGap apart, up to maxRun of them: an entry costs the kernel
// about a sixteenth of what a read does.
const maxGap, maxRun = 16, 512

// Check is one look at a table's pages. Its cost follows their number, not the address space's size.
type Check struct {
	table *Table
	pages []checkedPage
	done  bool
}

type checkedPage struct {
	record
	address, entry uint64
}

// Begin lists all pages, or only those that are new.
func (t *Table) Begin(all bool) *Check {
	c := &Check{table: t}
	if all {
		for address, r := range t.records {
			c.pages = append(c.pages, checkedPage{record: r, address: address})
		}
		return c
	}
	for address := range t.unchecked {
		c.pages = append(c.pages, checkedPage{record: t.records[address], address: address})
	}
	return c
}

// Read may run on any goroutine. It gives proc.ErrGone for a process that is exiting: the OOM reaper
// empties one while it is still there, and its pages must stay in its last profile.
func (c *Check) Read(process *proc.Process) error {
	if len(c.pages) == 0 {
		return nil
	}
	pagemap, err := process.OpenPagemap()
	if err != nil {
		return process.OrGone(err)
	}
	defer pagemap.Close()
	switch err := c.readFrom(pagemap); {
	case errors.Is(err, io.EOF): // it has given up this address space
		return proc.ErrGone
	case err != nil:
		return process.OrGone(err)
	}
	if slices.ContainsFunc(c.pages, func(p checkedPage) bool { return p.entry&present == 0 }) && process.IsExiting() {
		return proc.ErrGone
	}
	c.done = true
	return nil
}

func (c *Check) readFrom(pagemap io.ReaderAt) error {
	slices.SortFunc(c.pages, func(a, b checkedPage) int { return cmp.Compare(a.address, b.address) })
	size, entries := uint64(os.Getpagesize()), make([]byte, 8*maxRun)
	for rest := c.pages; len(rest) > 0; {
		first, n := rest[0].address/size, 1
		for n < len(rest) && rest[n].address-rest[n-1].address <= maxGap*size && rest[n].address/size-first < maxRun {
			n++
		}
		if _, err := pagemap.ReadAt(entries[:8*(rest[n-1].address/size-first+1)], int64(8*first)); err != nil {
			return err
		}
		for i := range rest[:n] {
			rest[i].entry = binary.NativeEndian.Uint64(entries[8*(rest[i].address/size-first):])
		}
		rest = rest[n:]
	}
	return nil
}

// Finish drops the pages that Read did not find. The table must have had every event up to Read's end.
func (c *Check) Finish() {
	if !c.done {
		return
	}
	t := c.table
	for _, page := range c.pages {
		switch r, known := t.records[page.address]; {
		case !known || r.version != page.version:
		case isResident(page.entry, r, t.forks):
			r.checked, r.from = true, 0
			t.records[page.address] = r
			delete(t.unchecked, page.address)
		case r.from != 0 && t.isSelected(r.from) && t.records[r.from] == record{}:
			// The mremap may have failed. Any other page at that address would have a record of its own.
			from := t.take(page.address).from
			t.clock++
			r.version, r.checked, r.from = t.clock, false, 0
			t.put(from, r)
		default:
			t.drop(page.address)
		}
	}
}

func isResident(entry uint64, r record, forks uint32) bool {
	switch frame := entry & frameMask; {
	case entry&present == 0 || (entry&fileOrShared != 0) != r.shared:
		return false
	case r.shared || entry&exclusive != 0:
		return true
	case frame != 0 && frame == zeroFrame():
		return false
	}
	// A page that others map too is a zero page, huge perhaps, unless a fork explains it. If its
	// frame number is visible, a page that was resident before has been merged by KSM.
	return r.forks != forks || r.checked && entry&frameMask != 0
}

// zeroFrame is the frame of the page that stands in for all memory that was only read, or 0 if hidden.
var zeroFrame = sync.OnceValue(func() uint64 {
	size := os.Getpagesize()
	page, err := unix.Mmap(-1, 0, size, unix.PROT_READ, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS)
	if err != nil {
		return 0
	}
	defer unix.Munmap(page)
	atomic.LoadUint32((*uint32)(unsafe.Pointer(&page[0])))
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		return 0
	}
	defer pagemap.Close()
	own := Check{pages: []checkedPage{{address: uint64(uintptr(unsafe.Pointer(&page[0])))}}}
	if own.readFrom(pagemap) != nil {
		return 0
	}
	return own.pages[0].entry & frameMask
})
