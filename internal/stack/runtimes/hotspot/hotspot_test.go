package hotspot

import (
	"debug/elf"
	"encoding/binary"
	"io"
	"math/rand/v2"
	"reflect"
	"strings"
	"testing"
	"unsafe"

	"github.com/allocprof/allocprof/internal/stack/runtimes"
	"github.com/allocprof/allocprof/internal/stack/unwind"
	"github.com/allocprof/allocprof/internal/stack/unwind/cfi"
)

// Real JVMs are in test/e2e. These tests are of what no sound JVM does.

const imageBase = 0x10000

// image is a process's memory from imageBase on.
type image []byte

func (m *image) ReadAt(to []byte, addr int64) (int, error) {
	if addr < imageBase || addr-imageBase+int64(len(to)) > int64(len(*m)) {
		return 0, io.EOF
	}
	return copy(to, (*m)[addr-imageBase:]), nil
}

func (m *image) words(words ...uint64) (addr uint64) {
	addr = imageBase + uint64(len(*m))
	*m, _ = binary.Append(*m, binary.LittleEndian, words)
	return addr
}

func (m *image) text(text string) (addr uint64) {
	addr = imageBase + uint64(len(*m))
	*m = append(append(*m, text...), 0)
	return addr
}

// jvmWith is a libjvm whose tables have only these static fields, with these values.
func jvmWith(statics map[string]uint64) (*build, *image) {
	m := &image{}
	var entries []uint64
	for name, value := range statics {
		owner, field, _ := strings.Cut(name, "::")
		entries = append(entries, m.text(owner), m.text(field), 1, 0, m.words(value))
	}
	b := &build{machine: machines[elf.EM_X86_64], symbols: map[string]uint64{}}
	for name, value := range map[string]uint64{
		"Structs": m.words(append(entries, 0, 0, 0, 0, 0)...), "StructEntryArrayStride": 40, "StructEntryTypeNameOffset": 0,
		"StructEntryFieldNameOffset": 8, "StructEntryIsStaticOffset": 16, "StructEntryOffsetOffset": 24, "StructEntryAddressOffset": 32,
		"Types": m.words(m.text("Method"), 88, 0, 0), "TypeEntryArrayStride": 16, "TypeEntryTypeNameOffset": 0, "TypeEntrySizeOffset": 8,
	} {
		b.symbols[name] = m.words(value)
	}
	*m = append(*m, make([]byte, pageBytes)...)
	return b, m
}

func TestUnknownJVMKeepsNativeFramesAndSaysWhyOnce(t *testing.T) {
	const threads, version = "Threads::_number_of_threads", "Abstract_VM_Version::_vm_major_version"
	for _, c := range []struct {
		statics map[string]uint64
		want    string
	}{
		{map[string]uint64{threads: 9, version: 26}, "it runs Java 26, and only 11 to 25 can be read"},
		{map[string]uint64{threads: 9, version: 10}, "it runs Java 10, and only 11 to 25 can be read"},
		{map[string]uint64{threads: 9, version: 25, "CodeCache::_heap": 0}, "it runs Java 8 or older, and only 11 to 25 can be read"},
		{map[string]uint64{threads: 9, version: 21}, "this build of Java 21 does not describe CodeHeap::_memory"},
		{map[string]uint64{version: 30}, "its JVM does not describe " + threads},
		{map[string]uint64{threads: 0, version: 0}, ""}, // still starting
	} {
		b, m := jvmWith(c.statics)
		var said string
		attached, _ := b.Attach(runtimes.Process{Memory: m, Fail: func(err error) { said += err.Error() }})
		r := attached.(*reader)
		for range maxAttempts + 1 {
			r.Poll(0)
		}
		r.Begin(&runtimes.Sample{})
		step := r.Step(0, &cfi.Frame{PC: imageBase}, true, &unwind.Stack{}, &cfi.Frame{})
		walk := []runtimes.Frame{{PC: imageBase}}
		if got := r.Frames(nil, walk, nil); said != c.want || step != unwind.NotMine || !reflect.DeepEqual(got, walk) {
			t.Errorf("%v: said %q, stepped %v and gave %v; want %q", c.statics, said, step, got, c.want)
		}
	}
}

// countingReader fails a test whose walk does not end.
type countingReader struct {
	*image
	t     *testing.T
	reads int
}

func (c *countingReader) ReadAt(to []byte, addr int64) (int, error) {
	if c.reads++; c.reads > 1e6 {
		c.t.Fatal("the walk does not end")
	}
	return c.image.ReadAt(to, addr)
}

