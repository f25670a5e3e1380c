package detour

import (
	"debug/elf"
	"encoding/hex"
	"fmt"
	"maps"
	"strings"
	"testing"

	"golang.org/x/arch/arm64/arm64asm"
	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/binary/x86"
)

const (
	entry       = 0x100000
	destination = 0x80000
	trampoline  = 0x80020
)

// function reads code in hex: bytes for x86-64, words for arm64. What follows "|" is past its end.
func function(machine elf.Machine, text string) Function {
	decode := func(text string) (code []byte) {
		for field := range strings.FieldsSeq(text) {
			data, _ := hex.DecodeString(field)
			if machine == elf.EM_AARCH64 {
				data = []byte{data[3], data[2], data[1], data[0]}
			}
			code = append(code, data...)
		}
		return code
	}
	body, padding, _ := strings.Cut(text, "|")
	return Function{machine, entry, uint64(len(decode(body))), decode(body + padding), nil}
}

// listing disassembles code, with absolute addresses, and shows the constants in it as numbers.
func listing(machine elf.Machine, code []byte, addr uint64) string {
	var lines []string
	constants := map[uint64]bool{}
	for len(code) > 0 {
		line, length := "", 4
		if constants[addr] {
			line, length = fmt.Sprintf("=%#x", byteOrder.Uint64(code)), 8
		} else if machine == elf.EM_AARCH64 {
			inst, _ := arm64asm.Decode(code)
			line = strings.TrimSpace(arm64asm.GNUSyntax(inst))
			for _, arg := range inst.Args {
				if distance, ok := arg.(arm64asm.PCRel); ok {
					line = strings.Replace(line, distance.String(), fmt.Sprintf("%#x", addr+uint64(distance)), 1)
					constants[addr+uint64(distance)] = inst.Op == arm64asm.LDR
				}
			}
		} else {
			line, length = describeX86(code, addr, constants)
		}
		lines, code, addr = append(lines, line), code[length:], addr+uint64(length)
	}
	return strings.Join(lines, "; ")
}

// describeX86 shows an instruction, in hex if it has no name, and notes the constant that it loads.
func describeX86(code []byte, addr uint64, constants map[uint64]bool) (line string, length int) {
	inst, err := x86.Decode(code)
	switch {
	case err != nil:
		return err.Error(), len(code)
	case inst.RIPOffset != 0:
		name := strings.ToLower(inst.Op.String())
		if inst.Op == 0 {
			name = fmt.Sprintf("%x..%x", code[:inst.RIPOffset], code[inst.RIPOffset+4:inst.Len])
		}
		constants[inst.Target(addr)] = true
		return fmt.Sprintf("%s [%#x]", name, inst.Target(addr)), inst.Len
	case inst.Op == 0:
		return hex.EncodeToString(code[:inst.Len]), inst.Len
	}
	return x86asm.GNUSyntax(x86asm.Inst{Op: inst.Op, Args: inst.Args, DataSize: inst.DataSize, Len: inst.Len, Mode: 64, AddrSize: 64}, addr, nil), inst.Len
}

