package hotspot

import (
	"strings"
	"time"

	"github.com/allocprof/allocprof/symbolize"
)

// codeLifetime is taken as the least time in which code can leave a stack, be found unused, be
// freed, and be replaced by code with a call at the same address. Unloading is watched apart.
const codeLifetime = uint64(500 * time.Millisecond)

// span is a range of addresses.
type span struct{ start, end uint64 }

func (s span) contains(addr uint64) bool { return s.start <= addr && addr < s.end }

// codeHeap is one part of the code cache. Its map has a byte for each segment, which says how many
// to go back towards the start of the block.
type codeHeap struct {
	span
	segmentMap, log2Segment uint64
}

type blobKind uint8

const (
	stub     blobKind = iota
	upcall            // the stub by which native code calls a method handle
	compiled          // a Java method
	wrapper           // the code that calls a native method
)

// identity tells a blob from any other that has had its address.
type identity struct{ name, length, compileID, method uint64 }

// blob is a piece of generated code.
type blob struct {
	span
	identity
	kind       blobKind
	header     record
	code       uint64
	frameBytes uint64
	// The times of the first and the latest reading.
	since, checked uint64
}

// site is an address in a blob.
type site struct {
	*blob
	// frames are those of the call that returns here, innermost first, if isCall.
	frames []symbolize.Line
	isCall bool
}

func (v *vm) heapOf(pc uint64) *codeHeap {
	for i := range v.heaps {
		if v.heaps[i].contains(pc) {
			return &v.heaps[i]
		}
	}
	return nil
}

// siteAt returns what was at pc at the time of a sample, or nil if that is not certain.
func (v *vm) siteAt(pc, sampled uint64) *site {
	s := v.sites[pc]
	if s == nil || !v.isCurrent(s.blob, sampled) {
		b := v.blobAt(pc, sampled)
		if b == nil {
			return nil
		}
		s = &site{blob: b}
		v.makeRoom(0)
		v.sites[pc] = s
	}
	if s.since > sampled && !v.cannotBeNewer(s.blob, sampled) {
		return nil
	}
	return s
}

// cannotBeNewer reports whether a blob that was first read after a sample was there at the sample.
func (v *vm) cannotBeNewer(b *blob, sampled uint64) bool {
	// Compilations are numbered as they are asked for, and counted as they end. Stubs have no number.
	isOlder := b.kind >= compiled && b.compileID <= v.compiles.before(sampled)
	return isOlder || !v.unloads.movedAfter(sampled) && (b.since < sampled+codeLifetime || !v.compiles.movedAfter(sampled))
}

// isCurrent reports whether a blob lasted until a sample.
func (v *vm) isCurrent(b *blob, sampled uint64) bool {
	if b.checked >= sampled {
		return true
	}
	now := v.now()
	if header := v.blobHeader(b.start); header != nil && v.identify(header, b.kind) == b.identity {
		b.checked = now
		return true
	}
	v.observe()
	return v.ended && !v.unloads.movedAfter(b.checked) && (sampled < b.checked+codeLifetime || !v.compiles.movedAfter(b.checked))
}

// blobHeader returns nil for a block that is free.
func (v *vm) blobHeader(start uint64) record {
	l := v.layout
	block := v.readUpTo(start-l.block.size, min(l.block.size+l.nmethod.size, pageBytes))
	if block.u8(l.block.used) == 0 {
		return nil
	}
	return block.from(l.block.size)
}

func (v *vm) identify(header record, kind blobKind) identity {
	l := v.layout
	id := identity{name: header.word(l.blob.name), length: header.u32(l.blob.length)}
	if kind >= compiled {
		id.compileID, id.method = header.u32(l.nmethod.compileID), header.word(l.nmethod.method)
	}
	return id
}

func (v *vm) blobAt(pc, sampled uint64) *blob {
	start := v.blobStart(pc)
	b := v.blobs[start]
	if b == nil || !v.isCurrent(b, sampled) {
		if b = v.readBlob(start); b == nil {
			return nil
		}
		v.makeRoom(len(b.header))
		v.blobs[start] = b
	}
	if pc < b.code || pc > b.end {
		return nil
	}
	return b
}

// blobStart returns 0 if pc is in no block.
func (v *vm) blobStart(pc uint64) uint64 {
	const free, window, maxReads = 0xff, 1024, 64
	h := v.heapOf(pc)
	if h == nil {
		return 0
	}
	segment := (pc - h.start) >> h.log2Segment
	for range maxReads {
		first := segment - min(segment, window)
		hops := v.read(h.segmentMap+first, segment-first+1)
		for hops != nil && segment >= first {
			switch hop := hops.u8(segment - first); {
			case hop == 0:
				return h.start + segment<<h.log2Segment + v.layout.block.size
			case hop == free || hop > segment:
				return 0
			default:
				segment -= hop
			}
		}
		if hops == nil {
			break
		}
	}
	return 0
}

func (v *vm) readBlob(start uint64) *blob {
	l, checked := v.layout, v.now()
	header := v.blobHeader(start)
	if header == nil {
		return nil
	}
	b := &blob{header: header, checked: checked, code: v.blobAddress(start, header, l.blob.code)}
	switch name := v.text(header.word(l.blob.name)); {
	case name == "":
		return nil
	case name == "nmethod":
		b.kind = compiled
	case name == "native nmethod":
		b.kind = wrapper
	case strings.Contains(name, "upcall_stub"):
		b.kind = upcall
	}
	b.identity = v.identify(header, b.kind)
	b.span = span{start, start + b.length}
	b.frameBytes = uint64(max(int32(header.u32(l.blob.frameWords)), 0)) * wordBytes
	v.observe()
	b.since = v.observed
	return b
}

// blobAddress reads a field that was an address up to version 22, and is now an offset.
func (v *vm) blobAddress(start uint64, header record, field uint64) uint64 {
	if v.layout.version < 23 {
		return header.word(field)
	}
	return start + header.u32(field)
}

// isDeoptimizing reports whether pc is the handler that takes the place of a return address once
// the frame's code has become invalid.
func (v *vm) isDeoptimizing(b *blob, pc uint64) bool {
	n := &v.layout.nmethod
	return b.kind == compiled && (pc == v.blobAddress(b.start, b.header, n.deopt) || pc == v.blobAddress(b.start, b.header, n.deoptHandle))
}

// hasFrame reports whether pc is past the blob's prologue.
func (v *vm) hasFrame(b *blob, pc uint64) bool {
	offset := int64(int32(b.header.u32(v.layout.blob.frameComplete)))
	if v.layout.version >= 23 {
		offset = int64(int16(offset))
	}
	return offset >= 0 && pc >= b.code+uint64(offset)
}
