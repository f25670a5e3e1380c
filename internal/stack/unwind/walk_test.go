package unwind

import (
	"bytes"
	"debug/elf"
	"encoding/binary"
	"os"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

func recordScenes(t testing.TB, c toolchain) map[string]*recording {
	return c.run(t, c.build(t, "stacks.c"), c.build(t, "plugin.c", "-shared", "-fPIC"))
}

func (r *recording) replaceWord(t *testing.T, old, replacement uint64) {
	at := bytes.Index(r.stack, binary.LittleEndian.AppendUint64(nil, old))
	if at < 0 {
		t.Fatalf("%#x is not on the stack", old)
	}
	binary.LittleEndian.PutUint64(r.stack[at:], replacement)
}

func TestALostStackGivesAPrefix(t *testing.T) {
	for _, c := range []toolchain{gcc, musl, arm64} {
		u, r := newUnwinder(t, c.machine), recordScenes(t, c)["qsort"]
		stack := r.stack
		whole, _ := r.walk(u)
		for length := 0; length < len(stack); length += 4 {
			zeroed := slices.Concat(stack[:length], make([]byte, len(stack)-length))
			for _, r.stack = range [][]byte{stack[:length], zeroed} {
				pcs, complete := r.walk(u)
				if len(pcs) == 0 || len(pcs) > len(whole) || !slices.Equal(pcs, whole[:len(pcs)]) || complete != (len(pcs) == len(whole)) {
					t.Fatalf("%s, %d of %d bytes: got %x, %v from %x", c.compiler, length, len(r.stack), pcs, complete, whole)
				}
			}
		}
	}
}

func TestStopsAtAProbesTrampoline(t *testing.T) {
	u, r := newUnwinder(t, hostMachine), recordScenes(t, gcc)["jit"]
	whole, _ := r.walk(u)
	// It takes the place of the JIT code, and has more just before it.
	trampoline := whole[1]&^(pageBytes-1) + pageBytes
	r.mappings = slices.DeleteFunc(r.mappings, func(m mapping) bool { return m.start == trampoline })
	r.mappings[slices.IndexFunc(r.mappings, func(m mapping) bool { return m.end == trampoline })].end += pageBytes
	r.replaceWord(t, whole[1]+1, trampoline)
	if pcs, complete := r.walk(u); complete || !slices.Equal(pcs, whole[:1]) {
		t.Errorf("got %x, %v; want only the leaf of %x", pcs, complete, whole)
	}
}

func TestAGuessMustFollowACall(t *testing.T) {
	u, r := newUnwinder(t, hostMachine), recordScenes(t, gcc)["jit"]
	whole, _ := r.walk(u)
	r.replaceWord(t, whole[2]+1, whole[2]-3)
	if pcs, complete := r.walk(u); complete || !slices.Equal(pcs, whole[:2]) {
		t.Errorf("got %x, %v; want two frames of %x", pcs, complete, whole)
	}
}

func TestExactPC(t *testing.T) {
	for _, c := range []toolchain{gcc, musl, arm64} {
		u, r := newUnwinder(t, c.machine), recordScenes(t, c)["qsort"]
		want, _ := r.walk(u)
		want[0]++
		if got, complete := u.Walk(&r.regs, false, r.stack, r, nil); !complete || !slices.Equal(got, want) {
			t.Errorf("%s: got %x, %v; want %x", c.compiler, got, complete, want)
		}
	}
}

func TestFunction(t *testing.T) {
	f := openFile(t, gcc.build(t, "stacks.c"))
	table, checked := NewTable(f), 0
	for symbol := range f.Symbols(elf.SHT_SYMTAB) {
		if name := string(symbol.Name); name == "recurse" || name == "sort" {
			checked++
			if start, end, ok := table.Function(symbol.Addr + symbol.Size - 1); !ok || start != symbol.Addr || end != start+symbol.Size {
				t.Errorf("%s: got %#x-%#x, %v; want %d bytes at %#x", name, start, end, ok, symbol.Size, symbol.Addr)
			}
		}
	}
	if _, _, ok := table.Function(f.ELF.Section(".data").Addr); ok || checked != 2 {
		t.Errorf("found a function in .data (%v), or only %d symbols", ok, checked)
	}
}

func TestAFileThatShrinks(t *testing.T) {
	r := recordScenes(t, gcc)["qsort"]
	table, _, _ := r.Code(r.regs.PC)
	if err := os.Truncate(table.file.Path, 1000); err != nil {
		t.Fatal(err)
	}
	if pcs, complete := r.walk(newUnwinder(t, hostMachine)); complete || len(pcs) == 0 {
		t.Errorf("got %x, %v; want a truncated stack", pcs, complete)
	}
}

func TestTheCacheIsBounded(t *testing.T) {
	u, table := newUnwinder(t, hostMachine), NewTable(openFile(t, gcc.build(t, "plugin.c", "-shared", "-fPIC")))
	for i := range uint64(maxCallSites + 100) {
		u.callSite(table, 1<<30+i, true)
	}
	if len(u.sites) != maxCallSites {
		t.Errorf("%d sites, want %d", len(u.sites), maxCallSites)
	}
}

func TestWalksDoNotAllocate(t *testing.T) {
	for _, c := range []toolchain{gcc, musl} {
		u, pcs := newUnwinder(t, c.machine), make([]uint64, MaxFrames)
		scenes := recordScenes(t, c)
		if len(scenes) == 0 {
			t.Fatalf("%s: no scene was recorded", c.compiler)
		}
		for name, r := range scenes {
			if n := testing.AllocsPerRun(10, func() { u.Walk(&r.regs, true, r.stack, r, pcs) }); n != 0 {
				t.Errorf("%s, %s: %v allocations a walk", c.compiler, name, n)
			}
		}
	}
}

func BenchmarkWalk(b *testing.B) {
	r, pcs := recordScenes(b, gcc)["depth30"], make([]uint64, MaxFrames)
	for _, cache := range []string{"warm", "cold"} {
		b.Run(cache, func(b *testing.B) {
			u := newUnwinder(b, hostMachine)
			b.ReportAllocs()
			for b.Loop() {
				if cache == "cold" {
					clear(u.sites)
					clear(u.recent[:])
				}
				pcs, _ = u.Walk(&r.regs, true, r.stack, r, pcs)
			}
			b.ReportMetric(float64(len(pcs)), "frames")
			b.ReportMetric(float64(b.N)/b.Elapsed().Seconds(), "walks/s")
		})
	}
}

// FuzzWalk damages a real stack, and the program that it runs through.
func FuzzWalk(f *testing.F) {
	toolchains := []toolchain{gcc, musl, arm64}
	var originals []*recording
	for i, c := range toolchains {
		originals = append(originals, recordScenes(f, c)["signal"])
		f.Add(uint8(i), uint16(8), []byte{0x10}, uint16(0x2100), []byte{0xff, 0xff})
	}
	f.Fuzz(func(t *testing.T, which uint8, stackAt uint16, stackPatch []byte, fileAt uint16, filePatch []byte) {
		which %= uint8(len(toolchains))
		r := *originals[which]
		r.stack, r.mappings = slices.Clone(r.stack), slices.Clone(r.mappings)
		copy(r.stack[int(stackAt)%len(r.stack):], stackPatch)
		program, _, _ := r.Code(r.regs.PC)
		contents := make([]byte, program.file.Size)
		program.file.ReadAt(contents, 0)
		copy(contents[int(fileAt)%len(contents):], filePatch)
		if damaged, err := objfile.Parse(bytes.NewReader(contents), int64(len(contents)), "damaged"); err == nil {
			r.mappings[slices.IndexFunc(r.mappings, func(m mapping) bool { return m.table == program })].table = NewTable(damaged)
		}
		pcs, _ := r.walk(newUnwinder(t, toolchains[which].machine))
		for i, pc := range pcs {
			if _, _, executable := r.Code(pc); !executable || i == MaxFrames {
				t.Fatalf("frame %d is %#x", i, pc)
			}
		}
	})
}
