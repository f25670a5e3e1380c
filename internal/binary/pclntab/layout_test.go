package pclntab

import (
	"encoding/binary"
	"errors"
	"slices"
	"testing"
)

// imageWithGofuncAt returns the test's own executable with moduledata.gofunc moved to a word index.
// The other candidate words hold an address that is 4 bytes off.
func imageWithGofuncAt(t *testing.T, wordIndex int) []byte {
	image := ownImage(t)
	table := open(t, image)
	moduledata := image[table.file.ELF.Section(".go.module").Offset:]
	for _, index := range gofuncWords {
		binary.LittleEndian.PutUint64(moduledata[8*index:], table.funcdata+4)
	}
	binary.LittleEndian.PutUint64(moduledata[8*wordIndex:], table.funcdata)
	return image
}

func TestLayoutIsSelectedByValidation(t *testing.T) {
	expected := open(t, ownImage(t))
	if expected.funcdata == 0 {
		t.Fatal("no layout fits this version of Go: ", expected.LayoutError())
	}
	for _, wordIndex := range []int{38, 40, 43} {
		table := open(t, imageWithGofuncAt(t, wordIndex))
		if table.LayoutError() != nil || table.funcdata != expected.funcdata {
			t.Errorf("gofunc in word %d: got %#x, %v; expected %#x", wordIndex, table.funcdata, table.LayoutError(), expected.funcdata)
		}
	}
}

func TestUnknownLayoutIsReportedAndGivesNoWrongFrame(t *testing.T) {
	intact := open(t, ownImage(t))
	table := open(t, imageWithGofuncAt(t, 42))
	if !errors.Is(table.LayoutError(), ErrUnknownLayout) {
		t.Fatalf("got %v, expected ErrUnknownLayout", table.LayoutError())
	}
	inlinedCount := 0
	for addr := table.text; addr < table.end; addr += 4004 {
		f, found := intact.Find(addr)
		if !found {
			continue
		}
		expected := f.Frames(addr)
		if len(expected) > 1 {
			expected = []Frame{{Function: f.Name()}}
			inlinedCount++
		}
		f, _ = table.Find(addr)
		if got := f.Frames(addr); !slices.Equal(got, expected) {
			t.Fatalf("%#x: got %v, expected %v", addr, got, expected)
		}
	}
	if inlinedCount == 0 {
		t.Error("no address was in inlined code")
	}
}
