package hook

import (
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/usdt"
	"github.com/allocprof/allocprof/internal/stack/codemap"
)

// Catalog reads each file once. It belongs to one goroutine.
type Catalog struct {
	// functions are those that the user named, and missing those that no file has defined so far.
	functions, missing []allocator.Function
	files              map[*codemap.Object]*File
}

// NewCatalog looks for these functions besides those of the known allocators.
func NewCatalog(functions []allocator.Function) *Catalog {
	return &Catalog{functions, slices.Clone(functions), map[*codemap.Object]*File{}}
}

// Hookable returns the regions whose file has an allocator or heap USDTs.
func (c *Catalog) Hookable(regions []codemap.Region) (files []Mapped) {
	for _, region := range regions {
		if region.Object == nil {
			continue
		}
		if file := c.fileOf(region.Object); file.Allocator != nil || len(file.USDTs) > 0 {
			files = append(files, Mapped{file, region})
		}
	}
	return files
}

func (c *Catalog) fileOf(object *codemap.Object) *File {
	if known := c.files[object]; known != nil {
		return known
	}
	file := &File{Object: object, Allocator: allocator.Find(object.File, c.functions)}
	file.USDTs = slices.DeleteFunc(usdt.Probes(object.File), func(probe usdt.Probe) bool {
		return !isOwn(probe) && !(probe.Provider == heapProvider && (probe.Name == "alloc" || probe.Name == "free"))
	})
	file.IsLibrary = slices.ContainsFunc(file.USDTs, isOwn)
	c.files[object] = file
	c.missing = slices.DeleteFunc(c.missing, func(wanted allocator.Function) bool {
		// Aliases go by the first of their names, so also ask for this one alone.
		return file.Allocator != nil && (defines(file.Allocator, wanted) || defines(allocator.Find(object.File, []allocator.Function{wanted}), wanted))
	})
	return file
}

func defines(a *allocator.Allocator, wanted allocator.Function) bool {
	return a != nil && slices.ContainsFunc(a.Functions, func(f allocator.Function) bool { return f.Name == wanted.Name })
}

// Pinned returns the objects that must stay open.
func (c *Catalog) Pinned() (objects []*codemap.Object) {
	for object, file := range c.files {
		file.mu.Lock()
		if file.pins > 0 {
			objects = append(objects, object)
		}
		file.mu.Unlock()
	}
	return objects
}

// Forget is for an object that is about to be closed.
func (c *Catalog) Forget(object *codemap.Object) {
	if file := c.files[object]; file != nil {
		for _, release := range file.closers {
			release()
		}
		delete(c.files, object)
	}
}

// Missing lists the functions that the user named and that no file has defined so far, and says
// what that does to a profile. Both are empty if all were found.
func (c *Catalog) Missing() (names, effect string) {
	for _, function := range c.missing {
		names = strings.TrimPrefix(fmt.Sprint(names, ", ", function.Name), ", ")
		if function.Role != allocator.Alloc {
			effect = "freed blocks can look leaked"
		} else if effect == "" {
			effect = "allocations go uncounted"
		}
	}
	return names, effect
}

// HasAllocator reports whether any of the target's files defines one.
func (t Target) HasAllocator() bool {
	return slices.ContainsFunc(t.Files, func(file Mapped) bool { return file.Allocator != nil })
}

// Allocators names those in the target, whatever its hook.
func (t Target) Allocators() string {
	var names []string
	for _, file := range t.Files {
		if file.Allocator != nil {
			names = append(names, file.Allocator.Name)
		}
	}
	if len(names) == 0 {
		return "its own"
	}
	slices.Sort(names)
	return strings.Join(slices.Compact(names), "+")
}

// Pin is File.Pin for each of the target's files.
func (t Target) Pin(count int) {
	for _, file := range t.Files {
		file.Pin(count)
	}
}
