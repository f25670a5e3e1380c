package objfile

import (
	"debug/elf"
	"encoding/binary"
)

const (
	maxDynamicBytes = 64 << 10
	maxBucketBytes  = 4 << 20
	maxChainBytes   = 64 << 10
)

// dynamicSymbols finds .dynsym as the dynamic linker does, which needs no section headers.
func (f *File) dynamicSymbols() *SymbolTable {
	tags := f.dynamicTags()
	entries, haveEntries := f.Offset(tags[elf.DT_SYMTAB])
	names, haveNames := f.Offset(tags[elf.DT_STRTAB])
	if tags[elf.DT_SYMTAB] == 0 || !haveEntries || !haveNames {
		return nil
	}
	var count uint64
	if addr, ok := tags[elf.DT_HASH]; ok {
		if header := f.ReadAddr(addr, 8); len(header) == 8 {
			count = word32(header[4:])
		}
	} else if addr, ok := tags[elf.DT_GNU_HASH]; ok {
		count = f.gnuHashCount(addr)
	}
	return &SymbolTable{f, extent{entries, count * elf.Sym64Size}, extent{names, tags[elf.DT_STRSZ]}}
}

// IsProgram tells an executable, which is never unloaded, from a shared library.
func (f *File) IsProgram() bool {
	return f.ELF.Type == elf.ET_EXEC || elf.DynFlag1(f.dynamicTags()[elf.DT_FLAGS_1])&elf.DF_1_PIE != 0
}

func (f *File) dynamicTags() map[elf.DynTag]uint64 {
	tags := map[elf.DynTag]uint64{}
	for _, p := range f.ELF.Progs {
		if p.Type != elf.PT_DYNAMIC {
			continue
		}
		for data := f.read(p.Off, min(p.Filesz, maxDynamicBytes)); len(data) >= 16; data = data[16:] {
			tag := elf.DynTag(binary.LittleEndian.Uint64(data))
			if tag == elf.DT_NULL {
				break
			}
			tags[tag] = binary.LittleEndian.Uint64(data[8:])
		}
		break
	}
	return tags
}

// gnuHashCount counts the symbols, which a GNU hash table does not state: its last chain ends at the last one.
func (f *File) gnuHashCount(addr uint64) uint64 {
	header := f.ReadAddr(addr, 16)
	if len(header) < 16 {
		return 0
	}
	bucketBytes, firstHashed, bloomBytes := 4*word32(header), word32(header[4:]), 8*word32(header[8:])
	if bucketBytes > maxBucketBytes {
		return 0
	}
	addr += 16 + bloomBytes
	var last uint64
	for buckets := f.ReadAddr(addr, bucketBytes); len(buckets) >= 4; buckets = buckets[4:] {
		last = max(last, word32(buckets))
	}
	if last < firstHashed {
		return firstHashed
	}
	for chain := f.ReadAddr(addr+bucketBytes+4*(last-firstHashed), maxChainBytes); len(chain) >= 4; chain = chain[4:] {
		last++
		if word32(chain)&1 != 0 {
			return last
		}
	}
	return 0
}

func word32(data []byte) uint64 { return uint64(binary.LittleEndian.Uint32(data)) }
