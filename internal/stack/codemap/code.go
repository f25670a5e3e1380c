package codemap

import (
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/symbolize"
)

// maxOffsets limits the frames of one file whose names can outlive it.
const maxOffsets = 1 << 17

// code is what all copies of a file share.
type code struct {
	model  *aggregate.File
	copies []*Object // those that the symbolizer reads; the first serves for unwinding too
	table  *unwind.Table
	// fingerprint is nil until it is needed.
	fingerprint *objfile.Fingerprint
	// offsets are those that have been in a stack. It is nil for code without a file.
	offsets map[uint64]struct{}
	source  *sourceFile // only for a runtime's frames
	own     []allocator.Range
	scanned bool
	hook    bool
	used    bool
}

// codeOf returns the code that a file is a copy of. The first to come with an ID keeps it, so
// stack IDs are made of the plain build ID unless two different files claim that.
func (f *Files) codeOf(file *objfile.File) (*code, error) {
	id := file.ID
	var fingerprint *objfile.Fingerprint
	if c := f.codes[id]; c != nil {
		own, err := file.Fingerprint()
		if err != nil {
			return nil, err
		}
		c.takeFingerprint()
		if c.fingerprint != nil {
			if merged, same := c.fingerprint.Merge(own); same {
				c.fingerprint = &merged
				return c, nil
			}
		}
		id, fingerprint = own.Qualify(id), &own
	}
	if f.codes[id] == nil {
		model := &aggregate.File{ID: id, Key: id, Path: file.Path, BuildID: file.BuildID}
		f.codes[id] = &code{model: model, fingerprint: fingerprint, offsets: map[uint64]struct{}{}}
	}
	return f.codes[id], nil
}

// takeFingerprint leaves none if the file can no longer be read. No other file then counts as a copy.
func (c *code) takeFingerprint() {
	if c.fingerprint != nil || len(c.copies) == 0 {
		return
	}
	if fingerprint, err := c.copies[0].Fingerprint(); err == nil {
		c.fingerprint = &fingerprint
	}
}

// offerToSymbolizer passes on a copy that may have symbols that the earlier ones were stripped of.
func (f *Files) offerToSymbolizer(object *Object) {
	const maxCopies = 4
	c := object.code
	if len(c.copies) == maxCopies || slices.ContainsFunc(c.copies, func(o *Object) bool { return o.Size >= object.Size }) {
		return
	}
	if len(c.copies) == 0 {
		c.table = unwind.NewTable(object.File)
	}
	c.copies = append(c.copies, object)
	f.symbols.Add(symbolize.File{Key: c.model.Key, Path: object.Path, Contents: object.File, Size: object.Size, Open: object.root.Open})
}

// named returns code that has a name and nothing else.
func (f *Files) named(path string) *code {
	key := "unopened:" + path
	if f.codes[key] == nil {
		f.codes[key] = &code{model: &aggregate.File{Key: key, Path: path}}
	}
	return f.codes[key]
}

func (c *code) frame(offset uint64) aggregate.Frame {
	if c.offsets != nil && len(c.offsets) < maxOffsets {
		c.offsets[offset] = struct{}{}
	}
	return aggregate.Frame{File: c.model, Offset: offset}
}

// owns reports whether the code at a file offset is the allocator's, or the inline hook's.
func (f *Files) owns(c *code, offset uint64) bool {
	if len(c.copies) == 0 {
		return false
	}
	file := c.copies[len(c.copies)-1].File
	if !c.scanned {
		c.scanned, c.hook, c.own = true, f.isHook(file), f.ownCode(file)
	}
	addr, inFile := file.Addr(offset)
	return c.hook || inFile && slices.ContainsFunc(c.own, func(r allocator.Range) bool { return r.Start <= addr && addr < r.End })
}

// ownCode uses a debug file only if the allocator cannot be found without it. Otherwise a stack,
// and so its ID, would depend on what debug packages a host has.
func (f *Files) ownCode(file *objfile.File) []allocator.Range {
	bare := file.WithoutDebugFile()
	if file.SymbolFile() != file && allocator.Find(bare, f.extra) == nil && allocator.Find(file, f.extra) != nil {
		return allocator.OwnCode(file, f.extra)
	}
	return allocator.OwnCode(bare, f.extra)
}
