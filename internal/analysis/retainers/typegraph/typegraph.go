// Package typegraph gives heap blocks their types, by following typed pointers from globals and
// from objects with a vtable.
//
// Each pointer makes a claim on the block that it points to. A claim on better evidence replaces
// one on worse, and two that are equally good and disagree leave the block without a type.
package typegraph

import (
	"context"
	"errors"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/binary/datatype"
)

const (
	// Beyond so many objects in the queue, and in containers, an object is scanned where it is met.
	maxQueue = 64 << 10
	// maxNesting bounds that recursion.
	maxNesting = 16
	maxLabels  = 1 << 20
	// No honest type has its words looked at this often.
	stepsPerWord = 16
	checkEvery   = 1 << 16
)

var (
	errTooMuchWork   = errors.New("the types take too much work for the size of the heap")
	errTooManyLabels = errors.New("there are more than the limit of 1,048,576 pairs of field and type")
)

// Heap is a copy of a process, with its blocks.
type Heap struct {
	Image  *memimage.Image
	Blocks []memimage.Range
	Find   func(addr uint64) (block uint32, ok bool)
	// Near overwrites pointers with blocks close to those that they point into, and may leave some out.
	Near func(pointers []uint64) []uint64
	// Class names the class whose objects start with the address of this vtable, and gives its
	// type if that is known. The name is empty for any other word.
	Class func(vtable uint64) (name string, t *datatype.Type)
	// Implementor returns the Rust type that has the vtable at addr, or nil.
	Implementor func(addr uint64) *datatype.Type
	// Define returns the definition of a type that one file only declares, or nil.
	Define func(name string) *datatype.Type
}

// Label says what is known of a block.
type Label struct {
	// Field is one that points to the block, as in "node.payload". It is empty for a plain variable or element.
	Field string
	// Type is empty if there is no evidence, or if it conflicts.
	Type string
	// Generic is set for types such as char[], which unrelated blocks have.
	Generic bool

	kind *kind
	// orphan is set while no pointer has led to the block.
	orphan bool
}

// FieldAt names the field at an offset into a block with this label, or returns "".
func (l *Label) FieldAt(offset uint64) string {
	if l.kind == nil || l.kind.layout == nil || l.kind.isIrregular {
		return ""
	}
	if size := l.kind.layout.size; l.kind.repeats && size > 0 {
		offset %= size
	}
	return l.kind.layout.fieldAt(offset - l.kind.offset)
}

// evidence ranks claims.
type evidence int

const (
	// An untyped pointer tells only the field.
	byField evidence = iota + 1
	// A char* may point to anything, and a pointer to a struct much smaller than its block to a header.
	byGuess
	byPointer
	byVtable
	byContainer
)

// kind is what a claim takes a block for.
type kind struct {
	name     string
	evidence evidence
	// layout, if known, lies at offset in the block, once or repeated.
	layout  *layout
	offset  uint64
	repeats bool
	// isIrregular means that the layout does not tell where in the block the pointers are.
	isIrregular bool

	lastField string
	lastLabel uint32
}

type labelKey struct {
	field  string
	kind   *kind
	orphan bool
}

// Graph holds a label for each block.
type Graph struct {
	// Of has each block's index into Labels, whose first says nothing.
	Of     []uint32
	Labels []Label

	heap      Heap
	ctx       context.Context
	layouts   layouts
	labelIDs  map[labelKey]uint32
	untyped   [byContainer + 1]kind
	classes   map[uint64]*kind
	variables []variable

	// spare has the unused ends of vectors, and retyped the blocks that were scanned as one type and then took another.
	spare   []memimage.Range
	retyped map[uint32]bool

	// stacks is nil unless trait objects are looked for.
	stacks []memimage.Range

	queue   []objects
	nesting int
	// linked has the nodes of the list or tree that is being scanned, which all get the label current.
	linked []uint64
	// ahead is room for prefetch.
	ahead   []uint64
	current uint32

	steps, maxSteps uint64
	err             error
}

// objects is count of one layout in a row, which wait to be scanned. label is 0 unless they are a block's one object.
type objects struct {
	addr, count uint64
	layout      *layout
	label       uint32
}

type variable struct {
	addr   uint64
	layout *layout
}

// New returns a graph in which no block has a label.
func New(ctx context.Context, heap Heap) *Graph {
	g := &Graph{
		Of: make([]uint32, len(heap.Blocks)), Labels: []Label{{}}, heap: heap, ctx: ctx,
		layouts: newLayouts(heap.Define), labelIDs: map[labelKey]uint32{}, classes: map[uint64]*kind{}, retyped: map[uint32]bool{},
		maxSteps: stepsPerWord * (checkEvery + uint64(len(heap.Blocks))),
	}
	for _, run := range heap.Image.Runs {
		g.maxSteps += stepsPerWord * uint64(len(run.Words))
	}
	for e := range g.untyped {
		g.untyped[e].evidence = evidence(e)
	}
	return g
}

