package proc

import (
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	maxSymlinkCount = 40 // the kernel's limit
	maxPathDepth    = 256
)

// pathWalker resolves a path inside a root, one component at a time. openat2 with RESOLVE_IN_ROOT
// would do the same, but systemd's RestrictSUIDSGID and some container runtimes deny that call.
//
// The kernel never follows a symbolic link or ".." here. A link's text is resolved inside the root,
// and ".." returns to a directory that is still open, so a concurrent rename cannot lead outside.
type pathWalker struct {
	rootFD int
	// openFDs has an O_PATH descriptor for each resolved component below the root.
	openFDs      []int
	symlinkCount int
}

// resolve returns an O_PATH handle on path, and the number of symbolic links that led to it.
func (r *Root) resolve(path string) (handle *os.File, symlinkCount int, err error) {
	connection, err := r.dir.SyscallConn()
	if err != nil {
		return nil, 0, err
	}
	var walker pathWalker
	var fd int
	var walkErr error
	// Control keeps the root's descriptor valid during a concurrent Close.
	err = connection.Control(func(rootFD uintptr) {
		walker.rootFD = int(rootFD)
		fd, walkErr = walker.walk(path)
	})
	if err == nil {
		err = walkErr
	}
	if err != nil {
		return nil, 0, &os.PathError{Op: "open", Path: path, Err: err}
	}
	return os.NewFile(uintptr(fd), path), walker.symlinkCount, nil
}

func (w *pathWalker) walk(path string) (fd int, err error) {
	defer w.truncate(0)
	if len(path) >= unix.PathMax {
		return -1, unix.ENAMETOOLONG
	}
	for pending := strings.Split(path, "/"); len(pending) > 0; {
		name := pending[0]
		pending = pending[1:]
		switch name {
		case "", ".":
			continue
		case "..":
			w.truncate(max(len(w.openFDs)-1, 0))
			continue
		}
		target, err := w.enter(name, len(pending) > 0)
		if err != nil {
			return -1, err
		}
		if strings.HasPrefix(target, "/") {
			w.truncate(0)
		}
		if target != "" {
			pending = slices.Concat(strings.Split(target, "/"), pending)
		}
	}
	return unix.FcntlInt(uintptr(w.getCurrentFD()), unix.F_DUPFD_CLOEXEC, 0)
}

// enter opens name in the current directory. If name is a symbolic link, it returns the link's target instead.
func (w *pathWalker) enter(name string, mustBeDirectory bool) (target string, err error) {
	var buffer [unix.PathMax]byte
	length, err := unix.Readlinkat(w.getCurrentFD(), name, buffer[:])
	if err == nil {
		w.symlinkCount++
		if w.symlinkCount > maxSymlinkCount {
			return "", unix.ELOOP
		}
		return string(buffer[:length]), nil
	}
	if err != unix.EINVAL { // which means that name is not a link
		return "", err
	}
	if len(w.openFDs) == maxPathDepth {
		return "", unix.ENAMETOOLONG
	}
	// If name has just become a link, O_NOFOLLOW opens the link itself, which is no regular file.
	flags := unix.O_PATH | unix.O_NOFOLLOW | unix.O_CLOEXEC
	if mustBeDirectory {
		flags |= unix.O_DIRECTORY
	}
	fd, err := unix.Openat(w.getCurrentFD(), name, flags, 0)
	if err == nil {
		w.openFDs = append(w.openFDs, fd)
	}
	return "", err
}

func (w *pathWalker) getCurrentFD() int {
	if len(w.openFDs) == 0 {
		return w.rootFD
	}
	return w.openFDs[len(w.openFDs)-1]
}

// truncate closes the components below depth.
func (w *pathWalker) truncate(depth int) {
	for _, fd := range w.openFDs[depth:] {
		unix.Close(fd)
	}
	w.openFDs = w.openFDs[:depth]
}
