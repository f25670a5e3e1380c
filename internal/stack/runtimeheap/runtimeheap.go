// Package runtimeheap recognizes page faults in the heaps that language runtimes manage themselves.
//
// Such a heap is anonymous memory like any other mapping, so the evidence is the code that faulted:
// the runtime's own, or code that it generated. A native library that the program calls has its own mappings.
package runtimeheap

import (
	"debug/elf"
	"encoding/binary"
	"io"
	"runtime"
	"strings"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/pclntab"
)

// markerSymbols has, for each runtime, a function that the file with its garbage collector exports.
var markerSymbols = map[string]aggregate.Memory{
	"PyObject_Malloc":              aggregate.PythonHeap,
	"JVM_GC":                       aggregate.JavaHeap,
	"graal_create_isolate":         aggregate.JavaHeap,
	"_ZN2v87Isolate10GetCurrentEv": aggregate.V8Heap,
	"rb_gc_start":                  aggregate.RubyHeap,
	"zend_mm_startup":              aggregate.PHPHeap,
	"coreclr_initialize":           aggregate.DotNetHeap,
	"pypy_setup_home":              aggregate.OtherRuntimeHeap,
	"luaJIT_setmode":               aggregate.OtherRuntimeHeap,
	"enif_alloc":                   aggregate.OtherRuntimeHeap, // Erlang
	"jl_gc_add_ptr_finalizer":      aggregate.OtherRuntimeHeap, // Julia
	"caml_call_gc":                 aggregate.OtherRuntimeHeap,
	"hs_perform_gc":                aggregate.OtherRuntimeHeap, // Haskell
	"mono_gc_collect":              aggregate.OtherRuntimeHeap,
	"GC_gcollect":                  aggregate.OtherRuntimeHeap, // Boehm
}

// helperSymbols mark the C library and the C++ runtime, whose functions touch memory on behalf of their callers.
var helperSymbols = map[string]bool{"memcpy": true, "__cxa_throw": true}

// Module is what one executable or library says about the memory that its code touches.
type Module struct {
	// Heap is empty unless the file has a runtime.
	Heap aggregate.Memory

	isHelper    bool
	file        *objfile.File
	goFunctions *pclntab.Table
}

// Inspect reads the file's dynamic symbols.
func Inspect(file *objfile.File) *Module {
	m := &Module{file: file}
	for symbol := range file.Symbols(elf.SHT_DYNSYM) {
		if !symbol.Defined {
			continue
		}
		if heap, ok := markerSymbols[string(symbol.Name)]; ok {
			m.Heap = heap
			return m
		}
		m.isHelper = m.isHelper || helperSymbols[string(symbol.Name)]
	}
	m.goFunctions, _ = pclntab.Open(file) // the frames' reader reports a table that cannot be read
	if m.goFunctions != nil {
		m.Heap = aggregate.GoHeap
	}
	return m
}

// Process is the program that faulted.
type Process interface {
	// FindModule returns the module at pc and its load bias. The module is nil for generated code.
	FindModule(pc uint64) (module *Module, bias uint64, mapped bool)
	// FindHeaps returns the modules that have a runtime.
	FindHeaps() []*Module
	io.ReaderAt
}

// Fault is a page fault in anonymous or shared memory that is neither a stack nor an allocator's.
type Fault struct {
	Address  uint64
	IsShared bool
	// IsUnreserved is set in a mapping with MAP_NORESERVE.
	IsUnreserved bool
	// PCs is the native stack, leaf first.
	PCs []uint64
}

// Classify returns the runtime's heap that the fault is in, or "" if it is in none.
func Classify(process Process, fault Fault) aggregate.Memory {
	heap := classifyByCode(process, fault)
	if fault.IsShared {
		// ZGC reserves its heap at low addresses. A mapped file is where the kernel puts it.
		if heap == aggregate.JavaHeap && !isInMmapArea(fault.Address) {
			return aggregate.JavaSharedHeap
		}
		return ""
	}
	if heap == aggregate.PythonHeap && isPythonBuffer(process, fault) {
		return ""
	}
	if heap != "" {
		return heap
	}
	// An extension module may be the first to write to the end of a new Python object.
	for _, module := range process.FindHeaps() {
		if module.Heap != aggregate.PythonHeap {
			continue
		}
		if isInPool, _ := isInPymallocPool(process, fault.Address); isInPool {
			return aggregate.PythonHeap
		}
	}
	return ""
}

// isPythonBuffer reports whether the C library wrote for CPython to memory that is not CPython's, as
// through a memoryview of a mapping. The heap of a free-threaded CPython has no pools, and is unreserved.
func isPythonBuffer(process Process, fault Fault) bool {
	if module, _, _ := process.FindModule(fault.PCs[0]); module == nil || !module.isHelper || module.Heap != "" || fault.IsUnreserved {
		return false
	}
	isInPool, err := isInPymallocPool(process, fault.Address)
	return err == nil && !isInPool
}

func classifyByCode(process Process, fault Fault) aggregate.Memory {
	for _, pc := range fault.PCs {
		switch module, bias, mapped := process.FindModule(pc); {
		case !mapped:
			return ""
		case module == nil:
			return findJITHeap(process)
		case module.isData(fault.Address - bias):
			return "" // a global variable
		case module.Heap == aggregate.GoHeap:
			if !isInMmapArea(fault.Address) || module.isInGoRuntime(pc-bias) {
				return aggregate.GoHeap
			}
			return ""
		case !module.isHelper:
			return module.Heap
		}
	}
	return ""
}

// findJITHeap returns the heap of the runtime that generated code most likely belongs to.
func findJITHeap(process Process) (heap aggregate.Memory) {
	for _, module := range process.FindHeaps() {
		if module.Heap != aggregate.GoHeap && (heap == "" || heap == aggregate.PythonHeap) {
			heap = module.Heap
		}
	}
	return heap
}

func (m *Module) isData(fileAddress uint64) bool {
	for _, segment := range m.file.ELF.Progs {
		if segment.Type == elf.PT_LOAD && fileAddress-segment.Vaddr < segment.Memsz {
			return true
		}
	}
	return false
}

// isInMmapArea reports whether the kernel may have chosen the address. Go and ZGC choose lower ones for their heaps.
func isInMmapArea(address uint64) bool {
	if runtime.GOARCH == "arm64" {
		return address >= 1<<47
	}
	return address >= 1<<46
}

// isInGoRuntime reports whether the function manages the heap's metadata, and is not one that copies or clears for its caller.
func (m *Module) isInGoRuntime(fileAddress uint64) bool {
	function, ok := m.goFunctions.Find(fileAddress)
	if !ok {
		return false
	}
	name := function.Name()
	return (strings.HasPrefix(name, "runtime.") || strings.HasPrefix(name, "internal/runtime/")) && name != "runtime.memmove" && !strings.HasPrefix(name, "runtime.duff")
}

// isInPymallocPool checks for a pool header of CPython 3.10 and later, whose last offset follows from its size class.
func isInPymallocPool(memory io.ReaderAt, address uint64) (bool, error) {
	const poolBytes, sizeClassOffset, maxOffsetOffset, sizeClassCount, alignment = 16 << 10, 36, 44, 32, 16
	var header [48]byte
	if _, err := memory.ReadAt(header[:], int64(address&^(poolBytes-1))); err != nil {
		return false, err
	}
	sizeClass := binary.NativeEndian.Uint32(header[sizeClassOffset:])
	return sizeClass < sizeClassCount && binary.NativeEndian.Uint32(header[maxOffsetOffset:]) == poolBytes-(sizeClass+1)*alignment, nil
}