// AddVariable starts from a global or thread-local variable.
func (g *Graph) AddVariable(addr uint64, t *datatype.Type) {
	l := g.layouts.of(t)
	g.variables, g.queue = append(g.variables, variable{addr, l}), append(g.queue, objects{addr, 1, l, 0})
}

// FieldOfVariable names the field at an address in a variable, or returns "".
func (g *Graph) FieldOfVariable(addr uint64) string {
	for _, v := range g.variables {
		if addr-v.addr < v.layout.size {
			return v.layout.fieldAt(addr - v.addr)
		}
	}
	return ""
}

// Run labels the blocks, erases leftover pointers from the image, and then lets go of the Heap.
// After an error, the blocks that it did not get to have no label.
func (g *Graph) Run() error {
	g.drain()
	g.eraseLeftovers()
	for i := 0; i < len(g.Of) && g.step(); i++ {
		if old := g.Labels[g.Of[i]].kind; old != nil && old.evidence > byGuess {
			continue
		}
		block := g.heap.Blocks[i]
		if class := g.classIn(block, block.Start); class != nil && g.claimAs(uint32(i), labelKey{kind: class, orphan: true}) {
			g.enter(block.Start, 1, class, uint32(i))
			g.drain()
		}
	}
	g.seekTraitObjects()
	g.heap, g.queue, g.linked, g.spare, g.retyped = Heap{}, nil, nil, nil, nil
	return g.err
}

// drain goes breadth first, so that a block is named after a field on its shortest path.
func (g *Graph) drain() {
	for len(g.queue) > 0 && g.err == nil {
		next := g.queue[0]
		g.queue = g.queue[1:]
		g.scanObjects(next)
	}
}

// step counts work, and reports whether to go on.
func (g *Graph) step() bool {
	if g.steps++; g.steps%checkEvery == 0 && g.err == nil {
		if g.err = context.Cause(g.ctx); g.steps > g.maxSteps {
			g.err = errTooMuchWork
		}
	}
	return g.err == nil
}

func (g *Graph) label(key labelKey) uint32 {
	k := key.kind
	if k.lastLabel != 0 && k.lastField == key.field && !key.orphan {
		return k.lastLabel
	}
	id, known := g.labelIDs[key]
	if !known {
		if len(g.Labels) == maxLabels {
			g.err = errTooManyLabels
			return 0
		}
		id, g.labelIDs[key] = uint32(len(g.Labels)), uint32(len(g.Labels))
		g.Labels = append(g.Labels, Label{Field: key.field, Type: k.name, Generic: k.evidence <= byGuess, kind: k, orphan: key.orphan})
	}
	if !key.orphan {
		k.lastField, k.lastLabel = key.field, id
	}
	return id
}

// claim reports whether the block has just become one of kind k, and so is yet to be scanned as one.
func (g *Graph) claim(block uint32, field string, k *kind) bool {
	return g.claimAs(block, labelKey{field: field, kind: k})
}

func (g *Graph) claimAs(block uint32, key labelKey) bool {
	old, k := &g.Labels[g.Of[block]], key.kind
	switch {
	case old.kind == nil:
	case old.kind == k || old.kind.name == k.name && k.name != "" && old.kind.evidence >= k.evidence:
		if old.orphan && !key.orphan {
			g.Of[block] = g.label(labelKey{field: key.field, kind: old.kind})
		}
		return false
	case old.kind.startsWith(k) && k.evidence <= byVtable:
		return false
	case k.evidence > old.kind.evidence || k.startsWith(old.kind) && k.evidence >= byPointer && old.kind.evidence < byContainer:
		if old.kind.layout != nil && len(old.kind.layout.slots) > 0 {
			g.retyped[block] = true
		}
		if key.orphan && !old.orphan {
			key = labelKey{field: old.Field, kind: k}
		}
	case k.evidence == old.kind.evidence:
		g.Of[block] = g.label(labelKey{field: old.Field, kind: &g.untyped[k.evidence]})
		return false
	default:
		return false
	}
	g.Of[block] = g.label(key)
	return g.err == nil
}

// startsWith reports whether other is k's first field or base class, or theirs, so that a pointer to either is true.
func (k *kind) startsWith(other *kind) bool {
	if k.layout == nil || other.layout == nil || k.offset != other.offset || k.name == "" {
		return false
	}
	for first := k.layout.first; first != nil; first = first.first {
		if first == other.layout {
			return true
		}
	}
	return false
}
