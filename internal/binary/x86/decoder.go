package x86

import (
	"bytes"
	"encoding/binary"
)

// decoder reads one instruction.
type decoder struct {
	Inst
	// code has zeros after the instruction, enough that no read needs a check.
	code         [maxLen + 17]byte
	at, prefixes int
	modRM        byte
}

func (d *decoder) next() byte {
	d.at++
	return d.code[d.at-1]
}

func (d *decoder) next32() int32 {
	d.at += 4
	return int32(binary.LittleEndian.Uint32(d.code[d.at-4:]))
}

func (d *decoder) has(prefix byte) bool { return bytes.IndexByte(d.code[:d.prefixes], prefix) >= 0 }

func (d *decoder) decode() (known bool) {
	for oneByteForms[d.code[d.at]] == 'p' {
		d.at++
	}
	d.prefixes = d.at
	switch first := d.code[d.at]; {
	case first == 0xc4, first == 0xc5, first == 0x62, first == 0x8f && d.code[d.at+1]&0x1f >= 8:
		known = d.vector()
	default:
		known = d.legacy()
	}
	wraps := d.RIPOffset != 0 && d.has(addressSize) // at 4 GiB, since it is relative to EIP
	return known && !wraps
}

func (d *decoder) legacy() (known bool) {
	if !d.operands(d.legacyOpcode()) {
		return false
	}
	d.Flow = legacyFlow(d.Map, d.Opcode, d.modRM)
	return !d.IsDirect() || !d.is16Bit() // Intel and AMD disagree on a branch of 16 bits
}

func (d *decoder) legacyOpcode() (form byte) {
	if d.code[d.at]&0xf0 == 0x40 {
		d.REX = d.next()
	}
	d.Opcode = d.next()
	if d.Opcode != 0x0f {
		return oneByteForms[d.Opcode]
	}
	d.Map, d.Opcode = 1, d.next()
	switch {
	case d.Opcode == 0x38:
		d.Map, d.Opcode = 2, d.next()
		return 'm'
	case d.Opcode == 0x3a:
		d.Map, d.Opcode = 3, d.next()
		return 'B'
	case d.Opcode == 0x78 && (d.has(operandSize) || d.has(repne)): // AMD's extrq and insertq
		return 'W'
	}
	return twoByteForms[d.Opcode]
}

func (d *decoder) is16Bit() bool { return d.has(operandSize) && d.REX&rexW == 0 }

// operands reads what follows the opcode.
func (d *decoder) operands(form byte) (known bool) {
	switch form {
	case 'm', 'B', 'W', 'D', 'Z':
		d.address()
	case 'r':
		d.modRM = d.next()
	case 'g':
		d.address()
		form = groupForm(d.Opcode, d.modRM)
	}
	switch form {
	case '.', 'm', 'r':
	case 'b', 'B':
		d.at++
	case 'w', 'W':
		d.at += 2
	case 'e':
		d.at += 3
	case 'D':
		d.at += 4
	case 'z', 'Z', 'v':
		switch {
		case form == 'v' && d.REX&rexW != 0:
			d.at += 8
		case d.is16Bit():
			d.at += 2
		default:
			d.at += 4
		}
	case 'a':
		d.at += 8
		if d.has(addressSize) {
			d.at -= 4
		}
	case 'j':
		d.distance = int32(int8(d.next()))
	case 'J':
		d.distance = d.next32()
	default:
		return false
	}
	return true
}

// address reads a ModRM byte, and the SIB byte and displacement that it calls for.
func (d *decoder) address() {
	d.modRM = d.next()
	mod, base := d.modRM>>6, d.modRM&7
	if mod == 0 && base == 5 {
		d.RIPOffset = d.at
		d.distance = d.next32()
		return
	}
	if mod != 3 && base == 4 {
		base = d.next() & 7
	}
	if mod == 1 {
		d.at++
	} else if mod == 2 || mod == 0 && base == 5 {
		d.at += 4
	}
}
