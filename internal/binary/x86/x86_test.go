package x86

import (
	"encoding/binary"
	"encoding/hex"
	"errors"
	"reflect"
	"slices"
	"strings"
	"testing"

	"golang.org/x/arch/x86/x86asm"
)

var examples = []struct {
	name, code string
	op         x86asm.Op
	ripOffset  int
	err        error
}{
	{"endbr64", "f3 0f 1e fa", x86asm.NOP, 0, nil},
	{"rdssp", "f3 48 0f 1e c8", 0, 0, nil},
	{"compare with an immediate", "80 3d 00100000 01", x86asm.CMP, 2, nil},
	{"call in a TLS sequence", "66 66 48 e8 00100000", x86asm.CALL, 0, nil},
	{"longest", "66666666666666 0f 1f 84 00 00000000", x86asm.NOP, 0, nil},
	{"palignr", "66 0f 3a 0f 05 00100000 08", x86asm.PALIGNR, 5, nil},
	{"gf2p8affineqb", "66 0f 3a ce 05 00100000 01", 0, 5, nil},
	{"vzeroupper", "c5 f8 77", 0, 0, nil},
	{"vmovdqu", "c5 fe 6f 05 00100000", 0, 4, nil},
	{"vmovq from fs", "64 c5 fa 7e 04 25 10000000", 0, 0, nil},
	{"rorx", "c4 e3 fb f0 05 00100000 07", 0, 5, nil},
	{"vpternlogd", "62 f3 75 48 25 05 00100000 96", 0, 6, nil},
	{"XOP's bextr", "8f ea 78 10 05 00100000 04080000", 0, 5, nil},

	{"too long", "6666666666666666 0f 1f 84 00 00000000", 0, 0, ErrUnknown},
	{"only prefixes", "66666666666666666666666666666666", 0, 0, ErrUnknown},
	{"push %es", "06", 0, 0, ErrUnknown},
	{"REX before a prefix", "48 66 90", 0, 0, ErrUnknown},
	{"REX before VEX", "48 c5 f8 77", 0, 0, ErrUnknown},
	{"66 before VEX", "66 c5 f8 77", 0, 0, ErrUnknown},
	{"16-bit jump", "66 e9 00100000", 0, 0, ErrUnknown},
	{"relative to EIP", "67 8b 05 00100000", 0, 0, ErrUnknown},
	{"APX's REX2", "d5 18 01 c8", 0, 0, ErrUnknown},
	{"APX's push2", "62 f4 64 18 ff f0", 0, 0, ErrUnknown},
	{"VEX's map 7", "c4 e7 7b f8 c0 00100000", 0, 0, ErrUnknown},
}

func fromHex(t testing.TB, text string) []byte {
	code, err := hex.DecodeString(strings.ReplaceAll(text, " ", ""))
	if err != nil {
		t.Fatal(err)
	}
	return code
}

func displacement(code []byte, in Inst) int32 {
	return int32(binary.LittleEndian.Uint32(code[in.RIPOffset:]))
}

func TestDecode(t *testing.T) {
	for _, c := range examples {
		code := fromHex(t, c.code)
		in, err := Decode(code)
		if !errors.Is(err, c.err) || err == nil && in.Len != len(code) || in.Op != c.op || in.RIPOffset != c.ripOffset {
			t.Errorf("%s: got %+v, %v", c.name, in, err)
		}
	}
}

func FuzzDecode(f *testing.F) {
	for _, c := range examples {
		f.Add(fromHex(f, c.code))
	}
	f.Fuzz(func(t *testing.T, code []byte) {
		in, err := Decode(code)
		if err != nil {
			return
		}
		if in.Len < 1 || in.Len > min(maxLen, len(code)) {
			t.Fatalf("%x has length %d", code, in.Len)
		}
		code = slices.Clone(code[:in.Len])
		if alone, err := Decode(code); err != nil || !reflect.DeepEqual(alone, in) {
			t.Errorf("%x depends on what follows it: %+v, %v", code, alone, err)
		}
		for length := range in.Len {
			if _, err := Decode(code[:length]); !errors.Is(err, ErrTruncated) {
				t.Errorf("the first %d bytes of %x give %v", length, code, err)
			}
		}
		// Callers read an address from Args too, and x86asm has decoded those by itself.
		for _, arg := range in.Args {
			if distance, ok := arg.(x86asm.Rel); ok && (!in.IsDirect() || int32(distance) != in.distance) {
				t.Errorf("%x is %+v, but branches by %d", code, in, distance)
			}
			if memory, ok := arg.(x86asm.Mem); ok && memory.Base == x86asm.RIP && (in.RIPOffset == 0 || int32(memory.Disp) != displacement(code, in)) {
				t.Errorf("%x is %+v, but refers to %v", code, in, memory)
			}
		}
	})
}
