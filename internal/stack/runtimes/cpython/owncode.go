package cpython

import (
	"bytes"
	"cmp"
	"debug/elf"
	"path"
	"regexp"
	"slices"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// interpreterFile matches the name of a file that holds nothing but the interpreter.
var interpreterFile = regexp.MustCompile(`^(lib|platform-)?python[0-9.]*d?(-dbg|\.so[0-9.]*)?$`)

// ownPrefixes start the names of the interpreter's API, and of the static functions by which it makes calls.
var ownPrefixes = bytes.Fields([]byte(`Py _Py _TAIL_CALL_ pymain_ pyrun_ pythread_ run_mod run_eval_code_obj cfunction_ method_vectorcall
	slot_tp_ type_call object_vacall do_call_core call_function gen_send_ex gen_iternext builtin_ thread_run`))

// ownCode returns the interpreter's code. In a program that has it linked in, only names tell that from the program's.
func ownCode(file *objfile.File) (own []span) {
	if interpreterFile.MatchString(path.Base(file.Path)) {
		return []span{extentOf(file)}
	}
	// No debug file is used, or a stack's ID would depend on what packages a host has.
	file = file.WithoutDebugFile()
	for _, table := range []elf.SectionType{elf.SHT_SYMTAB, elf.SHT_DYNSYM} {
		for symbol := range file.Symbols(table) {
			isOwn := slices.ContainsFunc(ownPrefixes, func(prefix []byte) bool { return bytes.HasPrefix(symbol.Name, prefix) })
			if isOwn && symbol.Defined && symbol.Type == elf.STT_FUNC && !bytes.HasPrefix(symbol.Name, []byte("PyInit_")) {
				own = append(own, span{symbol.Addr, symbol.Addr + symbol.Size})
			}
		}
	}
	slices.SortFunc(own, func(a, b span) int { return cmp.Compare(a.start, b.start) })
	return own
}

func (r *reader) owns(pc uint64) bool {
	_, found := slices.BinarySearchFunc(r.own, pc-r.process.Bias, func(s span, address uint64) int {
		if s.has(address) {
			return 0
		}
		return cmp.Compare(s.start, address)
	})
	return found
}
