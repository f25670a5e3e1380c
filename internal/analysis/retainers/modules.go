package retainers

import (
	"debug/elf"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"sort"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/symbolize"
)

const maxTLSSize = 64 << 20

// module is an executable or a library where it is loaded.
type module struct {
	span
	// segments leave out the holes in span, which other mappings may fill.
	segments  []span
	file      *objfile.File
	bias      uint64
	allocator *allocator.Allocator
	// mallocCode is sorted, and empty where the allocator's code cannot be told from the rest.
	mallocCode []span
	isHook     bool
}

func (m *module) name() string { return filepath.Base(m.file.Path) }

// fileSource opens the files of a process or of a core.
type fileSource interface {
	// OpenMapped returns nil and no error for a file that is not ELF.
	OpenMapped(code proc.Mapping) (*objfile.File, error)
	// Open opens a debug file by the path that the process would.
	Open(path string) (*os.File, error)
	Close() error
}

type processFiles struct {
	*proc.Root
	process *proc.Process
}

func (f processFiles) OpenMapped(code proc.Mapping) (*objfile.File, error) {
	handle, err := f.process.OpenMapped(code)
	if err != nil {
		return nil, err
	}
	file, _ := objfile.New(handle, code.Path)
	return file, nil
}

// modules is the ELF files of a process.
type modules struct {
	source  fileSource
	symbols *symbolize.Symbolizer
	// downloads means that symbols asks a server for debug files.
	downloads bool
	// opened has nil for a mapping that is not of an ELF file.
	opened map[proc.Mapping]*module
	// unopened says, by path, why a file could not be opened.
	unopened map[string]error

	loaded  []*module
	tlsSize uint64
}

func newModules(p *proc.Process, options symbolize.Options) (*modules, error) {
	root, err := p.Root()
	if err != nil {
		return nil, err
	}
	return modulesOf(processFiles{root, p}, options), nil
}

func modulesOf(source fileSource, options symbolize.Options) *modules {
	return &modules{
		source: source, symbols: symbolize.New(options), downloads: len(options.DebuginfodURLs) > 0,
		opened: map[proc.Mapping]*module{}, unopened: map[string]error{},
	}
}

func (ms *modules) noteUnopened(result *Result) {
	if paths := slices.Sorted(maps.Keys(ms.unopened)); len(paths) > 0 {
		result.note("%d mapped files could not be opened, so their globals have no names and a malloc in them is not noticed; the first is %s: %s",
			len(paths), human.Text(paths[0]), human.Text(ms.unopened[paths[0]].Error()))
	}
}

func (ms *modules) close() {
	ms.symbols.Close()
	for _, m := range ms.opened {
		if m != nil {
			m.file.Close()
		}
	}
	ms.source.Close()
}

// load makes the modules those of mappings.
func (ms *modules) load(mappings []proc.Mapping) {
	ms.loaded, ms.tlsSize = nil, 0
	for _, mapping := range mappings {
		if last := len(ms.loaded) - 1; !mapping.Exec || mapping.Inode == 0 || last >= 0 && mapping.Start < ms.loaded[last].End {
			continue
		}
		m, known := ms.opened[mapping]
		if !known {
			m = ms.open(mapping)
			ms.opened[mapping] = m
		}
		if last := len(ms.loaded) - 1; m == nil || last >= 0 && m.Start < ms.loaded[last].End {
			continue
		}
		ms.loaded = append(ms.loaded, m)
		for _, p := range m.file.ELF.Progs {
			if p.Type == elf.PT_TLS {
				ms.tlsSize = min(ms.tlsSize+min(p.Memsz+p.Align, maxTLSSize), maxTLSSize)
			}
		}
	}
}

func (ms *modules) open(mapping proc.Mapping) *module {
	file, err := ms.source.OpenMapped(mapping)
	if err != nil {
		ms.unopened[mapping.Path] = err
	}
	if file == nil {
		return nil
	}
	file.Root = ms.source.Open
	m := &module{file: file}
	if !m.place(mapping) {
		file.Close()
		return nil
	}
	m.allocator, m.isHook = allocator.Find(file, nil), hook.IsLibrary(file)
	m.mallocCode = m.findMallocCode()
	ms.symbols.Add(symbolize.File{Key: m.key(), Path: file.Path, Contents: file, Size: file.Size, Open: ms.source.Open})
	return m
}

// place works out the module's addresses from the mapping of its code.
func (m *module) place(code proc.Mapping) bool {
	progs := m.file.ELF.Progs
	i := slices.IndexFunc(progs, func(p *elf.Prog) bool {
		return p.Type == elf.PT_LOAD && p.Flags&elf.PF_X != 0 && p.Off&^(memimage.PageSize-1) <= code.Offset && code.Offset < p.Off+p.Filesz
	})
	if i < 0 {
		return false
	}
	m.bias = code.Start - code.Offset + progs[i].Off - progs[i].Vaddr
	for _, p := range progs {
		if start := m.bias + p.Vaddr; p.Type == elf.PT_LOAD && start+p.Memsz > start {
			m.segments = append(m.segments, span{Start: start, End: start + p.Memsz})
		}
	}
	if m.segments = memimage.Merge(m.segments); len(m.segments) == 0 {
		return false
	}
	m.span = span{Start: m.segments[0].Start, End: m.segments[len(m.segments)-1].End}
	return true
}

func (ms *modules) at(addr uint64) *module {
	i := sort.Search(len(ms.loaded), func(i int) bool { return ms.loaded[i].End > addr })
	if i == len(ms.loaded) || addr < ms.loaded[i].Start {
		return nil
	}
	return ms.loaded[i]
}

func (ms *modules) symbolAt(m *module, addr uint64) string {
	name, _ := ms.symbols.ResolveData(m.key(), addr-m.bias)
	return name
}

// key tells apart two files with one build ID.
func (m *module) key() string { return fmt.Sprint(m.file.ID, "@", m.bias) }
