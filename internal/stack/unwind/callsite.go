package unwind

import (
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/internal/stack/unwind/flow"
)

// maxCallSites bounds an Unwinder's cache, for all files together. An entry takes about 200 bytes.
const maxCallSites = 32 << 10

// method is how the caller of a frame is found.
type method uint8

const (
	byTable        method = iota // the row is from the file's tables, or is the kernel's signal frame
	byAnalysis                   // the row is a guess from the instructions
	byNothing                    // the file's code says nothing
	byFramePointer               // there is no file
	outermost                    // there is no caller
)

// callSite says how to unwind from one address: a call, or an interrupted instruction.
type callSite struct {
	row    cfi.Row
	method method
	// returnable says that a function may return here.
	returnable bool
	// trampoline says that it does so because the kernel or makecontext put the address on its stack.
	trampoline bool
	// recordDepth is how far below the CFA the frame pointer points; 0 if that is not known.
	recordDepth int32
}

// jitCallSite stands for all code that is not in a file. There is no telling what a call looks like.
var jitCallSite = &callSite{method: byFramePointer, returnable: true}

type callSiteKey struct {
	table uint64
	// position is twice the file offset, plus one if that is the last byte of a call.
	position uint64
}

func (u *Unwinder) callSite(table *Table, offset uint64, atReturn bool) *callSite {
	key := callSiteKey{table.id, offset << 1}
	if atReturn {
		key.position++
	}
	recent := &u.recent[(key.position^key.position>>10^table.id)%uint64(len(u.recent))]
	if recent.key == key && recent.site != nil {
		return recent.site
	}
	s := u.sites[key]
	if s == nil {
		if len(u.sites) == maxCallSites {
			for victim := range u.sites { // a random one
				delete(u.sites, victim)
				break
			}
		}
		s = u.machine.analyze(table, offset, atReturn)
		u.sites[key] = s
	}
	recent.key, recent.site = key, s
	return s
}

func (m *machine) analyze(table *Table, offset uint64, atReturn bool) *callSite {
	code, resume := table.code(m.Arch, offset), offset
	if atReturn {
		resume++
	}
	following, afterCall := code.Bytes(resume), code.FollowsCall(resume)
	// These come before the tables, which describe them wrongly or not at all.
	switch {
	case startsWith(following, m.sigreturn):
		return &callSite{row: m.signalFrame, returnable: true, trampoline: true}
	case !afterCall && startsWith(following, m.contextEnd):
		return &callSite{method: outermost, returnable: true, trampoline: true}
	case afterCall && startsWith(following, m.threadEnd):
		return &callSite{method: outermost, returnable: true}
	}
	s := &callSite{returnable: afterCall}
	if !m.fromGo(s, table, offset, atReturn) && !m.fromTable(s, table, code, offset) {
		fromCode(s, table, code, resume, atReturn)
	}
	return s
}

func (m *machine) fromTable(s *callSite, table *Table, code *flow.Code, offset uint64) bool {
	addr, ok := table.file.Addr(offset)
	if !ok {
		return false
	}
	fde, ok := table.index.Find(addr)
	if !ok {
		return false
	}
	if s.row, ok = fde.Row(addr); !ok {
		return false
	}
	if s.row.Return.Kind == cfi.Undefined {
		s.method = outermost
	}
	if s.row.Signal && !s.returnable {
		s.returnable, s.trampoline = true, true
	}
	for _, rule := range s.row.Saved {
		if m.recordFloats && rule.Column == m.FP && rule.Kind == cfi.AtCFA && code.SetsFramePointer(offset-(addr-fde.Start)) {
			s.recordDepth = -rule.Offset
		}
	}
	return true
}

func fromCode(s *callSite, table *Table, code *flow.Code, resume uint64, atReturn bool) {
	if entry, ok := table.file.Offset(table.file.ELF.Entry); ok && entry != 0 && code.IsStartup(entry, resume) {
		s.method = outermost
		return
	}
	s.method = byNothing
	if row, ok := code.Guess(resume, atReturn); ok {
		s.row, s.method = row, byAnalysis
	}
}
