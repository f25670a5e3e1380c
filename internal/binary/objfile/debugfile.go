package objfile

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"hash/crc32"
	"io"
	"os"
	"path"
	"sync"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// DebugFolder is where distributions install debug files.
const DebugFolder = "/usr/lib/debug"

const maxDebuglinkBytes = 512

// Opener opens a regular file by a path that a target chose.
type Opener = func(path string) (*os.File, error)

var hostRoot = sync.OnceValues(func() (*proc.Root, error) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return nil, err
	}
	defer self.Close()
	return self.Root()
})

// openOnHost is as careful as a target's Open, since the target chose the path.
func openOnHost(path string) (*os.File, error) {
	root, err := hostRoot()
	if err != nil {
		return nil, err
	}
	return root.Open(path)
}

// DebugRoots returns where to look for debug files: in a target's root, which may be nil, and on the host.
func DebugRoots(target Opener) []Opener {
	if target == nil {
		return []Opener{openOnHost}
	}
	return []Opener{target, openOnHost}
}

// BuildIDPaths returns the places of the debug file with a build ID, which may be empty.
func BuildIDPaths(buildID string) []string {
	if buildID == "" {
		return nil
	}
	return []string{path.Join(DebugFolder, ".build-id", buildID[:2], buildID[2:]+".debug")}
}

// DebugPaths returns the places of f's debug file, where a target knows f as name.
func (f *File) DebugPaths(name string) []string {
	paths := BuildIDPaths(f.BuildID)
	if link, _ := f.debuglink(); link != "" {
		dir := path.Dir(name)
		paths = append(paths, path.Join(dir, link), path.Join(dir, ".debug", link), path.Join(DebugFolder, dir, link))
	}
	return paths
}

// debuglink returns the name and the checksum of the debug file; no name if the link is absent or malformed.
func (f *File) debuglink() (name string, checksum uint32) {
	data, err := f.Section(".gnu_debuglink", maxDebuglinkBytes)
	link, rest, _ := bytes.Cut(data, []byte{0})
	if err != nil || len(rest) < 4 || bytes.ContainsRune(link, '/') {
		return "", 0
	}
	return string(link), binary.LittleEndian.Uint32(rest[len(rest)-4:])
}

// Describes reports whether f is a debug file of mapped. It must have its code at the same
// addresses, and the same build ID or else the checksum in the debug link. Reading it for the
// checksum is charged to budget, in bytes.
func (f *File) Describes(mapped *File, budget *int64) bool {
	if f.Damage != nil || f.ELF.Machine != mapped.ELF.Machine || !f.hasCodeSectionsOf(mapped) {
		return false
	}
	if f.BuildID != "" && mapped.BuildID != "" {
		return f.BuildID == mapped.BuildID
	}
	link, want := mapped.debuglink()
	if link == "" || f.Size > *budget {
		return false
	}
	*budget -= f.Size
	checksum := crc32.NewIEEE()
	_, err := io.Copy(checksum, io.NewSectionReader(f, 0, f.Size))
	return err == nil && checksum.Sum32() == want
}

// hasCodeSectionsOf compares section headers, which a debug file keeps though it drops the contents.
func (f *File) hasCodeSectionsOf(mapped *File) bool {
	sections := map[extent]bool{}
	for _, s := range f.ELF.Sections {
		sections[extent{s.Addr, s.Size}] = true
	}
	for _, s := range mapped.ELF.Sections {
		if s.Flags&elf.SHF_EXECINSTR != 0 && s.Size > 0 && !sections[extent{s.Addr, s.Size}] {
			return false
		}
	}
	return true
}
