package allocator

import (
	"bytes"
	"cmp"
	"debug/elf"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/usdt"
)

const (
	// hookProvider is the USDT provider of the inline hook, whose malloc is not an allocator.
	hookProvider = "allocprof"
	// cpythonRuntime marks CPython. From 3.13 on it has a copy of mimalloc, which by default it does not use.
	cpythonRuntime = "_PyRuntime"
	// maxDefinitions bounds how many symbols of interest are kept from one file.
	maxDefinitions = 2048
)

// Allocator is all the allocation functions that one file defines, in order of address.
type Allocator struct {
	Name      string
	Functions []Function
}

// IsLibc reports whether this is a C library's own allocator, which another may stand in front of.
func (a *Allocator) IsLibc() bool {
	return slices.ContainsFunc(families, func(f family) bool { return f.libc && f.name == a.Name })
}

// IsReplacement reports whether this is jemalloc or another known allocator that takes a C library's place.
func (a *Allocator) IsReplacement() bool {
	return slices.ContainsFunc(families, func(f family) bool { return !f.libc && slices.Contains(strings.Split(a.Name, "+"), f.name) })
}

// Range is the link-time addresses from Start up to but not including End.
type Range struct{ Start, End uint64 }

// catalog is the table, parsed.
type catalog struct {
	standard, replacements []Function
	families               [][]Function
	functions              map[string]Function
	// wanted holds every name that a scan looks for: true for code, false for a signature alone.
	wanted map[string]bool
}

var known = sync.OnceValue(func() *catalog {
	c := &catalog{functions: map[string]Function{}, wanted: map[string]bool{dynamicLinker: false, cpythonRuntime: false}}
	declare := func(list string, prefixes ...string) []Function {
		functions := withPrefixes(list, prefixes...)
		for _, function := range functions {
			c.functions[function.Name], c.wanted[function.Name] = function, true
		}
		return functions
	}
	for _, family := range families {
		for _, signature := range family.signatures {
			c.wanted[signature] = false
		}
		c.families = append(c.families, append(declare(family.functions, family.prefixes...), declare(family.others, "")...))
	}
	c.standard, c.replacements = declare(standard, ""), append(declare(replacements, ""), declare(tokened, tokens...)...)
	for _, name := range unwinders {
		c.wanted[name] = false
	}
	for _, name := range rustShims {
		c.wanted[name] = true
	}
	return c
})

// Lookup describes the function of a known allocator that has this name.
func Lookup(name string) (Function, bool) {
	function, ok := known().functions[name]
	return function, ok
}

// symbols is what one pass over a file's symbol tables found.
type symbols struct {
	defined   map[string]bool
	functions map[string][]Range
	ownCode   []Range
	unwinds   bool
	// clues are the defined functions that may show a prefix which the table lacks.
	clues map[string]bool
	// prefixed are the functions with such a prefix.
	prefixed         []Function
	prefixedJemalloc bool
}

// scan looks a second time if the first shows new prefixes.
func scan(f *objfile.File, extra []Function) *symbols {
	found := scanFor(f, extra)
	jemallocs, tokens := newPrefixes(found.clues)
	if len(jemallocs)+len(tokens) == 0 {
		return found
	}
	prefixed := append(withPrefixes(jemalloc, jemallocs...), withPrefixes(tokened, tokens...)...)
	found = scanFor(f, slices.Concat(extra, prefixed))
	found.prefixed, found.prefixedJemalloc = prefixed, len(jemallocs) > 0
	return found
}

func scanFor(f *objfile.File, extra []Function) *symbols {
	wanted := known().wanted
	if len(extra) > 0 {
		wanted = maps.Clone(wanted)
		for _, function := range extra {
			wanted[function.Name] = true
		}
	}
	match := func(symbol []byte) (name []byte, whole, ok bool) {
		if _, ok = wanted[string(symbol)]; ok {
			return symbol, true, true
		}
		if name, whole = plainName(symbol); len(name) < len(symbol) {
			_, ok = wanted[string(name)]
		}
		return name, whole, ok
	}
	isWanted := func(symbol []byte) bool {
		_, _, ok := match(symbol)
		return ok || isClue(symbol)
	}
	found := &symbols{defined: map[string]bool{}, functions: map[string][]Range{}, clues: map[string]bool{}}
	for _, table := range []elf.SectionType{elf.SHT_DYNSYM, elf.SHT_SYMTAB} {
		for symbol := range sift(f, table, isWanted) {
			if name, whole, ok := match(symbol.Name); ok && len(found.ownCode) < maxDefinitions {
				found.add(string(name), symbol, wanted[string(name)], whole)
			}
			if symbol.Defined && symbol.Type == elf.STT_FUNC && isClue(symbol.Name) && len(found.clues) < maxClues {
				found.clues[string(symbol.Name)] = true
			}
		}
	}
	return found
}

