package pclntab

import (
	"bytes"
	"encoding/binary"
	"iter"
	"math"
	"sort"
)

const (
	maxStringBytes = 16 << 10
	maxValueBytes  = 1 << 20 // of one function's lines, say
	maxInlineDepth = 256

	// The places of the inlining tree among a function's pcdata and funcdata.
	inlineIndexes, inlineTree = 2, 3
)

// Flags of a function.
const (
	flagOutermost = 1 << iota
	flagSetsSP
	flagAssembly
)

// Func is a function that has code of its own.
type Func struct {
	Entry uint64

	table                              *Table
	name, sizes, files, lines, unit    uint32
	flags                              byte
	extras, pcdataCount, funcdataCount uint64
}

// Frame is one function at an address.
type Frame struct {
	Function, File string
	Line           int
}

// Find returns the function that holds an address. The table may be nil.
func (t *Table) Find(addr uint64) (Func, bool) {
	if t == nil || addr < t.entry(0) || addr >= t.end {
		return Func{}, false
	}
	f, ok := t.function(sort.Search(t.count, func(i int) bool { return t.entry(i+1) > addr }))
	// An internal link lists C functions too, with nothing but their names.
	return f, ok && f.sizes != 0
}

func (t *Table) function(index int) (f Func, ok bool) {
	size := uint64(44) // of runtime._func
	if t.before120 {
		size = 40
	}
	offset, ok := t.uint32(t.index + 8*uint64(index) + 4)
	at := t.functions + uint64(offset)
	data := t.file.ReadAddr(at, size)
	if !ok || uint64(len(data)) < size {
		return f, false
	}
	field := func(i int) uint32 { return binary.LittleEndian.Uint32(data[4*i:]) }
	return Func{
		table: t, Entry: t.text + uint64(field(0)), name: field(1), sizes: field(4), files: field(5), lines: field(6), unit: field(8),
		flags: data[size-3], extras: at + size, pcdataCount: uint64(field(7)), funcdataCount: uint64(data[size-1]),
	}, true
}

// RuntimeAssembly yields the runtime's functions that are written in assembly, among some others,
// each with the address at which it ends.
func (t *Table) RuntimeAssembly() iter.Seq2[Func, uint64] {
	const searched = 8192 // the runtime is linked first, and has under 3,000 functions
	return func(yield func(Func, uint64) bool) {
		for i := range min(t.count, searched) {
			if f, ok := t.function(i); ok && f.flags&flagAssembly != 0 && !yield(f, t.entry(i+1)) {
				return
			}
		}
	}
}

// Name returns the function's name, as the linker has it.
func (f Func) Name() string { return f.table.string(f.table.names, f.name) }

// IsOutermost reports whether a stack begins with this function.
func (f Func) IsOutermost() bool { return f.flags&flagOutermost != 0 }

// SetsSP reports whether the function moves the stack pointer in a way that FrameSize does not tell.
func (f Func) SetsSP() bool { return f.flags&flagSetsSP != 0 }

// FrameSize returns how far the stack pointer has moved, at addr, since the function's entry.
func (f Func) FrameSize(addr uint64) (int32, bool) {
	size := f.value(f.sizes, addr)
	return size, size >= 0
}

// Frames returns the functions at an address, the innermost inlined one first.
func (f Func) Frames(addr uint64) (frames []Frame) {
	t := f.table
	indexes, tree := f.inlining()
	for len(frames) < maxInlineDepth {
		index := f.value(indexes, addr)
		if index < 0 {
			return append(frames, f.frame(f.Name(), addr))
		}
		name, callOffset, ok := t.readInlinedCall(t.funcdata, tree, index)
		if !ok {
			break
		}
		frames = append(frames, f.frame(name, addr))
		addr = f.Entry + callOffset
	}
	return []Frame{{Function: f.Name()}}
}

// readInlinedCall returns the callee's name, and the call's offset from the entry of the outermost
// function. gofunc is the address that treeOffset is relative to, or 0 if it is unknown.
func (t *Table) readInlinedCall(gofunc uint64, treeOffset uint32, index int32) (name string, callOffset uint64, ok bool) {
	size, nameField, callField := uint64(16), uint64(4), uint64(8) // of runtime.inlinedCall
	if t.before120 {
		size, nameField, callField = 20, 12, 16
	}
	data := t.file.ReadAddr(gofunc+uint64(treeOffset)+uint64(index)*size, size)
	if gofunc == 0 || uint64(len(data)) < size {
		return "", 0, false
	}
	name = t.string(t.names, binary.LittleEndian.Uint32(data[nameField:]))
	return name, uint64(binary.LittleEndian.Uint32(data[callField:])), name != ""
}

// inlining returns the function's table of indexes into its tree of inlined calls, or 0 if it has
// no tree, and the tree's offset from moduledata.gofunc.
func (f Func) inlining() (indexes, treeOffset uint32) {
	if f.pcdataCount <= inlineIndexes || f.funcdataCount <= inlineTree {
		return 0, 0
	}
	offset, ok := f.table.uint32(f.extras + 4*(f.pcdataCount+inlineTree))
	if !ok || offset == math.MaxUint32 {
		return 0, 0
	}
	indexes, _ = f.table.uint32(f.extras + 4*inlineIndexes)
	return indexes, offset
}

func (f Func) frame(name string, addr uint64) Frame {
	t, file, line := f.table, f.value(f.files, addr), f.value(f.lines, addr)
	offset, ok := t.uint32(t.units + 4*(uint64(f.unit)+uint64(file)))
	if file < 0 || line < 0 || !ok || offset == math.MaxUint32 {
		return Frame{Function: name}
	}
	return Frame{name, t.string(t.files, offset), int(line)}
}

// string returns nothing for an offset at which no string starts.
func (t *Table) string(table uint64, offset uint32) string {
	if before := t.file.ReadAddr(table+uint64(offset)-1, 1); offset > 0 && !bytes.Equal(before, []byte{0}) {
		return ""
	}
	for _, limit := range [...]uint64{256, maxStringBytes} {
		if text, _, ended := bytes.Cut(t.file.ReadAddr(table+uint64(offset), limit), []byte{0}); ended {
			return string(text)
		}
	}
	return ""
}

// value looks addr up in a list of changes of a value, each with the length of the code that it holds for.
// It returns -1 if the list says nothing.
func (f Func) value(list uint32, addr uint64) int32 {
	const blockBytes, longestPair = 512, 2 * binary.MaxVarintLen32
	t, value, end := f.table, int32(-1), f.Entry
	var block []byte
	for read := uint64(0); list != 0 && read < maxValueBytes; {
		if len(block) < longestPair {
			block = t.file.ReadAddr(t.values+uint64(list)+read, blockBytes)
		}
		change, first := binary.Varint(block)
		if first <= 0 || change == 0 && read > 0 {
			break
		}
		length, second := binary.Uvarint(block[first:])
		if second <= 0 {
			break
		}
		value += int32(change)
		if end += length * t.quantum; addr < end {
			return value
		}
		block, read = block[first+second:], read+uint64(first+second)
	}
	return -1
}
