package hotspot

import (
	"path"
	"slices"
	"strings"
	"time"
	"unicode/utf16"
)

// methodLifetime is how long a method is used before it is read again. An agent that redefines
// a class frees its old methods, and no counter shows that.
const methodLifetime = uint64(time.Second)

// method is a Java method, as it was read.
type method struct {
	function, file  string
	code, codeBytes uint64 // its bytecodes
	lines           stream
	native          bool
	// hidden methods are the glue of lambdas and method handles, which Java's own traces leave out.
	hidden bool
	// permanent says that its class cannot be unloaded.
	permanent bool
	// The times of the first and the latest reading.
	since, checked uint64
}

func (m *method) contains(bcp uint64) bool { return bcp-m.code < m.codeBytes }

func (m *method) size() int { return len(m.function) + len(m.file) + len(m.lines.data) }

// methodAt returns the method that was at addr at the time of a sample, or nil if that is not certain.
func (v *vm) methodAt(addr, sampled uint64) *method {
	known := v.methods[addr]
	if known != nil && v.vouches(known, sampled) && (v.now() < known.checked+methodLifetime || v.ended) {
		return known
	}
	m := v.readMethod(addr)
	v.observe() // after the reading, so that it covers an unloading in the middle of it
	if m == nil {
		if v.ended && known != nil && v.vouches(known, sampled) {
			return known
		}
		return nil
	}
	m.checked = v.observed
	m.since = m.checked
	if known != nil && known.permanent && known.function == m.function {
		m.since = known.since
	}
	certain := v.vouches(m, sampled)
	// What is not certain may be the remains of an unloaded class, and must not be kept.
	if certain || m.permanent {
		if known == nil || known.size() < m.size() {
			v.makeRoom(m.size())
		}
		v.methods[addr] = m
	}
	if !certain {
		return nil
	}
	return m
}

// vouches reports whether m's address cannot have held another method at the time of a sample.
func (v *vm) vouches(m *method, sampled uint64) bool {
	if m.permanent {
		return m.since <= sampled || !v.unloads.movedAfter(sampled)
	}
	return !v.unloads.movedAfter(min(sampled, m.checked))
}

// readMethod returns nil unless addr leads to a class by pointers that agree with each other.
func (v *vm) readMethod(addr uint64) *method {
	const (
		accessNative = 0x100
		hasLines     = 1
		// The JVM's tables have the first of these, in Method. They omit the second, in ConstMethod.
		hiddenTo20, hiddenFrom21 = 1 << 3, 1 << 12
		maxLineBytes             = 64 << 10
	)
	l := v.layout
	header := v.read(addr, l.method.size)
	constAddr := header.word(l.method.constMethod)
	constant := v.read(constAddr, l.constMethod.size)
	poolAddr := constant.word(l.constMethod.pool)
	pool := v.read(poolAddr, l.pool.size)
	classAddr := pool.word(l.pool.holder)
	class := v.read(classAddr, l.class.size)
	name := v.poolSymbol(poolAddr, pool, constant.u16(l.constMethod.name))

	// The pool of a method that has been redefined is no longer its class's.
	if current := class.word(l.class.pool); current != poolAddr {
		poolAddr, pool = current, v.read(current, l.pool.size)
	}
	className := v.symbol(class.word(l.class.name))
	if name == "" || className == "" || pool.word(l.pool.holder) != classAddr {
		return nil
	}
	m := &method{
		function: strings.ReplaceAll(className, "/", ".") + "." + name,
		code:     constAddr + l.constMethod.size, codeBytes: constant.u16(l.constMethod.codeBytes),
		native:    header.u16(l.method.access)&accessNative != 0,
		hidden:    header.u16(l.method.flags)&hiddenTo20 != 0,
		permanent: v.isPermanent(class.word(l.class.loader)),
	}
	flags := constant.u16(l.constMethod.flags)
	if l.version >= 21 {
		m.hidden = flags&hiddenFrom21 != 0
	}
	source := pool.u16(l.pool.source)
	if l.class.source != 0 {
		source = class.u16(l.class.source)
	}
	if m.file = v.poolSymbol(poolAddr, pool, source); m.file != "" {
		directory, _ := path.Split(className)
		m.file = directory + m.file
	}
	// The line table follows the bytecodes, and has no length.
	if end := constAddr + constant.u32(l.constMethod.words)*wordBytes; flags&hasLines != 0 {
		m.lines = l.stream(v.read(m.code+m.codeBytes, min(end-m.code-m.codeBytes, maxLineBytes)))
	}
	return m
}

// isPermanent reports whether a ClassLoaderData is that of one of the JDK's three built-in loaders.
func (v *vm) isPermanent(addr uint64) bool {
	if slices.Contains(v.builtinLoaders, addr) {
		return true
	}
	l := v.layout
	data := v.read(addr, l.loader.size)
	if data == nil || data.u8(l.loader.ofOneClass) != 0 {
		return false
	}
	builtin := data.word(l.loader.object) == 0
	// The tables omit the loader's class, which is in one of the two words after the link.
	for _, offset := range [...]uint64{wordBytes, 2 * wordBytes} {
		switch v.symbol(v.word(data.word(l.loader.next+offset) + l.class.name)) {
		case "jdk/internal/loader/ClassLoaders$AppClassLoader", "jdk/internal/loader/ClassLoaders$PlatformClassLoader":
			builtin = true
		}
	}
	if builtin && len(v.builtinLoaders) < 3 {
		v.builtinLoaders = append(v.builtinLoaders, addr)
	}
	return builtin
}

func (v *vm) poolSymbol(addr uint64, pool record, index uint64) string {
	if index == 0 || index >= pool.u32(v.layout.pool.length) {
		return ""
	}
	return v.symbol(v.word(addr + v.layout.pool.size + index*wordBytes))
}

// symbol returns "" for what cannot be a name.
func (v *vm) symbol(addr uint64) string {
	l := &v.layout.symbol
	const usual = 128
	head := v.readUpTo(addr, usual)
	length, body := head.u16(l.length), head.from(l.body)
	if length > maxNameBytes {
		return ""
	}
	if length > uint64(len(body)) {
		if body = v.read(addr+l.body, length); body == nil {
			return ""
		}
	}
	return decodeName(body[:length])
}

// decodeName converts Java's modified UTF-8, which encodes UTF-16 units. It returns "" for what is
// malformed or has control characters, as freed memory is likely to.
func decodeName(text []byte) string {
	units := make([]uint16, 0, len(text))
	for len(text) > 0 {
		unit, size := uint16(text[0]), 1
		switch {
		case unit&0xe0 == 0xc0:
			unit, size = unit&0x1f, 2
		case unit&0xf0 == 0xe0:
			unit, size = unit&0x0f, 3
		case unit >= 0x80:
			return ""
		}
		if size > len(text) {
			return ""
		}
		for _, b := range text[1:size] {
			if b&0xc0 != 0x80 {
				return ""
			}
			unit = unit<<6 | uint16(b&0x3f)
		}
		if unit < ' ' {
			return ""
		}
		units, text = append(units, unit), text[size:]
	}
	return string(utf16.Decode(units))
}
