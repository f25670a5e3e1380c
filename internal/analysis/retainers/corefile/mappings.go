package corefile

import (
	"bytes"
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/analysis/retainers/memimage"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/process/proc"
)

var errOtherBuild = errors.New("is of another build")

// Files finds the program and the libraries of a core.
type Files struct {
	core *Core
	// sysroot, if set, is a folder that has the files, at their paths or by their names alone.
	sysroot string
	// Missing says, by path, why only a file's headers are at hand, from the core.
	Missing map[string]error
}

// Load works out the core's Mappings. gcore has no record of one that it leaves out, such as code,
// so for that it takes the headers of the mapped files.
func (c *Core) Load(sysroot string) *Files {
	files := &Files{core: c, sysroot: sysroot, Missing: map[string]error{}}
	var described []memimage.Range
	for _, s := range c.segments {
		m := proc.Mapping{Start: s.Vaddr, End: s.Vaddr + s.Memsz}
		if file, ok := c.fileAt(m.Start); ok {
			m.Offset, m.Inode, m.Path = file.Offset+m.Start-file.Start, file.Inode, file.Path
		}
		setAccess(&m, elf.ProgFlag(s.Flags))
		c.Mappings, described = append(c.Mappings, m), append(described, memimage.Range{Start: m.Start, End: m.End})
	}
	var programs []*elf.Prog
	var inode, bias uint64
	for _, m := range c.files {
		if m.Offset == 0 && (m.Inode != inode || !c.isLoaded(m.Start)) {
			inode = m.Inode
			programs, bias = files.place(m)
		}
		if parts := (memimage.Range{Start: m.Start, End: m.End}).Without(described); len(parts) != 1 || parts[0].Len() != m.End-m.Start {
			continue
		}
		// The access is not recorded. Only the system's own data, such as locales, is taken for read-only.
		m.Read, m.Write = true, !strings.HasPrefix(m.Path, "/usr/")
		for _, p := range programs {
			if m.Inode == inode && p.Type == elf.PT_LOAD && (bias+p.Vaddr)&^(memimage.PageSize-1) <= m.Start && m.Start < bias+p.Vaddr+p.Memsz {
				setAccess(&m, p.Flags)
			}
		}
		c.Mappings = append(c.Mappings, m)
	}
	slices.SortFunc(c.Mappings, func(a, b proc.Mapping) int { return cmp.Compare(a.Start, b.Start) })
	c.nameMappings()
	return files
}

func setAccess(m *proc.Mapping, flags elf.ProgFlag) {
	m.Read, m.Write, m.Exec = flags&elf.PF_R != 0, flags&elf.PF_W != 0, flags&elf.PF_X != 0
}

func (c *Core) fileAt(addr uint64) (proc.Mapping, bool) {
	i, _ := slices.BinarySearchFunc(c.files, addr, func(m proc.Mapping, addr uint64) int { return cmp.Or(cmp.Compare(m.End, addr), -1) })
	if i == len(c.files) || addr < c.files[i].Start {
		return proc.Mapping{}, false
	}
	return c.files[i], true
}

func (c *Core) isLoaded(addr uint64) bool {
	return slices.ContainsFunc(c.loaded, func(r memimage.Range) bool { return r.Contains(addr) })
}

// place returns the segments of the ELF file whose start is mapped at first, if it is one.
func (f *Files) place(first proc.Mapping) (programs []*elf.Prog, bias uint64) {
	file := f.core.headersAt(first)
	if file == nil {
		if file, _ = f.find(first.Path, nil); file == nil {
			return nil, 0
		}
	}
	defer file.Close()
	programs = slices.DeleteFunc(slices.Clone(file.ELF.Progs), func(p *elf.Prog) bool { return p.Type != elf.PT_LOAD })
	if len(programs) == 0 {
		return nil, 0
	}
	last := programs[len(programs)-1]
	bias = first.Start - programs[0].Vaddr&^(memimage.PageSize-1)
	f.core.loaded = append(f.core.loaded, memimage.Range{Start: first.Start, End: bias + last.Vaddr + last.Memsz})
	return programs, bias
}

// headersAt parses the first page of a mapped ELF file, which a core has unless it is filtered out.
func (c *Core) headersAt(first proc.Mapping) *objfile.File {
	page := make([]byte, memimage.PageSize)
	s, ok := c.segmentAt(first.Start)
	if !ok || first.Start-s.Vaddr >= s.Filesz {
		return nil
	}
	if _, err := c.file.ReadAt(page, int64(s.Off+first.Start-s.Vaddr)); err != nil {
		return nil
	}
	file, _ := objfile.Parse(bytes.NewReader(page), int64(len(page)), first.Path)
	return file
}

