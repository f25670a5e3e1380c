package hotspot

import (
	"sort"

	"github.com/allocprof/allocprof/symbolize"
)

// maxInlining bounds the methods at one call. The compilers stop at 15, but for method handles.
const maxInlining = 128

// debugInfo is where a compiled method describes its calls.
type debugInfo struct {
	pcs              span
	scopes, metadata uint64
}

func (v *vm) debugInfoOf(b *blob) (d debugInfo) {
	l, h := v.layout, b.header
	n := &l.nmethod
	if l.version < 23 {
		d.pcs, d.scopes = span{b.start + h.u32(n.pcs), b.start + h.u32(n.pcsEnd)}, h.word(n.scopes)
	} else {
		d.scopes = h.word(n.immutable) + h.u32(n.scopes)
		d.pcs = span{h.word(n.immutable) + h.u32(n.pcs), d.scopes}
	}
	switch {
	case l.version < 23:
		d.metadata = b.start + h.u32(n.metadata)
	case l.version < 25:
		d.metadata = b.start + h.u32(l.blob.data) + h.u16(n.metadata)
	default:
		d.metadata = h.word(l.blob.mutable) + h.u32(l.blob.relocations)
	}
	return d
}

// describeCall fills in the frames of a site, and reports whether the compiler recorded a call there.
func (v *vm) describeCall(s *site, pc, sampled uint64) (frames []symbolize.Line, isCall bool) {
	if s.isCall {
		return s.frames, true
	}
	d := v.debugInfoOf(s.blob)
	scope := v.scopeAt(d, pc-s.code)
	whole := true
	var outermost uint64
	for depth := 0; scope != 0; depth++ {
		const mostBytes = 3 * 5
		fields := v.layout.stream(v.readUpTo(d.scopes+scope, mostBytes))
		caller, index, bci := uint64(fields.unsigned()), uint64(fields.unsigned()), int(fields.unsigned())-1
		if fields.short || index == 0 || depth == maxInlining {
			return nil, false
		}
		outermost, scope = v.word(d.metadata+(index-1)*wordBytes), caller
		m := v.methodAt(outermost, sampled)
		if m != nil && bci >= int(m.codeBytes) {
			return nil, false
		}
		frames, whole = appendFrame(frames, m, max(bci, 0)), whole && m != nil
	}
	// The debug information is freed with the code, so that must have outlasted the reading.
	if outermost == 0 || outermost != s.method || v.identify(v.blobHeader(s.start), s.kind) != s.identity {
		return nil, false
	}
	if whole {
		for _, frame := range frames {
			v.makeRoom(len(frame.Function) + len(frame.File))
		}
		s.frames, s.isCall = frames, true
	}
	return frames, true
}

// scopeAt returns the offset of the innermost scope of the call that returns to an offset in the code, or 0.
func (v *vm) scopeAt(d debugInfo, offset uint64) uint64 {
	l := &v.layout.pcDesc
	table := v.read(d.pcs.start, d.pcs.end-d.pcs.start)
	if l.size == 0 {
		return 0
	}
	entry := func(i int) record { return table.from(uint64(i) * l.size) }
	i := sort.Search(int(uint64(len(table))/l.size), func(i int) bool { return int32(entry(i).u32(l.pc)) >= int32(offset) })
	if entry(i).u32(l.pc) != offset {
		return 0
	}
	return entry(i).u32(l.scope)
}
