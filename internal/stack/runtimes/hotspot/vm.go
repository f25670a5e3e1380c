package hotspot

import (
	"fmt"

	"github.com/allocprof/allocprof/internal/base/cputime"
)

// vm is a running JVM, and what has been read of its code and methods.
type vm struct {
	*memory
	machine *machine
	layout  *layout
	now     func() uint64

	heaps       []codeHeap
	interpreter span
	// callStubReturn is where a Java method returns if native code called it.
	callStubReturn uint64

	unloads, compiles counter
	observed          uint64 // when the counters were last read
	ended             bool

	blobs          map[uint64]*blob // by start
	sites          map[uint64]*site
	methods        map[uint64]*method
	cachedBytes    int
	builtinLoaders []uint64
}

// newVM returns neither result if the process has ended.
func newVM(m *memory, s *structs, machine *machine) (*vm, error) {
	versionAddr := s.need("Abstract_VM_Version::_vm_major_version")
	version := m.u32(versionAddr)
	ended := func() bool { return versionAddr != 0 && m.read(versionAddr, 1) == nil }
	switch {
	case ended():
		return nil, nil
	case s.has("CodeCache::_heap"): // HotSpot had its own numbers then, and Java 8's was 25
		return nil, fmt.Errorf("it runs Java 8 or older, and only %d to %d can be read", oldestVersion, newestVersion)
	case version < oldestVersion || version > newestVersion:
		return nil, fmt.Errorf("it runs Java %d, and only %d to %d can be read", version, oldestVersion, newestVersion)
	}
	v := &vm{
		memory: m, machine: machine, layout: newLayout(s, version), now: cputime.Monotonic,
		blobs: map[uint64]*blob{}, sites: map[uint64]*site{}, methods: map[uint64]*method{},
	}
	v.findCode(s)
	// Classes are unloaded only by a collection, so their count can stand in for the better counter.
	v.unloads.addr = m.word(s.need("Universe::_collectedHeap")) + s.need("CollectedHeap::_total_collections")
	v.findCounters(m.word(s.need("PerfMemory::_start")))
	v.observe()
	switch {
	case ended():
		return nil, nil
	case s.missing != "":
		return nil, fmt.Errorf("this build of Java %d does not describe %s", version, s.missing)
	case v.heapOf(v.interpreter.start) == nil || v.heapOf(v.callStubReturn) == nil:
		return nil, fmt.Errorf("this build of Java %d has no interpreter in its code cache", version)
	}
	return v, nil
}

// makeRoom counts an entry of the caches, and empties them if they are full.
func (v *vm) makeRoom(bytes int) {
	const maxBytes, entryBytes = 32 << 20, 128
	if v.cachedBytes += entryBytes + bytes; v.cachedBytes > maxBytes {
		clear(v.blobs)
		clear(v.sites)
		clear(v.methods)
		v.cachedBytes = entryBytes + bytes
	}
}

func (v *vm) findCode(s *structs) {
	const maxHeaps = 8
	l := &v.layout.heap
	list := v.word(s.need("CodeCache::_heaps"))
	count := v.u32(list + s.need("GrowableArrayBase::_len", "GenericGrowableArray::_len"))
	heaps := v.word(list + s.need("GrowableArray<int>::_data"))
	for i := range min(count, maxHeaps) {
		heap := v.word(heaps + i*wordBytes)
		v.heaps = append(v.heaps, codeHeap{
			span:       span{v.word(heap + l.memory + l.lowBoundary), v.word(heap + l.memory + l.highBoundary)},
			segmentMap: v.word(heap + l.segmentMap + l.low), log2Segment: v.u32(heap + l.log2Segment),
		})
	}
	v.interpreter = findInterpreter(v.memory, s)
	v.callStubReturn = v.word(s.need("StubRoutines::_call_stub_return_address"))
}

// findInterpreter gives too large a span until the interpreter has been generated.
func findInterpreter(m *memory, s *structs) span {
	queue := m.word(s.need("AbstractInterpreter::_code"))
	start := m.word(queue + s.need("StubQueue::_stub_buffer"))
	return span{start, start + m.u32(queue+s.need("StubQueue::_buffer_limit"))}
}
