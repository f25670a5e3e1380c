package loader

import (
	"errors"
	"fmt"
	"slices"
)

// Action is what a probe does.
type Action int

const (
	// Alloc, Realloc and Free go at the entry of an allocator's function.
	Alloc Action = iota
	Realloc
	Free
	// Exit goes on a return instruction of an Alloc or Realloc that has no return probe.
	// With a PointerArg it goes on a tail call to a function that returns that argument.
	Exit
	// USDTAlloc is a USDT with the operands address, size and weight; USDTFree, the address.
	USDTAlloc
	USDTFree
	// USDTReallocBegin has the old address. USDTReallocEnd has USDTAlloc's operands: a weight
	// of 0 if the result is not sampled, and an address of 0 if the call failed.
	USDTReallocBegin
	USDTReallocEnd
)

// Deprecated: Use the USDT names.
const (
	MarkerAlloc        = USDTAlloc
	MarkerFree         = USDTFree
	MarkerReallocBegin = USDTReallocBegin
	MarkerReallocEnd   = USDTReallocEnd
)

var bpfActions = map[Action]bpfAction{
	Alloc: bpfActionACTION_ALLOC, Realloc: bpfActionACTION_REALLOC, Free: bpfActionACTION_FREE, Exit: bpfActionACTION_EXIT,
	USDTAlloc: bpfActionACTION_USDT_ALLOC, USDTFree: bpfActionACTION_USDT_FREE,
	USDTReallocBegin: bpfActionACTION_USDT_REALLOC_BEGIN, USDTReallocEnd: bpfActionACTION_USDT_REALLOC_END,
}

// Site is a probe site: an instruction in a file, and what the probe does there.
type Site struct {
	Action Action
	// Offset and Semaphore are file offsets. Semaphore is 0 where there is none.
	Offset, Semaphore uint64
	// Emulated says that the kernel need not single-step the instruction. It serves the cost estimate.
	Emulated bool

	// Positions of a function's arguments, from 1; 0 where it has none. The size is multiplied by
	// the count. With OutArg, the function returns 0 and stores its result through that argument.
	SizeArg, CountArg, PointerArg, OutArg int
	// InPlace says that a Realloc never moves the block, and returns its new size.
	InPlace bool
	// MayJump says that the function may end in a jump to another that is probed.
	MayJump bool
	// ReturnProbe allows a return probe, which kills a process if the function throws or switches
	// stacks, or if KernelFaults rules it out. Without one, the function needs its Exit sites.
	ReturnProbe bool

	// Pooled says that the function's objects may be parts of other sites' blocks: see PoolCall.
	// PoolArg names their pool. Resets makes a Free's PointerArg a pool, all of whose objects end.
	Pooled, Resets bool
	PoolArg        int
	// GlibcChunk says that a Free is glibc's, so that its PoolCall can have the block's size.
	GlibcChunk bool

	Operands []Operand
	// Thin applies the rate limit to a USDTAlloc whose program has none of its own.
	Thin bool
}

// Operand says where a USDT keeps an argument: it is Value, a register, or the memory at a register
// plus Value.
type Operand struct {
	InRegister, InMemory bool
	// Register is a DWARF register number.
	Register int
	Value    int64
	// Bytes is the width, from 1 to 8.
	Bytes int
}

// Probes is the sites of one file, ready to be attached to any number of processes.
type Probes struct {
	sampler *Sampler
	sites   []Site
	// indices gives each site's entry in the kernel's table. One more serves all return probes.
	indices []uint32
	inner   []bpfInnerReturn
}

// Prepare registers a file's sites. innerReturns holds the file offsets to which the calls return
// that one allocator function makes to another. Detach removes sites in the order given, so the
// busiest should come first.
func (s *Sampler) Prepare(sites []Site, innerReturns []uint64) (*Probes, error) {
	indices, file := s.takeSites(len(sites) + 1)
	if indices == nil {
		return nil, fmt.Errorf("prepare probes: the table of %d sites is full: profile fewer kinds of program at once", maxSites)
	}
	p := &Probes{sampler: s, sites: slices.Clone(sites), indices: indices}
	var err error
	for i, site := range sites {
		encoded, siteErr := site.encode(file)
		s.sites[p.indices[i]], err = encoded, errors.Join(err, siteErr)
	}
	s.sites[p.returnIndex()] = bpfSite{Action: bpfActionACTION_RETURN, Trap: bpfTrapTRAP_RETURN}
	if err == nil {
		p.inner, err = s.addInnerReturns(file, innerReturns)
	}
	if err != nil {
		p.Close()
		return nil, fmt.Errorf("prepare probes: %w", err)
	}
	return p, nil
}

