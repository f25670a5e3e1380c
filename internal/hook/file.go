package hook

import (
	"slices"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/usdt"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/codemap"
)

// The providers of OpenTelemetry's heap USDTs, and of those that the inline hook adds.
const heapProvider, ownProvider = "otel_memory", "allocprof"

// File is what hooks can use in one file. It is never shared between files with one build ID: a
// forged ID would put breakpoints in the middle of another process's instructions.
type File struct {
	*codemap.Object
	// Allocator is nil if the file defines none.
	Allocator *allocator.Allocator
	USDTs     []usdt.Probe
	// IsLibrary is set for the inline hook's library, of any release.
	IsLibrary bool

	mu      sync.Mutex
	pins    int
	closers []func()
}

// IsLibrary reports whether a file is the inline hook's library.
func IsLibrary(file *objfile.File) bool { return slices.ContainsFunc(usdt.Probes(file), isOwn) }

func isOwn(probe usdt.Probe) bool { return probe.Provider == ownProvider }

// Pin keeps the file open until as many pins have been taken off, by a negative count.
func (f *File) Pin(count int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.pins += count
}

// OnClose has release called before the file is closed.
func (f *File) OnClose(release func()) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.closers = append(f.closers, release)
}

// Mapped is one executable mapping of a File.
type Mapped struct {
	*File
	Region codemap.Region
}

// Address returns where a link-time address lies in the process, if it is in this mapping.
func (m Mapped) Address(linked uint64) (address uint64, ok bool) {
	offset, inFile := m.Offset(linked)
	at := offset - m.Region.Offset
	return m.Region.Start + at, inFile && at < m.Region.End-m.Region.Start
}

// HoldsAllocator tells the mapping that has the allocator's code from others of the same file.
func (m Mapped) HoldsAllocator() bool {
	return m.Allocator != nil && slices.ContainsFunc(m.Allocator.Functions, func(f allocator.Function) bool {
		_, ok := m.Address(f.Addr)
		return ok
	})
}

// WasUnloaded is needed since no event tells of an unmapping, and other data may lie there now.
func (m Mapped) WasUnloaded(process *proc.Process) bool {
	r := m.Region
	mappings, err := process.Maps()
	return err == nil && !slices.ContainsFunc(mappings, func(now proc.Mapping) bool {
		same := now.Inode != 0 && now.Start-now.Offset == r.Start-r.Offset || r.Copied && now.Exec
		return same && now.Start < r.End && r.Start < now.End
	})
}
