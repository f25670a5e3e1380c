package allocator

import (
	"bytes"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

// maxConstantBytes limits how much of a file's constants is searched.
const maxConstantBytes = 32 << 20

// messages are parts of the allocators' own error messages, which stripping leaves in place.
var messages = []struct{ allocator, text string }{
	{"jemalloc", "<jemalloc>: "},
	{"tcmalloc", "Attempt to free invalid pointer"},
	{"mimalloc", "mimalloc: "},
}

// Stripped names an allocator that is linked into f, for a file in which Find sees none. It
// returns "" if there is no sign of one.
func Stripped(f *objfile.File) string {
	section := f.ELF.Section(".rodata")
	if section == nil {
		return ""
	}
	constants := f.ReadAddr(section.Addr, min(section.Size, maxConstantBytes))
	for _, message := range messages {
		if bytes.Contains(constants, []byte(message.text)) {
			return message.allocator
		}
	}
	return ""
}