// Memory, stack and offsets are all noise, of pointers and small numbers so that walks get somewhere.
func TestWalkOfNoiseEnds(t *testing.T) {
	const words = 512
	var named int
	for seed := range uint64(600) {
		random := rand.New(rand.NewPCG(seed, 0))
		m := &image{}
		names := []uint64{m.text("nmethod"), m.text("native nmethod\x00"), m.text("upcall_stub\x00\x00\x00\x00")}
		pointer := func() uint64 { return imageBase + random.Uint64N(words)*wordBytes }
		for range words {
			m.words([]uint64{pointer(), pointer(), pointer(), random.Uint64N(4), random.Uint64N(4), random.Uint64(), names[random.IntN(3)]}[random.IntN(7)])
		}
		l := &layout{}
		for fields, i := unsafe.Slice((*uint64)(unsafe.Pointer(l)), unsafe.Sizeof(*l)/wordBytes), 0; i < len(fields); i++ {
			fields[i] = random.Uint64N(8) * wordBytes
		}
		l.version, l.nmethod.size, l.method.size, l.constMethod.size = oldestVersion+seed%15, 64, 64, 64
		v := &vm{
			memory: &memory{from: &countingReader{image: m, t: t}}, layout: l, now: func() uint64 { return 1 },
			machine:     machines[[]elf.Machine{elf.EM_X86_64, elf.EM_AARCH64}[seed%2]],
			heaps:       []codeHeap{{span{imageBase, imageBase + words*wordBytes}, pointer(), random.Uint64N(9)}},
			interpreter: span{imageBase, imageBase + words*wordBytes/2},
			blobs:       map[uint64]*blob{}, sites: map[uint64]*site{}, methods: map[uint64]*method{},
		}
		if seed%3 > 0 {
			v.unloads.addr = pointer()
		}
		for range 20 {
			first := cfi.Frame{PC: pointer(), Known: ^uint32(0)}
			for i := range first.R {
				first.R[i] = pointer()
			}
			w := walker{vm: v, stack: &unwind.Stack{Base: imageBase, Data: *m}, sampled: 1}
			w.walk(&first, random.IntN(2) == 0, &cfi.Frame{})
			named += len(w.frames)
		}
	}
	if named == 0 {
		t.Error("no walk came as far as a method")
	}
}

func TestLineTable(t *testing.T) {
	// Bytecode 0 is on line 200, 5 on 201, and 40 on 199, as a loop's condition is.
	for version, table := range map[uint64]string{
		17: "\xff\x00\xd0\x03" + "\x29" + "\xff\x46\x03" + "\x00",
		21: "\xff\x01\xd1\x04" + "\x29" + "\xff\x47\x04" + "\x00",
	} {
		l := layout{version: version}
		for bci, want := range map[int]int{noBytecode: 0, 0: 200, 4: 200, 5: 201, 39: 201, 40: 199, 99: 199} {
			if got := l.stream(record(table)).lineAt(bci); got != want {
				t.Errorf("Java %d: bytecode %d is on line %d, want %d", version, bci, got, want)
			}
		}
		if got := l.stream(record(table[:7])).lineAt(99); got != 0 {
			t.Errorf("Java %d: a table cut short gave line %d", version, got)
		}
	}
}

func TestDecodeName(t *testing.T) {
	for text, want := range map[string]string{
		"<init>": "<init>", "größe": "größe", "\xed\xa0\xb5\xed\xb2\xb3": "𝒳",
		"a\x00b": "", "\x1b[2J": "", "\xc0\x80": "", "\xe2\x82": "", "\xff": "", "\xc3(": "",
	} {
		if got := decodeName([]byte(text)); got != want {
			t.Errorf("%q gave %q, want %q", text, got, want)
		}
	}
}

func TestNewCodeIsTrustedOnlyIfItCannotHaveReplacedOther(t *testing.T) {
	const sampled = 10 * codeLifetime
	for _, c := range []struct {
		name                      string
		id, read, unload, compile uint64
		want                      bool
	}{
		{"read at once", 60, sampled + 1, 0, sampled + 1, true},
		{"read late, with nothing compiled since", 60, sampled + 2*codeLifetime, 0, sampled - 1, true},
		{"read late, and perhaps compiled since", 60, sampled + 2*codeLifetime, 0, sampled + 1, false},
		{"read late, but numbered before", 50, sampled + 2*codeLifetime, sampled + 1, sampled + 1, true},
		{"read at once, after an unloading", 60, sampled + 1, sampled + 1, sampled + 1, false},
	} {
		v := vm{unloads: counter{addr: 1, moved: c.unload}, compiles: counter{addr: 1, moved: c.compile, past: []reading{{1, 50}, {sampled + 1, 70}}}}
		if got := v.cannotBeNewer(&blob{kind: compiled, identity: identity{compileID: c.id}, since: c.read}, sampled); got != c.want {
			t.Errorf("%s: %v", c.name, got)
		}
	}
}
