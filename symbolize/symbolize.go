// Package symbolize names code: it turns a file and an offset into functions, inlined frames and
// source lines. The files are untrusted: one that is corrupt loses its own names and nothing else.
package symbolize

import (
	"cmp"
	"context"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/allocprof/allocprof/internal/base/lru"
	"github.com/allocprof/allocprof/symbolize/internal/debuginfo"
	"github.com/allocprof/allocprof/symbolize/internal/debuginfod"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

const (
	resultBytes = 12 << 20
	abbrevBytes = 2 << 20
)

// Options configures a Symbolizer. The zero value never uses the network.
type Options struct {
	// DebuginfodURLs are the servers to ask, in order, for debug files that are not installed: the
	// words of $DEBUGINFOD_URLS. One that cannot be asked is among the Status's Problems.
	DebuginfodURLs []string
	// CacheDir holds downloads and scratch space. If it is empty, downloads go to allocprof in the
	// user's cache folder, and scratch space to $TMPDIR or /var/tmp.
	CacheDir string
}

// File is an executable or a shared library.
type File struct {
	// Key identifies the code: the build ID, or a hash of the contents. Files that differ in more
	// than being stripped need different keys, even if they have one build ID.
	Key string
	// Path is the name by which the target knows the file.
	Path string
	// Contents must stay readable until Remove or Close.
	Contents io.ReaderAt
	Size     int64
	// Open opens a regular file inside the target's root, where debug files are looked for before
	// the host's. It may be nil. It is given paths that the target chose.
	Open func(path string) (*os.File, error)
}

// Line is one function at an address. Its strings come from the target and may hold any bytes.
type Line struct {
	// Function is the name for people; SystemName, the name for the linker.
	Function, SystemName string
	// File and Line are zero without debug information.
	File string
	Line int
}

// Status is a Symbolizer's report on itself.
type Status struct {
	// CacheBytes is the memory that all caches and indexes hold. It never exceeds CacheLimit.
	CacheBytes, CacheLimit int64
	// ScratchBytes is the space that unpacked sections and large indexes take in a scratch file.
	ScratchBytes, ScratchLimit int64
	// Problems has the most severe problem of each file or server that has any, sorted by path.
	Problems []Problem
}

// Symbolizer resolves offsets in the files that were added to it. It is safe for concurrent use.
type Symbolizer struct {
	store   *spill.Store
	results *lru.Cache[resultKey, []Line]
	abbrevs *debuginfo.Cache
	// versions numbers the states of all sources, so that stale results are never found again.
	versions atomic.Uint64

	debuginfod     *debuginfod.Client // nil without URLs
	skippedServers []Problem
	background     sync.WaitGroup
	// savedBytes is the memory that the names of retired files take.
	savedBytes atomic.Int64

	mu      sync.Mutex
	sources map[string]source
}

// source is an ELF file, a perf map, or the names that were saved of one.
type source interface {
	// version takes in whatever has arrived, and returns a number that changes when names may have.
	version() uint64
	resolve(offset uint64) []Line
	problem() *Problem
	close()
}

type resultKey struct{ version, offset uint64 }

// New returns a Symbolizer without files.
func New(options Options) *Symbolizer {
	urls, skipped := debuginfod.Servers(options.DebuginfodURLs)
	s := &Symbolizer{
		store:      spill.NewStore(cmp.Or(options.CacheDir, os.Getenv("TMPDIR"), "/var/tmp")),
		results:    lru.New[resultKey, []Line](resultBytes),
		abbrevs:    debuginfo.NewCache(abbrevBytes),
		debuginfod: newDebuginfodClient(urls, options.CacheDir),
		sources:    map[string]source{},
	}
	for _, entry := range skipped {
		s.skippedServers = append(s.skippedServers, *newProblem("", entry.Server, badServer, entry.Err))
	}
	return s
}

// Close stops downloads and removes every file.
func (s *Symbolizer) Close() {
	s.mu.Lock()
	sources := s.sources
	s.sources = map[string]source{}
	s.mu.Unlock()
	for _, source := range sources {
		source.close()
	}
	s.background.Wait()
	s.store.Close()
}

// Add makes a file known; nothing is read until its first Resolve. Adding a key again offers
// another copy or another root, and the best names of all are used.
func (s *Symbolizer) Add(file File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sources[file.Key] == nil {
		s.sources[file.Key] = newModule(s, file)
	}
	switch source := s.sources[file.Key].(type) {
	case *module:
		source.offer(file)
	case *retired:
		source.revive(file).offer(file)
	}
}

// AddPerfMap makes a JIT compiler's perf-PID.map known. Offsets under its key are addresses. The
// map need not exist yet; Resolve follows it as it grows, and later entries win.
func (s *Symbolizer) AddPerfMap(key string, open func() (*os.File, error)) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.sources[key] == nil {
		s.sources[key] = newPerfMap(s, key, open)
	}
}