func TestDivert(t *testing.T) {
	const x86, arm = elf.EM_X86_64, elf.EM_AARCH64
	for _, c := range []struct {
		name       string
		machine    elf.Machine
		code, want string
		kept       uint64
		undo       string
		moved      map[uint64]uint64
	}{
		{"pushes", x86, "4154 55 53 4889fb c3", "push %r12; push %rbp; push %rbx; mov %rdi,%rbx; jmpq 0x100007", 2, "lea 0x8(%rsp),%rsp",
			map[uint64]uint64{entry + 3: trampoline + 3, entry + 4: trampoline + 4}},
		{"frame", x86, "4883ec28 4889fb 31c0 c3", "sub $0x28,%rsp; mov %rdi,%rbx; xor %eax,%eax; jmpq 0x100009", 4, "lea 0x28(%rsp),%rsp",
			map[uint64]uint64{entry + 7: trampoline + 7}},
		{"short branch", x86, "4885ff 7410 4889fb c3", "test %rdi,%rdi; je 0x100015; mov %rdi,%rbx; jmpq 0x100008", 3, "",
			map[uint64]uint64{entry + 5: trampoline + 9}},
		{"load with an immediate", x86, "803d0010000000 e900010000", "cmp [0x101007]; jmpq 0x10010c; jmpq 0x10000c", 7, "", nil},
		{"copy to scratch", x86, "4889f9 e900010000", "mov %rdi,%rcx; jmpq 0x100108; jmpq 0x100008", 3, "", nil},
		{"load that cannot run twice", x86, "488b7608 90 e900010000", "mov 0x8(%rsi),%rsi; nop; jmpq 0x100005", 0, "",
			map[uint64]uint64{entry + 4: trampoline + 4}},
		{"no room after the first", x86, "4885ff 7410 c3", "test %rdi,%rdi; je 0x100015; jmpq 0x100005", 0, "",
			map[uint64]uint64{entry + 3: trampoline + 3}},
		{"landing pad", x86, "f30f1efa e900010000", "jmpq 0x100109; jmpq 0x100009", 4, "", nil},
		{"call", x86, "50 e800010000 59 c3", "push %rax; push [0x8002c]; jmpq 0x100106; =0x100006; jmpq 0x100006", 1, "lea 0x8(%rsp),%rsp", nil},
		{"short, with padding", x86, "eb20 | 0f1f4000", "jmpq 0x100022; jmpq 0x100006", 0, "", nil},
		{"vzeroupper", x86, "c5f877 4889fb c3", "c5f877; mov %rdi,%rbx; jmpq 0x100006", 0, "", map[uint64]uint64{entry + 3: trampoline + 3}},
		{"VEX load", x86, "c5fe6f0500100000 c3", "c5fe6f05.. [0x101008]; jmpq 0x100008", 0, "", nil},
		{"EVEX load with an immediate", x86, "62f3754825050010000096 c3", "62f375482505..96 [0x10100b]; jmpq 0x10000b", 0, "", nil},
		{"XOP load", x86, "8fe878c2050010000007 c3", "8fe878c205..07 [0x10100a]; jmpq 0x10000a", 0, "", nil},
		{"push", arm, "a9bd7bfd 910003fd", "stp x29, x30, [sp,#-48]!; mov x29, sp; b 0x100008", 4, "add sp, sp, #0x30", nil},
		{"frame", arm, "d10143ff 910003fd", "sub sp, sp, #0x50; mov x29, sp; b 0x100008", 4, "add sp, sp, #0x50", nil},
		{"copy to scratch", arm, "aa0003e1 d2820000", "mov x1, x0; mov x0, #0x1000; b 0x100008", 4, "", nil},
		{"compare and branch", arm, "b4000100 d65f03c0", "cbz x0, 0x80028; b 0x8002c; b 0x100020; b 0x100004", 0, "", nil},
		{"test and branch", arm, "b7f80100 d65f03c0", "tbnz x0, #63, 0x80028; b 0x8002c; b 0x100020; b 0x100004", 0, "", nil},
		{"page address", arm, "b0000001 d65f03c0", "ldr x1, 0x80028; b 0x80030; =0x101000; ret; b 0x100008", 4, "", nil},
		{"landing pad", arm, "d503245f 17fffff0", "hint #0x22; b 0xfffc4; b 0x100008", 4, "", nil},
		{"signed return", arm, "d503233f 94000010", "hint #0x19; ldr x30, 0x8002c; b 0x80034; =0x100008; b 0x100044; b 0x100008", 4, "hint #0x1d", nil},
	} {
		d, err := Divert(function(c.machine, c.code), destination, trampoline)
		if err != nil {
			t.Errorf("%v, %s: %v", c.machine, c.name, err)
			continue
		}
		if got := listing(c.machine, d.Trampoline, trampoline); got != c.want || !maps.Equal(d.Moved, c.moved) {
			t.Errorf("%v, %s: got\n%s, moving %x; want\n%s", c.machine, c.name, got, d.Moved, c.want)
		}
		if got := listing(c.machine, d.Patch, d.At); d.At != entry+c.kept || !strings.HasSuffix(got, " 0x80000") {
			t.Errorf("%v, %s: the patch at %#x is %s", c.machine, c.name, d.At, got)
		}
		if got := listing(c.machine, d.Undo, destination); got != c.undo {
			t.Errorf("%v, %s: undone by %q, want %q", c.machine, c.name, got, c.undo)
		}
	}
}

