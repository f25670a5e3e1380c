package loader

import (
	"encoding/binary"
	"math"
	"runtime"
	"syscall"
	"time"
	"unsafe"

	"github.com/allocprof/allocprof/internal/base/sampling"
)

// Event is a *Sample, *Freed, *PoolCall, *Pages or *ProcessEvent. It is valid until the handler returns, and read-only.
// Times are nanoseconds of CLOCK_MONOTONIC.
type Event interface{ isEvent() }

// Block identifies a sampled block. The stamp tells it from others that had its address.
type Block struct{ Address, Stamp uint64 }

// Sample is a sampled allocation. From a probe, its Block's Stamp is its Time. One that did not
// come through the kernel has no Process and no stamps.
type Sample struct {
	Process *Process
	PID     int
	Time    uint64
	// Thread is the thread's name, which ends at the first zero.
	Thread [16]byte
	Block  Block
	Size   uint64
	// Probability is the chance that the allocation had of being recorded, thinning included.
	Probability float64
	Thinned     bool
	// Untracked says that the block's free will not be reported.
	Untracked bool
	// MovedFrom is the sampled block that this realloc freed. Replaces is one that had this
	// address, and whose free was never seen. Either is zero if there is none.
	MovedFrom, Replaces Block
	// Pool has a Change if the process has pools. Block is then in no live set, and no Freed follows.
	Pool PoolCall

	// Stack starts at the stack pointer. It is nil, and the rest unset, if the ring was too full.
	Stack []byte
	Far   FarStack
	// Captured is the output of the process's recipe, if it has one: see SetRecipe.
	Captured []byte
	// Registers is indexed by DWARF number.
	Registers [32]uint64
	PC        uint64
	// AtReturn says that PC is a return address, and not the instruction that was probed.
	AtReturn bool
	// AtExit says that PC is the allocator's last instruction, which may be in a helper with no name.
	AtExit bool

	// threadPointer is 0 on the main thread.
	threadPointer uint64
}

// FarStack is where the callers are that are not near the stack pointer: on the stack that a signal
// interrupted, on a goroutine's, or at the end of one that is too large to copy whole. Most samples have none.
type FarStack struct {
	Start uint64
	Data  []byte
}

// Freed is the free of a sampled block.
type Freed struct {
	Process *Process
	Block   Block
	Time    uint64
	PID     int
}

// Change is what happened to a followed process.
type Change int

const (
	Forked Change = iota
	Execed
	Exited
	// AnchorExit is the exit of the thread that the probes are tied to, while others live on.
	AnchorExit
)

// ProcessEvent is a change in a followed process. IDs are those of allocprof's PID namespace.
type ProcessEvent struct {
	Change Change
	PID    int
	Time   uint64
	// Parent and SharesMemory, as after vfork, are set for Forked; Status and OOMKilled for Exited.
	Parent       int
	SharesMemory bool
	Status       syscall.WaitStatus
	OOMKilled    bool
	// Paged says that its pages are sampled, for Forked and Exited. Usage is then its memory.
	Paged bool
	Usage Usage
}

func (*Sample) isEvent()       {}
func (*Freed) isEvent()        {}
func (*ProcessEvent) isEvent() {}

// Drain hands over events in order. It waits until the deadline, a Wake or an urgent event, and
// returns once it has read what was in the ring by then, however fast more arrives.
func (s *Sampler) Drain(deadline time.Time, handle func(Event)) {
	// Only a wait takes a Wake, or one that came just before a look at the ring would be lost.
	if wait := time.Until(deadline); wait > 0 {
		select {
		case <-s.woken:
		case <-time.After(wait):
		}
	}
	s.ring.read(func(record []byte) {
		if event := s.decode(record); event != nil {
			handle(event)
		}
	})
}

// Crowded reports whether the ring is a quarter full. Samples are thinned from about half.
func (s *Sampler) Crowded() bool { return s.ring.used() > uint64(s.config.RingBytes/4) }

// Wake ends the wait of Drain. It may be called from any goroutine.
func (s *Sampler) Wake() {
	select {
	case s.woken <- struct{}{}:
	default:
	}
}

func as[T any](record []byte) *T { return (*T)(unsafe.Pointer(&record[:unsafe.Sizeof(*new(T))][0])) }

func (s *Sampler) owner(owner uint64) *Process {
	if p := s.processes[owner>>32%MaxProcesses].Load(); p != nil && owner >= p.firstOwner {
		return p
	}
	return nil
}

var changes = map[bpfEventKind]Change{
	bpfEventKindEVENT_FORK: Forked, bpfEventKindEVENT_EXEC: Execed,
	bpfEventKindEVENT_EXIT: Exited, bpfEventKindEVENT_ANCHOR_EXIT: AnchorExit,
}

