package x86

import "golang.org/x/arch/x86/x86asm"

// vector reads a VEX, EVEX or XOP instruction.
func (d *decoder) vector() (known bool) {
	// The two bytes after the escape are laid out alike in all three: RXBmmmmm and WvvvvLpp.
	escape, first := d.next(), d.next()
	var second byte
	switch escape {
	case 0xc5: // the short form of VEX: RvvvvLpp
		d.Encoding, d.Map = VEX, 1
		first, second = first|0x7f, first
	case 0xc4:
		d.Encoding, d.Map, second = VEX, first&0x1f, d.next()
	case 0x8f:
		d.Encoding, d.Map, second = XOP, first&0x1f, d.next()
	case 0x62:
		d.Encoding, d.Map, second = EVEX, first&7, d.next()
		d.at++
	}
	d.Opcode = d.next()
	if d.has(operandSize) || d.has(lock) || d.has(repne) || d.has(rep) {
		return false
	}
	known = d.operands(vectorForm(d.Encoding, d.Map, d.Opcode))
	d.VectorWrites = d.vectorWrites(first, second)
	return known
}

// vectorForm gives the form of a VEX, EVEX or XOP opcode. In all maps but the first there is only one.
func vectorForm(encoding Encoding, opcodeMap, opcode byte) byte {
	switch {
	case encoding == XOP && opcodeMap <= 10:
		return "BmD"[opcodeMap-8]
	case encoding == VEX && opcodeMap == 1 && opcode == 0x77: // vzeroupper and vzeroall
		return '.'
	case opcodeMap == 3, opcodeMap == 1 && twoByteForms[opcode] == 'B':
		return 'B'
	case opcodeMap == 1, opcodeMap == 2, encoding == EVEX && (opcodeMap == 5 || opcodeMap == 6):
		return 'm'
	}
	return 'x'
}

// vectorWrites knows the few instructions of these encodings whose result is in a general register.
func (d *decoder) vectorWrites(first, second byte) [2]x86asm.Reg {
	// R, B and vvvv are stored inverted.
	reg := x86asm.RAX + x86asm.Reg(^first>>4&8|extension(d.modRM))
	vvvv := x86asm.RAX + x86asm.Reg(^second>>3&0xf)
	var rm x86asm.Reg
	if d.modRM >= 0xc0 {
		rm = x86asm.RAX + x86asm.Reg(^first>>2&8|d.modRM&7)
	}
	isScalar := second&3 >= 2 // pp stands for f3 or f2
	code := int(d.Map)<<8 | int(d.Opcode)
	switch code {
	case 0x12c, 0x12d, 0x178, 0x179, 0x52c, 0x52d, 0x56c, 0x56d, 0x578, 0x579: // conversions to integers
		if isScalar {
			return [2]x86asm.Reg{reg}
		}
	case 0x17e, 0x57e: // vmovd, vmovq, vmovw
		if !isScalar {
			return [2]x86asm.Reg{rm}
		}
	case 0x150, 0x193, 0x1c5, 0x1d7, // vmovmskps, kmov, vpextrw, vpmovmskb
		0x2f2, 0x2f5, 0x2f7, 0x3f0, 0xa10: // andn, bzhi, pdep, pext, bextr, shifts, rorx
		return [2]x86asm.Reg{reg}
	case 0x2f3, 0x901, 0x902: // blsr and the like
		return [2]x86asm.Reg{vvvv}
	case 0x2f6: // mulx
		return [2]x86asm.Reg{reg, vvvv}
	case 0x314, 0x315, 0x316, 0x317, 0x912: // vpextr, vextractps, slwpcb
		return [2]x86asm.Reg{rm}
	case 0x361, 0x363: // vpcmpestri, vpcmpistri
		return [2]x86asm.Reg{x86asm.RCX}
	}
	if code&^0xf == 0x2e0 { // cmpccxadd
		return [2]x86asm.Reg{reg}
	}
	return [2]x86asm.Reg{}
}
