package retainers

import (
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/binary/allocator"
)

const (
	unknownAllocator = "an allocator of unknown layout"
	// minOutsideMemory is more than a program's loader and a few threads' stacks take.
	minOutsideMemory = 4 << 20
)

// hasUnknownMalloc is true of a file that the allocator package names after itself, knowing only
// that it defines malloc. It may replace glibc's or wrap it, which only the heap can tell.
func (m *module) hasUnknownMalloc() bool { return m.allocator != nil && m.allocator.Name == m.name() }

// unwalked returns the files with an allocator that no walker found there.
func (h *heap) unwalked(files *modules) []*module {
	isWalked := func(m *module) bool { return slices.ContainsFunc(h.walked.Anchors, m.Contains) }
	isReplaced := slices.ContainsFunc(files.loaded, func(m *module) bool { return isWalked(m) && m.definesMalloc() })
	return slices.DeleteFunc(slices.Clone(files.loaded), func(m *module) bool {
		return m.allocator == nil || isWalked(m) || isReplaced && m.allocator.IsLibc()
	})
}

func (m *module) definesMalloc() bool {
	return m.allocator != nil && slices.ContainsFunc(m.allocator.Functions, func(f allocator.Function) bool { return f.Name == "malloc" })
}

// evidentReplacement names an allocator that the walked heaps show to be in their place, if any.
func (h *heap) evidentReplacement(files *modules) string {
	hasStrays := h.sampledOutside().Objects > 0
	if !h.walked.Unused && !hasStrays {
		return ""
	}
	var names []string
	for _, m := range h.unwalked(files) {
		names = append(names, m.describeAllocator())
	}
	if len(names) == 0 && len(h.blocks) == 0 {
		// A stripped file may show its allocator only in its messages.
		names = files.describe(func(name string) bool { return name != glibc })
	}
	if len(names) == 0 && (len(h.walked.Anchors) == 0 || len(h.blocks) == 0 && hasStrays) {
		return unknownAllocator
	}
	return strings.Join(names, " or ")
}

// sampledOutside estimates the blocks that are in no walked heap.
func (h *heap) sampledOutside() (outside Amount) {
	for _, sample := range h.tracked {
		if len(span{Start: sample.Address, End: sample.Address + 1}.Without(h.owned)) > 0 {
			outside.Add(Amount{Objects: 1 / sample.Probability, Bytes: float64(sample.Size) / sample.Probability})
		}
	}
	return outside
}

// noteOtherAllocators gives the reasons to think that the walked heaps are not the only ones.
func (h *heap) noteOtherAllocators(files *modules, result *Result) {
	walked := result.Allocator
	for _, m := range h.unwalked(files) {
		switch name := human.Text(m.name()); {
		case !m.hasUnknownMalloc() && !m.definesMalloc():
			result.note("%s is not counted: it was never used, or its layout is not known", human.Text(m.describeAllocator()))
		case !h.linksToGlibcMalloc(m, files):
			h.uncertain = true
			result.note("%s defines malloc, and may not pass it on to %s: only the blocks of that are counted, and none is called unreachable", name, walked)
		case len(h.tracked) == 0:
			result.note("%s wraps glibc's malloc, and any blocks that it takes from elsewhere are not counted: -d 30s checks for those", name)
		}
	}
	// An allocator without symbols shows only in these ways.
	if sampled := h.sampledOutside(); sampled.Objects > 0 {
		result.note("about %v were sampled outside %s's heap, and are not counted", sampled, walked)
	} else if len(h.blocks) == 0 {
		result.note("%s's heap is empty: if the program has an allocator of its own, its blocks are not counted", walked)
	} else if outside, rss := h.anonymousOutside(files), result.HeapRSS(); outside > max(minOutsideMemory, rss.Live+rss.Free) {
		result.note("%s of anonymous memory is outside %s's heap: if another allocator has it, its blocks are not counted", human.Bytes(float64(outside)), walked)
	}
}

// linksToGlibcMalloc looks in m's data for that function's address, from the dynamic linker or dlsym.
// A preloaded inline hook makes those give its own __libc_malloc, which leads to glibc's unless m has one too.
func (h *heap) linksToGlibcMalloc(m *module, files *modules) bool {
	var mallocs []uint64
	for _, other := range files.loaded {
		if other.isHook && m.libcMalloc() == 0 {
			mallocs = append(mallocs, other.libcMalloc())
		}
		if other.allocator == nil || other.allocator.Name != glibc {
			continue
		}
		for _, function := range other.allocator.Functions {
			if strings.TrimPrefix(function.Name, "__libc_") == "malloc" {
				mallocs = append(mallocs, other.bias+function.Addr)
			}
		}
	}
	for _, segment := range m.segments {
		for _, value := range h.image.Words(segment) {
			if value != 0 && slices.Contains(mallocs, value) {
				return true
			}
		}
	}
	return false
}

// libcMalloc returns the address of m's own __libc_malloc, or 0.
func (m *module) libcMalloc() uint64 {
	for symbol := range m.file.Functions() {
		if string(symbol.Name) == "__libc_malloc" {
			return m.bias + symbol.Addr
		}
	}
	return 0
}

// anonymousOutside counts the resident memory that is not an allocator's, a file's globals or a thread's stack.
func (h *heap) anonymousOutside(files *modules) uint64 {
	taken := slices.Clone(h.owned)
	for _, m := range files.loaded {
		taken = append(taken, m.segments...)
	}
	taken = memimage.Merge(taken)
	stacks := findPthreadStacks(h.image, h.anonymous(taken))
	for _, stack := range stacks {
		taken = append(taken, stack.span)
	}
	for _, t := range h.threads {
		taken = append(taken, stackOf(h.image, stacks, t))
	}
	return h.image.ResidentIn(h.anonymous(memimage.Merge(taken)))
}
