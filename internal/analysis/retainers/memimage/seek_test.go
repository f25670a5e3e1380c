package memimage

import (
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

const reservedSize = 64 << 30

// reserve maps address space and writes to it at offsets. The mapping is kept apart from its neighbours.
func reserve(t *testing.T, offsets ...uint64) proc.Mapping {
	area, err := unix.Mmap(-1, 0, int(reservedSize+2*PageSize), unix.PROT_NONE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS|unix.MAP_NORESERVE)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unix.Munmap(area) })
	inner := area[PageSize:][:reservedSize]
	if err := unix.Mprotect(inner, unix.PROT_READ|unix.PROT_WRITE); err != nil {
		t.Fatal(err)
	}
	unix.Madvise(inner, unix.MADV_NOHUGEPAGE)
	for _, offset := range offsets {
		inner[offset] = 1
	}
	start := uint64(uintptr(unsafe.Pointer(&inner[0])))
	return proc.Mapping{Start: start, End: start + reservedSize, Read: true, Write: true}
}

// countingPagemap counts the entries that are read.
type countingPagemap struct {
	*os.File
	entries uint64
}

func (c *countingPagemap) ReadAt(into []byte, offset int64) (int, error) {
	c.entries += uint64(len(into) / 8)
	return c.File.ReadAt(into, offset)
}

func TestUntouchedAddressSpaceIsSkipped(t *testing.T) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		t.Fatal(err)
	}
	defer self.Close()
	pagemap, err := self.OpenFile("pagemap", os.O_RDONLY)
	if err != nil {
		t.Fatal(err)
	}
	defer pagemap.Close()
	offsets := []uint64{5 * PageSize, (5 + pagesPerRead + 1) * PageSize, reservedSize / 2, reservedSize - PageSize}
	touched, untouched := reserve(t, offsets...), reserve(t)

	check := func(t *testing.T, seek seeker, m proc.Mapping, want []uint64, maxEntries uint64) {
		t.Helper()
		im, counted := &Image{Mappings: []proc.Mapping{m}}, &countingPagemap{File: pagemap}
		if err := (&Buffer{room: &room{}}).findRuns(t.Context(), counted, seek, im); err != nil {
			t.Fatal(err)
		}
		var got []uint64
		for _, run := range im.Runs {
			got = append(got, run.Start-m.Start)
		}
		if !slices.Equal(got, want) || counted.entries > maxEntries {
			t.Errorf("found %#x in %d entries, want %#x in at most %d", got, counted.entries, want, maxEntries)
		}
	}
	t.Run("scan", func(t *testing.T) {
		if _, err := firstPage(pagemap, Range{0, PageSize}); err == unix.ENOTTY {
			t.Skip("PAGEMAP_SCAN needs Linux 6.7")
		} else if !canScan(pagemap) {
			t.Fatal(err)
		}
		check(t, seekByScan(pagemap), untouched, nil, 0)
		check(t, seekByScan(pagemap), touched, offsets, uint64(len(offsets))*pagesPerRead)
	})
	t.Run("smaps", func(t *testing.T) {
		check(t, seekBySmaps(self), untouched, nil, 0)
		check(t, seekBySmaps(self), touched, offsets, reservedSize/PageSize)
	})
}
