package x86

const (
	operandSize = 0x66
	addressSize = 0x67
	lock        = 0xf0
	repne       = 0xf2
	rep         = 0xf3

	rexW = 8
)

// A form is a letter that says what follows an opcode, after the opcode maps in appendix A of
// Intel's manual, volume 2.
//
//	.        nothing
//	b w e    an immediate of 1, 2 or 3 bytes
//	z        an immediate of 4 bytes, or 2 by the operand size
//	v        the same, or 8 with REX.W
//	a        an absolute address
//	j J      a branch's distance, of 1 or 4 bytes
//	m        ModRM
//	r        ModRM that names registers whatever its mode
//	B W D Z  ModRM, then an immediate of 1, 2 or 4 bytes, or as z
//	g        ModRM, on which the rest depends: see groupForm
//	p        it is a legacy prefix
//	x        it is invalid, unknown, or an escape that is out of place
const (
	oneByteForms = "" +
		"mmmmbzxxmmmmbzxx" + // 00
		"mmmmbzxxmmmmbzxx" + // 10
		"mmmmbzpxmmmmbzpx" + // 20
		"mmmmbzpxmmmmbzpx" + // 30
		"xxxxxxxxxxxxxxxx" + // 40
		"................" + // 50
		"xxxmppppzZbB...." + // 60
		"jjjjjjjjjjjjjjjj" + // 70
		"BZxBmmmmmmmmmgmg" + // 80
		"..........x....." + // 90
		"aaaa....bz......" + // a0
		"bbbbbbbbvvvvvvvv" + // b0
		"BBw.xxgge.w..bx." + // c0
		"mmmmxxx.mmmmmmmm" + // d0
		"jjjjbbbbJJxj...." + // e0
		"p.pp..gg......gg" //   f0

	twoByteForms = "" +
		"mmmmx.....x.xm.B" + // 00
		"mmmmmmmmmmmmmmmm" + // 10
		"rrrrxxxxmmmmmmmm" + // 20
		"......x.xxxxxxxx" + // 30
		"mmmmmmmmmmmmmmmm" + // 40
		"mmmmmmmmmmmmmmmm" + // 50
		"mmmmmmmmmmmmmmmm" + // 60
		"BBBBmmm.mmxxmmmm" + // 70
		"JJJJJJJJJJJJJJJJ" + // 80
		"mmmmmmmmmmmmmmmm" + // 90
		"...mBmmm...mBmmm" + // a0
		"mmmmmmmmmmBmmmmm" + // b0
		"mmBmBBBm........" + // c0
		"mmmmmmmmmmmmmmmm" + // d0
		"mmmmmmmmmmmmmmmm" + // e0
		"mmmmmmmmmmmmmmmm" //   f0
)

// extension is the field of ModRM that tells the members of an opcode's group apart.
func extension(modRM byte) byte { return modRM >> 3 & 7 }

// groupForm gives the form of a one-byte opcode whose form is g.
func groupForm(opcode, modRM byte) byte {
	switch member, isRegister := extension(modRM), modRM >= 0xc0; {
	case opcode == 0xc7 && modRM == 0xf8: // xbegin
		return 'J'
	case opcode == 0xc6 && (member == 0 || modRM == 0xf8), opcode == 0xf6 && member < 2:
		return 'B'
	case opcode == 0xc7 && member == 0, opcode == 0xf7 && member < 2:
		return 'Z'
	case opcode == 0xff && (member == 3 || member == 5) && isRegister:
		return 'x'
	case opcode == 0x8d && !isRegister, opcode == 0x8f && member == 0, opcode == 0xf6, opcode == 0xf7,
		opcode == 0xfe && member < 2, opcode == 0xff && member < 7:
		return 'm'
	}
	return 'x'
}

// legacyFlow gives the control flow of a legacy instruction. No other kind branches.
func legacyFlow(opcodeMap, opcode, modRM byte) Flow {
	switch code := int(opcodeMap)<<8 | int(opcode); {
	case code&^0xf == 0x70, code&^0xf == 0x180, code&^3 == 0xe0, code == 0xc7 && modRM == 0xf8: // jcc, loop, jrcxz, xbegin
		return Branch
	case code == 0xe9, code == 0xeb:
		return Jump
	case code == 0xe8:
		return Call
	case code == 0xff:
		return [8]Flow{2: IndirectCall, 3: Far, 4: IndirectJump, 5: Far}[extension(modRM)]
	case code == 0xc2, code == 0xc3:
		return Return
	case code == 0x105, code == 0x134: // syscall, sysenter
		return Syscall
	case code == 0xcc, code == 0xcd, code == 0xf1, code == 0xf4, code == 0x10b, code == 0x1b9, code == 0x1ff: // int, hlt, ud
		return Trap
	case code == 0xca, code == 0xcb, code == 0xcf, code == 0x107, code == 0x135, code == 0x101 && modRM == 0xec: // lret, iret, sysret, sysexit, uiret
		return Far
	}
	return Next
}
