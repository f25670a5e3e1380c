// Package unwind turns a thread's registers and a copy of its stack into a chain of calls.
//
// Each step uses the file's call frame information (package cfi) if it has any, else what the
// instructions show (package flow), else the frame pointer. The last two are guesses: from the first
// of them on, every return address must follow a call, or the stack ends there as incomplete.
package unwind

import (
	"debug/elf"
	"fmt"

	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

// MaxFrames is the depth at which a walk gives up.
const MaxFrames = 512

const pageBytes = 4096

// Registers are a thread's general registers.
type Registers struct {
	PC uint64
	// R is by DWARF number: on x86-64 rsp is 7; on arm64 sp is 31 and lr is 30.
	R [cfi.Columns]uint64
}

// Space is the address space of a process.
type Space interface {
	// Code says what is mapped at pc: a file's table and the offset in that file. The table is nil
	// for JIT code and for a file that cannot be read.
	Code(pc uint64) (table *Table, offset uint64, executable bool)
}

// Unwinder walks stacks, and caches what it learns about their code. It serves any number of
// processes and tables, from one goroutine at a time.
type Unwinder struct {
	// Far belongs to the stack of the next walk only.
	Far Far
	// Steppers are those of the process whose stack is walked next.
	Steppers []Stepper

	machine *machine
	sites   map[callSiteKey]*callSite
	// recent is a cache in front of sites, as hashing its key would take a fifth of a walk.
	recent [1024]struct {
		key  callSiteKey
		site *callSite
	}

	// The walk in progress.
	space   Space
	stack   cfi.Stack
	frames  [2]frame
	floors  []uint64
	guessed bool
	warmed  byte // only so that the compiler keeps those reads
}

// frame is one function's activation.
type frame struct {
	cfi.Frame
	site     *callSite
	atReturn bool
	// floor is the stack pointer, or the least that it can be where it is not known.
	floor uint64
}

// New returns an Unwinder for x86-64 or arm64. Either works on any host.
func New(arch elf.Machine) (*Unwinder, error) {
	m := machines[arch]
	if m == nil {
		return nil, fmt.Errorf("unwind %v stacks: only x86-64 and arm64 are supported", arch)
	}
	return &Unwinder{machine: m, sites: map[callSiteKey]*callSite{}}, nil
}

// Walk overwrites pcs with the chain of calls, leaf first, and reports whether it reached the
// thread's first function. Each result is an executable address: the last byte of a call, or the
// exact PC where there is no call (an interrupted instruction, or a signal's return trampoline).
//
// stack is a copy that starts at the stack pointer, with zeros for what could not be read. atReturn
// says that regs.PC is a return address, and that only callee-saved registers hold. Walk allocates
// only when it meets code that is not in its cache.
func (u *Unwinder) Walk(regs *Registers, atReturn bool, stack []byte, space Space, pcs []uint64) (_ []uint64, complete bool) {
	m := u.machine
	u.space, u.stack, u.guessed = space, cfi.Stack{Base: regs.R[m.SP], Data: stack, Far: u.Far}, false
	defer func() { u.space, u.stack, u.Far = nil, cfi.Stack{}, Far{} }()
	u.warm(stack)

	current, caller := &u.frames[0], &u.frames[1]
	current.Frame = cfi.Frame{PC: regs.PC, R: regs.R, Known: ^uint32(0)}
	current.atReturn, current.floor = atReturn, u.stack.Base
	if atReturn {
		current.Known = m.Preserved | 1<<m.SP
	}
	pcs, u.floors = pcs[:0], u.floors[:0]
	for ok := u.locate(current); ok && len(pcs) < MaxFrames; current, caller = caller, current {
		if current.atReturn && !current.site.trampoline {
			pcs = append(pcs, current.PC-1)
		} else {
			pcs = append(pcs, current.PC)
		}
		u.floors = append(u.floors, current.floor)
		if step := u.stepByRuntime(len(pcs)-1, current, caller); step == Stepped {
			continue
		} else if step != NotMine {
			return pcs, step == Outermost
		}
		if current.site.method == outermost {
			return pcs, true
		}
		if ok, complete = u.step(current, caller); complete {
			break
		}
	}
	return pcs, complete
}

// warm fetches a copy that another CPU wrote. These reads overlap, where a walk's would each wait.
func (u *Unwinder) warm(stack []byte) {
	const cacheLine, most = 64, 8 << 10
	var sum byte
	for at := 0; at < min(len(stack), most); at += cacheLine {
		sum += stack[at]
	}
	u.warmed = sum
}

// locate strips the signature from a frame's PC, and finds its call site.
func (u *Unwinder) locate(f *frame) bool {
	for _, bits := range u.machine.addressBits {
		pc := f.PC & (1<<bits - 1)
		if f.site = u.callSiteAt(pc, f.atReturn); f.site != nil {
			f.PC = pc
			return true
		}
	}
	return false
}

func (u *Unwinder) callSiteAt(pc uint64, atReturn bool) *callSite {
	if atReturn {
		if pc%pageBytes == 0 {
			// A return probe's trampoline starts a page that has no file. It hides the true caller.
			if table, _, executable := u.space.Code(pc); executable && table == nil {
				return nil
			}
		}
		pc-- // a call may be the last instruction of its function
	}
	table, offset, executable := u.space.Code(pc)
	switch {
	case !executable:
		return nil
	case table == nil:
		return jitCallSite
	}
	return u.callSite(table, offset, atReturn)
}

// step finds the caller of f, or that it has none.
func (u *Unwinder) step(f, caller *frame) (ok, complete bool) {
	m, s := u.machine, f.site
	u.guessed = u.guessed || s.method != byTable
	if s.method == byTable || s.method == byAnalysis {
		f.Set(m.pcColumn, f.PC, true)
		u.recoverStackPointer(f)
		if s.row.Apply(&m.ABI, &f.Frame, &caller.Frame, &u.stack) {
			caller.atReturn, caller.floor = !s.row.Signal, caller.R[m.SP]
			if caller.PC == 0 && u.isInitialStack(caller.floor) {
				return false, true
			}
			if u.accept(f, caller) {
				return true, false
			}
		}
	}
	return s.method != byTable && u.followFramePointer(f, caller), false
}

// accept checks that caller can be the caller of f.
func (u *Unwinder) accept(f, caller *frame) bool {
	// A signal may switch stacks, and an interrupted function may have put nothing on its own.
	rises := caller.floor > f.floor || !caller.atReturn || !f.atReturn && caller.floor == f.floor
	return rises && u.locate(caller) && (!u.guessed || !caller.atReturn || caller.site.returnable)
}

// isInitialStack reports whether sp is where the kernel put argc and argv. On arm64, musl's _start
// clears the link register and jumps, so that it leaves no frame by which to know the end.
func (u *Unwinder) isInitialStack(sp uint64) bool {
	// _start rounds the stack pointer down, and a loader that is run by name leaves it unaligned.
	for _, at := range [...]uint64{sp, sp + wordBytes} {
		if far := u.stack.Far; at == u.stack.Base+uint64(len(u.stack.Data)) || at == far.Start+uint64(len(far.Data)) && at != 0 {
			return true // the sampler copies the main thread's stack up to argc
		}
		argc, _ := u.stack.Word(at)
		first, _ := u.stack.Word(at + wordBytes)
		endAt := at + (argc+1)*wordBytes
		last, _ := u.stack.Word(endAt - wordBytes)
		if end, ok := u.stack.Word(endAt); ok && end == 0 && argc > 0 && argc < uint64(len(u.stack.Data)) && first > endAt && last >= first {
			return true
		}
	}
	return false
}
