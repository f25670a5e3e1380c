// Package debuginfo finds the source line and the inlined calls at an address, and the types of
// variables, from DWARF 2 to 5.
//
// debug/dwarf needs whole sections in memory. This package reads them through small windows,
// indexes a unit when an address in it is first asked for, and keeps indexes and unpacked sections
// in a spill arena, so that its memory does not depend on the size of the file.
//
// On Debian 12's libceph-common (95 MB of compressed C++ debug information), 2,000 addresses take
// 35 MiB at the peak. debug/dwarf takes 530 MiB, 15 times as much, and the same CPU time:
// see BenchmarkAgainstDebugDWARF.
package debuginfo

import (
	"bytes"
	"encoding/hex"
	"errors"
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/spans"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

const (
	// Lists that entries share can make a small file endless work. A file may have this many bytes
	// read: some to start with, some for each byte it has, and some for each lookup.
	initialReadBudget   = 16 << 20
	readBudgetPerByte   = 16
	readBudgetPerLookup = 1 << 20

	// Inline functions are compiled in many units, and some linkers point them all at the one copy.
	maxUnitsPerAddress = 4
	maxLinkBytes       = 8 << 10
)

var (
	errMalformed  = errors.New("malformed DWARF")
	errOverBudget = errors.New("the DWARF takes too much work for its size")
)

// Frame is one function at an address.
type Frame struct {
	// LinkageName is the mangled name, if there is one.
	LinkageName string
	// Name is otherwise the enclosing scopes and then the function; empty if it is not known.
	Name []string
	File string
	Line int
}

// Data is the DWARF of one file. It is not safe for concurrent use.
type Data struct {
	// Split is needed for split DWARF.
	Split SplitFiles

	arena      *spill.Arena
	cache      *Cache
	main       *object
	supplement *object // what dwz moved to a file that several share
	byAddress  *spans.Table

	// splitUnits is by the offset of the skeleton, and has nil for a unit that was not found.
	splitUnits    map[uint64]*splitUnit
	lastSplit     *object
	dwp           *object
	dwpIndex      *section
	soughtPackage bool

	readBudget int64
	// err is the first fault of the current lookup. All reads give zeros once it is set.
	err error
}

// New returns the DWARF of a file, or nil if it has none. Nothing is read yet.
func New(file *objfile.File, arena *spill.Arena, cache *Cache) *Data {
	if findSection(file, ".debug_info") == nil {
		return nil
	}
	d := &Data{arena: arena, cache: cache, readBudget: initialReadBudget, splitUnits: map[uint64]*splitUnit{}}
	d.main = d.newObject(file, "")
	return d
}

// Path is the name of the file that holds d.
func (d *Data) Path() string { return d.main.file.Path }

// MissingSupplement names the dwz file that d refers to and does not have yet.
func (d *Data) MissingSupplement() (path, buildID string, missing bool) {
	if d.supplement != nil {
		return "", "", false
	}
	link, _ := d.main.file.Section(".gnu_debugaltlink", maxLinkBytes)
	name, id, _ := bytes.Cut(link, []byte{0})
	return string(name), hex.EncodeToString(id), len(id) >= 2
}

// SetSupplement gives d the file that MissingSupplement named.
func (d *Data) SetSupplement(file *objfile.File) { d.supplement = d.newObject(file, "") }

// Lookup returns the frames at a link-time address, innermost first; the last is not inlined.
// A fault in one unit does not affect the others.
func (d *Data) Lookup(addr uint64) ([]Frame, error) {
	if d.readBudget < 0 {
		return nil, nil // reported when it ran out
	}
	d.readBudget += readBudgetPerLookup
	defer d.main.dropWindows()
	defer d.supplement.dropWindows()
	defer func() { d.lastSplit.dropWindows() }()
	var fault error
	if d.byAddress == nil {
		d.indexAddresses()
		fault = d.takeError()
	}
	var offsets []uint64
	for span := range d.byAddress.Covering(addr) {
		offsets = append(offsets, span.Value)
	}
	slices.Sort(offsets)
	offsets = slices.Compact(offsets)
	for _, offset := range offsets[:min(len(offsets), maxUnitsPerAddress)] {
		frames := d.main.unitAt(offset).frames(addr)
		if err := d.takeError(); err != nil {
			fault = err
		} else if len(frames) > 0 {
			return frames, fault
		}
	}
	return nil, fault
}

func (d *Data) fail(err error) {
	if d.err == nil {
		d.err = err
	}
}

func (d *Data) takeError() error {
	err := d.err
	d.err = nil
	if err != nil {
		return fmt.Errorf("read the debug information of %s: %w", d.main.file.Path, err)
	}
	return nil
}

// finish returns an index, or an empty one after a fault: half an index could give a wrong name.
func (d *Data) finish(builder *spans.Builder) spans.Table {
	if d.err != nil {
		return spans.Table{}
	}
	table, err := builder.Table()
	d.fail(err)
	return table
}

// indexAddresses maps addresses to units: by .debug_aranges, and by their own root entries for the
// units that it leaves out, as it does all of clang's.
func (d *Data) indexAddresses() {
	builder := spans.NewBuilder(d.arena)
	listed := d.readAranges(builder)
	fault := d.err
	d.err = nil
	for start := range d.main.unitExtents() {
		if !listed[start] {
			u := d.main.unitAt(start)
			u.eachRange(&u.root, func(low, high uint64) { builder.Add(low, high, start) })
		}
		if d.err != nil {
			fault, d.err = d.err, nil
		}
	}
	table, err := builder.Table()
	d.byAddress = &table
	d.fail(err)
	d.fail(fault)
}

func (d *Data) readAranges(builder *spans.Builder) (listed map[uint64]bool) {
	const tupleBytes = 2 * addressBytes
	listed = map[uint64]bool{}
	for sets := d.main.aranges.at(0); sets.more() && len(listed) < maxUnits; {
		start := sets.pos
		set, offsetBytes := sets.contribution()
		set.skip(2) // version
		unit := set.uint(offsetBytes)
		set.skip(2) // sizes of an address and of a segment
		set.skip((start - set.pos) % tupleBytes)
		for set.more() {
			if low, size := set.uint(addressBytes), set.uint(addressBytes); !discarded(low) {
				builder.Add(low, low+size, unit)
				listed[unit] = true
			}
		}
	}
	return listed
}
