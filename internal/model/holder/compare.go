package holder

import (
	"cmp"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/base/human"
)

// Side is a holder in one of two reports.
type Side struct{ Own, Retained Amount }

// Change is what became of a holder between two reports.
type Change struct {
	Name          string
	Before, After Side
	// Holds has the largest change first.
	Holds []*Change
}

// Bytes is the growth of what the holder retains.
func (c *Change) Bytes() float64 { return c.After.Retained.Bytes - c.Before.Retained.Bytes }

// moved is how many bytes came or went, in the holder and below it. It exceeds Bytes where one part grew and another shrank.
func (c *Change) moved() float64 {
	moved := math.Abs(c.After.Own.Bytes - c.Before.Own.Bytes)
	for _, held := range c.Holds {
		moved += held.moved()
	}
	return moved
}

// Compare pairs the holders of two reports, and returns the change of the whole heap, above those of the roots.
func Compare(before, after []*Group) *Change {
	top := &Change{Name: "total", Holds: compare([2][]*Group{before, after})}
	for _, root := range top.Holds {
		top.Before.Retained.Add(root.Before.Retained)
		top.After.Retained.Add(root.After.Retained)
	}
	return top
}

var threadID = regexp.MustCompile(`(of thread) \d+`)

// looseName leaves out what changes while a holder stays the same: the size class of a table that
// has grown, and the ID of a thread in another run.
func looseName(name string) string {
	if !strings.HasSuffix(name, sizeEnd) {
		return threadID.ReplaceAllString(name, "$1 N")
	}
	field := name[:max(strings.LastIndex(name, fieldEnd), 0)]
	return Name(field, "blocks of several sizes")
}

// pair is the groups that stand for one holder, on either side.
type pair [2][]*Group

func (groups pair) by(key func(name string) string) map[string]pair {
	pairs := map[string]pair{}
	for side := range groups {
		for _, g := range groups[side] {
			p := pairs[key(g.Name)]
			p[side] = append(p[side], g)
			pairs[key(g.Name)] = p
		}
	}
	return pairs
}

func sameName(name string) string { return name }

// compare pairs groups by name, then those that are left by looseName. The rest came or went.
func compare(groups pair) (changes []*Change) {
	for _, key := range []func(string) string{sameName, looseName} {
		var left pair
		for _, p := range groups.by(key) {
			if len(p[0]) > 0 && len(p[1]) > 0 {
				changes = append(changes, p.change())
			} else {
				left = pair{append(left[0], p[0]...), append(left[1], p[1]...)}
			}
		}
		groups = left
	}
	for _, p := range groups.by(sameName) {
		changes = append(changes, p.change())
	}
	slices.SortFunc(changes, func(a, b *Change) int {
		return cmp.Or(cmp.Compare(math.Abs(b.Bytes()), math.Abs(a.Bytes())), strings.Compare(a.Name, b.Name))
	})
	return changes
}

func (p pair) change() *Change {
	c := &Change{}
	var held pair
	for side, amounts := range []*Side{&c.Before, &c.After} {
		for _, g := range p[side] {
			amounts.Own.Add(g.Own)
			amounts.Retained.Add(g.Retained)
			held[side] = append(held[side], g.Holds...)
			c.Name = g.Name
		}
	}
	if slices.ContainsFunc(p[1], func(g *Group) bool { return g.Name != c.Name }) {
		c.Name = looseName(c.Name)
	}
	c.Holds = compare(held)
	return c
}

// Table gives the holders that changed as text: up to limit under each holder, or with 0 all, however small.
func (c *Change) Table(limit int, estimated bool) string {
	if c.moved() < 0.5 {
		return "Nothing changed.\n"
	}
	t := changeTable{limit: limit, minBytes: 0.5}
	if limit > 0 {
		t.minBytes = max(t.minBytes, minShare*c.moved())
	}
	if estimated {
		t.mark = "~ "
	}
	t.write("CHANGE", "BEFORE", "AFTER", "BLOCKS", "HOLDER, AND WHAT IT HOLDS")
	t.writeBelow(c, 0)
	t.writeChange(c, 0)
	return t.text.String()
}

type changeTable struct {
	text     strings.Builder
	limit    int
	minBytes float64
	mark     string
}

func (t *changeTable) write(change, before, after, blocks, title string) {
	fmt.Fprintf(&t.text, "%12s %10s %10s %11s  %s\n", change, before, after, blocks, title)
}

func (t *changeTable) writeChange(c *Change, depth int) {
	signed := func(format func(float64) string, n float64) string {
		if n > 0 {
			return "+" + format(n)
		}
		return format(n)
	}
	before, after := c.Before.Retained, c.After.Retained
	t.write(t.mark+signed(human.Bytes, c.Bytes()), human.Bytes(before.Bytes), human.Bytes(after.Bytes),
		signed(human.Count, after.Objects-before.Objects), indent(depth)+human.Text(c.Name))
}

func (t *changeTable) writeBelow(c *Change, depth int) {
	var rest Change
	var shown, more int
	for _, held := range c.Holds {
		switch moved := held.moved(); {
		case moved >= t.minBytes && (t.limit == 0 || shown < t.limit):
			shown++
			t.writeChange(held, depth)
			t.writeBelow(held, depth+1)
		case moved >= 0.5:
			more++
			rest.Before.Retained.Add(held.Before.Retained)
			rest.After.Retained.Add(held.After.Retained)
		}
	}
	if more > 0 && (shown > 0 || math.Abs(rest.Bytes()) >= t.minBytes) {
		rest.Name = Line{More: more}.Title()
		t.writeChange(&rest, depth)
	}
}
