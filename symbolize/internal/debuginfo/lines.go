package debuginfo

import (
	"path"

	"github.com/allocprof/allocprof/symbolize/internal/spans"
)

const (
	maxSourceFiles = 128 << 10
	maxPathBytes   = 1024
)

// Opcodes of a line program (DWARF 5, section 7.22) that change the address, the file or the line.
const (
	opExtended       = 0
	opCopy           = 1
	opAdvancePC      = 2
	opAdvanceLine    = 3
	opSetFile        = 4
	opConstAddPC     = 8
	opFixedAdvancePC = 9

	extendedEndSequence = 1
	extendedSetAddress  = 2
)

// Columns of the tables of folders and files.
const (
	contentPath   = 1
	contentFolder = 2
)

// lineProgram is the header of a unit's line table. The zero lineProgram has no rows and no files.
type lineProgram struct {
	encoding
	unit             *unit
	instructionBytes uint64
	lineBase         int8
	lineRange        uint8
	opcodeBase       uint8
	operandCounts    [256]uint8
	folders, files   []pathEntry
	instructions     cursor
}

type pathEntry struct {
	name   value
	folder uint64
}

func (u *unit) lineProgram() *lineProgram {
	p := &lineProgram{unit: u}
	if !u.root.stmtList.present() {
		return p
	}
	programs := u.line.at(u.root.stmtList.number)
	c, offsetBytes := programs.contribution()
	p.encoding = (encoding{c.uint(2), offsetBytes})
	if p.version >= 5 {
		c.skip(2) // sizes of an address and of a segment
	}
	headerBytes := c.uint(offsetBytes)
	p.instructions = c
	p.instructions.skip(headerBytes)
	c.end = p.instructions.pos
	p.instructionBytes = c.uint(1)
	if p.version >= 4 {
		c.skip(1) // operations in an instruction
	}
	c.skip(1) // whether rows start as statements
	p.lineBase, p.lineRange, p.opcodeBase = int8(c.byte()), c.byte(), c.byte()
	if p.version < 2 || p.version > 5 || p.lineRange == 0 {
		c.malformed()
	}
	for op := uint8(1); op < p.opcodeBase; op++ {
		p.operandCounts[op] = c.byte()
	}
	if p.version >= 5 {
		p.folders, p.files = p.readPaths(&c), p.readPaths(&c)
	} else {
		p.folders, p.files = p.readOldPaths(&c, false), p.readOldPaths(&c, true)
	}
	return p
}

func (p *lineProgram) readPaths(c *cursor) (entries []pathEntry) {
	columns := make([]struct {
		content uint64
		form    form
	}, c.byte())
	for i := range columns {
		columns[i].content, columns[i].form = c.uleb(), form(c.uleb())
	}
	count := c.uleb()
	for range min(count, maxSourceFiles+1) {
		var entry pathEntry
		start := c.pos
		for _, column := range columns {
			switch v := c.value(column.form, p.encoding); column.content {
			case contentPath:
				entry.name = v
			case contentFolder:
				entry.folder = v.number
			}
		}
		if c.pos == start || len(entries) == maxSourceFiles {
			c.malformed()
			break
		}
		entries = append(entries, entry)
	}
	return entries
}

// readOldPaths reads a table from before DWARF 5, which counts from 1.
func (p *lineProgram) readOldPaths(c *cursor, areFiles bool) []pathEntry {
	entries := []pathEntry{{}}
	for {
		entry := pathEntry{name: value{formString, c.pos}}
		if c.string(1) == "" {
			return entries
		}
		if areFiles {
			entry.folder = c.uleb()
			c.uleb() // time
			c.uleb() // size
		}
		if entries = append(entries, entry); len(entries) > maxSourceFiles {
			c.malformed()
		}
	}
}

func (p *lineProgram) path(index uint64) string {
	if index >= uint64(len(p.files)) {
		return ""
	}
	u, file := p.unit, p.files[index]
	name := u.text(file.name, u.line)
	if name == "" {
		return ""
	}
	if !path.IsAbs(name) && file.folder < uint64(len(p.folders)) {
		name = path.Join(u.text(p.folders[file.folder].name, u.line), name)
	}
	// In DWARF 5, folder 0 is the compiler's own already.
	if !path.IsAbs(name) && (p.version < 5 || file.folder != 0) {
		name = path.Join(u.text(u.root.compDir, u.info), name)
	}
	if name = path.Clean(name); len(name) > maxPathBytes {
		return "..." + name[len(name)-maxPathBytes:]
	}
	return name
}

// position is a file's index and a line, as the value of a span.
type position struct{ file, line uint32 }

func (p position) pack() uint64 { return uint64(p.file)<<32 | uint64(p.line) }

func unpackPosition(packed uint64) position { return position{uint32(packed >> 32), uint32(packed)} }

// sequence is the state of a line program while it describes one stretch of code.
type sequence struct {
	addr uint64
	position
	live bool // the linker kept this code
	// The addresses from openAddr on are at openPosition, until a row says otherwise.
	opened       bool
	openAddr     uint64
	openPosition position
}

func (s *sequence) row(rows *spans.Builder, last bool) {
	if !s.live || s.opened && s.position == s.openPosition && !last {
		return
	}
	if s.opened {
		rows.Add(s.openAddr, s.addr, s.openPosition.pack())
	}
	s.opened, s.openAddr, s.openPosition = true, s.addr, s.position
}

func (p *lineProgram) run(rows *spans.Builder) {
	initial := sequence{position: position{file: 1, line: 1}}
	s := initial
	for c := p.instructions; c.more(); {
		switch op := c.byte(); {
		case op >= p.opcodeBase:
			s.addr += p.advance(op)
			s.line += uint32(int32(p.lineBase) + int32((op-p.opcodeBase)%p.lineRange))
			s.row(rows, false)
		case op == opExtended:
			size := c.uleb()
			operands := c
			c.skip(size)
			switch operands.byte() {
			case extendedEndSequence:
				s.row(rows, true)
				s = initial
			case extendedSetAddress:
				s.addr = operands.uint(addressBytes)
				s.live = !discarded(s.addr)
			}
		case op == opCopy:
			s.row(rows, false)
		case op == opAdvancePC:
			s.addr += c.uleb() * p.instructionBytes
		case op == opAdvanceLine:
			s.line += uint32(c.sleb())
		case op == opSetFile:
			s.file = uint32(c.uleb())
		case op == opConstAddPC:
			s.addr += p.advance(255)
		case op == opFixedAdvancePC:
			s.addr += c.uint(2)
		default:
			for range p.operandCounts[op] {
				c.uleb()
			}
		}
	}
}

func (p *lineProgram) advance(specialOp uint8) uint64 {
	return uint64((specialOp-p.opcodeBase)/p.lineRange) * p.instructionBytes
}
