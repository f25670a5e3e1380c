package allocator

import (
	"bufio"
	"debug/elf"
	"encoding/binary"
	"io"
	"iter"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// Tables with this many bytes of names are sifted. Below, their names are read at once anyway.
const (
	minSiftedBytes = 1 << 20
	maxSiftedBytes = 256 << 20
	bufferBytes    = 64 << 10
)

// sift yields the symbols of a table, less most of those whose name is not wanted. Fetching each
// name of a large table would take a read apiece, so it passes once over the names instead.
func sift(f *objfile.File, kind elf.SectionType, wanted func(name []byte) bool) iter.Seq[objfile.Symbol] {
	if kind == elf.SHT_SYMTAB {
		f = f.SymbolFile()
	}
	entries := f.ELF.SectionByType(kind)
	if entries == nil || int(entries.Link) >= len(f.ELF.Sections) {
		return f.Symbols(kind)
	}
	names := f.ELF.Sections[entries.Link]
	table, _ := f.SymbolTable(kind)
	if table == nil || names.FileSize < minSiftedBytes || names.FileSize > min(maxSiftedBytes, uint64(f.Size)) {
		return f.Symbols(kind)
	}
	stream := func(s *elf.Section) *bufio.Reader {
		return bufio.NewReaderSize(io.NewSectionReader(f, int64(s.Offset), int64(s.FileSize)), bufferBytes)
	}
	return func(yield func(objfile.Symbol) bool) {
		// A name that the linker stored as the tail of another is never marked, and so is fetched.
		unwanted := make([]byte, names.FileSize/8+1)
		for reader, at := stream(names), 0; ; {
			name, err := reader.ReadSlice(0)
			if err != nil && err != bufio.ErrBufferFull {
				break
			}
			if !wanted(name[:len(name)-1]) {
				unwanted[at/8] |= 1 << (at % 8)
			}
			at += len(name)
		}
		reader, entry := stream(entries), make([]byte, elf.Sym64Size)
		for index := range table.Unnamed() {
			// An entry that cannot be read here is fetched too.
			_, err := io.ReadFull(reader, entry)
			at := uint64(binary.LittleEndian.Uint32(entry))
			sifted := err == nil && (at >= names.FileSize || unwanted[at/8]&(1<<(at%8)) != 0)
			if !sifted && !yield(table.At(index)) {
				return
			}
		}
	}
}
