package cpython

import (
	"debug/elf"
	"path"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/stack/recipe"
)

// threadData says how a C library's pthread_getspecific finds a thread's value for a key. Only
// that tells a thread's Python state while it has released the GIL.
type threadData struct {
	// offset leads from the thread pointer to musl's pointer to its values, or to glibc's array of blocks.
	offset int64
	musl   bool
}

// threadDataOf returns nil if the file has no pthread_getspecific.
func threadDataOf(file *objfile.File, table elf.SectionType) *threadData {
	const function, member, size = "pthread_getspecific", "_thread_db_pthread_specific", "_thread_db_sizeof_pthread"
	const muslMaxBytes = 32 // glibc's checks the key too
	symbols := findSymbols(file, table, function, member, size)
	get, ok := symbols[function]
	if !ok {
		return nil
	}
	if get.end-get.start <= muslMaxBytes {
		for a := range trace(file, get.start, span{}) {
			if offset := int64(a.address - threadPointer); -4096 < offset && offset < 4096 {
				return &threadData{offset, true}
			}
		}
	}
	data := oldGlibc(file.ELF.Machine)
	if len(symbols) == 3 { // glibc describes its structures to debuggers: size, count and offset
		data.offset = int64(uint32(readWord(file, symbols[member].start+8)))
		if file.ELF.Machine == elf.EM_AARCH64 {
			data.offset -= int64(uint32(readWord(file, symbols[size].start)))
		}
	}
	return data
}

// oldGlibc is the layout before 2.34, which exports no description of it.
func oldGlibc(machine elf.Machine) *threadData {
	if machine == elf.EM_AARCH64 {
		return &threadData{offset: 0x310 - 0x700} // the thread's structure ends at the thread pointer
	}
	return &threadData{offset: 0x510}
}

// threadData takes the C library for glibc until it is mapped.
func (r *reader) threadData() *threadData {
	if r.static != nil {
		return r.static
	}
	var machine elf.Machine
	for _, file := range r.process.Files() {
		machine = file.ELF.Machine
		if name := path.Base(file.Path); !strings.HasPrefix(name, "libc.") && !strings.HasPrefix(name, "ld-musl") {
			continue
		}
		data, known := r.libraries[file.ID]
		if !known {
			data = threadDataOf(file, elf.SHT_DYNSYM)
			r.libraries[file.ID] = data
		}
		if data != nil {
			return data
		}
	}
	return oldGlibc(machine)
}

// get sets value to the thread's value for key. It changes key and scratch.
func (d *threadData) get(value, key, scratch recipe.Var) recipe.Recipe {
	if d.musl {
		return recipe.Recipe{
			recipe.ThreadPointer(value), recipe.Load(value, value, d.offset),
			recipe.Shift(key, key, 3), recipe.Add(value, key), recipe.Load(value, value, 0),
		}
	}
	// A block has 32 pairs of a sequence number and a value.
	return recipe.Recipe{
		recipe.ThreadPointer(value), recipe.Shift(scratch, key, -5), recipe.Shift(scratch, scratch, 3),
		recipe.Add(value, scratch), recipe.Load(value, value, d.offset),
		recipe.And(key, key, 31), recipe.Shift(key, key, 4), recipe.Add(value, key), recipe.Load(value, value, 8),
	}
}
