package x86

import (
	"encoding/hex"
	"flag"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"golang.org/x/arch/x86/x86asm"

	"github.com/allocprof/allocprof/internal/testenv"
)

var moreFiles = flag.String("files", "", "more ELF files to compare with objdump, separated by spaces")

// listed is an instruction as objdump reads it.
type listed struct {
	addr uint64
	code []byte
	// text has no prefixes, and is in Intel's syntax.
	text string
}

var prefixName = regexp.MustCompile(`^(rex(\.[WRXB]+)?|data16|addr32|[c-gs]s|lock|repn?z?|bnd|notrack|xacquire|xrelease|\{e?vex\})$`)

func objdump(t *testing.T, args ...string) (listing []listed) {
	args = append([]string{"-Mintel,intel64", "--insn-width=16"}, args...)
	for line := range strings.Lines(testenv.Run(t, "x86_64-linux-gnu-objdump", args...)) {
		label, rest, _ := strings.Cut(strings.TrimSpace(line), ":\t")
		addr, err := strconv.ParseUint(label, 16, 64)
		digits, text, isCode := strings.Cut(rest, "\t")
		if err != nil || !isCode {
			continue
		}
		code, err := hex.DecodeString(strings.ReplaceAll(digits, " ", ""))
		if err != nil {
			t.Fatal(err)
		}
		for word, rest, _ := strings.Cut(text, " "); prefixName.MatchString(word); word, rest, _ = strings.Cut(text, " ") {
			text = rest
		}
		if code[0] == 0x9b && len(code) > 1 { // objdump joins fwait to the instruction after it
			listing = append(listing, listed{addr, code[:1], "fwait"})
			addr, code = addr+1, code[1:]
		}
		listing = append(listing, listed{addr, code, text})
	}
	return listing
}

// isValid is false of what objdump takes for no instruction, or for prefixes alone.
func (l listed) isValid() bool {
	return l.text != "" && l.text[0] != '.' && !strings.Contains(l.text, "(bad)")
}

func (l listed) fields() (name, operands string) {
	name, operands, _ = strings.Cut(l.text, " ")
	return name, strings.TrimSpace(operands)
}

// address reads the address that text starts with.
func address(text string) (addr uint64, ok bool) {
	word, _, _ := strings.Cut(text, " ")
	addr, err := strconv.ParseUint(strings.TrimPrefix(word, "0x"), 16, 64)
	return addr, err == nil
}

var flowsByName = map[string]Flow{
	"ret": Return, "retw": Return, "syscall": Syscall, "sysenter": Syscall,
	"int": Trap, "int1": Trap, "int3": Trap, "hlt": Trap, "ud0": Trap, "ud1": Trap, "ud2": Trap,
	"retf": Far, "retfw": Far, "retfq": Far, "iret": Far, "iretw": Far, "iretq": Far, "uiret": Far,
	"sysretd": Far, "sysretq": Far, "sysexitd": Far, "sysexitq": Far,
}

func (l listed) flow() Flow {
	name, operands := l.fields()
	_, isDirect := address(operands)
	isCall, isJump := name == "call", name == "jmp"
	switch {
	case (isCall || isJump) && (strings.HasPrefix(operands, "FWORD") || strings.HasPrefix(operands, "DWORD") || strings.HasPrefix(operands, "TBYTE")):
		return Far
	case isCall && isDirect:
		return Call
	case isCall:
		return IndirectCall
	case isJump && isDirect:
		return Jump
	case isJump:
		return IndirectJump
	case name[0] == 'j', strings.HasPrefix(name, "loop"), name == "xbegin":
		return Branch
	}
	return flowsByName[name]
}

var generalRegisters = map[string]x86asm.Reg{}

func init() {
	for i := range x86asm.Reg(16) {
		whole := x86asm.RAX + i
		generalRegisters[strings.ToLower(whole.String())] = whole
		generalRegisters[strings.Replace(strings.ToLower((x86asm.EAX+i).String()), "l", "d", 1)] = whole
	}
}

// vectorWrites goes by Intel's syntax, in which the destination comes first.
func (l listed) vectorWrites() (written [2]x86asm.Reg) {
	name, text := l.fields()
	text, _, _ = strings.Cut(text, " #")
	operands := strings.Split(strings.TrimSpace(text), ",")
	switch {
	case strings.HasPrefix(name, "vpcmp") && strings.Contains(name, "stri"):
		written[0] = x86asm.RCX
	case strings.HasPrefix(name, "cmp") && strings.HasSuffix(name, "xadd"):
		written[0] = generalRegisters[operands[1]]
	case name == "mulx":
		written[0], written[1] = generalRegisters[operands[0]], generalRegisters[operands[1]]
	case name != "lwpins" && name != "lwpval":
		written[0] = generalRegisters[operands[0]]
	}
	return written
}

