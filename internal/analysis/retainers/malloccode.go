package retainers

import (
	"bytes"
	"cmp"
	"debug/elf"
	"regexp"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/binary/allocator"
)

const (
	// glibc's malloc is one object file, whose unnamed functions lie within these distances of the named ones.
	mallocCodeBefore = 32 << 10
	mallocCodeAfter  = 8 << 10
	// maxStaticCode is the most code without a prefix that lies between two of an allocator's functions.
	maxStaticCode = 32 << 10
	// prologueSize covers the start of a function, where it has changed nothing yet.
	prologueSize = 16
	// maxConstants is how much of a file's constants is searched for a version.
	maxConstants = 32 << 20
)

var (
	allocatorLibrary = regexp.MustCompile(`^lib(je|tc|mi)malloc`)
	// innerPrefixes are those of the allocators' inner functions.
	innerPrefixes = []string{"je_", "_rjem_", "_mi_", "_ZN8tcmalloc"}
	versions      = map[string]*regexp.Regexp{
		"jemalloc": regexp.MustCompile(`\x00(\d+\.\d+\.\d+)-\d+-g[0-9a-f]+\x00`),
		"tcmalloc": regexp.MustCompile(`gperftools (\d+\.[\d.]+)`),
		glibc:      regexp.MustCompile(`release version (\d+\.\d+)`),
	}
)

func (m *module) has(allocator string) bool {
	return m.allocator != nil && slices.Contains(strings.Split(m.allocator.Name, "+"), allocator)
}

// findMallocCode returns the code in which a heap may be halfway through a change.
func (m *module) findMallocCode() (code []span) {
	switch {
	case m.allocator == nil:
		return nil
	case m.allocator.Name == glibc:
		functions := m.allocator.Functions
		return []span{{Start: m.bias + functions[0].Addr - mallocCodeBefore, End: m.bias + functions[len(functions)-1].Addr + mallocCodeAfter}}
	case !m.allocator.IsReplacement():
		return nil
	case allocatorLibrary.MatchString(m.name()):
		return []span{m.span}
	}
	for symbol := range m.file.Symbols(elf.SHT_SYMTAB) {
		isInner := slices.ContainsFunc(innerPrefixes, func(prefix string) bool { return bytes.HasPrefix(symbol.Name, []byte(prefix)) })
		if isInner && symbol.Defined && symbol.Type == elf.STT_FUNC {
			code = append(code, span{Start: m.bias + symbol.Addr, End: m.bias + symbol.Addr + symbol.Size})
		}
	}
	if len(code) == 0 {
		return nil
	}
	for _, f := range m.allocator.Functions {
		if m.allocator.IsStock(f) {
			code = append(code, span{Start: m.bias + f.Addr, End: m.bias + f.Addr + f.Size})
		}
	}
	code = memimage.Merge(code)
	for i := 1; i < len(code); i++ {
		if code[i].Start-code[i-1].End < maxStaticCode {
			code[i-1].End = code[i].Start
		}
	}
	return memimage.Merge(code)
}

func (m *module) isCode(addr uint64) bool {
	return slices.ContainsFunc(m.file.ELF.Progs, func(p *elf.Prog) bool {
		return p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && addr-m.bias-p.Vaddr < p.Memsz
	})
}

func (m *module) isMallocCode(addr uint64) bool { return memimage.Covers(m.mallocCode, addr) }

// hasReplacementCode reports whether the code of an allocator other than glibc's is known.
func (ms *modules) hasReplacementCode() bool {
	return slices.ContainsFunc(ms.loaded, func(m *module) bool { return len(m.mallocCode) > 0 && !m.allocator.IsLibc() })
}

func (ms *modules) inMalloc(pc uint64) bool {
	m := ms.at(pc)
	if m == nil || !m.isMallocCode(pc) {
		return false
	}
	// Under a uprobe, a busy thread is nearly always found at a function's start.
	_, atStart := slices.BinarySearchFunc(m.allocator.Functions, pc-m.bias, func(f allocator.Function, addr uint64) int {
		if addr-f.Addr < prologueSize {
			return 0
		}
		return cmp.Compare(f.Addr, addr)
	})
	return !atStart
}

// allocatorName goes by the symbols, or else by the allocators' messages. It is slow.
func (m *module) allocatorName() string {
	if m.allocator != nil && !m.hasUnknownMalloc() {
		return m.allocator.Name
	}
	return allocator.Stripped(m.file)
}

// describeAllocator gives its name, its version if the file has that as text, and the file.
func (m *module) describeAllocator() string {
	name := m.allocatorName()
	if name == "" {
		return "the malloc of " + m.name()
	}
	if section := m.file.ELF.Section(".rodata"); section != nil && versions[name] != nil {
		if match := versions[name].FindSubmatch(m.file.ReadAddr(section.Addr, min(section.Size, maxConstants))); match != nil {
			name += " " + string(match[1])
		}
	}
	return name + " in " + m.name()
}

// describe describes the allocators whose names are wanted.
func (ms *modules) describe(isWanted func(name string) bool) (descriptions []string) {
	for _, m := range ms.loaded {
		if name := m.allocatorName(); name != "" && slices.ContainsFunc(strings.Split(name, "+"), isWanted) {
			descriptions = append(descriptions, m.describeAllocator())
		}
	}
	return descriptions
}