// plainName strips a version, a compiler's suffix such as ".cold", and Rust's v0 mangling of its
// shims. whole says that the symbol is still the function's entry.
func plainName(name []byte) (plain []byte, whole bool) {
	name, _, _ = bytes.Cut(name, []byte("@"))
	name, _, isPart := bytes.Cut(name, []byte("."))
	if bytes.HasPrefix(name, []byte("_RNvC")) {
		if _, item, ok := bytes.Cut(name, []byte("7___rustc")); ok {
			_, name, _ = bytes.Cut(item, []byte("_")) // after the length
		}
	}
	return name, !isPart
}

func (s *symbols) add(name string, symbol objfile.Symbol, isCode, whole bool) {
	s.unwinds = s.unwinds || slices.Contains(unwinders, name)
	// An import can have an address too, which is that of its PLT stub.
	if !symbol.Defined {
		return
	}
	s.defined[name] = true
	if !isCode || symbol.Type != elf.STT_FUNC {
		return
	}
	code := Range{symbol.Addr, symbol.Addr + symbol.Size}
	s.ownCode = append(s.ownCode, code)
	if whole {
		s.functions[name] = append(s.functions[name], code)
	}
}

// Find returns the allocator that f defines, or nil. extra names functions beyond the known ones,
// and overrides those.
func Find(f *objfile.File, extra []Function) *Allocator {
	found := scan(f, extra)
	if found.defined[dynamicLinker] {
		return nil
	}
	names, declared := found.recognise()
	// Nothing is known of a user's function, so assume the worst that its file allows. Go moves stacks.
	mayThrow := found.unwinds || f.ELF.Section(".go.buildinfo") != nil
	extra = slices.Clone(extra)
	for i, function := range extra {
		extra[i].Throws = function.Throws || function.Role != Free && (mayThrow || strings.HasPrefix(function.Name, "_Z"))
		_, isKnown := Lookup(function.Name)
		extra[i].Pooled = !isKnown
	}
	functions := found.locate(f, append(extra, declared...))
	if len(functions) == 0 || slices.ContainsFunc(usdt.Probes(f), func(p usdt.Probe) bool { return p.Provider == hookProvider }) {
		return nil
	}
	return &Allocator{Name: cmp.Or(strings.Join(names, "+"), filepath.Base(f.Path)), Functions: functions}
}

// recognise returns the families that are present, and the functions to look for.
func (s *symbols) recognise() (names []string, declared []Function) {
	c := known()
	var own []Function
	isLibc, isReplacement := false, false
	for i, family := range families {
		recognized := slices.ContainsFunc(family.signatures, func(signature string) bool { return s.defined[signature] })
		if family.name == "mimalloc" && s.defined[cpythonRuntime] && !s.defined["malloc"] {
			continue
		}
		if recognized || s.prefixedJemalloc && family.name == "jemalloc" {
			names, own = append(names, family.name), append(own, c.families[i]...)
			isLibc, isReplacement = isLibc || family.libc, isReplacement || !family.libc
		}
	}
	if len(names) == 0 && (s.functions["malloc"] == nil || s.functions["free"] == nil) {
		return nil, nil
	}
	declared = slices.Concat(c.standard, own)
	if isReplacement || !isLibc {
		declared = append(declared, c.replacements...)
	}
	return names, append(declared, s.prefixed...)
}

// locate gives the declared functions their addresses. Of several aliases the first names the function.
func (s *symbols) locate(f *objfile.File, declared []Function) []Function {
	byAddr := map[uint64]Function{}
	for _, function := range declared {
		for _, code := range s.functions[function.Name] {
			if _, inFile := f.Offset(code.Start); !inFile {
				continue
			}
			merged, isAlias := byAddr[code.Start]
			if !isAlias {
				merged = function
			}
			merged.Addr, merged.Size = code.Start, max(merged.Size, code.End-code.Start)
			merged.Throws = merged.Throws || function.Throws
			byAddr[code.Start] = merged
		}
	}
	return slices.SortedFunc(maps.Values(byAddr), func(a, b Function) int { return cmp.Compare(a.Addr, b.Addr) })
}

// OwnCode returns the code in f whose frames are dropped from the leaf of a stack: allocator
// functions, every operator new and delete, and Rust's shims. The ranges are sorted and disjoint.
func OwnCode(f *objfile.File, extra []Function) []Range {
	all := scan(f, extra).ownCode
	slices.SortFunc(all, func(a, b Range) int { return cmp.Compare(a.Start, b.Start) })
	var merged []Range
	for _, code := range all {
		if last := len(merged) - 1; last >= 0 && code.Start <= merged[last].End {
			merged[last].End = max(merged[last].End, code.End)
		} else if code.Start < code.End {
			merged = append(merged, code)
		}
	}
	return merged
}
