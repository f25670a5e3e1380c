// Package usdt reads the static probes that sys/sdt.h and its kin record in an ELF file.
package usdt

import (
	"encoding/binary"
	"fmt"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/objfile"
)

const (
	noteOwner    = "stapsdt"
	noteType     = 3
	maxNoteBytes = 4 << 20
)

// Probe is one site of a static probe. A name may have many sites, each with its own Args.
type Probe struct {
	Provider, Name string
	// Addr and Semaphore are link-time addresses. Semaphore is 0 where there is none.
	Addr, Semaphore uint64
	Args            []Arg
	// Err says why the arguments cannot be read. Args is then nil.
	Err error
}

// Probes returns the probes of f, less any whose note is malformed.
func Probes(f *objfile.File) []Probe {
	notes, _ := f.Section(".note.stapsdt", maxNoteBytes)
	base := f.ELF.Section(".stapsdt.base")
	var probes []Probe
	for note := range objfile.Notes(notes) {
		const addressBytes = 3 * 8 // of the probe, of .stapsdt.base, of the semaphore
		if note.Owner != noteOwner || note.Type != noteType || len(note.Desc) < addressBytes {
			continue
		}
		texts := strings.SplitN(string(note.Desc[addressBytes:]), "\x00", 4)
		if len(texts) < 4 {
			continue
		}
		// A tool that moves sections after the link, such as prelink, leaves the notes as they were.
		var moved uint64
		if recorded := binary.LittleEndian.Uint64(note.Desc[8:]); base != nil && recorded != 0 {
			moved = base.Addr - recorded
		}
		probe := Probe{Provider: texts[0], Name: texts[1], Addr: binary.LittleEndian.Uint64(note.Desc) + moved}
		if semaphore := binary.LittleEndian.Uint64(note.Desc[16:]); semaphore != 0 {
			probe.Semaphore = semaphore + moved
		}
		if probe.Args, probe.Err = parseArgs(f.ELF.Machine, texts[2]); probe.Err != nil {
			probe.Err = fmt.Errorf("read probe %q of %s: %w", probe.Provider+":"+probe.Name, f.Path, probe.Err)
		}
		probes = append(probes, probe)
	}
	return probes
}
