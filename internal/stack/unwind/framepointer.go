package unwind

import "github.com/allocprof/allocprof/internal/stack/unwind/cfi"

// maxUnprovenFrameBytes bounds a frame that has to be searched before its frame pointer is trusted.
const maxUnprovenFrameBytes = 4096

// followFramePointer finds the caller of f in the record at the frame pointer: the caller's frame
// pointer, and then the return address.
func (u *Unwinder) followFramePointer(f, caller *frame) bool {
	m := u.machine
	record, known := f.Get(m.FP)
	if !known || record < f.floor || record%wordBytes != 0 {
		return false
	}
	if f.site.method != byFramePointer && u.maySkipFrames(f.floor, record, caller) {
		return false
	}
	callerRecord, _ := u.stack.Word(record)
	pc, ok := u.stack.Word(record + wordBytes)
	caller.PC, caller.Known, caller.atReturn, caller.floor = pc, 0, true, record+2*wordBytes
	caller.Set(m.FP, callerRecord, true)
	caller.Set(m.SP, caller.floor, !m.recordFloats)
	return ok && u.accept(f, caller)
}

// maySkipFrames reports whether there may be a return address between sp and record. A function
// that keeps no frame pointer leaves that of an outer one in place, and following it would drop the
// callers in between without a trace.
func (u *Unwinder) maySkipFrames(sp, record uint64, scratch *frame) bool {
	if record-sp > maxUnprovenFrameBytes {
		return true
	}
	for offset := uint64(0); offset < record-sp; offset += wordBytes {
		scratch.PC, _ = u.stack.Word(sp + offset)
		scratch.atReturn = true
		if u.locate(scratch) && scratch.site != jitCallSite && scratch.site.returnable {
			return true
		}
	}
	return false
}

// recoverStackPointer lets rules that count from the stack pointer follow a step by frame pointer
// on arm64, which loses it. They say where the frame record is, and so they can be read backwards.
func (u *Unwinder) recoverStackPointer(f *frame) {
	m, s := u.machine, f.site
	if _, known := f.Get(m.SP); known || s.recordDepth == 0 || s.row.CFA.Kind != cfi.IsRegister || s.row.CFA.Base != m.SP {
		return
	}
	record, known := f.Get(m.FP)
	sp := record + uint64(s.recordDepth) - uint64(s.row.CFA.Offset)
	f.Set(m.SP, sp, known && sp >= f.floor)
}
