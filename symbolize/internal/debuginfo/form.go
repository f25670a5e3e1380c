package debuginfo

// form is the encoding of an attribute (DWARF 5, section 7.5.6).
type form uint32

const (
	formAddr          form = 0x01
	formBlock2        form = 0x03
	formBlock4        form = 0x04
	formData2         form = 0x05
	formData4         form = 0x06
	formData8         form = 0x07
	formString        form = 0x08
	formBlock         form = 0x09
	formBlock1        form = 0x0a
	formData1         form = 0x0b
	formFlag          form = 0x0c
	formSdata         form = 0x0d
	formStrp          form = 0x0e
	formUdata         form = 0x0f
	formRefAddr       form = 0x10
	formRef1          form = 0x11
	formRef2          form = 0x12
	formRef4          form = 0x13
	formRef8          form = 0x14
	formRefUdata      form = 0x15
	formIndirect      form = 0x16
	formSecOffset     form = 0x17
	formExprloc       form = 0x18
	formFlagPresent   form = 0x19
	formStrx          form = 0x1a
	formAddrx         form = 0x1b
	formRefSup4       form = 0x1c
	formStrpSup       form = 0x1d
	formData16        form = 0x1e
	formLineStrp      form = 0x1f
	formRefSig8       form = 0x20
	formImplicitConst form = 0x21
	formLoclistx      form = 0x22
	formRnglistx      form = 0x23
	formRefSup8       form = 0x24
	formStrx1         form = 0x25
	formStrx2         form = 0x26
	formStrx3         form = 0x27
	formStrx4         form = 0x28
	formAddrx1        form = 0x29
	formAddrx2        form = 0x2a
	formAddrx3        form = 0x2b
	formAddrx4        form = 0x2c
	formGNUAddrIndex  form = 0x1f01
	formGNUStrIndex   form = 0x1f02
	formGNURefAlt     form = 0x1f20
	formGNUStrpAlt    form = 0x1f21
)

// value is an attribute as it was encoded; what it points to is read only on demand.
type value struct {
	form   form
	number uint64 // for a string or an expression in place, where it starts
}

func (v value) present() bool { return v.form != 0 }

// encoding is what the header of a unit or a line program says about its values.
type encoding struct{ version, offsetBytes uint64 }

func (c *cursor) value(f form, e encoding) value {
	if f == formIndirect {
		f = form(c.uleb())
	}
	v := value{form: f}
	switch f {
	case formFlagPresent, formImplicitConst:
	case formData1, formFlag, formRef1, formStrx1, formAddrx1:
		v.number = c.uint(1)
	case formData2, formRef2, formStrx2, formAddrx2:
		v.number = c.uint(2)
	case formStrx3, formAddrx3:
		v.number = c.uint(3)
	case formData4, formRef4, formRefSup4, formStrx4, formAddrx4:
		v.number = c.uint(4)
	case formAddr, formData8, formRef8, formRefSig8, formRefSup8:
		v.number = c.uint(8)
	case formStrp, formSecOffset, formStrpSup, formLineStrp, formGNURefAlt, formGNUStrpAlt:
		v.number = c.uint(e.offsetBytes)
	case formRefAddr:
		if e.version == 2 {
			e.offsetBytes = addressBytes
		}
		v.number = c.uint(e.offsetBytes)
	case formUdata, formRefUdata, formStrx, formAddrx, formLoclistx, formRnglistx, formGNUAddrIndex, formGNUStrIndex:
		v.number = c.uleb()
	case formSdata:
		v.number = uint64(c.sleb())
	case formString:
		v.number = c.pos
		c.string(0)
	case formBlock1:
		v.number = c.pos
		c.skip(c.uint(1))
	case formBlock2:
		c.skip(c.uint(2))
	case formBlock4:
		c.skip(c.uint(4))
	case formBlock, formExprloc:
		v.number = c.pos
		c.skip(c.uleb())
	case formData16:
		c.skip(16)
	default:
		c.malformed()
	}
	return v
}

// text reads a string value that was found in the given section.
func (u *unit) text(v value, foundIn *section) string {
	var c cursor
	switch v.form {
	case formString:
		c = foundIn.at(v.number)
	case formStrp:
		c = u.str.at(v.number)
	case formLineStrp:
		c = u.lineStr.at(v.number)
	case formStrx, formStrx1, formStrx2, formStrx3, formStrx4, formGNUStrIndex:
		c = u.str.at(u.strOffsets.element(u.root.strOffsetsBase.number, v.number, u.offsetBytes))
	case formGNUStrpAlt:
		if u.data.supplement == nil {
			return ""
		}
		c = u.data.supplement.str.at(v.number)
	default:
		return ""
	}
	return c.string(maxStringBytes)
}

func (u *unit) address(v value) (addr uint64, isAddress bool) {
	switch v.form {
	case formAddr:
		return v.number, true
	case formAddrx, formAddrx1, formAddrx2, formAddrx3, formAddrx4, formGNUAddrIndex:
		return u.indexedAddress(v.number), true
	}
	return 0, false
}

func (u *unit) indexedAddress(index uint64) uint64 {
	return u.addr.element(u.root.addrBase.number, index, addressBytes)
}

func (s *section) element(base, index, size uint64) uint64 {
	c := s.at(base + index*size)
	return c.uint(size)
}

// follow returns the unit and the offset that a reference leads to; no unit if that is not at hand.
func (u *unit) follow(v value) (*unit, uint64) {
	switch v.form {
	case formRef1, formRef2, formRef4, formRef8, formRefUdata:
		return u, u.start + v.number
	case formRefAddr:
		if u.start <= v.number && v.number < u.entries.end {
			return u, v.number
		}
		return u.unitAround(v.number), v.number
	case formGNURefAlt:
		if u.data.supplement != nil {
			return u.data.supplement.unitAround(v.number), v.number
		}
	}
	return nil, 0
}
