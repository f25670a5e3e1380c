// Package holder is the tree that says what keeps a heap alive. The text report, the page and diff
// all show this one tree, whether it comes from a process or from a file.
package holder

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
)

// Names of the roots that stand for no place in memory.
const (
	Unreachable = "[unreachable]"
	Unknown     = "[holder unknown]"
)

// Amount is a number of blocks and their size. It is whole unless it comes from samples.
type Amount struct{ Objects, Bytes float64 }

// Add adds b to a.
func (a *Amount) Add(b Amount) { a.Objects, a.Bytes = a.Objects+b.Objects, a.Bytes+b.Bytes }

func (a Amount) String() string {
	if human.Count(a.Objects) == "1" {
		return human.Bytes(a.Bytes) + " in 1 block"
	}
	return fmt.Sprintf("%s in %s blocks", human.Bytes(a.Bytes), human.Count(a.Objects))
}

// Site is the part of a group that was allocated at one stack, as estimated from samples.
type Site struct {
	// Caller is the user's first few functions, as in "remember cache.c:42 < main".
	Caller string
	// Stack has every function, leaf first.
	Stack []string
	Amount
}

// Group is a root, or the blocks that have one name and one holder.
type Group struct {
	Name string
	// Content helps to recognise blocks that have no type, as in "mostly text".
	Content string
	// Own is the group's blocks. Retained adds those of all the groups below.
	Own, Retained Amount
	// Holds and Sites are sorted, the largest first. Sites sum to no more than Own.
	Holds []*Group
	Sites []Site
	// Paths has the shortest path from each root to a large group that several share.
	Paths []string
}

// Finish sums and sorts g and all below it, and drops the groups that retain nothing.
func (g *Group) Finish() {
	g.Retained = g.Own
	for _, held := range g.Holds {
		held.Finish()
		g.Retained.Add(held.Retained)
	}
	g.Holds = slices.DeleteFunc(g.Holds, func(held *Group) bool { return held.Retained == Amount{} })
	slices.SortFunc(g.Holds, func(a, b *Group) int {
		return cmp.Or(cmp.Compare(b.Retained.Bytes, a.Retained.Bytes), strings.Compare(a.Name, b.Name))
	})
	slices.SortFunc(g.Sites, func(a, b Site) int { return cmp.Or(cmp.Compare(b.Bytes, a.Bytes), slices.Compare(a.Stack, b.Stack)) })
}

// Callers sums the sites by Caller, the largest first. They have no Stack.
func (g *Group) Callers() (callers []Site) {
	index := map[string]int{}
	for _, site := range g.Sites {
		if _, known := index[site.Caller]; !known {
			index[site.Caller], callers = len(callers), append(callers, Site{Caller: site.Caller})
		}
		callers[index[site.Caller]].Add(site.Amount)
	}
	slices.SortStableFunc(callers, func(a, b Site) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return callers
}

const (
	fieldEnd   = ": "
	sizeEnd    = " block"
	calledBy   = " < "
	maxCallers = 4
)

// Name names a group by its type or size class, after the field that points to it, if that is known.
func Name(field, kind string) string {
	if field == "" {
		return kind
	}
	return field + fieldEnd + kind
}

// SizeClass is the kind of a block that has no type, for a size such as "4-8 KiB".
func SizeClass(size string) string { return size + sizeEnd }

// Caller words a Site's Caller, from the user's function towards the root. The place of the first may be empty.
func Caller(functions []string, place string) string {
	functions = slices.Clone(functions[:min(len(functions), maxCallers)])
	if main := slices.Index(functions, "main"); main >= 0 {
		functions = functions[:main+1]
	}
	if place != "" {
		functions[0] += " " + place
	}
	return strings.Join(functions, calledBy)
}

// Owner is the index in Stack of the user's function.
func (s Site) Owner() int {
	return max(slices.IndexFunc(s.Stack, func(function string) bool { return strings.HasPrefix(s.Caller+" ", function+" ") }), 0)
}
