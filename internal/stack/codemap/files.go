// Package codemap knows which file is mapped at each code address of each process, and keeps those
// files open or their names saved, so that stacks can be unwound and named after a library or a process has gone.
// All of it belongs to one goroutine.
package codemap

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/symbolize"
)

// MaxObjects limits the files that are open at once. Code in any more has no names.
const MaxObjects = 8192

// Object is a mapped ELF file: one inode, which is what probes attach to.
type Object struct {
	*objfile.File
	// Runtimes and Heap are where package callstack keeps what it has found in the file.
	Runtimes, Heap any

	code       *code
	inode      objfile.Inode
	root       *root // where its debug file is looked for
	isProgram  bool
	state      objfile.State // as Release last saw it
	lastMapped time.Time
	used       bool
}

func (o *Object) close() {
	o.Close()
	o.root.objects.Add(-1)
}

// Files is the files of all processes.
type Files struct {
	symbols *symbolize.Symbolizer
	extra   []allocator.Function
	isHook  func(*objfile.File) bool
	open    map[*Object]bool
	byInode map[objfile.Inode]*Object
	codes   map[string]*code // by the model's Key
	roots   map[proc.RootID]*root
	vdso    *code
	lastJIT int
	// sources are the codes of runtimes' frames, which have sourceLines of them.
	sources     map[sourceKey]*code
	sourceLines int

	// These are used by Release.
	unused      map[*Object]bool
	ownMount    uint64
	searched    time.Time
	searchCost  time.Duration
	openedBytes int64
	wake        func()

	// Unopened counts the mappings whose file could not be opened, and the files that were closed
	// with more frames than can be saved.
	Unopened uint64
}

// NewFiles registers the files that it opens with symbols. The frames of extra, and of files that
// isHook accepts, count as the allocator's own.
func NewFiles(symbols *symbolize.Symbolizer, extra []allocator.Function, isHook func(*objfile.File) bool) *Files {
	f := &Files{
		symbols: symbols, extra: extra, isHook: isHook,
		open: map[*Object]bool{}, byInode: map[objfile.Inode]*Object{}, codes: map[string]*code{}, roots: map[proc.RootID]*root{},
		sources: map[sourceKey]*code{}, unused: map[*Object]bool{}, ownMount: ownMount(), wake: func() {},
	}
	f.vdso = &code{model: &aggregate.File{Path: "[vdso]"}}
	if image, err := ownVDSO(); err == nil {
		f.vdso.model.Key, f.vdso.table = "vdso", unwind.NewTable(image)
		symbols.Add(symbolize.File{Key: "vdso", Path: image.Path, Contents: image, Size: image.Size})
	} else {
		f.Unopened++
	}
	return f
}

// ownVDSO reads the vDSO, which is the same in every 64-bit process.
func ownVDSO() (*objfile.File, error) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return nil, err
	}
	defer self.Close()
	mappings, err := self.Maps()
	if err != nil {
		return nil, err
	}
	at := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Path == "[vdso]" })
	if at < 0 {
		return nil, errors.New("no vDSO")
	}
	memory, err := self.OpenFile("mem", os.O_RDONLY)
	if err != nil {
		return nil, err
	}
	defer memory.Close()
	image := make([]byte, mappings[at].End-mappings[at].Start)
	if _, err := memory.ReadAt(image, int64(mappings[at].Start)); err != nil {
		return nil, err
	}
	return objfile.Parse(bytes.NewReader(image), int64(len(image)), "[vdso]")
}

// Len returns the number of open files.
func (f *Files) Len() int { return len(f.open) }

var errFull = fmt.Errorf("%d files are open already", MaxObjects)

// adopt takes over file.
func (f *Files) adopt(file *os.File, path string, in *root) (*Object, error) {
	inode, err := objfile.InodeOf(file)
	if known := f.byInode[inode]; err == nil && known != nil && !known.State().Overwritten {
		file.Close()
		known.lastMapped = time.Now()
		delete(f.unused, known)
		return known, nil
	}
	if err == nil && len(f.open) >= MaxObjects {
		err = errFull
	}
	if err != nil {
		file.Close()
		return nil, err
	}
	parsed, err := objfile.New(file, path)
	if err != nil {
		return nil, err
	}
	parsed.Root = in.Open
	c, err := f.codeOf(parsed)
	if err != nil {
		parsed.Close()
		return nil, err
	}
	object := &Object{File: parsed, code: c, inode: inode, root: in, isProgram: parsed.IsProgram(), lastMapped: time.Now()}
	in.objects.Add(1)
	f.open[object], f.byInode[inode] = true, object
	f.offerToSymbolizer(object)
	f.countOpened(object.Size)
	return object, nil
}

// forget takes an object out of every table, and leaves it to the caller to close.
func (f *Files) forget(object *Object) {
	delete(f.open, object)
	delete(f.unused, object)
	if f.byInode[object.inode] == object {
		delete(f.byInode, object.inode)
	}
}

// Collect closes the files that are in none of the spaces, not among kept, and in no stack. It calls
// closing with each object first.
func (f *Files) Collect(spaces []*Space, kept []*Object, inStacks []*aggregate.File, closing func(*Object)) {
	for _, object := range kept {
		object.used, object.code.used = true, true
	}
	for _, space := range spaces {
		space.mark()
	}
	for _, model := range inStacks {
		if c := f.codes[model.Key]; c != nil {
			c.used = true
		}
	}
	for key, c := range f.codes {
		if !c.used {
			f.symbols.Remove(key)
			delete(f.codes, key)
			continue
		}
		for _, object := range c.copies {
			object.used = true
		}
		c.used = false
	}
	for object := range f.open {
		if !object.used {
			closing(object)
			f.forget(object)
			object.close()
		}
		object.used = false
	}
	f.collectSources()
	f.collectRoots(slices.Values(spaces))
}
