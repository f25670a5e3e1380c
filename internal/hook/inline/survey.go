package inline

import (
	"cmp"
	"debug/elf"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/inline/shape"
	"github.com/allocprof/allocprof/internal/process/proc"
)

const (
	maxFunctionBytes = 1 << 20
	paddingBytes     = 32
	hookWords        = 4
)

// survey is what can be learnt about a process before it is stopped.
type survey struct {
	image   *image // nil until the library is there
	targets []target
	// spares are the places where the code for injected system calls may go.
	spares []spare
	// missesFilters says that a function that installs seccomp filters cannot be diverted.
	missesFilters bool
}

// target is one loaded file that holds an allocator.
type target struct {
	path  string
	code  span
	sites []patchSite
}

// patchSite is a function to divert.
type patchSite struct {
	allocator.Function
	code           detour.Function
	nothrowVariant uint64
	// calledDirectly is set if the user named it and its own file calls it. A compiler that sees both
	// ends of a call may keep values in any register that the function happens not to use, and the
	// hook uses others. The known allocators are too large for that.
	calledDirectly bool
}

// spare is the end of an executable mapping's last page, which no code uses.
type spare struct {
	addr     uint64
	original []byte
}

func isLibrary(m proc.Mapping) bool { return m.Exec && strings.Contains(m.Path, libraryName) }

// eachFile calls visit with each executable mapping of an ELF file. It skips a file that cannot be
// read; Reach shows an allocator that is missed so.
func eachFile(p *proc.Process, wanted func(proc.Mapping) bool, visit func(*objfile.File, proc.Mapping) error) error {
	mappings, err := p.Maps()
	if err != nil {
		return err
	}
	root, err := p.Root()
	if err != nil {
		return err
	}
	defer root.Close()
	for _, m := range mappings {
		if !m.Exec || m.Shared || m.Inode == 0 || !wanted(m) {
			continue
		}
		opened, err := p.OpenMapped(m)
		if err != nil && isLibrary(m) {
			return err
		} else if err != nil {
			continue
		}
		file, err := objfile.New(opened, m.Path)
		if errors.Is(err, objfile.ErrClass) && m.Path == p.Executable() {
			return errors.New("it is a 32-bit process")
		} else if err != nil {
			continue
		}
		file.Root = root.Open
		err = visit(file, m)
		file.Close()
		if err != nil {
			return err
		}
	}
	return nil
}

func takeSurvey(p *proc.Process, mem memory, extra []allocator.Function, files []hook.Mapped) (*survey, error) {
	s := &survey{}
	visit := func(file *objfile.File, m proc.Mapping) (err error) {
		if hook.IsLibrary(file) {
			s.image, err = openImage(mem, file, m)
			return err
		}
		bias, ok := file.Bias(m.Start, m.End, m.Offset)
		if !ok || file.ELF.Machine != ownFile().ELF.Machine {
			return nil
		}
		if spare, ok := findSpare(file, m, bias); ok {
			s.spares = append(s.spares, spare)
		}
		t := target{path: m.Path, code: span{m.Start, m.End - m.Start}}
		if t.sites = findPatchSites(file, bias, t.code, extra); slices.ContainsFunc(t.sites, func(s patchSite) bool { return !shape.IsObserved(s.Function) }) {
			s.targets = append(s.targets, t)
		}
		return nil
	}
	err := eachFile(p, func(proc.Mapping) bool { return true }, visit)
	for _, file := range files {
		if file.Region.Copied && !file.WasUnloaded(p) {
			err = cmp.Or(err, visit(file.Object.File, file.Region.Mapping))
		}
	}
	if err != nil {
		return nil, err
	}
	if len(s.targets) == 0 {
		return nil, errors.New("no allocator found in it")
	}
	if err := s.dropInterposed(); err != nil {
		return nil, err
	}
	if s.image == nil {
		if err := checkRoomIn(p); err != nil {
			return nil, err
		}
	}
	for i, t := range s.targets {
		s.targets[i].sites = nil
		for _, site := range t.sites {
			switch err := site.check(); {
			case err == nil:
				s.targets[i].sites = append(s.targets[i].sites, site)
			case shape.IsObserved(site.Function):
				s.missesFilters = s.missesFilters || shape.ObservedFunctions[shape.FindObserved(site.Name)].InstallsFilters
			default:
				return nil, fmt.Errorf("cannot divert %q in %q: %w", site.Name, t.path, err)
			}
		}
	}
	return s, nil
}

