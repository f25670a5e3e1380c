package hotspot

import (
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/symbolize"
)

// unknownMethod stands for frames whose methods may have been replaced since the sample, or whose
// process has ended.
const unknownMethod = "[unknown Java method]"

// A frame ends in a record: the caller's frame pointer, and then the return address. In an
// interpreted frame, these lie below the record.
const (
	recordBytes   = 2 * wordBytes
	senderSPBelow = 1 * wordBytes
	methodBelow   = 3 * wordBytes
)

// maxPagesRead bounds the work for one sample. A method that is not in the cache takes about 20.
const maxPagesRead = 32 * unwind.MaxFrames

// walker crosses one run of Java frames.
type walker struct {
	*vm
	stack   *unwind.Stack
	sampled uint64
	frames  []symbolize.Line
	// underNative says that the run does not start at the leaf.
	underNative bool

	// The present frame. fp is 0 if it is not known, and bcp in all but the first.
	pc, sp, fp, bcp uint64
	callee          callee
	// link is the first frame's link register, where there is one.
	link uint64
}

// callee is how the present frame came to stop.
type callee uint8

const (
	interrupted callee = iota // by a page fault or a signal, at any instruction
	nativeCode
	leafStub // one that the compiler does not record calls to, such as a copy of an array
	javaCode
)

// walk adds the frames from first on, and reports whether it came to a native caller.
func (w *walker) walk(first *cfi.Frame, atReturn bool, caller *cfi.Frame) bool {
	m := w.machine
	if w.observed < w.sampled {
		w.observe()
	}
	register := func(column uint8) uint64 {
		if value, known := first.Get(column); known {
			return value
		}
		return 0
	}
	w.pc, w.sp, w.fp, w.bcp = first.PC, register(m.sp), register(m.fp), register(m.bcp)
	if atReturn {
		w.callee = nativeCode
	} else if m.link != 0 {
		w.link = register(m.link) &^ m.signature
	}
	// Every step but the first raises sp within the copy, so the loop ends.
	for w.sp != 0 && len(w.frames) < unwind.MaxFrames && w.pagesRead < maxPagesRead {
		var ok, mayLeave bool
		switch {
		case w.pc == w.callStubReturn:
			ok, mayLeave = w.returnThrough(w.fp, javaCode), true
		case w.interpreter.contains(w.pc):
			ok = w.stepInterpreted()
		default:
			ok, mayLeave = w.stepGenerated()
		}
		if !ok {
			break
		}
		if w.heapOf(w.pc) == nil {
			caller.PC = w.pc
			caller.Set(m.sp, w.sp, true)
			caller.Set(m.fp, w.fp, true)
			return mayLeave
		}
	}
	return false
}

// returnThrough moves to the caller, by the record at an address.
func (w *walker) returnThrough(record uint64, from callee) bool {
	fp, _ := w.stack.Word(record)
	pc, ok := w.stack.Word(record + wordBytes)
	ok = ok && record >= w.sp && record%wordBytes == 0
	w.pc, w.sp, w.fp, w.bcp, w.callee = pc&^w.machine.signature, record+recordBytes, fp, 0, from
	return ok
}

// returnAtOnce moves to the caller of interrupted code that has made no frame.
func (w *walker) returnAtOnce(from callee) (ok bool) {
	if w.pc, w.bcp, w.callee = w.link, 0, from; w.machine.link != 0 {
		return true
	}
	w.pc, ok = w.stack.Word(w.sp)
	w.sp += wordBytes
	return ok
}

func (w *walker) stepInterpreted() bool {
	record := w.fp
	addr, _ := w.stack.Word(record - methodBelow)
	senderSP, _ := w.stack.Word(record - senderSPBelow)
	bcp, ok := w.stack.Word(record - w.machine.bcpBelow)
	if !ok || record < w.sp+w.machine.bcpBelow {
		return false
	}
	m := w.methodAt(addr, w.sampled)
	switch {
	case m == nil:
		// With no such reason, this is no interpreted frame.
		if w.callee == interrupted || !w.ended && !w.unloads.movedAfter(w.sampled) {
			return false
		}
		w.frames = appendFrame(w.frames, nil, 0)
	case m.contains(w.bcp): // the saved one is that of the last call
		w.frames = appendFrame(w.frames, m, int(w.bcp-m.code))
	case w.callee == interrupted && !(m.native && (w.bcp == 0 || w.bcp == m.code)):
		return false // a method is being entered or left, and the frame pointer is not its own
	case m.native:
		w.frames = appendFrame(w.frames, m, 0)
	case m.contains(bcp):
		w.frames = appendFrame(w.frames, m, int(bcp-m.code))
	default:
		return false
	}
	ok = w.returnThrough(record, javaCode)
	// A compiled caller's stack pointer was moved to make room for arguments and locals.
	// On arm64 an interpreted caller's lies below this frame, and is not needed.
	w.sp = max(w.sp, senderSP)
	return ok
}