func TestDivertRefuses(t *testing.T) {
	for _, c := range []struct {
		machine      elf.Machine
		code, reason string
	}{
		{elf.EM_X86_64, "53 48ffcf 90 75fa 5b c3", "jumps back"},
		{elf.EM_X86_64, "31c0 c3 | 55 53", "too short"},
		{elf.EM_X86_64, "50 ffd6 59 c3", "CALL"},
		{elf.EM_X86_64, "e310 90 90 90 c3", "JRCXZ"},
		{elf.EM_X86_64, "488b05f0ffff7f c3", "out of reach"},
		{elf.EM_X86_64, "c5fe6f05f0ffff7f c3", "out of reach"},
		{elf.EM_X86_64, "53 48ffcf 90 90 c5f877 75f6 5b c3", "jumps back"},
		{elf.EM_X86_64, "31c0 c3 | f30f1efa", "too short"},
		{elf.EM_X86_64, "31c0 90 f30f1efa c3", "indirect branch"},
		{elf.EM_X86_64, "c7f800010000 c3", "XBEGIN"},
		{elf.EM_X86_64, "f3480f1ec8 c3", "not known (f3 48 0f 1e c8)"},
		{elf.EM_X86_64, "678b0500100000 c3", "at +0 (67 8b 05 00 10 00) cannot be decoded"},
		{elf.EM_X86_64, "4883ec28 4889fb 31c0 d51801c8 c3", "at +9 (d5 18 01 c8 c3) cannot be decoded"},
		{elf.EM_X86_64, "| 90", "extent"},
		{elf.EM_AARCH64, "58000040 d65f03c0", "literal"},
		{elf.EM_AARCH64, "d503245f d1000400 b5ffffe0", "jumps back"},
		{elf.EM_AARCH64, "15ffffff", "out of reach"},
		{elf.EM_AARCH64, "d503245f", "too short"},
	} {
		if _, err := Divert(function(c.machine, c.code), destination, trampoline); err == nil || !strings.Contains(err.Error(), c.reason) {
			t.Errorf("%s: got %v, want an error with %q", c.code, err, c.reason)
		}
	}
}

func TestStub(t *testing.T) {
	for _, c := range []struct {
		machine elf.Machine
		target  uint64
		want    string
	}{
		{elf.EM_X86_64, entry, "lea [0x80080]; jmpq 0x100000"},
		{elf.EM_X86_64, 1 << 40, "lea [0x80080]; jmp [0x8000d]; =0x10000000000"},
		{elf.EM_AARCH64, entry, "adr x17, 0x80080; b 0x100000"},
		{elf.EM_AARCH64, 1 << 40, "adr x17, 0x80080; ldr x16, 0x8000c; br x16; =0x10000000000"},
	} {
		if got := listing(c.machine, Stub(c.machine, destination, destination+128, c.target), destination); got != c.want {
			t.Errorf("got %s, want %s", got, c.want)
		}
	}
}

func FuzzDivert(f *testing.F) {
	f.Add([]byte("\x48\x85\xff\x74\x10\xc3\x90\x90"), uint8(6), false)
	f.Add([]byte("\xc5\xf8\x77\xc5\xfe\x6f\x05\x00\x10\x00\x00\xc3"), uint8(12), false)
	f.Add([]byte("\x3f\x23\x03\xd5\x10\x00\x00\x94"), uint8(8), true)
	f.Fuzz(func(t *testing.T, code []byte, size uint8, isARM bool) {
		machine := map[bool]elf.Machine{false: elf.EM_X86_64, true: elf.EM_AARCH64}[isARM]
		d, err := Divert(Function{machine, entry, uint64(size), code, nil}, destination, trampoline)
		if err == nil && (len(d.Trampoline) > MaxTrampolineBytes || len(d.Patch) > MaxPatchBytes || len(d.Patch) != len(d.Original)) {
			t.Errorf("%x gives %+v", code, d)
		}
	})
}
