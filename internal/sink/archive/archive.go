// Package archive keeps the newest profiles in a folder, within a limit on their number and size.
package archive

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"syscall"
	"time"

	"github.com/allocprof/allocprof/internal/base/human"
)

// FileMode is the mode of every saved profile, before the umask.
const FileMode os.FileMode = 0o640

// stampLayout sorts by time, and has no colon, which scp and tar take for a host.
const stampLayout = "20060102T150405.000000Z"

const maxNoteBytes = 64

var unsafeInName = regexp.MustCompile(`[^A-Za-z0-9_.-]+`)

// Options configures an Archive.
type Options struct {
	// Kind, such as "snapshot", names the files. Archives of different kinds may share a folder.
	Kind string
	// MaxFiles is 100 by default, and MaxBytes 256 MiB.
	MaxFiles int
	MaxBytes int64
	// Owner, if set, gets the files, and the folder if Open creates it.
	Owner *syscall.Credential
}

// Archive is a folder with files named allocprof-KIND-TIME[-NOTE].pb.gz. It touches no others, and
// follows no link out of the folder. It is safe for concurrent use.
type Archive struct {
	options Options
	root    *os.Root
	ours    *regexp.Regexp

	mu   sync.Mutex
	last time.Time
}

// Open creates the folder if its parent exists, and checks that it can be written.
func Open(folder string, options Options) (*Archive, error) {
	options.MaxFiles = cmp.Or(options.MaxFiles, 100)
	options.MaxBytes = cmp.Or(options.MaxBytes, 256<<20)
	a := &Archive{
		options: options,
		ours:    regexp.MustCompile(`^allocprof-` + regexp.QuoteMeta(options.Kind) + `-\d{8}T\d{6}\.\d{6}Z(-[A-Za-z0-9_.-]+)?\.pb\.gz$`),
	}
	if err := a.open(folder); err != nil {
		a.Close()
		return nil, fmt.Errorf("keep %s files in %s: %w: choose a folder that can be written", options.Kind, human.Text(folder), cause(err))
	}
	return a, nil
}

func (a *Archive) open(folder string) error {
	err := os.Mkdir(folder, 0o750)
	if owner := a.options.Owner; err == nil && owner != nil {
		err = os.Lchown(folder, int(owner.Uid), int(owner.Gid))
	}
	if err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if a.root, err = os.OpenRoot(folder); err != nil {
		return err
	}
	if err := a.writePending(nil); err != nil {
		return err
	}
	return a.root.Remove(a.pending())
}

// Close releases the folder.
func (a *Archive) Close() {
	if a.root != nil {
		a.root.Close()
	}
}

// Save stores what write writes, whole or not at all, deletes the oldest files that are then over
// the limits, and returns the new file's path. note, such as "oom-nginx-4312", ends the name.
func (a *Archive) Save(at time.Time, note string, write func(io.Writer) error) (string, error) {
	var contents bytes.Buffer
	if err := write(&contents); err != nil {
		return "", err
	}
	if int64(contents.Len()) > a.options.MaxBytes {
		return "", fmt.Errorf("save %s in %s: its %s are more than the folder's limit of %s: raise -interval", a.options.Kind,
			a.root.Name(), human.Bytes(float64(contents.Len())), human.Bytes(float64(a.options.MaxBytes)))
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	name := a.name(at, note)
	err := a.writePending(contents.Bytes())
	if err == nil {
		err = a.root.Rename(a.pending(), name)
	}
	if err == nil {
		err = a.trim(name)
	}
	if err != nil {
		a.root.Remove(a.pending())
		return "", fmt.Errorf("save %s in %s: %w: check the folder and its free space", a.options.Kind, a.root.Name(), cause(err))
	}
	return filepath.Join(a.root.Name(), name), nil
}

func (a *Archive) name(at time.Time, note string) string {
	// Two files of one moment must not replace each other.
	if at = at.Truncate(time.Microsecond); !at.After(a.last) {
		at = a.last.Add(time.Microsecond)
	}
	a.last = at
	if note = unsafeInName.ReplaceAllString(note, "_"); note != "" {
		note = "-" + note[:min(len(note), maxNoteBytes)]
	}
	return "allocprof-" + a.options.Kind + "-" + at.UTC().Format(stampLayout) + note + ".pb.gz"
}

// pending is where a file is written. The name is fixed, so that kills leave at most one behind.
func (a *Archive) pending() string { return ".allocprof-" + a.options.Kind + ".tmp" }

func (a *Archive) writePending(contents []byte) error {
	a.root.Remove(a.pending())
	file, err := a.root.OpenFile(a.pending(), os.O_WRONLY|os.O_CREATE|os.O_EXCL, FileMode)
	if err != nil {
		return err
	}
	_, err = file.Write(contents)
	if owner := a.options.Owner; err == nil && owner != nil {
		err = file.Chown(int(owner.Uid), int(owner.Gid))
	}
	return cmp.Or(err, file.Sync(), file.Close())
}

// trim spares the new file even if the clock was set back, and it sorts as the oldest.
func (a *Archive) trim(spare string) error {
	entries, err := fs.ReadDir(a.root.FS(), ".")
	if err != nil {
		return err
	}
	var files []fs.FileInfo
	var size int64
	for _, entry := range entries {
		if entry.Type().IsRegular() && a.ours.MatchString(entry.Name()) {
			if info, err := a.root.Lstat(entry.Name()); err == nil {
				files, size = append(files, info), size+info.Size()
			}
		}
	}
	count := len(files)
	for _, file := range files {
		if file.Name() == spare || count <= a.options.MaxFiles && size <= a.options.MaxBytes {
			continue
		}
		if err := a.root.Remove(file.Name()); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return err
		}
		count, size = count-1, size-file.Size()
	}
	return nil
}

// cause leaves out the operation and path, which the caller words better.
func cause(err error) error { return cmp.Or(errors.Unwrap(err), err) }
