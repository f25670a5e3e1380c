package recipe

import (
	"encoding/binary"
	"io"
)

// Run follows an assembled program here and now, for what a sample could not save. No hash counts as
// seen, both pointers are zero, the first variables start as given,
// and only each Copy's limit bounds the output.
func Run(program []byte, memory io.ReaderAt, start ...uint64) (output Output) {
	var v [variables]uint64
	copy(v[:], start)
	read := func(address, length uint64) []byte {
		data := make([]byte, length)
		n, _ := memory.ReadAt(data, int64(address))
		return data[:n]
	}
	for next, steps := 0, 0; next < len(program)/instructionBytes && steps < MaxSteps; steps++ {
		in := program[next*instructionBytes:]
		a, b, c, value, jump := &v[in[1]], v[in[2]], v[in[3]], binary.LittleEndian.Uint64(in[8:]), false
		switch op(in[0]) {
		case opSet:
			*a = value
		case opThreadPointer, opStackPointer:
			*a = 0
		case opOffset:
			*a = b + value
		case opAdd:
			*a += b
		case opSubtract:
			*a -= b
		case opAnd:
			*a = b & value
		case opShift:
			if *a = b << (value & 63); int64(value) < 0 {
				*a = b >> (-value & 63)
			}
		case opLoad:
			word := Output(read(b+value, 8))
			*a, _ = word.Word()
		case opEmit:
			output = binary.LittleEndian.AppendUint64(output, *a)
		case opCopy:
			data := read(b, min(c, value))
			output = binary.LittleEndian.AppendUint64(output, uint64(len(data)))
			output = append(output, padded(data)...)
		case opDigest:
			*a = mix(*a, c)
			if data := read(b, min(c, MaxDigestBytes)); uint64(len(data)) == min(c, MaxDigestBytes) {
				for data = padded(data); len(data) > 0; data = data[8:] {
					*a = mix(*a, binary.LittleEndian.Uint64(data))
				}
			}
		case opJump:
			jump = true
		case opJumpEqual:
			jump = *a == value
		case opJumpBelow:
			jump = *a < b
		case opJumpSeen:
			output = binary.LittleEndian.AppendUint64(output, 0)
		}
		if next++; jump {
			next = int(binary.LittleEndian.Uint32(in[4:]))
		}
	}
	return output
}

func padded(data []byte) []byte { return append(data, make([]byte, -len(data)&7)...) }

func mix(hash, word uint64) uint64 {
	hash = (hash ^ word) * 0x9e3779b97f4a7c15
	return hash ^ hash>>32
}
