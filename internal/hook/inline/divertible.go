package inline

import (
	"bytes"
	"cmp"
	"debug/elf"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook/inline/shape"
)

// relatedFunctions are the functions of a file that are needed to divert its allocator.
type relatedFunctions struct {
	// nothrowVariants are found here, since allocator.Find keeps only one name of a function.
	nothrowVariants map[string]uint64
	observed        []allocator.Function
	// foreignOperators holds the addresses of the forms of operator new that the allocator did not
	// bring itself. The program's own, or the C++ library's, may add a header or call one another, so
	// no nothrow variant can replace them; they are counted where they call malloc.
	foreignOperators map[uint64]bool
}

func findRelatedFunctions(file *objfile.File, found *allocator.Allocator) relatedFunctions {
	c := relatedFunctions{nothrowVariants: map[string]uint64{}, foreignOperators: map[uint64]bool{}}
	base := filepath.Base(file.Path)
	isAllocatorLibrary := found.Name != base && strings.HasPrefix(base, "lib"+found.Name)
	for _, f := range found.Functions {
		for _, name := range shape.NothrowVariants(f) {
			c.nothrowVariants[name] = 0
		}
		// The C++ library has no form that takes a hot_cold_t.
		if !isAllocatorLibrary && strings.HasPrefix(f.Name, "_Zn") && !(strings.Contains(found.Name, "tcmalloc") && strings.HasSuffix(f.Name, "hot_cold_t")) {
			c.foreignOperators[f.Addr] = true
		}
	}
	for symbol := range file.Functions() {
		c.add(symbol)
	}
	return c
}

// divertedNames maps each name of an observed function that an injection diverts to its index.
var divertedNames = sync.OnceValue(func() map[string]int {
	indexes := map[string]int{}
	for index, f := range shape.ObservedFunctions {
		for _, name := range f.Names {
			if f.Diverted {
				indexes[name] = index
			}
		}
	}
	return indexes
})

func (c *relatedFunctions) add(symbol objfile.Symbol) {
	name, _, _ := bytes.Cut(symbol.Name, []byte("@"))
	if _, wanted := c.nothrowVariants[string(name)]; wanted {
		c.nothrowVariants[string(name)] = symbol.Addr
	}
	if index, found := divertedNames()[string(name)]; found {
		f := shape.DescribeObserved(shape.ObservedFunctions[index].Names[0])
		f.Addr, f.Size = symbol.Addr, symbol.Size
		if !slices.Contains(c.observed, f) {
			c.observed = append(c.observed, f)
		}
	}
	switch {
	case bytes.HasPrefix(name, []byte("_ZL9handleOOMmb")): // jemalloc's operators are linked in
		clear(c.foreignOperators)
	case bytes.HasPrefix(name, []byte("tc_")) || bytes.HasPrefix(name, []byte("mi_")) || bytes.HasPrefix(name, []byte("TCMallocInternal")):
		delete(c.foreignOperators, symbol.Addr)
	}
}

// entryBytes holds a landing pad or first instruction, a patch, and the longest instruction that it can cut.
const entryBytes = 32

// branchesToEntries returns the addresses in the first bytes of these functions, which are sorted,
// that any code in the file calls or jumps to. A function's cold part, for one, lies far from it.
func branchesToEntries(file *objfile.File, functions []allocator.Function) map[uint64]bool {
	const chunk, longestBranch = 1 << 20, 6
	targets := map[uint64]bool{}
	all := span{functions[0].Addr, functions[len(functions)-1].Addr + entryBytes - functions[0].Addr}
	for _, p := range file.ELF.Progs {
		for at := p.Vaddr; p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && at-p.Vaddr < p.Filesz; at += chunk {
			code := file.ReadAddr(at, chunk+longestBranch)
			if len(code) == 0 {
				break
			}
			for target := range detour.FarBranches(file.ELF.Machine, code, at) {
				if !all.holds(target) {
					continue
				}
				after, _ := slices.BinarySearchFunc(functions, target+1, func(f allocator.Function, addr uint64) int { return cmp.Compare(f.Addr, addr) })
				if target-functions[after-1].Addr < entryBytes {
					targets[target] = true
				}
			}
		}
	}
	return targets
}
