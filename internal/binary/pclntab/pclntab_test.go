package pclntab

import (
	"bytes"
	"math/rand/v2"
	"os"
	"reflect"
	"regexp"
	"runtime"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

func ownImage(t *testing.T) []byte {
	image, err := os.ReadFile("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	return image
}

func open(t *testing.T, image []byte) *Table {
	file, err := objfile.Parse(bytes.NewReader(image), int64(len(image)), "test")
	if err != nil {
		t.Fatal(err)
	}
	table, err := Open(file)
	if table == nil {
		t.Fatal("no table: ", err)
	}
	return table
}

func TestFramesAgreeWithTheRuntime(t *testing.T) {
	table, shapes := open(t, ownImage(t)), regexp.MustCompile(`\[.*\]`)
	var callers, hidden int
	if f, _ := table.Find(uint64(reflect.ValueOf(open).Pointer())); f.table == nil {
		t.Fatal("the test is not at its link-time address")
	}
	for addr := table.entry(1); addr < table.end; addr += 404 { // the runtime has no name for the first function
		f, found := table.Find(addr)
		if _, inCode := f.FrameSize(addr); !found || !inCode {
			continue
		}
		got := f.Frames(addr)
		for i := range got {
			got[i].Function = shapes.ReplaceAllString(got[i].Function, "[...]")
		}
		// The runtime expands inlined calls only where another address follows.
		var want []Frame
		for frames, more := runtime.CallersFrames([]uintptr{uintptr(addr) + 1, 0}), true; more; {
			var frame runtime.Frame
			frame, more = frames.Next()
			want = append(want, Frame{frame.Function, frame.File, frame.Line})
		}
		shown := slices.DeleteFunc(slices.Clone(got), func(frame Frame) bool { return !slices.Contains(want, frame) })
		if got[0] != want[0] || !slices.Equal(shown, want) {
			t.Fatalf("%#x:\n got %v\nwant %v", addr, got, want)
		}
		callers, hidden = callers+len(got)-1, hidden+len(got)-len(want)
	}
	// The runtime hides the few callers that are wrappers.
	if callers < 100 || hidden > callers/10 {
		t.Errorf("inlined code had %d callers, of which the runtime showed all but %d", callers, hidden)
	}
}

func TestDamagedTableIsBounded(t *testing.T) {
	image := ownImage(t)
	table, random := open(t, image), rand.New(rand.NewPCG(1, 2))
	section := table.file.ELF.Section(".gopclntab")
	for range section.Size / 50 {
		image[section.Offset+random.Uint64N(section.Size)] = byte(random.Uint32())
	}
	found := 0
	for range 3000 {
		addr := table.text + random.Uint64N(table.end-table.text)
		if f, ok := table.Find(addr); ok {
			found++
			if frames := f.Frames(addr); len(frames) == 0 || len(frames) > maxInlineDepth {
				t.Fatalf("%d frames at %#x", len(frames), addr)
			}
		}
	}
	if found == 0 {
		t.Error("no function was left to try")
	}
}
