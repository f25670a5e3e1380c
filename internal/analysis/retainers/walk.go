package retainers

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/glibcheap"
	"github.com/allocprof/allocprof/internal/analysis/retainers/heapwalk"
	"github.com/allocprof/allocprof/internal/analysis/retainers/jemallocheap"
	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/analysis/retainers/mimallocheap"
	"github.com/allocprof/allocprof/internal/analysis/retainers/tcmallocheap"
	"github.com/allocprof/allocprof/internal/base/human"
)

const glibc = "glibc"

// walkers are all tried on every process, as a stripped file need not show what is linked into it.
// glibc is last, because it searches the memory that the others leave for its large blocks.
var walkers = []struct {
	name string
	walk heapwalk.Walker
}{
	{"jemalloc", jemallocheap.Walk},
	{"tcmalloc", tcmallocheap.Walk},
	{"mimalloc", mimallocheap.Walk},
	{glibc, glibcheap.Walk},
}

type namedHeap struct {
	*heapwalk.Heap
	name string
}

// walk is what the walkers made of a moment.
type walk struct {
	*moment
	files *modules
	heaps []namedHeap
	// err is that of the walker called failed.
	failed string
	err    error
}

func newWalkedProcess(m *moment, files *modules) *heapwalk.Process {
	p := &heapwalk.Process{Image: m.image}
	for _, t := range m.threads {
		p.TLS = append(p.TLS, threadLocals(t.pointer, files.tlsSize))
	}
	for _, file := range files.loaded {
		p.Globals = append(p.Globals, file.segments...)
	}
	return p
}

func walkAll(m *moment, files *modules) *walk {
	w, p := &walk{moment: m, files: files}, newWalkedProcess(m, files)
	for _, walker := range walkers {
		heap, err := walker.walk(p)
		if errors.Is(err, heapwalk.ErrNotFound) {
			continue
		} else if err != nil {
			w.failed, w.err = walker.name, err
			break
		}
		w.heaps = append(w.heaps, namedHeap{heap, walker.name})
		p.Claimed = memimage.Merge(append(p.Claimed, heap.Owned...))
	}
	return w
}

// knowsCode reports whether the pause could wait for threads to leave that heap's allocator.
func (w *walk) knowsCode(heap namedHeap) bool {
	return !slices.ContainsFunc(heap.Anchors, func(anchor uint64) bool {
		m := w.files.at(anchor)
		return m == nil || len(m.mallocCode) == 0
	})
}

// isDoubtful reports whether a thread was seen in an allocator. Without symbols, only a lock tells.
func (w *walk) isDoubtful() bool {
	return w.err == nil && (w.unsettled > 0 || slices.ContainsFunc(w.heaps, func(h namedHeap) bool { return h.Locked && !w.knowsCode(h) }))
}

func (w *walk) noteDoubts(result *Result) {
	if w.isDoubtful() {
		result.note("a thread was inside malloc or free, so some free memory may count as blocks")
		return
	}
	for _, h := range w.heaps {
		if h.name != glibc && w.running > 0 && !w.knowsCode(h) {
			result.note("%s is linked in without symbols, and a thread may have been inside it, so a few free blocks may count as unreachable", h.name)
		}
	}
}

// explain adds to a walker's error the version that was seen, and the likely cause.
func (w *walk) explain() error {
	seen := w.files.describe(func(name string) bool { return name == w.failed })
	isKnown := slices.ContainsFunc(w.files.loaded, func(m *module) bool { return m.has(w.failed) && len(m.mallocCode) > 0 })
	if len(seen) == 0 {
		seen = []string{w.failed}
	}
	err := fmt.Errorf("%s: %w", human.Text(strings.Join(seen, " or ")), w.err)
	switch {
	case !errors.Is(err, heapwalk.ErrInvalid):
		return err
	case w.image.Unreadable > 0:
		return fmt.Errorf("%w; %s of the memory is missing, and may be a part of the heap", err, human.Bytes(float64(w.image.Unreadable)))
	case w.isCore:
		return fmt.Errorf("%w; %s", err, w.explainCore())
	case w.unsettled > 0 || w.running > 0 && (!isKnown || w.failed != glibc):
		return fmt.Errorf("%w; a thread may have been inside malloc or free, so try again", err)
	case w.exiting:
		return fmt.Errorf("%w; it is corrupt, or the exit caught a thread inside malloc or free: stop sooner with -d", err)
	case w.failed == glibc:
		return fmt.Errorf("%w; it is corrupt (try valgrind), or this glibc's layout is new", err)
	}
	return fmt.Errorf("%w; this version or build has a layout that is not known, unless the program wrote over it: -d 30s uses the blocks sampled in that time", err)
}
