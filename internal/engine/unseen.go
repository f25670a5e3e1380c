package engine

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/stack/callstack"
	"github.com/allocprof/allocprof/internal/stack/codemap"
)

const (
	// Growth counts from this many bytes and sampling intervals. Allocations of that many intervals
	// give under a tenth of their samples with a chance below 1e-10.
	leastGrowth, leastGrowthIntervals = 16 << 20, 32
	// A program is quiet if its hook has seen less than leastGrowth/10 in its first quietTime.
	quietTime = 2 * time.Second
)

// unseenWatch finds an allocator that the hook misses, which would else read as an empty heap.
type unseenWatch struct {
	// anonymous is the kernel's count of the program's memory, when the hook had seen sampled bytes.
	anonymous, sampled      float64
	started, searched, told bool
	strippedAllocator       string
}

// watchGrowth does nothing if the watch has begun.
func (p *process) watchGrowth() {
	if w := &p.unseen; !w.started {
		usage, err := p.handle.Usage()
		w.anonymous, w.sampled, w.started = float64(usage.Anon), p.sampledBytes, err == nil
		if p.Streams() {
			w.sampled = 0 // a stream is ahead of the attach, and its blocks may be yet to be written
		}
	}
}

// checkGrowth follows a measure.
func (e *Engine) checkGrowth(p *process) {
	w := &p.unseen
	if p.attachment == nil || p.Busy() {
		w.started = false // it grows unsampled meanwhile
	}
	if !w.started || w.told || p.State() != tracker.Attached {
		return
	}
	growth, sampled := float64(p.usage.Anon)-w.anonymous, p.sampledBytes-w.sampled
	if growth < max(leastGrowth, leastGrowthIntervals*float64(e.config.Loader.Interval)) || sampled >= growth/10 {
		return
	}
	e.searchForAllocator(p)
	if w.told {
		return
	}
	// With pages, that memory has its stacks, and so is not lost.
	if !p.paged {
		e.report.Drop(dropUnseenAllocator, 1)
	}
	explanation := "so it comes from mmap, blocks from before the attach, or an allocator that is not known: name that one's functions with -allocator"
	if heap := callstack.FindRuntimeHeap(p.space); heap != "" && p.paged {
		w.told = true // the RSS breakdown names the runtime
		return
	} else if heap != "" {
		explanation = "so it is likely in the " + heap.Runtime() + " heap, whose objects allocprof does not sample"
	}
	e.tellOfUnseen(p, fmt.Sprintf("the anonymous memory of %s grew by %s while its hook saw %s allocated, %s", p, human.Bytes(growth), human.Bytes(sampled), explanation))
}

// checkQuiet leaves out a whole host, where most programs are quiet.
func (e *Engine) checkQuiet(p *process) {
	if p.attachment != nil && !e.host() && p.sampledBytes < leastGrowth/10 {
		e.searchForAllocator(p)
	}
}

func (e *Engine) searchForAllocator(p *process) {
	if name := e.findStrippedAllocator(p); !p.unseen.told && !strings.Contains(p.info.Allocator, name) {
		e.report.Drop(dropUnseenAllocator, 1)
		e.tellOfUnseen(p, fmt.Sprintf("%s has %s linked in and stripped, so those allocations are not seen: install its debug file, or profile a build with symbols", p, name))
	}
}

// findStrippedAllocator names an allocator that is linked into the executable without symbols, or returns "".
// CPython links mimalloc for its own objects, and no debug file would make those visible.
func (e *Engine) findStrippedAllocator(p *process) string {
	w := &p.unseen
	if w.searched || p.space == nil {
		return w.strippedAllocator
	}
	w.searched = true
	regions := p.space.Regions()
	at := slices.IndexFunc(regions, func(r codemap.Region) bool { return r.Object != nil && r.Path == p.names.Executable })
	if at >= 0 && !(hook.Target{Files: e.catalog.Hookable(regions[at : at+1])}).HasAllocator() && callstack.GetHeap(regions[at].Object) != aggregate.PythonHeap {
		w.strippedAllocator = allocator.Stripped(regions[at].Object.File)
	}
	return w.strippedAllocator
}

func (e *Engine) tellOfUnseen(p *process, warning string) {
	p.unseen.told = true
	e.report.Warn("unseen "+p.info.Comm, warning)
}
