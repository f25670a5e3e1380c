package usdt

import (
	"debug/elf"
	"fmt"
	"slices"
	"strconv"
	"strings"
)

// maxArgs is the most that sys/sdt.h allows.
const maxArgs = 12

// Kind says where an argument is.
type Kind uint8

const (
	Constant Kind = iota // it is Value
	Register             // in the low Size bytes of Register
	Memory               // at the address Register + Value
)

// Arg locates one argument of a probe.
type Arg struct {
	Kind     Kind
	Register int   // the DWARF number
	Value    int64 // the constant or the displacement
	Size     int   // in bytes
	Signed   bool
}

// parseArgs reads a list such as "8@%rdi -4@16(%rsp)" or "8@x0 -4@[sp, 16]".
func parseArgs(machine elf.Machine, list string) ([]Arg, error) {
	var args []Arg
	for _, text := range splitArgs(list) {
		if len(args) == maxArgs {
			return nil, fmt.Errorf("it has more than %d arguments", maxArgs)
		}
		arg, ok := parseArg(machine, text)
		if !ok {
			return nil, fmt.Errorf("argument %d, %.64q, is not a constant, a register or a register plus an offset: "+
				"pass the probe a local variable", len(args)+1, text)
		}
		args = append(args, arg)
	}
	return args, nil
}

// splitArgs cuts at spaces, but for those after a comma within an operand.
func splitArgs(list string) []string {
	return strings.Fields(strings.ReplaceAll(list, ", ", ","))
}

func parseArg(machine elf.Machine, text string) (arg Arg, ok bool) {
	size, operand, sized := strings.Cut(text, "@")
	if !sized {
		size, operand = "8", text
	}
	switch machine {
	case elf.EM_X86_64:
		arg, ok = parseX86Operand(operand)
	case elf.EM_AARCH64:
		arg, ok = parseARM64Operand(operand)
	}
	size, arg.Signed = strings.CutPrefix(size, "-")
	arg.Size, _ = strconv.Atoi(size)
	return arg, ok && slices.Contains([]int{1, 2, 4, 8}, arg.Size)
}

func parseNumber(text string) (int64, bool) {
	if value, err := strconv.ParseInt(text, 0, 64); err == nil {
		return value, true
	}
	value, err := strconv.ParseUint(text, 0, 64)
	return int64(value), err == nil
}

// x86Registers is in DWARF order, with the names of each register's low 8, 4, 2 and 1 bytes.
var x86Registers = [][4]string{
	{"%rax", "%eax", "%ax", "%al"}, {"%rdx", "%edx", "%dx", "%dl"},
	{"%rcx", "%ecx", "%cx", "%cl"}, {"%rbx", "%ebx", "%bx", "%bl"},
	{"%rsi", "%esi", "%si", "%sil"}, {"%rdi", "%edi", "%di", "%dil"},
	{"%rbp", "%ebp", "%bp", "%bpl"}, {"%rsp", "%esp", "%sp", "%spl"},
	{"%r8", "%r8d", "%r8w", "%r8b"}, {"%r9", "%r9d", "%r9w", "%r9b"},
	{"%r10", "%r10d", "%r10w", "%r10b"}, {"%r11", "%r11d", "%r11w", "%r11b"},
	{"%r12", "%r12d", "%r12w", "%r12b"}, {"%r13", "%r13d", "%r13w", "%r13b"},
	{"%r14", "%r14d", "%r14w", "%r14b"}, {"%r15", "%r15d", "%r15w", "%r15b"},
}

func parseX86Operand(operand string) (Arg, bool) {
	if number, isConstant := strings.CutPrefix(operand, "$"); isConstant {
		value, ok := parseNumber(number)
		return Arg{Kind: Constant, Value: value}, ok
	}
	if displacement, base, isMemory := strings.Cut(operand, "("); isMemory {
		value, ok := parseNumber(displacement)
		register := slices.IndexFunc(x86Registers, func(names [4]string) bool { return names[0]+")" == base })
		return Arg{Kind: Memory, Register: register, Value: value}, (ok || displacement == "") && register >= 0
	}
	register := slices.IndexFunc(x86Registers, func(names [4]string) bool { return slices.Contains(names[:], operand) })
	return Arg{Kind: Register, Register: register}, register >= 0
}

func parseARM64Operand(operand string) (Arg, bool) {
	if operand == "xzr" || operand == "wzr" {
		return Arg{Kind: Constant}, true
	}
	if value, ok := parseNumber(strings.TrimPrefix(operand, "#")); ok {
		return Arg{Kind: Constant, Value: value}, true
	}
	if address, isMemory := strings.CutPrefix(operand, "["); isMemory {
		address, closed := strings.CutSuffix(address, "]")
		base, displacement, displaced := strings.Cut(address, ",")
		register, known := arm64Register(base)
		value, ok := parseNumber(strings.TrimPrefix(displacement, "#"))
		return Arg{Kind: Memory, Register: register, Value: value}, closed && known && (ok || !displaced)
	}
	register, known := arm64Register(operand)
	return Arg{Kind: Register, Register: register}, known
}

func arm64Register(name string) (int, bool) {
	const sp = 31
	if name == "sp" {
		return sp, true
	}
	if !strings.HasPrefix(name, "x") && !strings.HasPrefix(name, "w") {
		return 0, false
	}
	number, err := strconv.ParseUint(name[1:], 10, 8)
	return int(number), err == nil && number < sp
}
