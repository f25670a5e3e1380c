package retainers

import (
	"bytes"
	"cmp"
	"context"
	"debug/elf"
	"encoding/binary"
	"regexp"
	"slices"
	"strings"

	"github.com/ianlancetaylor/demangle"

	"github.com/allocprof/allocprof/internal/analysis/retainers/typegraph"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/binary/datatype"
)

const (
	maxMangledName = 4096
	// The demangler stops printing at 2 to this power.
	demangledBits = 12
)

// typeFinder gives typegraph the variables, vtables and types of a process's files.
type typeFinder struct {
	*heap
	ctx   context.Context
	files *modules
	// catalogs has nil for a module without debug information.
	catalogs map[*module]datatype.Catalog
	// classes has an empty name for an address in a module that is no vtable.
	classes      map[uint64]class
	implementors map[uint64]*datatype.Type
}

type class struct {
	name       string
	definition *datatype.Type
}

// findTypes labels the blocks. What keeps it from that is a note, since the sizes and holders stay right.
func findTypes(ctx context.Context, h *heap, files *modules, result *Result) *typegraph.Graph {
	n := &typeFinder{
		heap: h, ctx: ctx, files: files,
		catalogs: map[*module]datatype.Catalog{}, classes: map[uint64]class{}, implementors: map[uint64]*datatype.Type{},
	}
	graph := typegraph.New(ctx, typegraph.Heap{
		Image: h.image, Blocks: h.blocks, Find: h.index.find, Near: h.index.near, Class: n.class, Implementor: n.implementor, Define: n.define,
	})
	// All catalogs come first, as one file may define what another declares.
	pointers := map[*module][]span{}
	for _, m := range files.loaded {
		if pointers[m] = n.globalsOf(m); len(pointers[m]) > 0 || m.file.IsProgram() {
			n.catalog(m)
		}
	}
	for _, m := range files.loaded {
		if catalog := n.catalogs[m]; catalog != nil {
			globals, threadLocals := catalog.Variables()
			n.addVariables(graph, globals, m.bias, pointers[m])
			n.addThreadLocals(graph, threadLocals, m)
			if catalog.HasRust() {
				graph.AddTraitObjects(n.liveStacks())
			}
		}
	}
	err := graph.Run()
	for _, m := range files.loaded {
		if catalog := n.catalogs[m]; catalog != nil {
			err = cmp.Or(err, catalog.Err())
		}
	}
	if err != nil {
		result.note("some blocks may lack their types: %s", human.Text(err.Error()))
	}
	return graph
}

// globalsOf returns the parts of a module's data that point to blocks.
func (n *typeFinder) globalsOf(m *module) (parts []span) {
	for _, segment := range m.segments {
		parts = append(parts, segment.Without(n.owned)...)
	}
	return slices.DeleteFunc(parts, func(part span) bool { return !n.pointsToBlock(part) })
}

func (n *typeFinder) pointsToBlock(part span) bool {
	for _, value := range n.image.Words(part) {
		if _, ok := n.index.find(value); ok {
			return true
		}
	}
	return false
}

// catalog leaves out the C library, the loader and allocators, whose own few blocks are not worth the reading.
func (n *typeFinder) catalog(m *module) datatype.Catalog {
	catalog, known := n.catalogs[m]
	if isSystem := m.isHook || strings.HasPrefix(m.name(), "ld-") || strings.HasPrefix(m.name(), "libc.so") ||
		m.allocator != nil && m.allocator.Name != m.name() && !m.file.IsProgram(); !known && !isSystem {
		catalog = n.files.symbols.Types(n.ctx, m.key())
		n.catalogs[m] = catalog
	}
	return catalog
}

// addVariables reads the types of only those variables that point to a block.
func (n *typeFinder) addVariables(graph *typegraph.Graph, variables []datatype.Variable, base uint64, parts []span) {
	for i, v := range variables {
		// It ends where the next one starts, at the latest.
		room := span{Start: base + v.Addr, End: ^uint64(0)}
		if i+1 < len(variables) {
			room.End = base + variables[i+1].Addr
		}
		part := slices.IndexFunc(parts, func(part span) bool { return part.Contains(room.Start) })
		if part < 0 || !n.pointsToBlock(span{Start: room.Start, End: min(room.End, parts[part].End)}) {
			continue
		}
		if t := v.Type(); t != nil && t.Size <= parts[part].End-room.Start {
			graph.AddVariable(room.Start, t)
		}
	}
}

