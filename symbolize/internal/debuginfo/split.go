package debuginfo

import (
	"debug/elf"
	"fmt"
	"io"
	"path"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// With -gsplit-dwarf a program has only a skeleton of each unit, with its lines and addresses. The
// functions are in a .dwo file, or in the .dwp file that packs those of a whole program.

// maxSplitUnits bounds those that are read for one file.
const maxSplitUnits = 8192

// SplitFiles finds the files that skeletons refer to.
type SplitFiles struct {
	// Package returns the .dwp file, which must stay open, or nil. It is called once.
	Package func() *objfile.File
	// Unit offers the files that may be the .dwo file of a name to read, until that returns true.
	// folder is the compiler's.
	Unit func(folder, name string, read func(*objfile.File) bool)
}

// splitSections are the sections of a split unit that are read, with their columns in the index of a package.
var splitSections = [...]struct {
	name   string
	column uint64
}{{"info", 1}, {"abbrev", 3}, {"str_offsets", 6}, {"rnglists", 8}, {"str", 0}}

// withFunctions returns the unit that has u's functions: its split unit if it has one that can be found, else u.
func (u *unit) withFunctions() *unit {
	d := u.data
	if !u.root.dwoName.present() || d.Split.Unit == nil || d.err != nil {
		return u
	}
	split, known := d.splitUnits[u.start]
	if !known {
		if len(d.splitUnits) == maxSplitUnits {
			d.fail(fmt.Errorf("more than %d split units", maxSplitUnits))
			return u
		}
		split = u.findSplit()
		d.splitUnits[u.start] = split
	}
	if split == nil {
		return u
	}
	d.lastSplit.dropWindows()
	d.lastSplit = split.object
	return split.unitAt(split.start)
}

// splitUnit is where a split unit is. Its object has only that unit's part of a package.
type splitUnit struct {
	*object
	start uint64
}

// skeleton is what a split unit inherits.
type skeleton struct{ lowPC, addrBase, rangesBase uint64 }

func (u *unit) findSplit() (found *splitUnit) {
	d := u.data
	if !d.soughtPackage {
		d.soughtPackage = true
		if file := d.Split.Package(); file != nil {
			d.dwp = d.newObject(file, ".dwo")
			d.dwpIndex = d.newSection(file, ".debug_cu_index")
		}
	}
	if d.dwp != nil {
		defer d.dwp.dropWindows()
		if found = u.matching(d.packed(u.splitID)); found != nil || d.err != nil {
			return found
		}
	}
	folder, name := u.text(u.root.compDir, u.info), u.text(u.root.dwoName, u.info)
	if d.err != nil {
		return nil
	}
	d.Split.Unit(folder, path.Clean(name), func(file *objfile.File) bool {
		if found = u.matching(d.newObject(file, ".dwo")); found != nil {
			found.keep()
		} else {
			d.err = nil // the file is not ours, whatever is wrong with it
		}
		return found != nil
	})
	return found
}

// matching returns the unit in o that the skeleton u stands for.
func (u *unit) matching(o *object) *splitUnit {
	if o == nil {
		return nil
	}
	lowPC, _ := u.address(u.root.lowPC)
	o.skeleton = &skeleton{lowPC, u.root.addrBase.number, u.root.rangesBase.number}
	o.addr, o.ranges = u.addr, u.ranges
	for start := range o.unitExtents() {
		if o.unitAt(start).splitID == u.splitID && u.data.err == nil {
			return &splitUnit{o, start}
		}
	}
	return nil
}

// inherit gives the root of a split unit the attributes that it leaves unsaid.
func (u *unit) inherit(from *skeleton) {
	u.root.lowPC, u.root.addrBase.number, u.rangesBase = value{formAddr, from.lowPC}, from.addrBase, from.rangesBase
	if u.version >= 5 {
		lengthBytes := 2*u.offsetBytes - 4
		u.root.strOffsetsBase.number, u.root.rnglistsBase.number = lengthBytes+4, lengthBytes+8 // past their headers
	}
}

// keep copies the sections of a .dwo file, since a program may have more of those than can stay open.
func (o *object) keep() {
	for _, part := range splitSections {
		s := o.sections[part.name]
		if s.at(0); s.contents != nil && s.inFile {
			s.contents, s.err = o.data.arena.Keep(io.NewSectionReader(s.contents, 0, int64(s.size)), int64(s.size))
		}
	}
	for _, s := range o.sections {
		s.file, s.header, s.window = nil, nil, nil
	}
	o.file = nil
}

// packed returns the package's parts of the unit with an ID, or nil (DWARF 5, section 7.3.5).
func (d *Data) packed(id uint64) *object {
	const headerBytes, maxColumns = 16, 16
	index := d.dwpIndex
	defer func() { index.window = nil }()
	c := index.at(0)
	version, columns, units, slots := c.uint(4), c.uint(4), c.uint(4), c.uint(4)
	if columns > maxColumns {
		c.malformed()
	}
	var row uint64
	for slot, tries := id, uint64(0); tries < min(slots, maxUnits) && d.err == nil; slot, tries = slot+(id>>32|1), tries+1 {
		found := index.element(headerBytes+8*slots, slot&(slots-1), 4)
		if found == 0 || index.element(headerBytes, slot&(slots-1), 8) == id {
			row = found
			break
		}
	}
	if row == 0 || d.err != nil {
		return nil
	}
	o, table := d.newObject(&objfile.File{ELF: &elf.File{}}, ""), headerBytes+12*slots
	o.str.become(d.dwp.str, 0, d.dwp.str.at(0).end)
	for column := range columns {
		kind := index.element(table, column, 4)
		for _, part := range splitSections {
			// The format from before DWARF 5 has macros in the column of the ranges.
			if part.column == kind && kind != 0 && (version >= 5 || part.name != "rnglists") {
				o.sections[part.name].become(d.dwp.sections[part.name], index.element(table, row*columns+column, 4), index.element(table, (units+row)*columns+column, 4))
			}
		}
	}
	return o
}

// become makes s a part of whole.
func (s *section) become(whole *section, offset, size uint64) {
	c := whole.at(offset)
	if c.skip(size); whole.contents != nil && s.data.err == nil {
		s.contents, s.size = io.NewSectionReader(whole.contents, int64(offset), int64(size)), size
	}
}
