package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// A uprobe goes on the inode that a path leads to now (d_real_inode). A change to a file of an
// overlay's lower layer, even chmod, copies it to the upper layer. From then on every path through
// the overlay leads to the copy, map_files too, while a process keeps the inode that it had mapped.

// ErrCopiedUp means that a uprobe placed through a file would never fire in the process.
var ErrCopiedUp = errors.New("overlayfs copied it up after it was mapped, and uprobes cannot reach the original: restart the process, or use -hook inline")

// CheckProbeable returns ErrCopiedUp if a uprobe placed through f would miss the mapping. Any other
// error means that this is not known. A copy-up can come at any time, so call it for each attach;
// a new OpenMapped may then give a file that passes.
func (p *Process) CheckProbeable(m Mapping, f *os.File) error {
	if !onOverlay(f) {
		return nil
	}
	// An open file keeps to the layer that it was opened in, but a uprobe looks again.
	fresh, err := reopen(f)
	if err == nil {
		defer fresh.Close()
		_, err = p.checkBacking(m, fresh)
	}
	if err != nil {
		return fmt.Errorf("probe %s: %w", m.Path, err)
	}
	return nil
}

// checkBacking returns the mapped inode, and ErrCopiedUp if the newly opened f leads to another.
func (p *Process) checkBacking(m Mapping, f *os.File) (backing, error) {
	mapped, err := p.backingAt(m.Start)
	if err != nil || mapped == (backing{}) {
		return mapped, err
	}
	if same, err := mapped.isBehind(f); same || err != nil {
		return mapped, err
	}
	// The file may have been unloaded, and another mapped in its place.
	if now, err := p.mappingAt(m.Start); err != nil || now.Path != m.Path {
		return mapped, err
	}
	return mapped, ErrCopiedUp
}

// original takes over f, and returns the lower layer's file in its place if the process has that
// one mapped and it can be reached. A failure is left for CheckProbeable to report.
func (p *Process) original(m Mapping, f *os.File) (*os.File, error) {
	if !onOverlay(f) {
		return f, nil
	}
	mapped, err := p.checkBacking(m, f)
	if !errors.Is(err, ErrCopiedUp) {
		return f, nil
	}
	lower := p.findInLayers(m, f, mapped)
	if lower == nil && p.beginsLike(m, f) {
		return f, nil
	}
	f.Close()
	if lower == nil {
		return nil, m.errReplaced()
	}
	return lower, nil
}

// beginsLike reports whether f has the first page of the mapped file, which holds an ELF file's
// headers and build ID. A copy that was then overwritten would give the wrong names.
func (p *Process) beginsLike(m Mapping, f *os.File) bool {
	mappings, err := p.Maps()
	if err != nil {
		return false
	}
	memory, err := p.OpenFile("mem", os.O_RDONLY)
	if err != nil {
		return false
	}
	defer memory.Close()
	inFile, inMemory := make([]byte, 4096), make([]byte, 4096)
	if _, err := f.ReadAt(inFile, 0); err != nil && err != io.EOF {
		return false
	}
	for _, first := range slices.Backward(mappings) {
		if first.Start <= m.Start && first.Offset == 0 && first.Path == m.Path {
			_, err := memory.ReadAt(inMemory, int64(first.Start))
			return err == nil && bytes.Equal(inFile, inMemory)
		}
	}
	return false
}

// hasInodeMapped reports whether the inode that m names is still the one at its address.
func (p *Process) hasInodeMapped(m Mapping) bool {
	mapped, err := p.backingAt(m.Start)
	return err == nil && mapped.number == m.Inode
}

func onOverlay(f *os.File) bool {
	var filesystem unix.Statfs_t
	err := unix.Fstatfs(int(f.Fd()), &filesystem)
	return err == nil && filesystem.Type == unix.OVERLAYFS_SUPER_MAGIC
}
