package probesite

import (
	"cmp"
	"debug/elf"
	"encoding/binary"
	"slices"
	"sort"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/unwind"
)

const (
	pageBytes        = 4096
	maxInstBytes     = 15
	maxFunctionBytes = 1 << 20
	maxInsts         = 500_000 // decoded in one file; jemalloc takes about a tenth of that
	maxSymbols       = 1 << 20
	maxRelocations   = 4 << 20
	maxScannedBytes  = 512 << 20
	bytesPerRead     = 48 << 10 // a whole number of relocations
	relocationBytes  = 24
)

// trait is what a function is known by its name to do.
type trait uint8

const (
	neverReturns trait = iota + 1
	returnsFirstArg
)

var traits = map[string]trait{
	"abort": neverReturns, "exit": neverReturns, "_exit": neverReturns, "_Exit": neverReturns,
	"__stack_chk_fail": neverReturns, "__assert_fail": neverReturns, "longjmp": neverReturns,
	"_Unwind_Resume": neverReturns, "__cxa_throw": neverReturns, "__cxa_rethrow": neverReturns,
	"_ZSt9terminatev": neverReturns, "_ZSt17__throw_bad_allocv": neverReturns,
	"memset": returnsFirstArg, "memcpy": returnsFirstArg, "memmove": returnsFirstArg,
}

// destination is where a call or jump goes: to addr in this file, else somewhere unknown.
type destination struct {
	addr  uint64
	trait trait
	// imported is true of a known allocator's function in another file, which has its own probes.
	imported bool
	// unrelated is true of any other import, and of an ifunc.
	unrelated bool
	// dynamic is true of a dynamic symbol, which another file may define first; plain, of one
	// among the plainImports.
	dynamic, plain bool
	// maySwitch is true of a function that switches stacks, and of an import from an unknown library.
	maySwitch bool
}

// image is a file's code, and what its tables say of the code.
type image struct {
	*machine
	file     *objfile.File
	frames   *unwind.Table
	pages    map[uint64][]byte
	budget   int
	exported map[uint64]bool
	slots    map[uint64]destination // of the GOT
	traits   map[uint64]trait
	sweeps   map[uint64][]uint64
	// sized lists the functions that symbols give a size, in order.
	sized func() []allocator.Range
}

func newImage(f *objfile.File, m *machine) *image {
	img := &image{
		machine: m, file: f, frames: unwind.NewTable(f), budget: maxInsts, pages: map[uint64][]byte{}, exported: map[uint64]bool{},
		slots: map[uint64]destination{}, traits: map[uint64]trait{}, sweeps: map[uint64][]uint64{},
	}
	img.sized = sync.OnceValue(img.readSizes)
	img.readSlots(img.readSymbols())
	return img
}

// readSymbols returns where each dynamic symbol leads, by index.
func (img *image) readSymbols() (dynamic []destination) {
	versions := img.readSymbolVersions()
	for symbol := range img.file.Symbols(elf.SHT_DYNSYM) {
		if len(dynamic) == maxSymbols {
			break
		}
		to := destination{trait: traits[string(symbol.Name)], dynamic: true, plain: plainImports[string(symbol.Name)]}
		if symbol.Defined && symbol.Type == elf.STT_FUNC {
			to.addr, img.exported[symbol.Addr] = symbol.Addr, true
		} else {
			_, to.imported = allocator.Lookup(string(symbol.Name))
			to.unrelated = !to.imported
			to.maySwitch = to.unrelated && symbol.Binding != elf.STB_WEAK && isUnversioned(versions, len(dynamic))
		}
		to.maySwitch = to.maySwitch || switchingFunctions[string(symbol.Name)]
		if symbol.Defined && to.trait != 0 {
			img.traits[symbol.Addr] = to.trait
		}
		dynamic = append(dynamic, to)
	}
	// A static program's memset is named only here.
	if len(dynamic) <= 1 {
		for symbol := range img.file.Symbols(elf.SHT_SYMTAB) {
			if trait := traits[string(symbol.Name)]; trait != 0 && symbol.Defined && len(img.traits) < maxSymbols {
				img.traits[symbol.Addr] = trait
			}
		}
	}
	return dynamic
}

func (img *image) readSlots(dynamic []destination) {
	left := uint64(maxRelocations * relocationBytes)
	for _, section := range img.file.ELF.Sections {
		if section.Type != elf.SHT_RELA || section.Flags&elf.SHF_ALLOC == 0 {
			continue
		}
		size := min(section.Size, left)
		left -= size
		for at := uint64(0); at < size; at += bytesPerRead {
			entries := img.file.ReadAddr(section.Addr+at, min(size-at, bytesPerRead))
			for ; len(entries) >= relocationBytes && len(img.slots) < maxSymbols; entries = entries[relocationBytes:] {
				slot, symbol := binary.LittleEndian.Uint64(entries), binary.LittleEndian.Uint32(entries[12:])
				switch binary.LittleEndian.Uint32(entries[8:]) {
				case img.jumpSlot, img.globalData:
					if int(symbol) < len(dynamic) {
						img.slots[slot] = dynamic[symbol]
					}
				case img.ifunc:
					resolver := binary.LittleEndian.Uint64(entries[16:])
					img.slots[slot] = destination{trait: img.traits[resolver], unrelated: true}
				}
			}
		}
	}
}

