package proc

import (
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"
)

// Root is a process's root folder. It stays usable after the process has exited.
type Root struct {
	dir *os.File
	id  RootID
}

// Root opens the process's root folder.
func (p *Process) Root() (*Root, error) {
	dir, err := p.OpenFile("root", unix.O_PATH|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	var stat unix.Statx_t
	if err := unix.Statx(int(dir.Fd()), "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_MNT_ID, &stat); err != nil {
		dir.Close()
		return nil, &os.PathError{Op: "stat", Path: dir.Name(), Err: err}
	}
	return &Root{dir, RootID{stat.Mnt_id, stat.Ino}}, nil
}

// RootID is equal for two roots in which every path leads to the same file.
type RootID struct{ mount, inode uint64 }

// ID identifies the root for as long as it is open.
func (r *Root) ID() RootID { return r.id }

// Close releases the folder.
func (r *Root) Close() error { return r.dir.Close() }

// Open opens a regular file for reading. Neither ".." nor a symbolic link can lead out of the
// root, and a FIFO or a device is refused without being opened.
func (r *Root) Open(path string) (*os.File, error) {
	handle, _, err := r.resolve(path)
	if err != nil {
		return nil, err
	}
	return reopenRegular(handle, path)
}

// outside returns the root's path in its mount namespace, or "" if it has none.
func (r *Root) outside() string {
	path, _ := os.Readlink(FDPath(r.dir))
	return path
}

// OpenMapped opens the very file behind a mapping, though it was deleted, replaced or copied up
// since. If the original of a copy-up cannot be reached it gives the copy, which CheckProbeable refuses,
// unless that is another program.
func (p *Process) OpenMapped(m Mapping) (*os.File, error) {
	f, err := p.openMapped(m)
	if err != nil {
		return nil, err
	}
	return p.original(m, f)
}

func (p *Process) openMapped(m Mapping) (*os.File, error) {
	handle, err := p.openMapFile(m)
	if err == nil {
		f, err := reopenRegular(handle, m.Path)
		// The copy of a file with several links has another inode number than the one that is mapped.
		if err == nil && !hasInode(f, m.Inode) && onOverlay(f) && p.hasInodeMapped(m) {
			return f, nil
		}
		return m.verified(f, err)
	}
	// map_files needs CAP_CHECKPOINT_RESTORE, and a mapping may have been split since it was seen.
	root, err := p.Root()
	if err != nil {
		return nil, err
	}
	defer root.Close()
	return root.OpenMapped(m)
}

// OpenMapped opens a mapping's file by its name, and refuses another file that took its place.
func (r *Root) OpenMapped(m Mapping) (*os.File, error) {
	f, err := m.verified(r.Open(m.Path))
	if err == nil {
		return f, nil
	}
	// The kernel names the files of a process in a chroot by their path outside it.
	if outside := r.outside(); len(outside) > 1 && strings.HasPrefix(m.Path, outside+"/") {
		return m.verified(r.Open(m.Path[len(outside):]))
	}
	return nil, err
}

// verified compares inodes only: overlayfs and btrfs give stat another device than maps.
func (m Mapping) verified(f *os.File, err error) (*os.File, error) {
	if err != nil {
		return nil, err
	}
	if hasInode(f, m.Inode) || onOverlay(f) && m.isListedLike(f) {
		return f, nil
	}
	f.Close()
	return nil, m.errReplaced()
}

func (m Mapping) errReplaced() error {
	return fmt.Errorf("open %s: replaced since it was mapped", m.Path)
}

// isListedLike reports whether maps would show f as it shows m. For a file that overlayfs has copied
// up, maps and stat need not agree on the inode.
func (m Mapping) isListedLike(f *os.File) bool {
	own, err := inspectMapped(f, (*Process).mappingAt)
	if err == nil && own.Device == m.Device && own.Inode == m.Inode {
		return true
	}
	// Perf's records can name the layer's inode where maps names the overlay's.
	behind, err := inspectMapped(f, (*Process).backingAt)
	return err == nil && behind.number == m.Inode
}

func hasInode(f *os.File, number uint64) bool {
	var stat unix.Stat_t
	if err := unix.Fstat(int(f.Fd()), &stat); err != nil {
		return false
	}
	// Overlayfs with xino keeps its layer's number in the high bits.
	return stat.Ino == number || uint32(stat.Ino) == uint32(number) && onOverlay(f)
}

// openMapFile returns an O_PATH handle on a mapping's file. The handle's name, and so any error about
// it, has the mapping's addresses, which must not be shown.
func (p *Process) openMapFile(m Mapping) (*os.File, error) {
	return p.OpenFile(fmt.Sprintf("map_files/%x-%x", m.Start, m.End), unix.O_PATH)
}

// reopenRegular closes handle. Its errors name path, not the handle.
func reopenRegular(handle *os.File, path string) (*os.File, error) {
	defer handle.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(handle.Fd()), &stat); err != nil {
		return nil, &os.PathError{Op: "stat", Path: path, Err: err}
	}
	if stat.Mode&unix.S_IFMT != unix.S_IFREG {
		return nil, fmt.Errorf("open %s: not a regular file", path)
	}
	return reopen(handle)
}

func reopen(f *os.File) (*os.File, error) {
	// O_NONBLOCK: a file lease that is never released must not block us.
	return os.OpenFile(FDPath(f), os.O_RDONLY|unix.O_NONBLOCK, 0)
}

// FDPath is a name for an open file that leads to it wherever it is mounted, deleted or not.
func FDPath(f *os.File) string { return fmt.Sprintf("/proc/self/fd/%d", f.Fd()) }
