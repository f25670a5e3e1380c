package objfile

import (
	"debug/elf"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
)

const (
	maxSegments    = 1024
	maxHeaderBytes = 8 << 20
	// debug/elf copies each section's name, and every name may be as long as the table of names.
	maxSectionNameBytes = 16 << 20
)

var errTruncated = errors.New("the file is truncated")

// parseHeaders parses what the loader needs even where the section headers, which it never
// reads, are unusable. damage then says what is wrong with them.
func parseHeaders(contents *io.SectionReader) (parsed *elf.File, damage, err error) {
	var header elf.Header64
	if readStruct(contents, 0, &header) != nil || string(header.Ident[:4]) != elf.ELFMAG {
		return nil, nil, errors.New("not an ELF file")
	}
	if elf.Class(header.Ident[elf.EI_CLASS]) != elf.ELFCLASS64 || elf.Data(header.Ident[elf.EI_DATA]) != elf.ELFDATA2LSB {
		return nil, nil, ErrClass
	}
	if header.Phnum > maxSegments || int(header.Phnum)*int(header.Phentsize) > maxHeaderBytes {
		return nil, nil, errors.New("the program headers are too large")
	}
	if damage = checkSections(contents, &header); damage == nil {
		if parsed, damage = newELF(contents); damage == nil {
			return parsed, nil, nil
		}
	}
	header.Shoff, header.Shnum, header.Shstrndx = 0, 0, 0
	encoded, _ := binary.Append(nil, binary.LittleEndian, &header)
	parsed, err = newELF(overlay{contents, encoded})
	return parsed, damage, err
}

// checkSections refuses section headers on which debug/elf would spend unbounded memory.
func checkSections(contents *io.SectionReader, header *elf.Header64) error {
	if header.Shoff == 0 {
		return nil
	}
	if header.Shnum == 0 || int(header.Shnum)*int(header.Shentsize) > maxHeaderBytes {
		return errors.New("too many sections")
	}
	var names elf.Section64
	if readStruct(contents, header.Shoff+uint64(header.Shstrndx)*uint64(header.Shentsize), &names) != nil {
		return errTruncated
	}
	if elf.SectionFlag(names.Flags)&elf.SHF_COMPRESSED != 0 || names.Size > maxSectionNameBytes/uint64(header.Shnum) {
		return errors.New("the section names are too large")
	}
	return nil
}

func readStruct(contents io.ReaderAt, offset uint64, into any) error {
	return binary.Read(io.NewSectionReader(contents, int64(offset), int64(binary.Size(into))), binary.LittleEndian, into)
}

func newELF(contents io.ReaderAt) (parsed *elf.File, err error) {
	defer func() {
		if cause := recover(); cause != nil {
			parsed, err = nil, fmt.Errorf("malformed ELF: %v", cause)
		}
	}()
	return elf.NewFile(contents)
}

// overlay is a file with its first bytes replaced.
type overlay struct {
	io.ReaderAt
	start []byte
}

func (o overlay) ReadAt(p []byte, offset int64) (int, error) {
	n, err := o.ReaderAt.ReadAt(p, offset)
	if n > 0 && offset < int64(len(o.start)) {
		copy(p[:n], o.start[offset:])
	}
	return n, err
}