func (s *Sampler) decode(record []byte) Event {
	header := as[bpfEvent](record)
	if header.Kind == bpfEventKindEVENT_PAGES {
		return s.decodePages(record)
	}
	if header.Kind == bpfEventKindEVENT_CAPTURE {
		s.recipes.keep(record)
		return nil
	}
	if header.Pid != 0 {
		e := as[bpfProcessEvent](record)
		if e.HadSlot {
			s.stale.Store(true)
		}
		return &ProcessEvent{changes[header.Kind], int(header.Pid), header.Time, int(e.Parent), e.SharesMemory, syscall.WaitStatus(e.WaitStatus), e.OomKilled, e.Paged, usageOf(e)}
	}
	p := s.owner(header.Owner)
	if p == nil {
		return nil
	}
	if header.Kind == bpfEventKindEVENT_SAMPLE {
		return s.decodeSample(p, record)
	}
	if header.Kind == bpfEventKindEVENT_POOL_CALL {
		e := as[bpfPoolEvent](record)
		s.poolCall = poolCallOf(p, e.Event, e.Address, e.Size, e.Call)
		return &s.poolCall
	}
	block := as[bpfFreeEvent](record).Block
	s.free = Freed{p, Block{block.Address, block.Stamp}, header.Time, p.PID()}
	return &s.free
}

func (s *Sampler) decodeSample(p *Process, record []byte) *Sample {
	e, sample := as[bpfSampleEvent](record), &s.sample
	*sample = Sample{
		Process: p, PID: p.PID(), Time: e.Event.Time, Thread: e.Thread, Block: Block{e.Address, e.Event.Time}, Size: e.Size,
		Untracked: e.Untracked || e.Event.Owner < p.trustedOwner.Load(),
		MovedFrom: Block{e.MovedFrom.Address, e.MovedFrom.Stamp}, Pool: poolCallOf(p, e.Event, e.Address, e.Size, e.Pool),
	}
	sample.Probability, sample.Thinned = probability(e, s.config.Interval)
	if e.ReplacedStamp != 0 {
		sample.Replaces = Block{e.Address, e.ReplacedStamp}
	}
	if record = record[unsafe.Sizeof(*e):]; len(record) == 0 {
		return sample
	}
	sample.AtReturn, sample.AtExit = e.AtReturn, e.AtExit
	sample.PC, sample.Stack, sample.Far = s.decodeStack(record, &sample.Registers)
	sample.threadPointer = as[bpfStackCopy](record).ThreadPointer
	sample.Captured = s.recipes.take(sample.Time, record)
	return sample
}

func (s *Sampler) decodeStack(record []byte, registers *[32]uint64) (pc uint64, stack []byte, far FarStack) {
	copied := as[bpfStackCopy](record)
	for number, word := range registerWords {
		registers[number] = copied.Registers[word]
	}
	data, l := record[unsafe.Sizeof(*copied):], copied.Layout
	if l.FarLength > 0 {
		far = FarStack{l.FarStart, data[l.FarAt:][:l.FarLength]}
	}
	stack = data[min(copied.Registers[spWord]-l.Start, l.Length):l.Length]
	return copied.Registers[pcWord], s.restoreReturns(stack, copied, registers), far
}

// restoreReturns gives each function under a return probe its own return address back. That lies
// at or below its stack pointer at entry or, on arm64, is still in the link register.
func (s *Sampler) restoreReturns(stack []byte, copied *bpfStackCopy, registers *[32]uint64) []byte {
	const addressBits, linkRegister = 1<<48 - 1, 30 // the other bits may hold a signature
	sp, trampoline, at, isCopy := copied.Registers[spWord], copied.Hidden.Trampoline, uint64(0), false
	for _, hidden := range copied.Hidden.Returns {
		if trampoline == 0 || hidden.EntrySp < sp { // none, or one that has returned or that longjmp has left
			continue
		}
		if runtime.GOARCH == "arm64" && registers[linkRegister]&addressBits == trampoline {
			registers[linkRegister] = hidden.Address
		}
		for ; at+8 <= uint64(len(stack)) && sp+at <= hidden.EntrySp; at += 8 {
			if binary.NativeEndian.Uint64(stack[at:])&addressBits != trampoline {
				continue
			}
			if !isCopy { // the ring is read-only
				s.mended = append(s.mended[:0], stack...)
				stack, isCopy = s.mended, true
			}
			binary.NativeEndian.PutUint64(stack[at:], hidden.Address)
		}
	}
	return stack
}

func probability(e *bpfSampleEvent, interval uint64) (p float64, thinned bool) {
	p, thinned = sampling.Probability(e.Size, e.Weight, interval)
	return math.Ldexp(p, -int(e.ThinningShift)), thinned || e.ThinningShift > 0
}
