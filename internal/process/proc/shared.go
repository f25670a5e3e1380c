package proc

import (
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// Storage is the kind of object behind a file mapping.
type Storage int

const (
	// DiskFile is a regular file that is not known to be in memory.
	DiskFile Storage = iota
	// SharedMemory is shared anonymous memory, a memfd, a System V segment, or a file in tmpfs or hugetlbfs.
	SharedMemory
	// Device is a driver's or the kernel's memory. Reading it may have side effects.
	Device
)

// maxScannedDescriptors limits the search of a process's open files.
const maxScannedDescriptors = 1 << 14

// GuessStorage classifies a file mapping by its path alone.
func GuessStorage(path string) Storage {
	hasPrefix := func(prefixes ...string) bool {
		return slices.ContainsFunc(prefixes, func(prefix string) bool { return strings.HasPrefix(path, prefix) })
	}
	switch {
	case path == "/dev/zero" || hasPrefix("[anon_shmem:", "/memfd:", "/SYSV", "/anon_hugepage", "/secretmem", "/dev/shm/", "/dev/hugepages/"):
		return SharedMemory
	case !hasPrefix("/") || hasPrefix("/dev/", "/sys/", "/proc/", "/dmabuf"):
		return Device
	}
	return DiskFile
}

// MappedFile is the object behind a shared mapping.
type MappedFile struct {
	Storage Storage
	// AllocatedBytes is the storage that the file occupies, which excludes its holes. It is valid if IsInspected.
	AllocatedBytes uint64
	// IsInspected is false if the file could not be reached, and Storage is then a guess.
	IsInspected bool
	// Contents is set only for tmpfs, where reading a hole allocates nothing. The caller must close it.
	Contents *os.File
}

// MappedFileInspector finds the files behind one process's shared mappings.
type MappedFileInspector struct {
	Process *Process
	// descriptors has the process's open files by path. It is read on first use.
	descriptors map[string][]int
}

// Inspect opens no device and no disk file, since that could trigger a driver or break the process's lease.
func (i *MappedFileInspector) Inspect(m Mapping) MappedFile {
	file := MappedFile{Storage: GuessStorage(m.Path)}
	handle := i.findHandle(m)
	if handle == nil {
		return file
	}
	defer handle.Close()
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	if unix.Fstat(int(handle.Fd()), &stat) != nil || unix.Fstatfs(int(handle.Fd()), &filesystem) != nil {
		return file
	}
	file.IsInspected = true
	file.AllocatedBytes = uint64(stat.Blocks) * 512
	switch {
	case stat.Mode&unix.S_IFMT != unix.S_IFREG || filesystem.Type == unix.SYSFS_MAGIC:
		file.Storage = Device
	case filesystem.Type == unix.TMPFS_MAGIC:
		file.Storage = SharedMemory
		file.Contents, _ = reopen(handle) // without it, only the resident pages can be read
	case filesystem.Type == unix.HUGETLBFS_MAGIC:
		file.Storage = SharedMemory
	case filesystem.Type == unix.SECRETMEM_MAGIC: // which counts no blocks
		file.IsInspected = false
	}
	return file
}

// findHandle returns an O_PATH handle on a mapping's file, or nil.
func (i *MappedFileInspector) findHandle(m Mapping) *os.File {
	if handle, err := i.Process.openMapFile(m); err == nil {
		return handle
	}
	// map_files needs CAP_CHECKPOINT_RESTORE. The process may still have the file open, or the file a name.
	isMapped := func(handle *os.File, err error) bool {
		if err == nil && hasInode(handle, m.Inode) {
			return true
		}
		handle.Close()
		return false
	}
	for _, fd := range i.findDescriptors(m.Path) {
		handle, err := i.Process.OpenFile(fmt.Sprint("fd/", fd), unix.O_PATH)
		if isMapped(handle, err) {
			return handle
		}
	}
	root, err := i.Process.Root()
	if err != nil {
		return nil
	}
	defer root.Close()
	handle, _, err := root.resolve(m.Path)
	if isMapped(handle, err) {
		return handle
	}
	return nil
}

func (i *MappedFileInspector) findDescriptors(path string) []int {
	if i.descriptors == nil {
		i.descriptors = map[string][]int{}
		fds, _ := numbersIn(i.Process.fd(), "fd") // none, if the directory cannot be read
		for _, fd := range fds[:min(len(fds), maxScannedDescriptors)] {
			link, _ := os.Readlink(fmt.Sprintf("%s/fd/%d", FDPath(i.Process.dir), fd))
			i.descriptors[CleanPath(link)] = append(i.descriptors[CleanPath(link)], fd)
		}
	}
	return i.descriptors[path]
}
