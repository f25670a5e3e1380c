package callstack

import (
	"bytes"
	"fmt"
	"os"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/internal/stack/recipe"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
)

// maxReaders limits the runtimes of one process.
const maxReaders = 8

// Runtimes is those of one program. The zero value has none.
type Runtimes struct {
	readers []*reader
	// tried has every runtime that was met, and could not be read too.
	tried   map[instance]bool
	memory  *memory
	program []byte
}

// instance is a runtime in a process.
type instance struct {
	name   string
	object *codemap.Object
	bias   uint64
}

type reader struct {
	runtimes.Reader
	instance
	recipe recipe.Recipe
	sample runtimes.Sample
}

// inspection is one runtime's answer for a file.
type inspection struct {
	name  string
	build runtimes.Build
	err   error
}

// Update looks for runtimes among a process's files, and reports whether Program has changed.
// handle may be nil. fail is given the reason that a runtime's frames are missing, now or later.
func (b *Builder) Update(found *Runtimes, space *codemap.Space, handle *proc.Process, fail func(runtime string, err error)) (changed bool) {
	for _, region := range space.Regions() {
		if region.Object == nil {
			continue
		}
		for _, answer := range b.inspect(region.Object) {
			if bias, ok := region.Object.Bias(region.Start, region.End, region.Offset); ok {
				found.attach(instance{answer.name, region.Object, bias}, answer, space, handle, fail)
			}
		}
	}
	var recipes []recipe.Recipe
	for _, r := range found.readers {
		if capturer, ok := r.Reader.(runtimes.Capturer); ok {
			if r.recipe = capturer.Recipe(); r.recipe != nil {
				recipes = append(recipes, r.recipe)
			}
		}
	}
	program, err := recipe.Assemble(recipes...)
	if err != nil {
		fail(found.Capturers(), err)
	}
	changed, found.program = !bytes.Equal(program, found.program), program
	return changed
}

func (b *Builder) inspect(object *codemap.Object) []inspection {
	answers, known := object.Runtimes.([]inspection)
	if !known {
		for _, r := range b.runtimes {
			if build, err := r.Inspect(object.File); build != nil || err != nil {
				answers = append(answers, inspection{r.Name, build, err})
			}
		}
		object.Runtimes = answers
	}
	return answers
}

func (r *Runtimes) attach(in instance, answer inspection, space *codemap.Space, handle *proc.Process, fail func(string, error)) {
	if r.tried[in] {
		return
	}
	if r.tried == nil {
		r.tried, r.memory = map[instance]bool{}, &memory{process: handle}
	}
	r.tried[in] = true
	// A library that was unloaded may be back at another address.
	r.readers = slices.DeleteFunc(r.readers, func(old *reader) bool { return old.name == in.name && old.object == in.object })
	var attached runtimes.Reader
	err := answer.err
	if err == nil && len(r.readers) == maxReaders {
		err = fmt.Errorf("the process has more than %d runtimes", maxReaders)
	}
	if err == nil {
		attached, err = answer.build.Attach(runtimes.Process{
			Bias: in.bias, Memory: r.memory, Open: space.Open,
			Files: func() []*objfile.File { return filesOf(space) },
			Fail:  func(err error) { fail(in.name, err) },
		})
	}
	if err != nil {
		fail(in.name, err)
	} else {
		r.readers = append(r.readers, &reader{Reader: attached, instance: in})
	}
}

func filesOf(space *codemap.Space) (files []*objfile.File) {
	for _, region := range space.Regions() {
		if region.Object != nil {
			files = append(files, region.Object.File)
		}
	}
	return slices.Compact(files)
}

// Program is the recipes that the process's samples must run, or nil.
func (r *Runtimes) Program() []byte { return r.program }

// Capturers names the runtimes that have a recipe.
func (r *Runtimes) Capturers() string {
	var names []string
	for _, reader := range r.readers {
		if reader.recipe != nil {
			names = append(names, reader.name)
		}
	}
	return strings.Join(names, " or ")
}

// Poll calls each runtimes.Poller, and reports whether there is any.
func (r *Runtimes) Poll(now uint64) (polled bool) {
	for _, reader := range r.readers {
		if poller, ok := reader.Reader.(runtimes.Poller); ok {
			poller.Poll(now)
			polled = true
		}
	}
	return polled
}

// Close is for the end of a program. It leaves the zero value.
func (r *Runtimes) Close() {
	if r.memory != nil && r.memory.file != nil {
		r.memory.file.Close()
	}
	*r = Runtimes{}
}

// memory is opened at its first read, since many processes never need one.
type memory struct {
	process *proc.Process
	file    *os.File
}

func (m *memory) ReadAt(data []byte, address int64) (_ int, err error) {
	if m.process == nil {
		return 0, proc.ErrGone
	}
	if m.file == nil {
		if m.file, err = m.process.OpenFile("mem", os.O_RDONLY); err != nil {
			return 0, err
		}
	}
	return m.file.ReadAt(data, address)
}