func spareAtEnd(m proc.Mapping) spare {
	return spare{m.End - spareBytes, make([]byte, len(residentCode))}
}

func findSpare(file *objfile.File, m proc.Mapping, bias uint64) (spare, bool) {
	s := spareAtEnd(m)
	for _, p := range file.ELF.Progs {
		if start := bias + p.Vaddr; p.Type == elf.PT_LOAD && start < m.End && s.addr < start+p.Memsz {
			return s, false
		}
	}
	file.ReadAt(s.original, int64(s.addr-m.Start+m.Offset)) // a page is zero past the end of its file
	return s, true
}

func findPatchSites(file *objfile.File, bias uint64, code span, extra []allocator.Function) (sites []patchSite) {
	found := allocator.Find(file, extra)
	if found == nil {
		return nil
	}
	others := findRelatedFunctions(file, found)
	nothrowVariants, foreign := others.nothrowVariants, others.foreignOperators
	functions := append(others.observed, found.Functions...)
	slices.SortFunc(functions, func(a, b allocator.Function) int { return cmp.Compare(a.Addr, b.Addr) })
	branches := branchesToEntries(file, functions)
	stripped := file.SymbolFile().ELF.SectionByType(elf.SHT_SYMTAB) == nil
	for _, f := range functions {
		// Without symbols, an operator may be the allocator's own. With no nothrow variant, check rejects it.
		if !code.holds(bias+f.Addr) || foreign[f.Addr] && !stripped {
			continue
		}
		named := slices.ContainsFunc(extra, func(n allocator.Function) bool { return n.Name == f.Name })
		s := patchSite{Function: f, calledDirectly: named && branches[f.Addr], code: detour.Function{
			Machine: file.ELF.Machine, Addr: bias + f.Addr, Size: f.Size,
			Code: file.ReadAddr(f.Addr, min(f.Size, maxFunctionBytes)+paddingBytes),
		}}
		for offset := uint64(1); offset < entryBytes; offset++ {
			if branches[f.Addr+offset] {
				s.code.Entered = append(s.code.Entered, offset)
			}
		}
		for _, name := range shape.NothrowVariants(f) {
			if nothrowVariants[name] != 0 && !foreign[f.Addr] {
				s.nothrowVariant = cmp.Or(s.nothrowVariant, bias+nothrowVariants[name])
			}
		}
		sites = append(sites, s)
	}
	return sites
}

// dropInterposed leaves out the allocators that a preloaded library already intercepts.
func (s *survey) dropInterposed() error {
	if s.image == nil {
		return nil
	}
	if state, err := s.image.get("state"); err != nil || state == stateLoading {
		return ErrNotReady
	}
	forwards, err := s.image.forwards()
	s.targets = slices.DeleteFunc(s.targets, func(t target) bool { return slices.ContainsFunc(forwards, t.code.holds) })
	return err
}

// check says, before anything in the process is touched, why the function cannot be diverted.
func (s patchSite) check() error {
	d, err := detour.Divert(s.code, s.code.Addr, s.code.Addr)
	switch {
	case err != nil:
		return err
	case shape.Throws(s.Function) && s.nothrowVariant == 0:
		return errors.New("it may throw, and has no form that does not")
	case s.calledDirectly:
		return errors.New("its own file calls it, and may count on registers that the hook uses")
	case d.At/pageBytes != (d.At+uint64(len(d.Patch))-1)/pageBytes:
		return errors.New("its entry spans two pages, which cannot be written at once")
	}
	return nil
}
