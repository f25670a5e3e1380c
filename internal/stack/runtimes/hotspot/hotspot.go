// Package hotspot names the Java frames of OpenJDK's virtual machine.
//
// They are on the native stack, so a sample needs to save nothing more. An interpreted frame holds
// its method and its bytecode. A compiled one has only a return address, by which the code cache
// gives the frame's size and the methods that are inlined at that call. All of that is read after
// the sample, with the offsets that libjvm exports for debuggers.
package hotspot

import (
	"bytes"
	"debug/elf"
	"errors"
	"fmt"
	"path"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
	"github.com/allocprof/allocprof/symbolize"
)

// Runtime is HotSpot.
var Runtime = runtimes.Runtime{Name: "java", Inspect: inspect}

// build is a libjvm.
type build struct {
	machine *machine
	// symbols has the addresses of those that start with gHotSpotVM, by the rest of their names.
	symbols map[string]uint64
}

func inspect(file *objfile.File) (runtimes.Build, error) {
	if !strings.HasPrefix(path.Base(file.Path), "libjvm.so") {
		return nil, nil
	}
	b := &build{machine: machines[file.ELF.Machine], symbols: map[string]uint64{}}
	for symbol := range file.Symbols(elf.SHT_DYNSYM) {
		if name, ok := bytes.CutPrefix(symbol.Name, []byte("gHotSpotVM")); ok && symbol.Defined {
			b.symbols[string(name)] = symbol.Addr
		}
	}
	if b.symbols["Structs"] == 0 {
		return nil, errors.New("its JVM is not HotSpot, or does not export gHotSpotVMStructs")
	}
	if b.machine == nil {
		return nil, errors.New("its JVM is for another architecture")
	}
	return b, nil
}

func (b *build) Attach(process runtimes.Process) (runtimes.Reader, error) {
	return &reader{build: b, process: process}, nil
}

// reader is one process's.
type reader struct {
	*build
	process runtimes.Process
	vm      *vm
	failed  bool
	// Until the JVM runs Java code there is no vm, and these are what is known.
	structs     *structs
	interpreter span
	attempts    int

	// The walk in progress.
	sampled uint64
	named   []symbolize.Line
	runs    []run
}

// run is the Java frames between two native ones. It takes the place of one frame of the walk.
type run struct{ index, start, end int }

func (r *reader) Poll(uint64) {
	if r.start(); r.vm != nil {
		r.vm.observe()
	}
}

// maxAttempts is how often tables that lack a field are read again.
const maxAttempts = 50

// start reads the JVM's layout, once it has started far enough.
func (r *reader) start() {
	const threadsField = "Threads::_number_of_threads"
	if r.vm != nil || r.failed {
		return
	}
	m := &memory{from: r.process.Memory}
	if r.structs == nil {
		// libjvm fills in its tables as it is loaded, so they may be seen in part.
		s := readStructs(m, r.symbols, r.process.Bias)
		if s == nil {
			return
		}
		if !s.has(threadsField) {
			if r.attempts++; r.attempts == maxAttempts {
				r.fail(fmt.Errorf("its JVM does not describe %s", threadsField))
			}
			return
		}
		r.structs = s
	}
	// The first thread generates the interpreter, and runs some Java code, before it starts another.
	if r.interpreter = findInterpreter(m, r.structs); m.u32(r.structs.need(threadsField)) > 1 {
		r.open()
	}
}

func (r *reader) open() {
	m := &memory{from: r.process.Memory}
	r.structs, r.interpreter = nil, span{}
	if s := readStructs(m, r.symbols, r.process.Bias); s != nil {
		var err error
		if r.vm, err = newVM(m, s, r.machine); err != nil {
			r.fail(err)
		}
	}
}

func (r *reader) fail(err error) {
	r.failed = true
	r.process.Fail(err)
}

func (r *reader) Begin(sample *runtimes.Sample) {
	if r.start(); r.vm != nil {
		r.vm.pagesRead = 0
	}
	r.sampled, r.named, r.runs = sample.Time, r.named[:0], r.runs[:0]
}

func (r *reader) Step(index int, frame *cfi.Frame, atReturn bool, stack *unwind.Stack, caller *cfi.Frame) unwind.Step {
	if r.interpreter.contains(frame.PC) {
		r.open()
	}
	if r.vm == nil || r.vm.heapOf(frame.PC) == nil {
		return unwind.NotMine
	}
	w := walker{vm: r.vm, stack: stack, sampled: r.sampled, frames: r.named, underNative: index > 0}
	native := w.walk(frame, atReturn, caller)
	r.runs, r.named = append(r.runs, run{index, len(r.named), len(w.frames)}), w.frames
	if !native {
		return unwind.Stuck
	}
	return unwind.Stepped
}

func (r *reader) Frames(out, walk []runtimes.Frame, _ *runtimes.Sample) []runtimes.Frame {
	runs := r.runs
	for _, f := range walk {
		for f.IsNative() && len(runs) > 0 && runs[0].index < f.Index {
			runs = runs[1:]
		}
		if !f.IsNative() || len(runs) == 0 || runs[0].index != f.Index {
			out = append(out, f)
			continue
		}
		for _, line := range r.named[runs[0].start:runs[0].end] {
			out = append(out, runtimes.Frame{Source: line})
		}
	}
	return out
}
