package aggregate

// Memory is a kind of resident page. It is empty for the stack of an allocation.
type Memory string

const (
	// HeapMemory is an allocator's. Its stack is the one that first touched it, which need not be
	// the one that allocated what lies there.
	HeapMemory Memory = "heap"
	// AnonMemory is any other private memory: a mapping, or a file's changed copy.
	AnonMemory  Memory = "anon"
	StackMemory Memory = "stack"
	// SharedMemory is what the kernel counts as RssShmem.
	SharedMemory Memory = "shared"
)

// The heaps that language runtimes manage themselves. As with HeapMemory, the stack is only a hint.
const (
	PythonHeap Memory = "python_heap"
	GoHeap     Memory = "go_heap"
	JavaHeap   Memory = "java_heap"
	// JavaSharedHeap is ZGC's, which the kernel counts as shared memory.
	JavaSharedHeap Memory = "java_shared_heap"
	V8Heap         Memory = "v8_heap"
	RubyHeap       Memory = "ruby_heap"
	PHPHeap        Memory = "php_heap"
	DotNetHeap     Memory = "dotnet_heap"
	// OtherRuntimeHeap is that of any other garbage collector that is recognized.
	OtherRuntimeHeap Memory = "runtime_heap"
)

var runtimeNames = map[Memory]string{
	PythonHeap: "Python", GoHeap: "Go", JavaHeap: "Java", JavaSharedHeap: "Java", V8Heap: "JavaScript",
	RubyHeap: "Ruby", PHPHeap: "PHP", DotNetHeap: ".NET", OtherRuntimeHeap: "managed",
}

// Runtime names the language of a runtime's heap, such as "Python". It is empty for any other kind.
func (m Memory) Runtime() string { return runtimeNames[m] }

// IsHeap reports whether an allocator or a runtime manages the pages. A heap reuses its pages, so
// the code that first touched one is no evidence of what it holds now.
func (m Memory) IsHeap() bool { return m == HeapMemory || m.Runtime() != "" }

// IsShared reports whether the kernel counts the pages as RssShmem.
func (m Memory) IsShared() bool { return m == SharedMemory || m == JavaSharedHeap }

// IsValid reports whether m is one of the kinds above.
func (m Memory) IsValid() bool {
	return m.IsHeap() || m == AnonMemory || m == StackMemory || m == SharedMemory
}
