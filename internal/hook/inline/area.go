package inline

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/hook/inline/shape"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// An area is anonymous read-only code near one allocator. It has a slot for each diverted function:
//
//	stub         the function jumps here, and this to the library
//	trampoline   the function's first instructions, up to the end of the jump
//	struct hook  what the library is to do
//	record       how to undo the diversion
//
// The shortcuts of template.go come after the slots. The areas are listed in allocprof_areas, so any later allocprof can reuse or undo them.
const (
	trampolineOffset = detour.MaxStubBytes
	hookOffset       = trampolineOffset + detour.MaxTrampolineBytes
	recordOffset     = hookOffset + hookWords*wordBytes
	slotBytes        = recordOffset + 32
	maxSlots         = 4096

	lowestAddress = 1 << 20 // above any usual vm.mmap_min_addr
)

var pageBytes = uint64(os.Getpagesize())

// record describes one patch.
type record struct {
	At              uint64
	Original, Patch [detour.MaxPatchBytes]byte
	Length          uint8
	Role            allocator.Role
	Last            bool
}

func (r record) original() []byte { return r.Original[:min(r.Length, detour.MaxPatchBytes)] }
func (r record) patch() []byte    { return r.Patch[:min(r.Length, detour.MaxPatchBytes)] }

// diversion is a patch that is ready to be made.
type diversion struct {
	record
	name  string
	moved map[uint64]uint64
}

func (t target) slotsEnd() uint64 {
	return (uint64(len(t.sites))*slotBytes + shortcutBytes - 1) &^ (shortcutBytes - 1)
}

func (t target) areaBytes() uint64 {
	size := t.slotsEnd()
	for _, s := range t.sites {
		size += shortcutBytes * flag(hasShortcut(s))
	}
	return roundToPage(size)
}

func roundToPage(n uint64) uint64 { return (n + pageBytes - 1) &^ (pageBytes - 1) }

// buildArea returns the contents of the target's area, were it at addr.
func (t target) buildArea(library *image, addr uint64) ([]byte, []diversion, error) {
	area, diversions := make([]byte, len(t.sites)*slotBytes), make([]diversion, len(t.sites))
	var shortcuts []byte
	slotAddr := func(i int) uint64 { return addr + uint64(i)*slotBytes }
	for i, s := range t.sites {
		slot, at := area[i*slotBytes:], slotAddr(i)
		d, err := detour.Divert(s.code, at, at+trampolineOffset)
		if err == nil && hasShortcut(s) {
			var short *detour.Detour
			code := make([]byte, shortcutBytes)
			if short, err = buildShortcut(code, addr+t.slotsEnd()+uint64(len(shortcuts)), at+uint64(len(d.Undo)), s, library, d.Undo); short != nil {
				d.Patch, shortcuts = short.Patch, append(shortcuts, code...)
			}
		}
		if err != nil {
			return nil, nil, fmt.Errorf("cannot divert %q in %q: %w", s.Name, t.path, err)
		}
		nothrowVariant := s.nothrowVariant
		if j := slices.IndexFunc(t.sites, func(other patchSite) bool { return other.code.Addr == nothrowVariant }); j >= 0 {
			nothrowVariant = slotAddr(j) + trampolineOffset
		}
		r := record{At: d.At, Length: uint8(len(d.Patch)), Role: s.Role, Last: i == len(t.sites)-1}
		copy(r.Original[:], d.Original)
		copy(r.Patch[:], d.Patch)
		diversions[i] = diversion{r, s.Name, d.Moved}

		undone := copy(slot, d.Undo)
		copy(slot[undone:], detour.Stub(s.code.Machine, at+uint64(undone), at+hookOffset, library.address("enter_"+string(shape.WayIn(s.Function)))))
		copy(slot[trampolineOffset:], d.Trampoline)
		binary.Encode(slot[hookOffset:], byteOrder, [hookWords]uint64{0, at + trampolineOffset, nothrowVariant, shape.Encode(s.Function)})
		binary.Encode(slot[recordOffset:], byteOrder, r)
	}
	if len(shortcuts) > 0 {
		area = slices.Concat(area, make([]byte, int(t.slotsEnd())-len(area)), shortcuts)
	}
	return area, diversions, nil
}

// areas lists the areas that the process has.
func (i *image) areas() ([]uint64, error) {
	listed, err := i.array("areas")
	return slices.DeleteFunc(listed, func(addr uint64) bool { return addr == 0 }), err
}

// addArea lists an area once it is complete.
func (i *image) addArea(addr uint64) error {
	listed, err := i.array("areas")
	free := slices.Index(listed, 0)
	if err != nil || free < 0 {
		return errors.Join(err, fmt.Errorf("more than %d allocators have been loaded", len(listed)))
	}
	return i.write(i.address("areas")+uint64(free)*wordBytes, byteOrder.AppendUint64(nil, addr))
}

// records returns those of each area.
func (i *image) records() (all [][]record, err error) {
	areas, err := i.areas()
	for _, addr := range areas {
		var records []record
		for r := (record{}); len(records) < maxSlots && !r.Last; records = append(records, r) {
			data, err := i.read(addr+uint64(len(records))*slotBytes+recordOffset, binary.Size(r))
			if err != nil {
				return nil, err
			}
			binary.Decode(data, byteOrder, &r)
			if r.Length == 0 {
				break // not an area
			}
		}
		all = append(all, records)
	}
	return all, err
}

func (i *image) inPlace(r record) bool { return i.holds(r.At, r.patch()) }

// patchesInPlace returns the records whose patch is in the process's code now.
func (i *image) patchesInPlace() ([]record, error) {
	areas, err := i.records()
	return slices.DeleteFunc(slices.Concat(areas...), func(r record) bool { return !i.inPlace(r) }), err
}

// findRoom returns a free address within reach of code. It prefers the gaps below, since the
// heap grows into the one above a program.
func findRoom(mappings []proc.Mapping, code span, size, reach uint64) (addr uint64, ok bool) {
	gapStart := uint64(lowestAddress)
	for i, m := range mappings {
		if m.Start >= gapStart+size {
			if m.Start <= code.start && code.end()-(m.Start-size) < reach {
				addr, ok = m.Start-size, true
			} else if !ok && gapStart >= code.end() && gapStart+size-code.start < reach && m.Path != "[heap]" && mappings[i-1].Path != "[heap]" {
				return gapStart, true
			}
		}
		gapStart = max(gapStart, m.End)
	}
	return addr, ok
}
