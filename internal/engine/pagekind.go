package engine

import (
	"cmp"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/callstack"
	"github.com/allocprof/allocprof/internal/stack/runtimeheap"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/loader"
)

var memoryKinds = map[loader.Memory]aggregate.Memory{
	loader.AnonMemory: aggregate.AnonMemory, loader.UnreservedMemory: aggregate.AnonMemory,
	loader.HeapMemory: aggregate.HeapMemory, loader.StackMemory: aggregate.StackMemory, loader.SharedMemory: aggregate.SharedMemory,
}

func (e *Engine) describePage(p *process, event *loader.Pages) aggregate.Page {
	page := aggregate.Page{Time: e.wallTime(event.Time), Memory: memoryKinds[event.Memory], Thread: unix.ByteSliceToString(event.Thread[:])}
	page.Copied, page.Unhooked = event.Change == loader.PagesCopied, !p.FollowsBlocks()
	if page.Memory != aggregate.StackMemory && p.space.InHook(event.PC) {
		page.Frames = []aggregate.Frame{aggregate.Profiler}
		return page
	}
	var inAllocator bool
	page.Frames, inAllocator = e.framesOf(p, &e.totals.truncatedPages, &callstack.Thread{
		Time: event.Time, Registers: unwind.Registers{PC: event.PC, R: event.Registers}, Stack: event.Stack, Far: unwind.Far(event.Far), Captured: event.Captured, AtFault: true,
	})
	if event.Stack == nil {
		return page
	}
	if page.Memory == aggregate.AnonMemory && (inAllocator || event.Memory == loader.UnreservedMemory && e.allocatorIsUnreserved(p)) {
		page.Memory = aggregate.HeapMemory
	}
	if page.Memory == aggregate.AnonMemory || page.Memory == aggregate.SharedMemory {
		fault := runtimeheap.Fault{Address: event.Start, IsShared: page.Memory.IsShared(), IsUnreserved: event.Memory == loader.UnreservedMemory}
		page.Memory = cmp.Or(e.stacks.ClassifyFault(fault, p.space, &p.runtimes), page.Memory)
	}
	page.Premapped = page.Memory == aggregate.HeapMemory && !page.Unhooked && !inAllocator && e.isPremapped(p, event.Start)
	return page
}

// allocatorIsUnreserved knows the allocators that map their memory with MAP_NORESERVE, as few others do.
func (e *Engine) allocatorIsUnreserved(p *process) bool {
	names := hook.Target{Files: e.catalog.Hookable(p.space.Regions())}.Allocators() + e.findStrippedAllocator(p)
	return strings.Contains(names, "jemalloc") || strings.Contains(names, "mimalloc")
}

// isPremapped reports whether an address may be in a block from before the hook. The mappings are
// read at the first heap page after that, so the answer errs towards true.
func (e *Engine) isPremapped(p *process, address uint64) bool {
	if p.execs > 0 && p.trackedFrom == 0 && !e.host() {
		return false // hooked from its start
	}
	if p.premapped == nil && p.handle != nil {
		mappings, _ := p.handle.Maps() // none, if it has exited
		p.premapped = slices.Clone(slices.DeleteFunc(mappings, func(m proc.Mapping) bool { return !m.Write }))
	}
	_, found := slices.BinarySearchFunc(p.premapped, address, func(m proc.Mapping, address uint64) int {
		switch {
		case m.End <= address:
			return -1
		case m.Start > address:
			return 1
		}
		return 0
	})
	return found || len(p.premapped) == 0
}
