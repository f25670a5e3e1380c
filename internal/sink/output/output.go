// Package output writes the file that -o names.
package output

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/renameio/v2"

	"github.com/allocprof/allocprof/internal/process/sudo"
	"github.com/allocprof/allocprof/internal/sink/archive"
)

// File is written later, whole or not at all. Under sudo it belongs to the caller.
type File struct {
	Path string
	// Stream is set for standard output, a pipe or a device, which must not be replaced.
	Stream *os.File
}

// Create checks now that path can be written, so that no work is lost. "-" is standard output.
func Create(path string) (*File, error) {
	if namesStdout(path) {
		return &File{Path: path, Stream: os.Stdout}, nil
	}
	f := &File{Path: path}
	info, err := os.Stat(path)
	if err == nil && !info.Mode().IsRegular() {
		f.Stream, err = os.OpenFile(path, os.O_WRONLY, 0)
	} else {
		var trial *renameio.PendingFile
		if trial, err = f.pending(); err == nil {
			err = trial.Cleanup()
		}
	}
	if err != nil {
		return nil, fmt.Errorf("write %s: %w: give -o a file in a folder that you can write to", path, cmp.Or(errors.Unwrap(err), err))
	}
	return f, nil
}

func (f *File) pending() (*renameio.PendingFile, error) {
	permissions := archive.FileMode
	if replaced, err := os.Stat(f.Path); err == nil {
		permissions &= replaced.Mode() | 0o600 // a private file stays private
	}
	return renameio.NewPendingFile(f.Path, renameio.WithTempDir(filepath.Dir(f.Path)), renameio.WithPermissions(permissions))
}

// Write gives the file its contents. It may be called again.
func (f *File) Write(contents func(io.Writer) error) (err error) {
	defer func() {
		if err != nil {
			err = fmt.Errorf("write %s: %w", f.Path, err)
		}
	}()
	if f.Stream != nil {
		return contents(f.Stream)
	}
	file, err := f.pending()
	if err != nil {
		return err
	}
	defer file.Cleanup()
	if caller := sudo.Caller(); caller != nil {
		file.Chown(int(caller.Uid), int(caller.Gid)) // a filesystem without owners is no reason to lose the result
	}
	if err := contents(file); err != nil {
		return err
	}
	return file.CloseAtomicallyReplace()
}

// Same reports whether two paths lead to one file.
func Same(a, b string) bool {
	infoA, errA := os.Stat(a)
	infoB, errB := os.Stat(b)
	return errA == nil && errB == nil && os.SameFile(infoA, infoB)
}

func namesStdout(path string) bool { return path == "-" || path == "/dev/stdout" }

// SharedWithCommand reports whether path leads, by any name, to where a command would print.
func SharedWithCommand(path string) bool {
	return namesStdout(path) || !Same(path, os.DevNull) && (Same(path, "/proc/self/fd/1") || Same(path, "/proc/self/fd/2"))
}

var formatOfExtension = map[string]string{
	".html": "html", ".htm": "html", ".txt": "text", ".json": "json", ".folded": "folded",
}

// FormatOf returns the format of view that a path's extension names, or "".
func FormatOf(path string) string { return formatOfExtension[strings.ToLower(filepath.Ext(path))] }

// MisleadingName returns a warning if a pprof's name promises one of view's formats, or else "".
func MisleadingName(path string) string {
	format := FormatOf(path)
	if format == "" {
		return ""
	}
	stem := strings.TrimSuffix(path, filepath.Ext(path))
	return fmt.Sprintf("-o writes a gzipped pprof, so %s is not %s: use -o %s.pb.gz, and then `allocprof view -o %s %s.pb.gz`", path, format, stem, path, stem)
}