// takeSites also returns a number for the file, apart from every process's owner.
func (s *Sampler) takeSites(count int) (indices []uint32, file uint64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	rest := len(s.freeSites) - count
	if rest < 0 {
		return nil, 0
	}
	s.lastFile++
	indices, s.freeSites = slices.Clone(s.freeSites[rest:]), s.freeSites[:rest]
	return indices, 1<<63 | s.lastFile
}

func (p *Probes) returnIndex() uint32 { return p.indices[len(p.sites)] }

// Close frees the sites, once every process that had them is detached.
func (p *Probes) Close() {
	p.sampler.removeInnerReturns(p.inner)
	p.sampler.mu.Lock()
	defer p.sampler.mu.Unlock()
	p.sampler.freeSites = append(p.sampler.freeSites, p.indices...)
	p.inner, p.indices = nil, nil
}

func (s *Sampler) addInnerReturns(scope uint64, addresses []uint64) ([]bpfInnerReturn, error) {
	var keys []bpfInnerReturn
	for _, address := range addresses {
		key := bpfInnerReturn{Scope: scope, Address: address}
		if err := s.shared[bpfMapInnerReturns].Put(&key, uint8(1)); err != nil {
			return keys, fmt.Errorf("add to the table of %d inner calls: %w", maxInnerReturns, err)
		}
		keys = append(keys, key)
	}
	return keys, nil
}

func (s *Sampler) removeInnerReturns(keys []bpfInnerReturn) {
	for _, key := range keys {
		s.remove(s.shared[bpfMapInnerReturns], &key)
	}
}

func (site Site) encode(file uint64) (encoded bpfSite, err error) {
	action, known := bpfActions[site.Action]
	switch {
	case !known:
		return encoded, fmt.Errorf("there is no action %d", site.Action)
	case site.Offset == 0:
		return encoded, errors.New("a site has no offset: give that of an instruction in the file")
	}
	position := func(fromOne int) uint8 {
		if fromOne < 0 || fromOne > 6 {
			err = fmt.Errorf("argument %d is not among the first six", fromOne)
		}
		return uint8(fromOne-1) & uint8(bpfLimitsNO_ARGUMENT)
	}
	encoded = bpfSite{
		Action: action, Trap: bpfTrapTRAP_STEPPED, File: file, Offset: site.Offset,
		SizeArg: position(site.SizeArg), CountArg: position(site.CountArg),
		PointerArg: position(site.PointerArg), OutArg: position(site.OutArg),
		InPlace: site.InPlace, MayJump: site.MayJump, ReturnProbe: site.ReturnProbe, Thin: site.Thin,
		Pooled: site.Pooled, Resets: site.Resets, PoolArg: position(site.PoolArg), GlibcChunk: site.GlibcChunk,
	}
	if site.Action == Exit {
		encoded.Trap = bpfTrapTRAP_EXIT
	} else if site.Emulated {
		encoded.Trap = bpfTrapTRAP_EMULATED
	}
	for i, operand := range site.Operands[:min(len(site.Operands), len(encoded.Operands))] {
		if operand.Register < 0 || operand.Register >= len(registerWords) || operand.Bytes < 1 || operand.Bytes > 8 {
			return encoded, fmt.Errorf("cannot read %d bytes by register %d", operand.Bytes, operand.Register)
		}
		to := &encoded.Operands[i]
		to.Value, to.RegisterWord, to.UnusedBits = operand.Value, uint16(registerWords[operand.Register]), uint16(64-8*operand.Bytes)
		if operand.InMemory {
			to.Kind = bpfOperandKindOPERAND_MEMORY
		} else if operand.InRegister {
			to.Kind = bpfOperandKindOPERAND_REGISTER
		}
	}
	return encoded, err
}
