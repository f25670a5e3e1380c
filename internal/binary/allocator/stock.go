package allocator

import (
	"slices"
	"strings"
)

// IsStock reports whether f is a known allocator's own code, and not a function that the user
// named, a program's own malloc or a wrapper.
func (a *Allocator) IsStock(f Function) bool {
	names := strings.Split(a.Name, "+")
	if !IsKnown(f) || !slices.ContainsFunc(families, func(family family) bool { return slices.Contains(names, family.name) }) {
		return false
	}
	c := known()
	isF := func(other Function) bool { return other.Name == f.Name }
	if !slices.ContainsFunc(c.standard, isF) && !slices.ContainsFunc(c.replacements, isF) {
		return true
	}
	// Were this function the allocator's, it would be an alias of the one with the prefix.
	return !slices.ContainsFunc(a.Functions, func(other Function) bool {
		prefix, ok := strings.CutSuffix(other.Name, f.Name)
		return ok && prefix != "" && slices.ContainsFunc(families, func(family family) bool { return slices.Contains(family.prefixes, prefix) })
	})
}