// compare says how in differs from objdump's reading.
func (l listed) compare(in Inst) error {
	_, operands := l.fields()
	_, comment, isRelative := strings.Cut(operands, "# ")
	if isRelative {
		operands = comment
	}
	target, _ := address(operands)
	switch {
	case in.Len != len(l.code):
		return fmt.Errorf("the length is %d", in.Len)
	case in.Flow != l.flow():
		return fmt.Errorf("the flow is %d", in.Flow)
	case isRelative != (in.RIPOffset != 0):
		return fmt.Errorf("the displacement from RIP is at %d", in.RIPOffset)
	case (isRelative || in.IsDirect()) && in.Target(l.addr) != target:
		return fmt.Errorf("the target is %#x", in.Target(l.addr))
	case isRelative && l.addr+uint64(in.Len)+uint64(displacement(l.code, in)) != target:
		return fmt.Errorf("the displacement is not at %d", in.RIPOffset)
	case in.Encoding != Legacy && in.VectorWrites != l.vectorWrites() && !strings.HasPrefix(l.text, "llwpcb"):
		return fmt.Errorf("it writes %v", in.VectorWrites)
	}
	return nil
}

// tally counts the instructions of a listing that objdump knows.
type tally struct{ all, vector, relative, direct, unnamed, unknown, wrong int }

func check(t *testing.T, listing []listed) (n tally) {
	const maxShown = 10
	for _, l := range listing {
		if !l.isValid() {
			continue
		}
		n.all++
		// More bytes follow, so that a length that is too great is wrong and not unknown.
		in, err := Decode(slices.Concat(l.code, make([]byte, maxLen)))
		if err != nil {
			if n.unknown++; n.unknown <= maxShown {
				t.Logf("%#x: %x, %s: %v", l.addr, l.code, l.text, err)
			}
			continue
		}
		if err := l.compare(in); err != nil {
			if n.wrong++; n.wrong <= maxShown {
				t.Errorf("%#x: %x, %s: %v", l.addr, l.code, l.text, err)
			}
		}
		if in.Encoding != Legacy {
			n.vector++
		} else if in.Op == 0 {
			n.unnamed++
		}
		if in.IsDirect() {
			n.direct++
		} else if in.RIPOffset != 0 {
			n.relative++
		}
	}
	t.Logf("%+v", n)
	return n
}

func TestLibrariesAgreeWithObjdump(t *testing.T) {
	paths := strings.Fields(*moreFiles)
	for _, name := range []string{"libc.so.6", "libm.so.6", "libmvec.so.1", "libstdc++.so.6", "libjemalloc.so.2", "libtcmalloc_minimal.so.4"} {
		paths = append(paths, strings.TrimSpace(testenv.Run(t, "x86_64-linux-gnu-gcc", "-print-file-name="+name)))
	}
	for _, path := range paths {
		t.Run(filepath.Base(path), func(t *testing.T) {
			t.Parallel()
			if n := check(t, objdump(t, "-d", path)); n.unknown > 0 || n.relative == 0 || n.direct == 0 {
				t.Error("want no unknown instruction, and some with addresses")
			}
		})
	}
}

// Libraries use only some of the instruction set, so this tries every opcode of every map.
func TestOpcodesAgreeWithObjdump(t *testing.T) {
	var heads [][]byte
	for _, prefix := range []string{"", "\x48", "\x66", "\x66\x48", "\x67", "\xf2", "\xf3"} {
		for _, escape := range []string{"", "\x0f", "\x0f\x38", "\x0f\x3a"} {
			heads = append(heads, []byte(prefix+escape))
		}
	}
	for pp := range byte(4) {
		heads = append(heads, []byte{0xc5, 0xf8 | pp}, []byte{0xc5, 0x4c | pp})
		for _, opcodeMap := range []byte{1, 2, 3} {
			heads = append(heads, []byte{0xc4, 0x40 | opcodeMap, 0x78 | pp}, []byte{0xc4, 0xe0 | opcodeMap, 0xa8 | pp})
		}
		for _, opcodeMap := range []byte{1, 2, 3, 5, 6} {
			heads = append(heads, []byte{0x62, 0x50 | opcodeMap, 0x7c | pp, 0x08}, []byte{0x62, 0xf0 | opcodeMap, 0xfc | pp, 0x48})
		}
	}
	for _, opcodeMap := range []byte{8, 9, 10} {
		heads = append(heads, []byte{0x8f, 0xe0 | opcodeMap, 0x78})
	}

	// Each stands in a slot of its own. Whatever objdump makes of it, the prefixes that fill the slot
	// bring it back into step at the nop.
	const slotBytes = 20
	var code []byte
	for _, head := range heads {
		for opcode := range 256 {
			for _, modRM := range []string{"\x05", "\x54\x24", "\x24\x25", "\xc9", "\xf8"} {
				slot := slices.Concat(head, []byte{byte(opcode)}, []byte(modRM))
				code = append(code, slot...)
				code = append(code, strings.Repeat("\x26", slotBytes-1-len(slot))+"\x90"...)
			}
		}
	}
	path := filepath.Join(t.TempDir(), "code")
	if err := os.WriteFile(path, code, 0o600); err != nil {
		t.Fatal(err)
	}
	listing := slices.DeleteFunc(objdump(t, "-D", "-bbinary", "-mi386:x86-64", path), func(l listed) bool { return l.addr%slotBytes != 0 })
	// The few unknown ones are branches of 16 bits, and addresses relative to EIP.
	if n := check(t, listing); len(listing) != len(code)/slotBytes || n.vector < 5000 || n.unknown > n.all/25 {
		t.Errorf("%d of %d slots are listed; want all, with 5,000 vector instructions and under 4%% unknown", len(listing), len(code)/slotBytes)
	}
}