// addThreadLocals adds the program's own, which are at a fixed distance from each thread's pointer.
func (n *typeFinder) addThreadLocals(graph *typegraph.Graph, variables []datatype.Variable, m *module) {
	for _, p := range m.file.ELF.Progs {
		if p.Type != elf.PT_TLS || !m.file.IsProgram() {
			continue
		}
		for _, t := range n.threads {
			base := programTLS(t.pointer, p.Memsz, max(p.Align, 1))
			n.addVariables(graph, variables, base, []span{{Start: base, End: base + p.Memsz}})
		}
	}
}

func (n *typeFinder) liveStacks() (stacks []span) {
	for _, t := range n.threads {
		if m := n.image.MappingAt(t.sp); m != nil {
			stacks = append(stacks, span{Start: t.sp, End: min(m.End, t.sp+unknownStackSize)}.Without(n.owned)...)
		}
	}
	return stacks
}

// define looks in every file, but does not have a server send the debug information of them all.
func (n *typeFinder) define(name string) *datatype.Type {
	for _, m := range n.files.loaded {
		if !n.files.downloads {
			n.catalog(m)
		}
		if catalog := n.catalogs[m]; catalog != nil {
			if t := catalog.Find(name); t != nil {
				return t
			}
		}
	}
	return nil
}

// implementor finds a Rust vtable among the variables. A linker may merge those of two types.
func (n *typeFinder) implementor(vtable uint64) *datatype.Type {
	m := n.files.at(vtable)
	if m == nil || n.catalogs[m] == nil {
		return nil
	}
	t, known := n.implementors[vtable]
	if known {
		return t
	}
	globals, _ := n.catalogs[m].Variables()
	i, _ := slices.BinarySearchFunc(globals, vtable-m.bias, func(v datatype.Variable, addr uint64) int { return cmp.Compare(v.Addr, addr) })
	for ; i < len(globals) && globals[i].Addr == vtable-m.bias; i++ {
		table := globals[i].Type()
		if table == nil || table.Kind != datatype.Struct || table.Target == nil {
			continue
		}
		other := table.Target()
		if other == nil || t != nil && t.Name != other.Name {
			t = nil
			break
		}
		t = other
	}
	n.implementors[vtable] = t
	return t
}

func (n *typeFinder) class(vtable uint64) (string, *datatype.Type) {
	m := n.files.at(vtable)
	if m == nil {
		return "", nil
	}
	c, known := n.classes[vtable]
	if known {
		return c.name, c.definition
	}
	// Two words before a vtable is the offset of the object's start, which only a second base class has.
	if n.word(vtable-16) == 0 {
		if c.name = n.runtimeTypeName(vtable); c.name == "" {
			if name, ok := strings.CutPrefix(n.files.symbolAt(m, vtable), "vtable for "); ok {
				c.name = name
			}
		}
		if c.name != "" && n.catalog(m) != nil {
			c.definition = n.catalog(m).Find(c.name)
		}
	}
	n.classes[vtable] = c
	return c.name, c.definition
}

var mangledClass = regexp.MustCompile(`^\*?([0-9NSZ][\w$.]+)$`)

// runtimeTypeName reads the name that typeid would give, which a stripped file still has. Before
// a vtable comes a pointer to its type_info, whose second word is the name.
func (n *typeFinder) runtimeTypeName(vtable uint64) (name string) {
	mangled, _, _ := bytes.Cut(n.constant(n.word(n.word(vtable-8)+8), maxMangledName), []byte{0})
	match := mangledClass.FindSubmatch(mangled)
	if match == nil {
		return ""
	}
	// The demangler may panic on a malformed name, which then stays empty.
	defer func() { _ = recover() }()
	text, _ := demangle.ToString("_ZTS"+string(match[1]), demangle.NoABITags, demangle.MaxLength(demangledBits))
	return strings.TrimPrefix(text, "typeinfo name for ")
}

// word reads from the copy what the dynamic linker wrote, and the rest from the file.
func (n *typeFinder) word(addr uint64) uint64 {
	if word := n.image.Word(addr); word != 0 {
		return word
	}
	if data := n.constant(addr, 8); len(data) == 8 {
		return binary.LittleEndian.Uint64(data)
	}
	return 0
}

func (n *typeFinder) constant(addr, limit uint64) []byte {
	if m := n.files.at(addr); m != nil {
		return m.file.ReadAddr(addr-m.bias, limit)
	}
	return nil
}
