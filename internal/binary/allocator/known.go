package allocator

import (
	"maps"
	"slices"
	"strings"
)

// Known lists the functions of every known allocator, by name.
func Known() []Function {
	return slices.SortedFunc(maps.Values(known().functions), func(a, b Function) int { return strings.Compare(a.Name, b.Name) })
}

// IsKnown reports whether f is one of those, and not a function that the user named.
func IsKnown(f Function) bool {
	f.Addr, f.Size = 0, 0
	return f == known().functions[f.Name]
}
