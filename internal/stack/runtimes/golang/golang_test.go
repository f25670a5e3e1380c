package golang

import (
	"encoding/hex"
	"testing"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// test/e2e compares whole stacks with runtime.Callers.

func TestEverySwitcherIsFound(t *testing.T) {
	file, err := objfile.Open("/proc/self/exe")
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	found, err := inspect(file)
	// Without cgo the linker leaves out the one that calls back.
	if err != nil || found == nil || len(found.(*build).switchers) < len(roles)-1 {
		t.Errorf("got %+v, %v", found, err)
	}
}

func TestSlotOfEachWayToLink(t *testing.T) {
	const at = 0x47a9dc
	for _, c := range []struct {
		listing, code string
		find          func([]byte, uint64) (tlsSlot, bool)
		want          tlsSlot
	}{
		{"mov %fs:-8,%rdi", "64488b3c25f8ffffff", slotOnX86, tlsSlot{offset: -8}},
		{"mov $-48,%rcx; mov %fs:(%rcx),%rdi", "48c7c1d0ffffff64488b39", slotOnX86, tlsSlot{offset: -48}},
		{"mov 0x1000(%rip),%rcx; mov %fs:(%rcx),%rdi", "488b0d0010000064488b39", slotOnX86, tlsSlot{inGOT: at + 7 + 0x1000}},
		{"mov %fs:(%rcx),%rdi", "64488b39", slotOnX86, tlsSlot{}},
		{"mov x27,#16; ldr", "1b0280d21c687bf8", slotOnARM64, tlsSlot{offset: 16}},
		{"movz x27,#1,lsl 16; movk x27,#16; ldr", "3b00a0d21b0280f21c687bf8", slotOnARM64, tlsSlot{offset: 0x10010}},
		{"adrp x27,0x565000; ldr x27,[x27,#4056]; ldr", "5b0700f07bef47f91c687bf8", slotOnARM64, tlsSlot{inGOT: 0x565000 + 4056}},
		{"ldr", "1c687bf8", slotOnARM64, tlsSlot{}},
	} {
		code, _ := hex.DecodeString(c.code)
		if got, ok := c.find(code, at); got != c.want || ok != (c.want != tlsSlot{}) {
			t.Errorf("%s: got %+v, %v, want %+v", c.listing, got, ok, c.want)
		}
	}
}
