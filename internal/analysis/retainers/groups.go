package retainers

import (
	"context"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/analysis/retainers/dominator"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
)

const (
	maxGroups = 100_000
	maxDepth  = 32
	// From this depth on, any name that recurs on a path is taken for recursion.
	eagerFoldDepth = 6
	moreBlocks     = "[more blocks]"
)

// group is a Group while blocks are assigned.
type group struct {
	Group
	name   *blockName // nil for a root
	holder *group
	depth  int
	// next tells where a block goes that has this name and is held by one of this group.
	next  map[*blockName]*group
	below []*group
	sites map[*aggregate.Stack]Amount
	// entries are the blocks that no other block holds, in a group that several roots share.
	entries []uint32
	// contents has the bytes of the blocks that were looked at, by what they hold.
	contents [contentKinds]float64
}

type grouper struct {
	heap   *heap
	graph  *graph
	names  *blockNames
	mixed  *blockName
	top    *group
	shared map[rootSet]*group
	count  int
	// more names the blocks that are over a limit, and overflowed counts them.
	more       *blockName
	overflowed int
	// pathsCut counts the shared groups that may lack some of their paths.
	pathsCut int
}

func newGrouper(h *heap, g *graph, names *blockNames) *grouper {
	return &grouper{
		heap: h, graph: g, names: names, top: &group{}, shared: map[rootSet]*group{},
		more: &blockName{text: moreBlocks, kind: moreBlocks}, mixed: &blockName{text: mixedChain, kind: mixedChain},
	}
}

// assign puts each block in a group below that of its dominator.
func (gr *grouper) assign(ctx context.Context) error {
	tree := dominator.Find(gr.graph.Graph, gr.graph.top)
	blocks := uint32(len(gr.heap.blocks))
	groups := make([]*group, len(tree.Nodes))
	for i := 1; i < len(tree.Nodes); i++ {
		if i%checkEvery == 0 && ctx.Err() != nil {
			return context.Cause(ctx)
		}
		node, holder := tree.Nodes[i], groups[tree.Dominator[i]]
		if node >= blocks {
			groups[i] = gr.newGroup(gr.top, gr.graph.roots[node-blocks].name)
			continue
		}
		isShared := holder == nil
		if isShared {
			holder = gr.sharedRoot(gr.graph.reachedBy[node])
		}
		name, above := gr.names.of(node), tree.Nodes[tree.Dominator[i]]
		if above < blocks && !name.continues(holder.name) && name.isSizeClass && gr.inMixedChain(above, node, holder.name == gr.mixed) {
			name = gr.mixed
		}
		g := gr.groupFor(holder, name)
		groups[i] = g
		if isShared {
			g.entries = append(g.entries, node)
		}
		amount := gr.heap.amount(node)
		g.Own.Add(amount)
		g.contents[gr.names.content(node)] += amount.Bytes
		if g.name == gr.more {
			gr.overflowed++
		}
		if sample := gr.heap.samples[node]; sample != nil {
			if g.sites == nil {
				g.sites = map[*aggregate.Stack]Amount{}
			}
			amount := g.sites[sample.Stack]
			amount.Add(gr.heap.estimate(node))
			g.sites[sample.Stack] = amount
		}
	}
	return nil
}

func (gr *grouper) newGroup(holder *group, text string) *group {
	g := &group{Group: Group{Name: text}, holder: holder, depth: holder.depth + 1, next: map[*blockName]*group{}}
	holder.below = append(holder.below, g)
	gr.count++
	return g
}

func (gr *grouper) sharedRoot(set rootSet) *group {
	if gr.shared[set] == nil && gr.count >= maxGroups {
		set = rootSet{}
	}
	if gr.shared[set] == nil {
		name := "[shared by several roots]"
		if set.second != 0 {
			name = gr.graph.sharedName(set)
		}
		gr.shared[set] = gr.newGroup(gr.top, name)
	}
	return gr.shared[set]
}

func (gr *grouper) groupFor(holder *group, name *blockName) *group {
	if g := holder.next[name]; g != nil {
		return g
	}
	g := holder.recurrence(name)
	switch {
	case holder.name == gr.more:
		return holder
	case g != nil:
	case name != gr.more && (gr.count >= maxGroups || holder.depth >= maxDepth):
		return gr.groupFor(holder, gr.more)
	default:
		g = gr.newGroup(holder, name.text)
		g.name = name
	}
	holder.next[name] = g
	return g
}

// recurrence returns the group on the path to g that a block of this name continues, as the next
// node of a list or a tree does. Blocks of one size are often unrelated, so further up the path
// a size class counts only if its holder's name recurs with it.
func (g *group) recurrence(name *blockName) *group {
	for above := g; above.name != nil; above = above.holder {
		if name.continues(above.name) && (above == g || name.isType || g.name.continues(above.holder.name) || g.depth >= eagerFoldDepth) {
			return above
		}
	}
	return nil
}

// finish sums and sorts the groups, and returns the one above the roots.
func (gr *grouper) finish(names exporter.Resolver) *Group {
	namer, entries := model.NewNamer(names), map[*Group][]uint32{}
	var export func(g *group) *Group
	export = func(g *group) *Group {
		done := new(g.Group)
		done.Sites, entries[done] = g.nameSites(namer), g.entries
		if g.name != nil && !g.name.isType {
			done.Content = describeContents(g.contents)
		}
		for _, below := range g.below {
			done.Holds = append(done.Holds, export(below))
		}
		return done
	}
	top := export(gr.top)
	top.Finish()
	gr.pathsCut = addPaths(gr.graph, gr.names, top, entries)
	return top
}

// nameSites gives all the stacks through one line of the user's the same caller, as other views give
// them one row. It scales them down where chance made them exceed what is there.
func (g *group) nameSites(namer *model.Namer) (sites []holder.Site) {
	var rows []model.Row
	var sum Amount
	for stack, amount := range g.sites {
		live := aggregate.Estimate{Objects: amount.Objects, Bytes: amount.Bytes}
		rows = append(rows, model.Row{Stack: namer.Stack(stack), Site: aggregate.Site{Stack: stack, Live: live}})
		sum.Add(amount)
	}
	for _, line := range model.GroupBy(rows, (*model.Row).Key) {
		caller := holder.Caller(model.Stack{Frames: line.Own()}.Functions(), line.Head().Place())
		for _, row := range line.Members {
			sites = append(sites, holder.Site{Caller: caller, Stack: row.Functions(), Amount: Amount{
				Objects: row.Live.Objects * min(1, g.Own.Objects/sum.Objects), Bytes: row.Live.Bytes * min(1, g.Own.Bytes/sum.Bytes),
			}})
		}
	}
	return sites
}
