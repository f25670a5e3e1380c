// Package corefile reads the core of a process, as Linux or gcore writes it. The file is untrusted.
//
// debug/elf will not do: it refuses a core that is cut short, of which most may still be of use.
package corefile

import (
	"cmp"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"os"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	maxSegments = 1 << 20
	// With this count in the header, the true one is in the first section's.
	manySegments = 0xffff
)

var (
	hostMachine = map[string]elf.Machine{"amd64": elf.EM_X86_64, "arm64": elf.EM_AARCH64}[runtime.GOARCH]

	errMalformed = errors.New("its headers are damaged: dump it again")
)

// Core is an open core file.
type Core struct {
	PID  int
	Comm string
	// Time is when the file was last written, as a core has no time of its own.
	Time    time.Time
	Threads []Thread
	// Mappings are sorted. Those of one file share a made-up Inode.
	Mappings []proc.Mapping
	// Executable is the path of the program.
	Executable string
	// Size is that of the file, and FullSize what its headers say that it should be.
	Size, FullSize uint64

	file    *os.File
	isByGDB bool
	// segments are the PT_LOADs, sorted and disjoint.
	segments []elf.Prog64
	auxv     map[uint64]uint64
	files    []proc.Mapping
	// loaded has the address ranges of the ELF files.
	loaded []memimage.Range
}

// Open reads a core's headers and notes.
func Open(path string) (*Core, error) {
	file, info, err := openRegular(path)
	if err != nil {
		return nil, err
	}
	c := &Core{file: file, Size: uint64(info.Size()), Time: info.ModTime(), auxv: map[uint64]uint64{}}
	if err := c.readHeaders(); err != nil {
		file.Close()
		return nil, err
	}
	return c, nil
}

// openRegular does not open a device or wait for a FIFO, as a path in a core could have it do.
func openRegular(path string) (*os.File, os.FileInfo, error) {
	info, err := os.Stat(path)
	if err != nil {
		return nil, nil, err
	}
	if !info.Mode().IsRegular() {
		return nil, nil, fmt.Errorf("%s is not a regular file", human.Text(path))
	}
	file, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	return file, info, err
}

// Close releases the file.
func (c *Core) Close() error { return c.file.Close() }

func decodeAt(r io.ReaderAt, offset uint64, into any) error {
	return binary.Read(io.NewSectionReader(r, int64(offset), int64(binary.Size(into))), binary.LittleEndian, into)
}

// CutShort words how much of the file is there.
func (c *Core) CutShort() string {
	return fmt.Sprintf("the core is cut short at %s of %s, by `ulimit -c`, a full disk or a copy", human.Bytes(float64(c.Size)), human.Bytes(float64(c.FullSize)))
}

func (c *Core) readHeaders() error {
	var header elf.Header64
	err := decodeAt(c.file, 0, &header)
	switch {
	case c.Size == 0:
		return errors.New("it is empty: check `ulimit -c` and the free space, and dump it again")
	case err != nil || string(header.Ident[:4]) != elf.ELFMAG:
		return errors.New("it is not a core: if it is compressed, unpack it first, with `zstd -d`, `coredumpctl dump -o FILE` or `apport-unpack`")
	case elf.Type(header.Type) != elf.ET_CORE:
		return errors.New("it is a program or a library, not a core: give the core, which names its own program")
	case elf.Class(header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || elf.Machine(header.Machine) != hostMachine:
		return fmt.Errorf("it is of a process for %v, and this allocprof reads only 64-bit ones for %v", elf.Machine(header.Machine), hostMachine)
	}
	count := uint64(header.Phnum)
	if count == manySegments {
		var first elf.Section64
		if err := decodeAt(c.file, header.Shoff, &first); err != nil {
			return errors.New("it is cut short before its count of mappings: dump it again with more room")
		}
		count = uint64(first.Info)
	}
	if count > maxSegments {
		return errMalformed
	}
	programs := make([]elf.Prog64, count)
	if err := decodeAt(c.file, header.Phoff, programs); err != nil {
		return errors.New("it is cut short within its headers: dump it again with more room")
	}
	for _, p := range programs {
		if p.Off+p.Filesz < p.Off || p.Vaddr+p.Memsz < p.Vaddr {
			return errMalformed
		}
		if p.Filesz > 0 {
			c.FullSize = max(c.FullSize, p.Off+p.Filesz)
		}
	}
	if err := c.readNotes(programs); err != nil {
		return err
	}
	return c.keepSegments(programs)
}

func (c *Core) keepSegments(programs []elf.Prog64) error {
	c.segments = slices.DeleteFunc(programs, func(p elf.Prog64) bool { return elf.ProgType(p.Type) != elf.PT_LOAD || p.Memsz == 0 })
	slices.SortFunc(c.segments, func(a, b elf.Prog64) int { return cmp.Compare(a.Vaddr, b.Vaddr) })
	var end, stored uint64
	for _, s := range c.segments {
		stored += s.Filesz
		if s.Vaddr < end || (s.Vaddr|s.Memsz|s.Filesz)%memimage.PageSize != 0 || s.Filesz > s.Memsz || stored > c.FullSize {
			return errMalformed
		}
		end = s.Vaddr + s.Memsz
	}
	return nil
}