func (c *Core) segmentAt(addr uint64) (elf.Prog64, bool) {
	i, _ := slices.BinarySearchFunc(c.segments, addr, func(s elf.Prog64, addr uint64) int { return cmp.Or(cmp.Compare(s.Vaddr+s.Memsz, addr), -1) })
	if i == len(c.segments) || addr < c.segments[i].Vaddr {
		return elf.Prog64{}, false
	}
	return c.segments[i], true
}

// nameMappings gives back the names that /proc/PID/maps had. The program's break is the first
// anonymous memory after the program, or for a static PIE, which lies among the other mappings, of all.
func (c *Core) nameMappings() {
	program, _ := c.fileAt(c.auxv[auxEntry])
	c.Executable = program.Path
	// gdb takes the name from the command line, which a server may have made its status.
	if name := filepath.Base(c.Executable); c.isByGDB && !strings.HasPrefix(name, c.Comm) {
		c.Comm = name
	}
	var breakFrom, breakEnd uint64
	if i := slices.IndexFunc(c.loaded, func(r memimage.Range) bool { return r.Contains(program.Start) }); i >= 0 && c.auxv[auxInterpreter] != 0 {
		breakFrom = c.loaded[i].End
	}
	for i := range c.Mappings {
		switch m := &c.Mappings[i]; {
		case m.Inode != 0:
			m.Shared = m.Path == "/dev/zero" || strings.HasPrefix(m.Path, "/SYSV")
		case m.Start <= c.auxv[auxRandom] && c.auxv[auxRandom] < m.End:
			m.Path = "[stack]"
		case m.Start == c.auxv[auxVDSO]:
			m.Path = "[vdso]"
		case m.Write && m.End > breakFrom && !c.isLoaded(m.End-memimage.PageSize) && (breakEnd == 0 || breakEnd == m.Start):
			m.Path, breakEnd = "[heap]", m.End
		}
	}
}

// OpenMapped returns the ELF file whose code is mapped at code. If that cannot be found, it gives the
// headers that the core has, which say where the file's globals are, but not their names.
func (f *Files) OpenMapped(code proc.Mapping) (*objfile.File, error) {
	var headers *objfile.File
	for _, m := range f.core.files {
		if m.Inode == code.Inode && m.Offset == 0 && m.Start <= code.Start {
			if parsed := f.core.headersAt(m); parsed != nil {
				headers = parsed
			}
		}
	}
	file, err := f.find(code.Path, headers)
	if err != nil && headers != nil {
		f.Missing[code.Path] = err
		return headers, nil
	}
	return file, err
}

// find returns the first file that agrees with headers, which may be nil.
func (f *Files) find(path string, headers *objfile.File) (*objfile.File, error) {
	places := []string{path}
	if f.sysroot != "" {
		places = []string{filepath.Join(f.sysroot, path), filepath.Join(f.sysroot, filepath.Base(path)), path}
	}
	var reason error
	for _, place := range places {
		handle, _, err := openRegular(place)
		var file *objfile.File
		if err == nil {
			file, err = objfile.New(handle, path)
		}
		if err == nil && (headers == nil || isSameBuild(file, headers)) {
			return file, nil
		}
		if err == nil {
			file.Close()
			err = fmt.Errorf("%s %w", place, errOtherBuild)
		}
		if reason == nil || errors.Is(reason, fs.ErrNotExist) {
			reason = err
		}
	}
	return nil, reason
}

// isSameBuild allows for a file that was stripped since, or that is the unstripped original.
func isSameBuild(file, headers *objfile.File) bool {
	if headers.BuildID != "" {
		return file.BuildID == headers.BuildID
	}
	return slices.EqualFunc(file.ELF.Progs, headers.ELF.Progs, func(a, b *elf.Prog) bool { return a.Vaddr == b.Vaddr && a.Memsz == b.Memsz })
}

// Open opens a debug file by its path on the host that the core is from.
func (f *Files) Open(path string) (*os.File, error) {
	file, _, err := openRegular(filepath.Join(cmp.Or(f.sysroot, "/"), filepath.Clean("/"+path)))
	return file, err
}

// Close does nothing: the files belong to those who opened them.
func (f *Files) Close() error { return nil }
