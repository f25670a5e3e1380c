package symbolize

import (
	"cmp"
	"debug/elf"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/symbolize/internal/spans"
	"github.com/allocprof/allocprof/symbolize/internal/spill"
)

// maxAliases bounds the names read for one address: a linker may fold thousands of functions into one.
const maxAliases = 64

type symbolKind int

const (
	codeSymbol symbolKind = iota
	dataSymbol
)

func (k symbolKind) includes(t elf.SymType) bool {
	if k == dataSymbol {
		return t == elf.STT_OBJECT
	}
	return t == elf.STT_FUNC || t == elf.STT_GNU_IFUNC || t == elf.STT_NOTYPE
}

// symbolIndex finds symbols by address. Their names stay in the file until they are asked for.
type symbolIndex struct {
	table   *objfile.SymbolTable
	byKind  [2]spans.Table
	indexed [2]bool
}

// candidate is a symbol that covers the address in question.
type candidate struct {
	name  string
	start uint64
	local bool
}

// covering appends the symbols that cover addr. One without a size covers nothing: what follows
// it may be any function whose symbol was stripped.
func (x *symbolIndex) covering(found []candidate, arena *spill.Arena, kind symbolKind, addr uint64) (_ []candidate, err error) {
	if !x.indexed[kind] {
		x.indexed[kind] = true
		builder := spans.NewBuilder(arena)
		for index, symbol := range x.table.Unnamed() {
			if symbol.Defined && kind.includes(symbol.Type) {
				builder.Add(symbol.Addr, symbol.Addr+symbol.Size, index)
			}
		}
		x.byKind[kind], err = builder.Table()
	}
	read := 0
	for span := range x.byKind[kind].Covering(addr) {
		if symbol := x.table.At(span.Value); len(symbol.Name) > 0 && symbol.Addr == span.Start {
			found = append(found, candidate{unversioned(string(symbol.Name)), span.Start, symbol.Binding == elf.STB_LOCAL})
		}
		if read++; read == maxAliases {
			break
		}
	}
	return found, err
}

// comparePreference puts the innermost symbol first and, among its aliases, the public name:
// strdup before __strdup before __GI___strdup.
func comparePreference(a, b candidate) int {
	return cmp.Or(cmp.Compare(b.start, a.start), cmp.Compare(a.privacy(), b.privacy()),
		cmp.Compare(len(a.name), len(b.name)), cmp.Compare(a.name, b.name))
}

func (c candidate) privacy() int {
	const localPenalty = 3 // more than any count of underscores
	underscores := min(len(c.name)-len(strings.TrimLeft(c.name, "_")), localPenalty-1)
	if c.local {
		return localPenalty + underscores
	}
	return underscores
}
