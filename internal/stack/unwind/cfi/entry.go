package cfi

import "math"

const (
	maxEntryBytes   = 1 << 20
	usualEntryBytes = 256 // one read gets all of most entries
)

// section is .eh_frame, read by link-time address, or .debug_frame, read by offset.
type section struct {
	read  func(at, limit uint64) []byte
	debug bool
}

// entry is a CIE or an FDE whose body has not been parsed.
type entry struct {
	body  reader
	isCIE bool
	cieAt uint64
	next  uint64
}

// cie is a common information entry: what the FDEs that point at it share.
type cie struct {
	codeFactor   uint64
	dataFactor   int64
	returnColumn uint64
	encoding     byte
	augmented    bool
	signal       bool
	program      reader
}

// FDE is a frame description entry: the rules for the link-time addresses from Start up to End.
type FDE struct {
	Start, End uint64
	cie        cie
	program    reader
}

func (s section) entry(at uint64) (e entry, ok bool) {
	r := reader{data: s.read(at, usualEntryBytes), addr: at}
	length, idSize := r.uint(4), uint64(4)
	if length == math.MaxUint32 {
		length = r.uint(8)
		if s.debug {
			idSize = 8
		}
	}
	if r.failed || length > maxEntryBytes {
		return e, false
	}
	if length > uint64(len(r.data)) {
		r.data = s.read(r.addr, length)
	}
	start := r.addr
	e.body, e.next = reader{data: r.bytes(length), addr: start}, start+length
	if id := e.body.uint(idSize); s.debug {
		e.isCIE, e.cieAt = signExtend(id, 8*idSize) == -1, id
	} else {
		e.isCIE, e.cieAt = id == 0, start-id
	}
	return e, !e.body.failed
}

func (e entry) cie() (c cie, ok bool) {
	r := e.body
	version, augmentation := r.byte(), r.string()
	if version != 1 && version != 3 && version != 4 {
		return c, false
	}
	if version == 4 {
		if addressSize, segmentSize := r.byte(), r.byte(); addressSize != 8 || segmentSize != 0 {
			return c, false
		}
	}
	c.codeFactor, c.dataFactor = r.uleb(), r.sleb()
	if version == 1 {
		c.returnColumn = r.uint(1)
	} else {
		c.returnColumn = r.uleb()
	}
	var data reader
	for _, letter := range augmentation {
		switch letter {
		case 'z':
			c.augmented, data.data = true, r.block()
		case 'R':
			c.encoding = data.byte()
		case 'P': // the personality routine
			data.pointer(data.byte() & encodingFormat)
		case 'L': // how the FDEs point at their exception tables
			data.byte()
		case 'S':
			c.signal = true
		case 'B', 'G': // arm64: signed with key B; tagged stack memory
		default:
			return c, false
		}
	}
	c.program = r
	return c, !r.failed && !data.failed && c.returnColumn < Columns
}

func (s section) fde(at uint64) (FDE, bool) {
	e, ok := s.entry(at)
	if !ok || e.isCIE {
		return FDE{}, false
	}
	common, ok := s.entry(e.cieAt)
	if !ok || !common.isCIE {
		return FDE{}, false
	}
	c, ok := common.cie()
	if !ok {
		return FDE{}, false
	}
	return c.fde(e.body)
}

func (c *cie) fde(body reader) (FDE, bool) {
	start := body.pointer(c.encoding)
	end := start + body.pointer(c.encoding&encodingFormat)
	if c.augmented {
		body.block()
	}
	// A linker leaves the entries of the functions that it discarded at address 0 or -1.
	return FDE{start, end, *c, body}, !body.failed && start != 0 && start < end
}