func (img *image) readSizes() (sized []allocator.Range) {
	for symbol := range img.file.Functions() {
		if symbol.Size > 0 && len(sized) < maxSymbols {
			sized = append(sized, allocator.Range{Start: symbol.Addr, End: symbol.Addr + symbol.Size})
		}
	}
	slices.SortFunc(sized, func(a, b allocator.Range) int {
		return cmp.Or(cmp.Compare(a.Start, b.Start), cmp.Compare(a.End, b.End))
	})
	return sized
}

// bounds returns the function, or the cold part of one, that holds addr.
func (img *image) bounds(addr uint64) (allocator.Range, bool) {
	start, end, ok := img.frames.Function(addr)
	found := allocator.Range{Start: start, End: end}
	if !ok {
		sized := img.sized()
		if after := sort.Search(len(sized), func(i int) bool { return sized[i].Start > addr }); after > 0 {
			found = sized[after-1]
		}
	}
	return found, found.Start <= addr && addr < found.End && found.End-found.Start <= maxFunctionBytes
}

func isCode(p *elf.Prog) bool { return p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 }

// code returns the bytes of at least one instruction at addr, or nil if there is no code.
func (img *image) code(addr uint64) []byte {
	for _, p := range img.file.ELF.Progs {
		if !isCode(p) || addr-p.Vaddr >= p.Filesz {
			continue
		}
		start := max(addr&^(pageBytes-1), p.Vaddr)
		page, ok := img.pages[start]
		if !ok && len(img.pages) < maxInsts/64 {
			page = img.file.ReadAddr(start, pageBytes+maxInstBytes)
			img.pages[start] = page
		}
		page = page[min(addr-start, uint64(len(page))):]
		return page[:min(len(page), maxInstBytes)]
	}
	return nil
}

// inst decodes one instruction. Once the budget is spent, all code is unknown.
func (img *image) inst(addr uint64) inst {
	if img.budget--; img.budget < 0 {
		return img.decode(nil, addr)
	}
	return img.decode(img.code(addr), addr)
}

// straight returns the instructions from addr to the first that may not go on to the next.
func (img *image) straight(addr uint64, limit int) (run []inst) {
	for len(run) < limit {
		in := img.inst(addr)
		run, addr = append(run, in), in.end
		if in.flow != flowNext {
			break
		}
	}
	return run
}

// destination resolves an operand, through the GOT and the PLT.
func (img *image) destination(value operand) destination {
	const maxStubInsts = 6
	if !value.known {
		return destination{}
	}
	if value.loaded {
		return img.slots[value.offset]
	}
	if section := img.section(value.offset); slices.Contains(stubSections, section) {
		stub := img.straight(value.offset, maxStubInsts)
		if slot := evaluate(stub); stub[len(stub)-1].flow == flowJump && slot.loaded {
			return img.slots[slot.offset]
		}
		return destination{}
	}
	return destination{addr: value.offset, trait: img.traits[value.offset]}
}

var stubSections = []string{".plt", ".plt.got", ".plt.sec", ".iplt"}

func (img *image) section(addr uint64) string {
	const maxCodeSections = 64
	for _, section := range img.file.ELF.Sections[:min(len(img.file.ELF.Sections), maxCodeSections)] {
		if section.Flags&elf.SHF_EXECINSTR != 0 && addr-section.Addr < section.Size {
			return section.Name
		}
	}
	return ""
}

// startsInstruction says whether a sweep from the start of its function finds an instruction at addr.
func (img *image) startsInstruction(addr uint64) bool {
	bounds, ok := img.bounds(addr)
	if !ok {
		return false
	}
	starts, swept := img.sweeps[bounds.Start]
	if !swept {
		for in := img.inst(bounds.Start); in.addr < bounds.End && in.flow != flowUnknown; in = img.inst(in.end) {
			starts = append(starts, in.addr)
		}
		img.sweeps[bounds.Start] = starts
	}
	_, found := slices.BinarySearch(starts, addr)
	return found
}

// allBranches visits all that looks like a direct call or jump in the whole file. It returns false
// if the file is too large for that, or cannot be read.
func (img *image) allBranches(visit func(from, to uint64)) bool {
	const overlap = 8 // for an instruction that two reads share
	buffer, left := make([]byte, bytesPerRead+overlap), uint64(maxScannedBytes)
	for _, p := range img.file.ELF.Progs {
		if !isCode(p) {
			continue
		}
		if p.Filesz > left {
			return false
		}
		left -= p.Filesz
		for at := uint64(0); at < p.Filesz; at += bytesPerRead {
			n, err := img.file.ReadAt(buffer, int64(p.Off+at))
			if err != nil && uint64(n) < min(bytesPerRead, p.Filesz-at) {
				return false
			}
			img.branches(buffer[:n], p.Vaddr+at, visit)
		}
	}
	return true
}
