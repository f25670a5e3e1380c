package cfi

import "bytes"

// Pointer encodings (DW_EH_PE_*): the low half gives the format, the high half what it is added to.
const (
	encodingAbsolute = 0x00
	encodingULEB     = 0x01
	encodingUint16   = 0x02
	encodingUint32   = 0x03
	encodingUint64   = 0x04
	encodingSLEB     = 0x09
	encodingInt16    = 0x0a
	encodingInt32    = 0x0b
	encodingInt64    = 0x0c
	encodingFormat   = 0x0f
	encodingPCRel    = 0x10
	encodingDataRel  = 0x30
)

// reader decodes DWARF's primitives. After a bad read it is empty and failed, and gives zeros.
type reader struct {
	data   []byte
	addr   uint64 // of data[0]
	failed bool
}

func (r *reader) fail() { r.data, r.failed = nil, true }

func (r *reader) bytes(n uint64) []byte {
	if n > uint64(len(r.data)) {
		r.fail()
		return nil
	}
	taken := r.data[:n]
	r.data, r.addr = r.data[n:], r.addr+n
	return taken
}

func (r *reader) byte() byte { return byte(r.uint(1)) }

func (r *reader) uint(size uint64) (n uint64) {
	for i, b := range r.bytes(size) {
		n |= uint64(b) << (8 * i)
	}
	return n
}

func (r *reader) int(size uint64) int64 { return signExtend(r.uint(size), 8*size) }

func signExtend(n, bits uint64) int64 { return int64(n<<(64-bits)) >> (64 - bits) }

func (r *reader) leb() (n, bits uint64) {
	for {
		b := r.byte()
		n |= uint64(b&0x7f) << bits
		bits += 7
		if b < 0x80 {
			return n, min(bits, 64)
		}
	}
}

func (r *reader) uleb() uint64 {
	n, _ := r.leb()
	return n
}

func (r *reader) sleb() int64 { return signExtend(r.leb()) }

func (r *reader) block() []byte { return r.bytes(r.uleb()) }

func (r *reader) string() []byte {
	text, _, _ := bytes.Cut(r.data, []byte{0})
	r.bytes(uint64(len(text)) + 1)
	return text
}

func (r *reader) pointer(encoding byte) (base uint64) {
	switch encoding &^ encodingFormat {
	case encodingAbsolute:
	case encodingPCRel:
		base = r.addr
	default:
		r.fail()
	}
	switch encoding & encodingFormat {
	case encodingAbsolute, encodingUint64, encodingInt64:
		return base + r.uint(8)
	case encodingULEB:
		return base + r.uleb()
	case encodingUint16:
		return base + r.uint(2)
	case encodingUint32:
		return base + r.uint(4)
	case encodingSLEB:
		return base + uint64(r.sleb())
	case encodingInt16:
		return base + uint64(r.int(2))
	case encodingInt32:
		return base + uint64(r.int(4))
	}
	r.fail()
	return 0
}
