package memimage

import (
	"bufio"
	"fmt"
	"os"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// A seeker skips address space that was never touched, for which reading the pagemap takes over
// a second a TiB. It returns an address of m from addr on, or m.End, before which no page is
// resident or swapped.
type seeker func(m *proc.Mapping, addr uint64) uint64

// These are from linux/fs.h, since Linux 6.7.
const (
	pagemapScan   = 0xc0606610
	scanIsPresent = 1 << 3
	scanIsSwapped = 1 << 4
)

type scanRegion struct {
	start uint64
	_     [2]uint64 // its end and categories
}

type scanRequest struct {
	size, flags, start, end, walkEnd uint64
	regions                          *scanRegion
	maxRegions, maxPages             uint64
	inverted, allOf, anyOf, returned uint64
}

// firstPage asks the kernel for the first page in r that is resident or swapped, or else r.End.
func firstPage(pagemap *os.File, r Range) (uint64, error) {
	const inUse = scanIsPresent | scanIsSwapped
	var found scanRegion
	request := scanRequest{start: r.Start, end: r.End, regions: &found, maxRegions: 1, maxPages: 1, anyOf: inUse, returned: inUse}
	request.size = uint64(unsafe.Sizeof(request))
	count, _, errno := unix.Syscall(unix.SYS_IOCTL, pagemap.Fd(), pagemapScan, uintptr(unsafe.Pointer(&request)))
	switch {
	case errno != 0:
		return r.Start, errno
	case count == 0:
		return r.End, nil
	}
	return found.start, nil
}

func canScan(pagemap *os.File) bool {
	_, err := firstPage(pagemap, Range{0, PageSize})
	return err == nil
}

func seekByScan(pagemap *os.File) seeker {
	return func(m *proc.Mapping, addr uint64) uint64 {
		// A failure skips nothing.
		first, _ := firstPage(pagemap, Range{addr, m.End})
		return first
	}
}

// seekBySmaps can skip only a mapping that has no page at all.
func seekBySmaps(p *proc.Process) seeker {
	var empty map[Range]bool
	return func(m *proc.Mapping, addr uint64) uint64 {
		if m.End-m.Start < worthSmaps {
			return addr
		}
		if empty == nil {
			empty = emptyMappings(p)
		}
		if empty[Range{m.Start, m.End}] {
			return m.End
		}
		return addr
	}
}

// worthSmaps is the size from which a mapping may take longer to search than smaps takes to read.
const worthSmaps = 1 << 30

// emptyMappings leaves out those that it cannot read of.
func emptyMappings(p *proc.Process) map[Range]bool {
	empty := map[Range]bool{}
	smaps, err := p.OpenFile("smaps", os.O_RDONLY)
	if err != nil {
		return empty
	}
	defer smaps.Close()
	var mapping Range
	var hasPages bool
	for lines := bufio.NewScanner(smaps); lines.Scan(); {
		name, value, _ := strings.Cut(lines.Text(), " ")
		switch name {
		case "Rss:", "Swap:", "Shared_Hugetlb:", "Private_Hugetlb:":
			hasPages = hasPages || strings.TrimSpace(value) != "0 kB"
		case "VmFlags:": // a mapping's last line
			empty[mapping], hasPages = !hasPages, false
		default:
			if !strings.HasSuffix(name, ":") {
				fmt.Sscanf(name, "%x-%x", &mapping.Start, &mapping.End)
			}
		}
	}
	return empty
}
