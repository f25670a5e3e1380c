package ring

import (
	"encoding/binary"
	"errors"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// socketDirectory holds one socket. Other users may traverse it but not list it, so the socket's name
// is a secret. It is locked while its server runs.
//
// It lies in a file system that the process controls, so no symbolic link is ever followed.
type socketDirectory struct {
	parent, file *os.File
	name         string
	// heartbeat is nil until startHeartbeat has succeeded.
	heartbeat     *os.File
	heartbeatTime uint64
}

// heartbeatName is the file that has_recent_heartbeat in src/connect.h reads.
const heartbeatName = "heartbeat"

// startHeartbeat ignores errors: without the file, a new program does not wait for its attach.
func (d *socketDirectory) startHeartbeat() {
	fd, err := unix.Openat(int(d.file.Fd()), heartbeatName, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return
	}
	d.heartbeat = os.NewFile(uintptr(fd), heartbeatName)
	d.heartbeat.Chmod(0o644) // whatever the umask
	d.writeHeartbeat()
}

// writeHeartbeat writes the monotonic time, at most twice a second.
func (d *socketDirectory) writeHeartbeat() {
	now := cputime.Monotonic()
	if d.heartbeat == nil || now-d.heartbeatTime < uint64(time.Second/2) {
		return
	}
	d.heartbeatTime = now
	d.heartbeat.WriteAt(binary.NativeEndian.AppendUint64(nil, now), 0)
}

// openDirectory opens a relative path below parent.
func openDirectory(parent *os.File, path string) (*os.File, error) {
	name, rest, hasRest := strings.Cut(path, "/")
	fd, err := unix.Openat(int(parent.Fd()), name, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	directory := os.NewFile(uintptr(fd), name)
	if !hasRest {
		return directory, nil
	}
	defer directory.Close()
	return openDirectory(directory, rest)
}

// lockDirectory fails unless the directory belongs to allocprof's user, and no server has locked it.
func lockDirectory(parent *os.File, name string) (_ *socketDirectory, modified time.Time, err error) {
	d := &socketDirectory{name: name}
	if d.file, err = openDirectory(parent, name); err != nil {
		return nil, modified, err
	}
	var stat unix.Stat_t
	err = unix.Fstat(int(d.file.Fd()), &stat)
	if err == nil && int(stat.Uid) != os.Geteuid() {
		err = errors.New("the directory belongs to another user")
	}
	if err == nil {
		err = unix.Flock(int(d.file.Fd()), unix.LOCK_EX|unix.LOCK_NB)
	}
	if err == nil {
		d.parent, err = openDirectory(parent, ".")
	}
	if err != nil {
		d.file.Close()
		return nil, modified, err
	}
	return d, time.Unix(stat.Mtim.Unix()), nil
}

// bindInDirectory creates the directory `name` in parent, and binds the socket to `secret` inside it.
func bindInDirectory(socket int, parent *os.File, name, secret string) (*socketDirectory, error) {
	removeStaleDirectories(parent)
	if err := unix.Mkdirat(int(parent.Fd()), name, 0o700); err != nil {
		return nil, err
	}
	d, _, err := lockDirectory(parent, name)
	if err != nil {
		return nil, err
	}
	if err := d.bind(socket, secret); err != nil {
		d.remove()
		return nil, err
	}
	return d, nil
}

// bind renames the socket afterwards, since /proc/net/unix shows the name that it was bound to.
func (d *socketDirectory) bind(socket int, secret string) error {
	const publicName = "socket"
	fd := int(d.file.Fd())
	if err := unix.Bind(socket, &unix.SockaddrUnix{Name: proc.FDPath(d.file) + "/" + publicName}); err != nil {
		return err
	}
	node, err := os.OpenFile(proc.FDPath(d.file)+"/"+publicName, unix.O_PATH|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer node.Close()
	if info, err := node.Stat(); err != nil || info.Mode().Type() != os.ModeSocket {
		return errors.New("the socket was replaced by another file")
	}
	return errors.Join(os.Chmod(proc.FDPath(node), 0o666), unix.Renameat(fd, publicName, fd, secret), d.file.Chmod(0o711))
}

// remove ignores errors: a later server removes what is left.
func (d *socketDirectory) remove() {
	const maxEntries = 8
	entries, _ := d.file.ReadDir(maxEntries)
	for _, entry := range entries {
		if entry.Type() == os.ModeSocket || entry.Name() == heartbeatName {
			unix.Unlinkat(int(d.file.Fd()), entry.Name(), 0)
		}
	}
	unix.Unlinkat(int(d.parent.Fd()), d.name, unix.AT_REMOVEDIR)
	d.close()
}

func (d *socketDirectory) close() {
	d.heartbeat.Close() // a nil file is valid
	d.file.Close()
	d.parent.Close()
}

// removeStaleDirectories removes those of servers that were killed.
func removeStaleDirectories(parent *os.File) {
	const maxEntries, nameLength = 4096, len(namePrefix) + 16
	// A new directory is empty and unlocked for an instant.
	const minAge = 10 * time.Second
	names, _ := parent.Readdirnames(maxEntries)
	for _, name := range names {
		if !strings.HasPrefix(name, namePrefix) || len(name) != nameLength {
			continue
		}
		switch d, modified, err := lockDirectory(parent, name); {
		case err != nil:
		case time.Since(modified) < minAge:
			d.close()
		default:
			d.remove()
		}
	}
}
