package symbolize

import (
	"context"
	"fmt"
	"sync"
	"time"
)

const (
	maxSavedBytes = 32 << 20
	// savedEntryBytes is what an offset takes beside its lines.
	savedEntryBytes = 64
	// retireWait is how long a file stays open for the download of its debug file.
	retireWait = 10 * time.Second
)

// Retire lets the caller close a key's files while the names at some offsets live on. It saves
// those in the background, and calls done once nothing that was given with the key is used any
// more. The key may be added again at any time. All saved names together take at most 32 MiB.
func (s *Symbolizer) Retire(key string, offsets []uint64, done func()) {
	s.mu.Lock()
	former := s.sources[key]
	r := &retired{owner: s, key: key, former: former, current: s.versions.Add(1), saved: map[uint64][]Line{}}
	if former != nil {
		s.sources[key] = r
	}
	s.mu.Unlock()
	s.background.Go(func() {
		if former != nil {
			r.save(former, offsets)
		}
		if done != nil {
			done()
		}
	})
}

// retired is the names that were saved from files that are closed.
type retired struct {
	owner *Symbolizer
	key   string

	mu sync.Mutex
	// former resolves offsets until its names are saved.
	former source
	// live is the files that were added since, or nil.
	live    *module
	current uint64
	saved   map[uint64][]Line
	bytes   int64
	trouble *Problem
	closed  bool
}

func (r *retired) save(former source, offsets []uint64) {
	if m := moduleOf(former); m != nil && len(offsets) > 0 {
		m.version() // starts the download
		ctx, cancel := context.WithTimeout(context.Background(), retireWait)
		m.awaitDownloads(ctx)
		cancel()
	}
	full := false
	for _, offset := range offsets {
		if lines := r.owner.resolve(former, offset); len(lines) > 0 && !r.keep(offset, lines) {
			full = true
			break
		}
	}
	trouble := former.problem()
	if full {
		trouble = newProblem(r.key, pathOf(former), namesNotSaved, fmt.Errorf("the names of closed files are over the limit of %d MiB", maxSavedBytes>>20))
	}
	r.mu.Lock()
	r.former, r.trouble, r.current = nil, trouble, r.owner.versions.Add(1)
	r.mu.Unlock()
	former.close()
}

func (r *retired) keep(offset uint64, lines []Line) bool {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.closed {
		return false
	}
	size := int64(savedEntryBytes + sizeOf(lines))
	if r.owner.savedBytes.Add(size) > maxSavedBytes {
		r.owner.savedBytes.Add(-size)
		return false
	}
	r.saved[offset] = lines
	r.bytes += size
	return true
}

// sources returns those that may know more than is saved.
func (r *retired) sources() (sources []source) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.former != nil {
		sources = append(sources, r.former)
	}
	if r.live != nil {
		sources = append(sources, r.live)
	}
	return sources
}

func (r *retired) version() (version uint64) {
	for _, source := range r.sources() {
		version = max(version, source.version())
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return max(version, r.current)
}

func (r *retired) resolve(offset uint64) []Line {
	if lines := r.lookup(offset); lines != nil {
		return lines
	}
	for _, source := range r.sources() {
		if lines := source.resolve(offset); len(lines) > 0 {
			return lines
		}
	}
	return r.lookup(offset) // the former source may have been saved and closed meanwhile
}

func (r *retired) lookup(offset uint64) []Line {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.saved[offset]
}

func (r *retired) problem() *Problem {
	for _, source := range r.sources() {
		if problem := source.problem(); problem != nil {
			return problem
		}
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.trouble
}

func (r *retired) close() {
	for _, source := range r.sources() {
		source.close()
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.owner.savedBytes.Add(-r.bytes)
	r.saved, r.bytes, r.closed = nil, 0, true
}

// revive returns the module for files that are added after the others were retired.
func (r *retired) revive(file File) *module {
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.live == nil {
		r.live = newModule(r.owner, file)
	}
	return r.live
}

// moduleOf returns the open ELF files of a source, or nil.
func moduleOf(from source) *module {
	if r, ok := from.(*retired); ok {
		r.mu.Lock()
		defer r.mu.Unlock()
		return r.live
	}
	m, _ := from.(*module)
	return m
}

func pathOf(from source) string {
	if m := moduleOf(from); m != nil {
		return m.path
	}
	return ""
}
