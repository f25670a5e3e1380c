package debuginfo

import "math"

// Kinds of entry in .debug_rnglists (DWARF 5, section 7.25).
const (
	rangeEnd = iota
	rangeBaseAddressx
	rangeStartxEndx
	rangeStartxLength
	rangeOffsetPair
	rangeBaseAddress
	rangeStartEnd
	rangeStartLength
)

// discarded reports whether addr is what linkers write for code that they left out. Counted from
// 0, such code would overlap the first functions of a position-independent file.
func discarded(addr uint64) bool { return addr <= 1 || addr >= math.MaxUint64-1 }

// eachRange visits the ranges of code that an entry covers.
func (u *unit) eachRange(e *entry, visit func(low, high uint64)) {
	kept := func(low, high uint64) {
		if !discarded(low) && u.data.err == nil {
			visit(low, high)
		}
	}
	if e.rangeList.present() {
		base, _ := u.address(u.root.lowPC)
		offset := e.rangeList.number
		if u.version < 5 {
			u.readRanges(u.rangesBase+offset, base, kept)
			return
		}
		if tables := u.root.rnglistsBase.number; e.rangeList.form == formRnglistx {
			offset = tables + u.rnglists.element(tables, offset, u.offsetBytes)
		}
		u.readRnglist(offset, base, kept)
	} else if low, ok := u.address(e.lowPC); ok {
		high, isAddress := u.address(e.highPC)
		if !isAddress {
			high = low + e.highPC.number
		}
		kept(low, high)
	}
}

func (u *unit) readRanges(offset, base uint64, visit func(low, high uint64)) {
	for c, live := u.ranges.at(offset), true; ; {
		switch low, high := c.uint(addressBytes), c.uint(addressBytes); {
		case low == 0 && high == 0 && base != 0 && c.pos == offset+2*addressBytes:
			// gcc may start a list with an empty range at the start of its unit, which looks like the end.
		case low == 0 && high == 0:
			return
		case low == math.MaxUint64:
			// A base of 0 is also how clang goes back to absolute addresses.
			base, live = high, high == 0 || !discarded(high)
		case live:
			visit(base+low, base+high)
		}
	}
}

func (u *unit) readRnglist(offset, base uint64, visit func(low, high uint64)) {
	for c, live := u.rnglists.at(offset), true; ; {
		switch c.byte() {
		case rangeEnd:
			return
		case rangeBaseAddressx:
			base = u.indexedAddress(c.uleb())
			live = !discarded(base)
		case rangeBaseAddress:
			base = c.uint(addressBytes)
			live = !discarded(base)
		case rangeOffsetPair:
			if low, high := c.uleb(), c.uleb(); live {
				visit(base+low, base+high)
			}
		case rangeStartxEndx:
			visit(u.indexedAddress(c.uleb()), u.indexedAddress(c.uleb()))
		case rangeStartxLength:
			low := u.indexedAddress(c.uleb())
			visit(low, low+c.uleb())
		case rangeStartEnd:
			visit(c.uint(addressBytes), c.uint(addressBytes))
		case rangeStartLength:
			low := c.uint(addressBytes)
			visit(low, low+c.uleb())
		default:
			c.malformed()
		}
	}
}
