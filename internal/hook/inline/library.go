// Package inline is the inline hook: a small library that samples inside the target and reports
// through a ring, the two ways to put it there, and the means to control it.
package inline

import (
	"bytes"
	"debug/elf"
	"fmt"
	"strings"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
)

//go:generate go run ./gen

const (
	// libraryName starts the name of every file that holds the library.
	libraryName  = "liballocprof"
	symbolPrefix = "allocprof_"
)

// Library returns the shared library for this architecture. The caller must not change it.
func Library() []byte { return embedded }

// layout is where a build of the library keeps its variables and entries, by name less the prefix.
type layout struct {
	abi     uint64
	symbols map[string]span
}

type span struct{ start, size uint64 }

func (s span) end() uint64            { return s.start + s.size }
func (s span) holds(addr uint64) bool { return addr-s.start < s.size }

func readLayout(f *objfile.File) layout {
	const maxSymbols = 256
	l := layout{symbols: map[string]span{}}
	for symbol := range f.Symbols(elf.SHT_DYNSYM) {
		if name, ok := strings.CutPrefix(string(symbol.Name), symbolPrefix); ok && len(l.symbols) < maxSymbols {
			l.symbols[name] = span{symbol.Addr, symbol.Size}
		}
	}
	if abi := f.ReadAddr(l.symbols["abi"].start, wordBytes); len(abi) == wordBytes {
		l.abi = byteOrder.Uint64(abi)
	}
	return l
}

var ownFile = sync.OnceValue(func() *objfile.File {
	f, err := objfile.Parse(bytes.NewReader(embedded), int64(len(embedded)), libraryName+".so")
	if err != nil {
		panic(err)
	}
	return f
})

var ownLayout = sync.OnceValue(func() layout { return readLayout(ownFile()) })

// image is the library as one process has it.
type image struct {
	layout
	memory
	base uint64
}

// check says why this build cannot work with the library at that path.
func (l layout) check(path string) error {
	own := ownLayout()
	compatible := l.abi == own.abi
	for name, symbol := range own.symbols {
		isCode := strings.HasPrefix(name, "enter_") || strings.HasPrefix(name, "template_")
		hasOwnSize := isCode || name == "hooks" || l.symbols[name].size == symbol.size
		compatible = compatible && l.has(name) && hasOwnSize
	}
	if !compatible {
		return hook.Unsupported(fmt.Sprintf("it has loaded %q, the hook of another version of allocprof (ABI %d, expected %d): restart the service", path, l.abi, own.abi))
	}
	return nil
}

// openImage finds the library behind an executable mapping.
func openImage(mem memory, library *objfile.File, m proc.Mapping) (*image, error) {
	l := readLayout(library)
	if err := l.check(library.Path); err != nil {
		return nil, err
	}
	base, ok := library.Bias(m.Start, m.End, m.Offset)
	if !ok {
		return nil, ErrNotReady
	}
	return &image{l, mem, base}, nil
}

func (l layout) has(name string) bool {
	_, present := l.symbols[name]
	return present
}

func (i *image) address(name string) uint64 { return i.base + i.symbols[name].start }

func (i *image) get(name string) (uint64, error) {
	words, err := i.words(i.address(name), 1)
	if err != nil {
		return 0, err
	}
	return words[0], nil
}

// isPreloaded looks for a relocation, which only the dynamic linker applies.
func (i *image) isPreloaded() (bool, error) {
	entry, err := i.get("hooks")
	return entry != 0, err
}

// array reads a variable that is an array of words.
func (i *image) array(name string) ([]uint64, error) {
	const maxBytes = 1 << 20
	return i.words(i.address(name), int(min(i.symbols[name].size, maxBytes)/wordBytes))
}

// assignment gives a value to one of the library's variables.
type assignment struct {
	name  string
	value uint64
}

// set assigns in order, and stops at the first error.
func (i *image) set(assignments ...assignment) error {
	for _, a := range assignments {
		if err := i.write(i.address(a.name), byteOrder.AppendUint64(nil, a.value)); err != nil {
			return err
		}
	}
	return nil
}