// stepGenerated crosses a frame of any generated code but the interpreter. Only a stub may leave
// the code cache, for a native caller.
func (w *walker) stepGenerated() (ok, mayLeave bool) {
	s := w.siteAt(w.pc, w.sampled)
	switch {
	case s == nil:
		return false, false
	case s.kind == upcall && w.callee != interrupted:
		return w.returnThrough(w.fp, javaCode), true
	case s.kind >= compiled && w.callee == interrupted:
		return w.stepInterrupted(s), false
	case s.kind == compiled:
		return w.stepCompiled(s), false
	case s.kind == wrapper:
		w.frames = appendFrame(w.frames, w.methodAt(s.method, w.sampled), 0)
		// A wrapper keeps a frame pointer, and its slow paths push beyond its frame's size.
		const mostPushed = 1024
		record := w.sp + s.frameBytes - recordBytes
		if w.fp-record < mostPushed {
			record = w.fp
		}
		return w.returnThrough(record, javaCode), false
	case s.frameBytes > 0 && w.callee != interrupted:
		return w.returnThrough(w.sp+s.frameBytes-recordBytes, javaCode), false
	}
	// A stub that has not saved the link register has made no frame.
	if saved, _ := w.stack.Word(w.fp + wordBytes); w.callee == interrupted && w.link != 0 && w.link != saved&^w.machine.signature {
		return w.returnAtOnce(leafStub), false
	}
	// A stub with no size that Java code returns to is a virtual thread's barrier. The callers are in the heap.
	return w.callee != javaCode && w.ownsFramePointer() && w.returnThrough(w.fp, leafStub), true
}

func (w *walker) stepCompiled(s *site) bool {
	pc := w.pc
	if w.isDeoptimizing(s.blob, pc) {
		pc, _ = w.stack.Word(w.sp + s.header.u32(w.layout.nmethod.originalPC))
		original := w.siteAt(pc, w.sampled)
		if original == nil || original.identity != s.identity {
			return false
		}
		s = original
	}
	if frames, isCall := w.describeCall(s, pc, w.sampled); isCall {
		w.frames = append(w.frames, frames...)
		return w.returnThrough(w.sp+s.frameBytes-recordBytes, javaCode)
	}
	if w.callee == javaCode {
		return false
	}
	// The compiler has no record of this call, so what is inlined here is not known.
	w.frames = appendFrame(w.frames, w.methodAt(s.method, w.sampled), noBytecode)
	// A collector's barrier pushes registers around a call to native code, and the frame's end is lost.
	return w.callee == leafStub && w.returnThrough(w.sp+s.frameBytes-recordBytes, javaCode)
}

// stepInterrupted names only the method that was compiled: what is inlined is recorded at calls alone.
func (w *walker) stepInterrupted(s *site) bool {
	w.frames = appendFrame(w.frames, w.methodAt(s.method, w.sampled), noBytecode)
	if w.underNative {
		return false // a signal, unlike a page fault, may come in the epilogue
	}
	const longestInstruction = 16
	code, hasFrame := w.readUpTo(w.pc, longestInstruction), w.hasFrame(s.blob, w.pc)
	if w.machine.isStackBang(code, !hasFrame) {
		return w.returnAtOnce(javaCode)
	}
	return code != nil && hasFrame && w.returnThrough(w.sp+s.frameBytes-recordBytes, javaCode)
}

// ownsFramePointer reports whether no return address lies between sp and fp. A stub that keeps no
// frame pointer leaves an outer one in place, and following that would drop the callers in between.
func (w *walker) ownsFramePointer() bool {
	if w.fp-w.sp > pageBytes {
		return false
	}
	for at := w.sp; at < w.fp; at += wordBytes {
		if word, _ := w.stack.Word(at); w.heapOf(word) != nil {
			return false
		}
	}
	return true
}

// noBytecode gives a frame no line.
const noBytecode = -1

// appendFrame adds m at a bytecode's index. m is nil if it is not known.
func appendFrame(frames []symbolize.Line, m *method, bci int) []symbolize.Line {
	switch {
	case m == nil && (len(frames) == 0 || frames[len(frames)-1].Function != unknownMethod):
		return append(frames, symbolize.Line{Function: unknownMethod})
	case m == nil || m.hidden:
		return frames
	}
	return append(frames, symbolize.Line{Function: m.function, File: m.file, Line: m.lines.lineAt(bci)})
}
