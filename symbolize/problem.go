package symbolize

import (
	"errors"
	"io/fs"
	"syscall"
)

// Problem says why names may be missing. A file that is merely stripped has none.
type Problem struct {
	Key, Path string
	Err       error
}

// Effect says in a few words what went wrong, and what that means for the profile.
func (p Problem) Effect() string { return effects[p.kind()] }

// problemKind is in order of severity.
type problemKind int

const (
	badServer problemKind = iota
	failedDownload
	unusedDebugFile
	missingSupplement
	missingSplitFile
	badDWARF
	badGoTable
	badSymbols
	badPerfMap
	unreadable
	overwritten
	namesNotSaved
)

var effects = [...]string{
	badServer:         "a debuginfod server is not asked",
	failedDownload:    "a debug file could not be downloaded, so frames have only the names that are on this machine",
	unusedDebugFile:   "a debug file cannot be used, so frames have only the names that the file itself has",
	missingSupplement: "a dwz file is missing, so some inlined functions have no names",
	missingSplitFile:  "a .dwo or .dwp file is missing, so some frames lack inlined functions",
	badDWARF:          "debug information cannot be read, so some frames lack source lines and inlined functions",
	badGoTable:        "a Go function table cannot be read in full, so some frames lack source lines and inlined functions",
	badSymbols:        "a symbol table cannot be read, so some frames may have no names",
	badPerfMap:        "a perf map cannot be read or is not trusted, so frames in JIT code may have no names",
	unreadable:        "a file cannot be read, so its frames may have no names",
	overwritten:       "a file was overwritten in place, so frames of its old code have no names",
	namesNotSaved:     "a deleted or unloaded file was closed, and some of its frames lost their names",
}

type problemError struct {
	error
	kind problemKind
}

func (e problemError) Unwrap() error { return e.error }

func newProblem(key, path string, kind problemKind, err error) *Problem {
	return &Problem{key, path, problemError{err, kind}}
}

func (p Problem) kind() problemKind {
	if e, ok := p.Err.(problemError); ok {
		return e.kind
	}
	return unreadable
}

// hidesFile reports whether an error of open leaves it possible that the file is there.
func hidesFile(err error) bool {
	return errors.Is(err, fs.ErrPermission) || errors.Is(err, syscall.EIO) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE) ||
		errors.Is(err, syscall.ENOSYS) // from a seccomp filter
}
