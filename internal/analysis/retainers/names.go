package retainers

import (
	"fmt"
	"math/bits"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/typegraph"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model/holder"
)

const (
	// exactSizes is the size from which a class covers a doubling.
	exactSizes = 128
	// A block's content takes the bits of its label above these.
	labelBits = 24
)

// blockName is what a group is called. There is one for each text, so they compare by address.
type blockName struct {
	text string
	// kind is the type or the size class, and field points to the block, if that is known.
	field, kind string
	// Neither is set for a type such as char[], which says as little as a size.
	isType, isSizeClass bool
}

// continues reports whether a block of this name may be one more node of the structure that other names.
func (n *blockName) continues(other *blockName) bool {
	return n == other || other != nil && n.kind == other.kind && (n.isType || n.field == "")
}

// blockNames names each block, in 4 bytes a block and without the copy of the memory.
type blockNames struct {
	blocks []span
	types  *typegraph.Graph
	// byLabel has one name for a label with a type, and else one for each size class.
	byLabel [][]*blockName
	byText  map[string]*blockName
}

func nameBlocks(h *heap, types *typegraph.Graph) *blockNames {
	n := &blockNames{blocks: h.blocks, types: types, byLabel: make([][]*blockName, len(types.Labels)), byText: map[string]*blockName{}}
	for i, block := range h.blocks {
		if label := n.label(uint32(i)); (label.Type == "" || label.Generic) && worthALook(i, block, len(h.blocks)) {
			types.Of[i] |= uint32(h.contentOf(block)) << labelBits
		}
	}
	return n
}

func (n *blockNames) labelID(block uint32) uint32 { return n.types.Of[block] & (1<<labelBits - 1) }

func (n *blockNames) label(block uint32) *typegraph.Label { return &n.types.Labels[n.labelID(block)] }

func (n *blockNames) content(block uint32) content { return content(n.types.Of[block] >> labelBits) }

func (n *blockNames) of(block uint32) *blockName {
	id, label := n.labelID(block), n.label(block)
	var class uint64
	if label.Type == "" {
		if class = n.blocks[block].Len(); class >= exactSizes {
			class = exactSizes + uint64(bits.Len64(class))
		}
	}
	if missing := int(class) + 1 - len(n.byLabel[id]); missing > 0 {
		n.byLabel[id] = append(n.byLabel[id], make([]*blockName, missing)...)
	}
	if n.byLabel[id][class] == nil {
		name := &blockName{field: label.Field, kind: label.Type, isType: label.Type != "" && !label.Generic, isSizeClass: label.Type == ""}
		if name.isSizeClass {
			name.kind = sizeClass(n.blocks[block].Len())
		}
		if name.text = holder.Name(name.field, name.kind); n.byText[name.text] == nil {
			n.byText[name.text] = name
		}
		n.byLabel[id][class] = n.byText[name.text]
	}
	return n.byLabel[id][class]
}

func sizeClass(size uint64) string {
	if size < exactSizes {
		return holder.SizeClass(fmt.Sprintf("%d B", size))
	}
	// Both ends in the unit of the lower, as in "512-1024 KiB".
	number, unit, _ := strings.Cut(human.Bytes(float64(uint64(1)<<(bits.Len64(size)-1))), " ")
	var low int
	fmt.Sscan(number, &low)
	return holder.SizeClass(fmt.Sprintf("%d-%d %s", low, 2*low, unit))
}
