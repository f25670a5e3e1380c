package proc

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	deletedSuffix = " (deleted)"
	maxMappings   = 1 << 20
)

// Mapping is a line of /proc/PID/maps.
type Mapping struct {
	Start, End, Offset        uint64
	Read, Write, Exec, Shared bool
	// Device and Inode tell mappings of one file from those of another. On overlayfs and btrfs
	// they are not what stat gives.
	Device, Inode uint64
	// Path is a file's name, a kernel name such as "[heap]", or empty.
	Path string
}

// Maps returns the process's mappings, by address.
func (p *Process) Maps() ([]Mapping, error) {
	f, err := p.OpenFile("maps", os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return ParseMaps(f)
}

// ParseMaps is ours because prometheus/procfs collapses repeated spaces in a path.
func ParseMaps(r io.Reader) ([]Mapping, error) {
	var mappings []Mapping
	lines := bufio.NewScanner(r)
	for lines.Scan() {
		fields := strings.SplitN(lines.Text(), " ", 6)
		if len(fields) < 5 || len(fields[1]) != 4 || len(mappings) == maxMappings {
			return nil, fmt.Errorf("read mappings: malformed, or more than %d", maxMappings)
		}
		var malformed error
		number := func(digits string, base int) uint64 {
			n, err := strconv.ParseUint(digits, base, 64)
			malformed = cmp.Or(malformed, err)
			return n
		}
		start, end, _ := strings.Cut(fields[0], "-")
		major, minor, _ := strings.Cut(fields[3], ":")
		access := fields[1]
		m := Mapping{
			Start: number(start, 16), End: number(end, 16), Offset: number(fields[2], 16),
			Read: access[0] == 'r', Write: access[1] == 'w', Exec: access[2] == 'x', Shared: access[3] == 's',
			Device: unix.Mkdev(uint32(number(major, 16)), uint32(number(minor, 16))), Inode: number(fields[4], 10),
		}
		if malformed != nil {
			return nil, fmt.Errorf("read mappings: %w", malformed)
		}
		if len(fields) == 6 {
			m.Path = CleanPath(strings.TrimLeft(fields[5], " "))
		}
		mappings = append(mappings, m)
	}
	return mappings, orGone(lines.Err())
}

// CleanPath takes off the mark that the kernel puts on the name of a deleted file.
func CleanPath(path string) string { return strings.TrimSuffix(path, deletedSuffix) }
