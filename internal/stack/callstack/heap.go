package callstack

import (
	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/stack/codemap"
	"github.com/allocprof/allocprof/internal/stack/runtimeheap"
)

// ClassifyFault returns the runtime's heap that the fault is in, or "". It uses the stack of the last call of Frames.
func (b *Builder) ClassifyFault(fault runtimeheap.Fault, space *codemap.Space, found *Runtimes) aggregate.Memory {
	fault.PCs = b.pcs
	return runtimeheap.Classify(heapProcess{space, found.memory}, fault)
}

// FindRuntimeHeap returns the kind of heap of the program's first runtime, or "" if it has none.
func FindRuntimeHeap(space *codemap.Space) aggregate.Memory {
	if modules := (heapProcess{space: space}).FindHeaps(); len(modules) > 0 {
		return modules[0].Heap
	}
	return ""
}

// GetHeap returns the kind of heap of the runtime in a file, or "" if it has none.
func GetHeap(object *codemap.Object) aggregate.Memory { return getModule(object).Heap }

// heapProcess implements runtimeheap.Process. memory is nil unless a runtime's frames are read.
type heapProcess struct {
	space  *codemap.Space
	memory *memory
}

func (p heapProcess) FindModule(pc uint64) (module *runtimeheap.Module, bias uint64, mapped bool) {
	region := p.space.FindRegion(pc)
	if region == nil || region.Object == nil {
		return nil, 0, region != nil && region.IsGenerated()
	}
	bias, mapped = region.Object.Bias(region.Start, region.End, region.Offset)
	return getModule(region.Object), bias, mapped
}

func (p heapProcess) FindHeaps() (modules []*runtimeheap.Module) {
	for _, region := range p.space.Regions() {
		if region.Object != nil && getModule(region.Object).Heap != "" {
			modules = append(modules, getModule(region.Object))
		}
	}
	return modules
}

func (p heapProcess) ReadAt(data []byte, address int64) (int, error) {
	if p.memory == nil {
		return new(memory).ReadAt(data, address)
	}
	return p.memory.ReadAt(data, address)
}

func getModule(object *codemap.Object) *runtimeheap.Module {
	module, known := object.Heap.(*runtimeheap.Module)
	if !known {
		module = runtimeheap.Inspect(object.File)
		object.Heap = module
	}
	return module
}
