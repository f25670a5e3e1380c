package corefile

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const maxNoteBytes = 512 << 20

// The notes of a core, from <linux/elf.h>, and the offsets in struct elf_prstatus and elf_prpsinfo.
const (
	noteStatus  = 1
	noteVectors = 2
	noteProcess = 3
	noteAuxv    = 6
	noteARMTLS  = 0x401
	noteFiles   = 0x46494c45

	statusID, statusRegs                = 32, 112
	processID, processName, processArgs = 24, 40, 56
)

// The keys of the auxiliary vector.
const (
	auxPageSize    = 6
	auxInterpreter = 7
	auxEntry       = 9
	auxRandom      = 25
	auxVDSO        = 33
)

// Thread is a thread's registers.
type Thread struct {
	ID      int
	Regs    ptrace.Regs
	Vectors []uint64
	// TLS is the thread pointer on arm64, where Regs lacks it.
	TLS uint64
}

func wordsOf(data []byte) []uint64 {
	words := make([]uint64, len(data)/8)
	for i := range words {
		words[i] = binary.LittleEndian.Uint64(data[8*i:])
	}
	return words
}

func (c *Core) readNotes(programs []elf.Prog64) error {
	var total uint64
	for _, p := range programs {
		if elf.ProgType(p.Type) != elf.PT_NOTE {
			continue
		}
		if p.Off+p.Filesz > c.Size {
			return fmt.Errorf("%s, and has lost its threads and its list of files: dump it again with more room", c.CutShort())
		}
		if total += p.Filesz; total > maxNoteBytes {
			return errMalformed
		}
		data := make([]byte, p.Filesz)
		if _, err := c.file.ReadAt(data, int64(p.Off)); err != nil {
			return err
		}
		for note := range objfile.Notes(data) {
			if note.Owner == "CORE" || note.Owner == "LINUX" {
				c.readNote(note)
			}
			c.isByGDB = c.isByGDB || note.Owner == "GDB"
		}
	}
	switch pageSize := c.auxv[auxPageSize]; {
	case len(c.Threads) == 0 || pageSize == 0:
		return errors.New("it has no threads, and so is not of a Linux process: dump one with gcore")
	case pageSize != memimage.PageSize:
		return fmt.Errorf("its pages have %d bytes: read it on a host whose pages do too", pageSize)
	case len(c.files) == 0:
		return errors.New("it has no list of mapped files, which Linux leaves out if it is long: raise kernel.core_file_note_size_limit, or use gcore")
	}
	return nil
}

func (c *Core) readNote(note objfile.Note) {
	// A thread's other notes follow its status.
	thread := new(Thread)
	if len(c.Threads) > 0 {
		thread = &c.Threads[len(c.Threads)-1]
	}
	switch data := note.Desc; {
	case note.Type == noteStatus && len(data) >= statusRegs+8*len(thread.Regs.Words()):
		t := Thread{ID: int(binary.LittleEndian.Uint32(data[statusID:]))}
		copy(t.Regs.Words(), wordsOf(data[statusRegs:]))
		c.Threads = append(c.Threads, t)
	case note.Type == noteVectors:
		thread.Vectors = wordsOf(data)
	case note.Type == noteARMTLS && len(data) >= 8:
		thread.TLS = binary.LittleEndian.Uint64(data)
	case note.Type == noteProcess && len(data) >= processArgs:
		name, _, _ := bytes.Cut(data[processName:processArgs], []byte{0})
		c.PID, c.Comm = int(binary.LittleEndian.Uint32(data[processID:])), string(name)
	case note.Type == noteAuxv:
		for words := wordsOf(data); len(words) >= 2; words = words[2:] {
			c.auxv[words[0]] = words[1]
		}
	case note.Type == noteFiles:
		c.readFiles(data)
	}
}

// readFiles reads a count and a unit, then each mapping's start, end and offset in that unit, then their paths.
func (c *Core) readFiles(data []byte) {
	words := wordsOf(data)
	if len(words) < 2 || words[0] > min(uint64(len(words)-2)/3, maxSegments) {
		return
	}
	paths, inodes := string(data[8*(2+3*words[0]):]), map[string]uint64{}
	for i := range words[0] {
		var path string
		path, paths, _ = strings.Cut(paths, "\x00")
		if inodes[path] == 0 {
			inodes[path] = uint64(len(inodes) + 1)
		}
		entry := words[2+3*i:]
		m := proc.Mapping{Start: entry[0], End: entry[1], Offset: entry[2] * words[1], Inode: inodes[path], Path: strings.TrimSuffix(path, " (deleted)")}
		if last := len(c.files) - 1; m.Start < m.End && (last < 0 || c.files[last].End <= m.Start) {
			c.files = append(c.files, m)
		}
	}
}