// RefreshPerfMap reads a perf map up to its end now. Call it when the process exits: the names
// then outlive the file.
func (s *Symbolizer) RefreshPerfMap(key string) {
	if p, ok := s.source(key).(*perfMap); ok {
		p.refresh(0)
	}
}

// Remove forgets a file or a perf map, however often it was added. Once it returns, nothing that
// was given with the key is used again.
func (s *Symbolizer) Remove(key string) {
	s.mu.Lock()
	source := s.sources[key]
	delete(s.sources, key)
	s.mu.Unlock()
	if source != nil {
		source.close()
	}
}

func (s *Symbolizer) source(key string) source {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sources[key]
}

func (s *Symbolizer) allSources() []source {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Collect(maps.Values(s.sources))
}

// Resolve returns the functions at a file offset, the innermost inlined one first; nothing where
// no symbol covers it. For a return address, pass an offset inside the call instruction. It never
// waits for the network. The result is shared and must not be changed.
func (s *Symbolizer) Resolve(key string, offset uint64) []Line {
	source := s.source(key)
	if source == nil {
		return nil
	}
	return s.resolve(source, offset)
}

func (s *Symbolizer) resolve(from source, offset uint64) []Line {
	id := resultKey{from.version(), offset}
	lines, ok := s.results.Get(id)
	if !ok {
		lines = slices.Clip(from.resolve(offset))
		s.results.Put(id, lines, sizeOf(lines))
	}
	return lines
}

func sizeOf(lines []Line) int {
	size := len(lines) * int(unsafe.Sizeof(Line{}))
	for _, line := range lines {
		size += len(line.Function) + len(line.SystemName) + len(line.File)
	}
	return size
}

// ResolveData returns the name of the variable or vtable that covers a link-time address.
func (s *Symbolizer) ResolveData(key string, addr uint64) (name string, ok bool) {
	if m := moduleOf(s.source(key)); m != nil {
		name = m.resolveData(addr)
	}
	return name, name != ""
}

// Wait returns when the downloads under way have ended, or ctx has. A file's download starts with
// its first Resolve, so for the best names resolve, wait, and resolve again.
func (s *Symbolizer) Wait(ctx context.Context) {
	for _, source := range s.allSources() {
		if m := moduleOf(source); m != nil {
			m.awaitDownloads(ctx)
		}
	}
}

// Status reports the use of the caches, and the files that lost names.
func (s *Symbolizer) Status() Status {
	status := Status{CacheLimit: resultBytes + abbrevBytes + spill.MemoryLimit, Problems: slices.Clone(s.skippedServers)}
	status.CacheBytes, status.ScratchBytes, status.ScratchLimit = s.store.Use()
	status.CacheBytes += s.results.Used() + s.abbrevs.Used()
	for _, source := range s.allSources() {
		if problem := source.problem(); problem != nil {
			status.Problems = append(status.Problems, *problem)
		}
	}
	slices.SortFunc(status.Problems, func(a, b Problem) int {
		return cmp.Or(cmp.Compare(a.Path, b.Path), cmp.Compare(a.Key, b.Key))
	})
	return status
}
