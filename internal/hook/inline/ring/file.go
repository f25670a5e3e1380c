package ring

import (
	"errors"
	"fmt"

	"golang.org/x/sys/unix"
)

// file is a ring's memfd, and our mapping of it.
type file struct {
	fd     int
	inode  uint64
	mapped []byte
}

// openFile maps a memfd that a process has sent, which the caller then closes. The seals keep the
// process from cutting it short, which would kill us with SIGBUS.
func openFile(sent, maxSegments int) (f file, err error) {
	var stat unix.Stat_t
	var filesystem unix.Statfs_t
	seals, err := unix.FcntlInt(uintptr(sent), unix.F_GET_SEALS, 0)
	if err != nil || seals&unix.F_SEAL_SHRINK == 0 || unix.Fstatfs(sent, &filesystem) != nil || filesystem.Type != unix.TMPFS_MAGIC {
		return f, errors.New("it is not a sealed memfd")
	}
	err = unix.Fstat(sent, &stat)
	if data := stat.Size - headerBytes; err != nil || data <= 0 || data%SegmentBytes != 0 || data/SegmentBytes > int64(maxSegments) {
		return f, fmt.Errorf("it has %d bytes", stat.Size)
	}
	// The lock belongs to the process's own opening of the file, which only its mapping will keep.
	if err := unix.FcntlFlock(uintptr(sent), unix.F_OFD_SETLK, &unix.Flock_t{Type: unix.F_WRLCK, Len: 1}); err != nil {
		return f, fmt.Errorf("lock it: %w", err)
	}
	if f.fd, err = unix.Open(fmt.Sprint("/proc/self/fd/", sent), unix.O_RDWR|unix.O_CLOEXEC|unix.O_NONBLOCK, 0); err != nil {
		return f, fmt.Errorf("open it: %w", err)
	}
	if f.mapped, err = unix.Mmap(f.fd, 0, int(stat.Size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED); err != nil {
		unix.Close(f.fd)
		return f, fmt.Errorf("map it: %w", err)
	}
	f.inode = stat.Ino
	return f, nil
}

// isMapped reports whether the process still has the ring, which it loses at an exec or exit.
func (f file) isMapped() bool {
	lock := unix.Flock_t{Type: unix.F_WRLCK, Len: 1}
	return unix.FcntlFlock(uintptr(f.fd), unix.F_OFD_GETLK, &lock) != nil || lock.Type != unix.F_UNLCK
}

// close also frees the records' pages, as the process may keep its mapping.
func (f file) close() {
	at[header](f.mapped, 0).closed.Store(1)
	unix.Madvise(f.mapped[headerBytes:], unix.MADV_REMOVE) // else they just stay
	unix.Munmap(f.mapped)
	unix.Close(f.fd)
}
