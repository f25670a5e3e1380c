package inline

import (
	"bytes"
	"errors"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// Reach says which allocators the library intercepts, at one moment.
type Reach struct {
	// Bypassable says that the library is preloaded, but could not make the allocator's own symbols
	// lead to it. Calls that are bound to those, as under RTLD_DEEPBIND, go unseen.
	Bypassable bool

	forwards []uint64
	// areas holds the records of each allocator that has a jump in place.
	areas [][]record
}

// Reach reads the current Reach, which changes with each Inject.
func (c *Control) Reach() (Reach, error) {
	forwards, forwardsErr := c.image.forwards()
	areas, areasErr := c.image.records()
	areas = slices.DeleteFunc(areas, func(area []record) bool { return !slices.ContainsFunc(area, c.image.inPlace) })
	bypassable, err := c.image.get("bypassable")
	return Reach{bypassable != 0, forwards, areas}, errors.Join(forwardsErr, areasErr, err)
}

// forwards returns the real functions to which the library's exports lead, if it is preloaded.
func (i *image) forwards() (functions []uint64, err error) {
	hooks, err := i.array("hooks")
	for hook := range slices.Chunk(hooks, hookWords) {
		if len(hook) == hookWords {
			functions = append(functions, hook[1])
		}
	}
	return functions, err
}

// Covers reports whether the library sees calls to the allocator in this mapping.
func (r Reach) Covers(m proc.Mapping) bool {
	code := span{m.Start, m.End - m.Start}
	return slices.ContainsFunc(r.forwards, code.holds) || slices.ContainsFunc(r.areas, func(area []record) bool { return code.holds(area[0].At) })
}

// Bypassed reports whether calls now get past one of the jumps of r. Where a jump had to take a
// function's very first instruction, another tool's uprobe replaces it.
func (c *Control) Bypassed(r Reach) bool {
	displaced := func(p record) bool {
		found, _ := c.image.read(p.At, len(p.patch()))
		return bytes.HasPrefix(found, detour.Breakpoint(ownFile().ELF.Machine)) || bytes.Equal(found, p.original())
	}
	// An allocator with no jump left has been unloaded, and perhaps loaded again.
	return slices.ContainsFunc(r.areas, func(area []record) bool {
		return slices.ContainsFunc(area, displaced) && slices.ContainsFunc(area, c.image.inPlace)
	})
}
