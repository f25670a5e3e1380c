package objfile

import (
	"crypto/sha256"
	"debug/elf"
	"encoding/hex"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"

	"github.com/cespare/xxhash/v2"
	"golang.org/x/sys/unix"
)

// This file decides what a file is. Three questions are asked of it:
//
//   - Is this the inode that is open already? Inode says, and probes go by it.
//   - Does it still hold what it held when it was opened? Every read checks, or gives ErrOverwritten.
//   - Is it the same code as another file, so that the two can share names and unwinding rules?
//     They must have one ID, and Fingerprints that match.

// ErrOverwritten is the error of every read from a file that was written over since it was opened.
var ErrOverwritten = errors.New("the file was overwritten after it was loaded")

const hashedBytes = 64 << 10 // from each end of a file

// Inode is equal for two descriptors of one file that was not written to in between.
type Inode struct {
	major, minor uint32
	number       uint64
	version
}

type version struct {
	size     uint64
	modified unix.StatxTimestamp
}

// InodeOf identifies an open file.
func InodeOf(f *os.File) (Inode, error) {
	s, err := statx(f)
	return Inode{s.Dev_major, s.Dev_minor, s.Ino, version{s.Size, s.Mtime}}, err
}

// statx does not wait for the server of a network file system.
func statx(f *os.File) (stat unix.Statx_t, err error) {
	conn, err := f.SyscallConn()
	if err != nil {
		return stat, err
	}
	closed := conn.Control(func(fd uintptr) {
		err = unix.Statx(int(fd), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_BASIC_STATS|unix.STATX_MNT_ID, &stat)
	})
	return stat, errors.Join(closed, err)
}

// State is what has become of an open file.
type State struct {
	Deleted, Overwritten bool
	// Mount is the ID of the mount that the descriptor keeps busy.
	Mount uint64
}

// State returns the zero State for an image in memory, and for a file that can no longer be examined.
func (f *File) State() State {
	g, ok := f.contents.(*guardedFile)
	if !ok {
		return State{}
	}
	stat, err := statx(g.file)
	if err != nil {
		return State{} // its reads fail with that error
	}
	return State{Deleted: stat.Nlink == 0, Overwritten: g.overwritten(&stat), Mount: stat.Mnt_id}
}

// guardedFile never returns bytes that were written after it was opened.
type guardedFile struct {
	file   *os.File
	opened version
	ends   uint64
	// endsSuffice says that a file with the same ends is the same: they are all of it, or hold a build ID.
	endsSuffice bool

	mu sync.Mutex
	// differs is the verdict for the file as it was at judged, a time of change.
	judged  unix.StatxTimestamp
	differs bool
}

func newGuardedFile(f *os.File) (*guardedFile, error) {
	stat, err := statx(f)
	if err != nil {
		return nil, err
	}
	g := &guardedFile{file: f, opened: version{stat.Size, stat.Mtime}, judged: stat.Ctime}
	g.ends, g.endsSuffice = g.hashEnds(), stat.Size <= 2*hashedBytes
	return g, nil
}

func (g *guardedFile) ReadAt(p []byte, offset int64) (int, error) {
	n, err := g.file.ReadAt(p, offset)
	stat, statErr := statx(g.file)
	if statErr != nil {
		return 0, statErr
	}
	if g.overwritten(&stat) {
		return 0, ErrOverwritten
	}
	return n, err
}

// overwritten looks at the contents whenever the inode has changed: touch changes the time of
// modification and nothing else, and cp -p can change everything else.
func (g *guardedFile) overwritten(stat *unix.Statx_t) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	if stat.Ctime != g.judged {
		g.judged = stat.Ctime
		g.differs = stat.Mtime != g.opened.modified && !g.endsSuffice || g.hashEnds() != g.ends
	}
	return g.differs || stat.Size != g.opened.size
}

func (g *guardedFile) hashEnds() uint64 {
	hash := xxhash.New()
	copyEnds(hash, g.file, int64(g.opened.size))
	return hash.Sum64()
}

// copyEnds leaves out what it cannot read, which gives another hash.
func copyEnds(hash io.Writer, contents io.ReaderAt, size int64) {
	buffer := make([]byte, min(max(size, 0), hashedBytes))
	for _, at := range []int64{0, size - int64(len(buffer))} {
		n, _ := contents.ReadAt(buffer, at)
		hash.Write(buffer[:n])
	}
}

// contentHash is the ID of a file that has no build ID. Stack IDs are made of it, so it must never change.
func (f *File) contentHash() string {
	hash := sha256.New()
	copyEnds(hash, f, f.Size)
	fmt.Fprint(hash, f.Size)
	return hex.EncodeToString(hash.Sum(nil)[:16])
}

// Fingerprint tells apart files that have one ID, as they do after patchelf, or when a build sets
// the ID itself. Stripping leaves a file the same.
type Fingerprint struct {
	code, exports uint64
	locals        uint64 // 0 in a stripped file
}

// Fingerprint reads a few MiB at most, and the symbol tables.
func (f *File) Fingerprint() (Fingerprint, error) {
	p := Fingerprint{f.hashCode(), f.hashFunctions(elf.SHT_DYNSYM), f.hashFunctions(elf.SHT_SYMTAB)}
	_, err := f.ReadAt(make([]byte, 1), 0)
	return p, err
}

// Merge reports whether two files with one ID are the same code. If so it returns what is known of
// that code, which a third file must match.
func (p Fingerprint) Merge(other Fingerprint) (merged Fingerprint, same bool) {
	if p.locals == 0 {
		p.locals = other.locals
	} else if other.locals == 0 {
		other.locals = p.locals
	}
	return p, p == other
}

// Qualify returns the ID for a file whose own is taken by different code.
func (p Fingerprint) Qualify(id string) string {
	return fmt.Sprintf("%s-%016x", id, xxhash.Sum64String(fmt.Sprint(p.code, p.exports, p.locals)))
}

// hashCode covers the place and the bytes of the executable segments; of a large one, samples.
func (f *File) hashCode() uint64 {
	const maxSegments, samples, sampleBytes, headerBytes = 4, 64, 64 << 10, 64
	hash, segments := xxhash.New(), 0
	for _, p := range f.ELF.Progs {
		if p.Type != elf.PT_LOAD || p.Flags&elf.PF_X == 0 || segments == maxSegments {
			continue
		}
		segments++
		fmt.Fprintln(hash, p.Off, p.Vaddr, p.Filesz)
		size := min(p.Filesz, uint64(f.Size))
		// The segment may begin with the ELF header, which stripping changes.
		for at := headerBytes - min(p.Off, headerBytes); at < size; at += max(size/samples, sampleBytes) {
			hash.Write(f.read(p.Off+at, min(sampleBytes, size-at)))
		}
	}
	return hash.Sum64()
}

// hashFunctions does not depend on the order of a table. It leaves out the names of a table that
// is too large to read at once.
func (f *File) hashFunctions(kind elf.SectionType) (sum uint64) {
	table, err := f.SymbolTable(kind)
	if table == nil || err != nil {
		return 0
	}
	add := func(symbol Symbol) {
		if symbol.Defined && symbol.Type == elf.STT_FUNC {
			sum += (xxhash.Sum64(symbol.Name) | 1) * (2*symbol.Addr + 1)
		}
	}
	if table.names.size > wholeStringBytes {
		for _, symbol := range table.Unnamed() {
			add(symbol)
		}
		return sum
	}
	for symbol := range f.Symbols(kind) {
		add(symbol)
	}
	return sum
}
