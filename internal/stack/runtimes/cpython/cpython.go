// Package cpython finds the frames of CPython 3.10 to 3.14.
//
// At each sample a recipe walks the thread's chain of frames. It saves the instruction of each, and
// a hash of its code object's names and line table; the first time, it saves those too. So a code
// object or its process may be gone by the time that the sample is read, and one that takes
// another's address has another hash.
package cpython

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"

	"github.com/allocprof/allocprof/internal/base/lru"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
)

// Runtime is CPython.
var Runtime = runtimes.Runtime{Name: "python", Inspect: inspect}

const (
	supported = "3.10 to 3.14 are supported"
	// cacheBytes limits the code objects that are kept for one build. One that is forgotten is read again.
	cacheBytes = 16 << 20
)

// build is an executable or library that holds the interpreter. Its addresses are the file's.
type build struct {
	*layout
	// runtime is _PyRuntime, and key the Py_tss_t in it under which each thread keeps its state.
	runtime span
	key     uint64
	// image is all of the file, and own the code whose frames are folded away, sorted.
	image span
	own   []span
	// readCode is the part of the recipe that describes one code object.
	readCode []byte
	codes    *lru.Cache[uint64, *code]
	// libraries has each C library that was met, by file ID, and static the file's own.
	libraries map[string]*threadData
	static    *threadData
}

type span struct{ start, end uint64 }

func (s span) has(address uint64) bool { return s.start <= address && address < s.end }

// findSymbols returns those of the names that a table defines.
func findSymbols(file *objfile.File, table elf.SectionType, names ...string) map[string]span {
	found := map[string]span{}
	for symbol := range file.Symbols(table) {
		for _, name := range names {
			if symbol.Defined && string(symbol.Name) == name {
				found[name] = span{symbol.Addr, symbol.Addr + symbol.Size}
			}
		}
	}
	return found
}

func readWord(file *objfile.File, address uint64) uint64 {
	var word [8]byte
	copy(word[:], file.ReadAddr(address, 8))
	return binary.LittleEndian.Uint64(word[:])
}

func inspect(file *objfile.File) (runtimes.Build, error) {
	const getState = "PyGILState_GetThisThreadState"
	table := elf.SHT_DYNSYM
	if len(findSymbols(file, table, getState)) == 0 {
		if file.ELF.Section(".PyRuntime") == nil {
			return nil, nil
		}
		table = elf.SHT_SYMTAB // a program that embeds the interpreter need not export it
	}
	symbols := findSymbols(file, table, getState, "_PyRuntime", "PyCode_Type", "Py_Version", "Py_NewRef")
	if symbols[getState].start == 0 {
		return nil, errors.New("its interpreter has no symbols: link it with -rdynamic, or do not strip it")
	}
	l, err := layoutOf(file, symbols)
	if err != nil {
		return nil, err
	}
	b := &build{
		layout: l, runtime: symbols["_PyRuntime"], codes: lru.New[uint64, *code](cacheBytes), libraries: map[string]*threadData{},
		static: threadDataOf(file, table),
	}
	if b.key = findKey(file, symbols[getState].start, b.runtime); b.key == 0 {
		return nil, fmt.Errorf("this build of Python 3.%d finds a thread's state in an unknown way: use an optimised one", l.minor)
	}
	b.image, b.own = extentOf(file), ownCode(file)
	b.readCode, err = recipe.Assemble(l.codeRecipe(maxLineTableBytes))
	return b, err
}

func layoutOf(file *objfile.File, symbols map[string]span) (*layout, error) {
	version := uint64(0x030a00f0) // Py_Version came in 3.11, and Py_NewRef in 3.10
	if at, ok := symbols["Py_Version"]; ok {
		version = readWord(file, at.start)
	} else if _, ok := symbols["Py_NewRef"]; !ok {
		return nil, errors.New("its Python is older than 3.10, and " + supported)
	}
	major, minor, level := version>>24&0xff, int(version>>16&0xff), version>>4&0xf
	const releaseCandidate = 0xc
	l := layouts[minor]
	switch {
	case major != 3 || l == nil:
		return nil, fmt.Errorf("it runs Python %d.%d, and %s", major, minor, supported)
	case level < releaseCandidate:
		return nil, fmt.Errorf("it runs a preview of Python 3.%d, and only releases are supported", minor)
	case minor >= 13 && readWord(file, symbols["_PyRuntime"].start+freeThreadedOffset) != 0:
		return nil, fmt.Errorf("it runs free-threaded Python 3.%d, and only builds with the GIL are supported", minor)
	case readWord(file, symbols["PyCode_Type"].start+basicSizeOffset) != uint64(l.size):
		return nil, fmt.Errorf("the objects of its Python 3.%d have an unknown layout, as with --with-trace-refs: use a standard build", minor)
	}
	return l, nil
}

// findKey reads where PyGILState_GetThisThreadState looks, which differs by machine and release.
// It passes the key's address on, or reads one of its two ints.
func findKey(file *objfile.File, getState uint64, runtime span) uint64 {
	for a := range trace(file, getState, runtime) {
		if a.bytes != 8 && runtime.has(a.address) && a.address != runtime.start {
			return a.address &^ 7
		}
	}
	return 0
}

func extentOf(file *objfile.File) span {
	loads := slices.DeleteFunc(slices.Clone(file.ELF.Progs), func(p *elf.Prog) bool { return p.Type != elf.PT_LOAD })
	last := loads[len(loads)-1] // findKey has read from one
	return span{loads[0].Vaddr, last.Vaddr + last.Memsz}
}

func (b *build) Attach(process runtimes.Process) (runtimes.Reader, error) {
	return &reader{build: b, process: process}, nil
}
