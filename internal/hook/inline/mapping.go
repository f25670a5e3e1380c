package inline

import (
	"cmp"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/detour"
	"github.com/allocprof/allocprof/internal/hook/inline/ring"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const (
	// residentCode is what stays in a spare place: the code for system calls, and the memfd's name.
	residentCode = ptrace.CallerCode + libraryName + ".so\x00"
	spareBytes   = uint64(len(residentCode)+15) &^ 15

	anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS
	noFile    = ^uint64(0)
)

// placeCode puts residentCode in one of the spare places, and returns its address.
func placeCode(mem memory, spares []spare, mappings []proc.Mapping) (uint64, error) {
	if i := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Path == "[vdso]" }); i >= 0 {
		spares = append(spares, spareAtEnd(mappings[i]))
	}
	for _, s := range spares {
		stillMapped := slices.ContainsFunc(mappings, func(m proc.Mapping) bool { return m.Exec && m.Read && m.End == s.addr+spareBytes })
		if stillMapped && (mem.holds(s.addr, s.original) || mem.holds(s.addr, []byte(residentCode))) {
			if err := mem.write(s.addr, []byte(residentCode)); err != nil {
				return 0, fmt.Errorf("write to its code: %w", err)
			}
			return s.addr, nil
		}
	}
	return 0, errors.New("its code has no spare room")
}

// mapLibrary does the little that a dynamic linker would: the injected parts need no relocation.
func mapLibrary(c *ptrace.Caller, mem memory, code uint64) (library *image, err error) {
	path, fd, err := c.Create("memfd_create", unix.SYS_MEMFD_CREATE, code+uint64(len(ptrace.CallerCode)), unix.MFD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	if err := fillMemfd(path); err != nil {
		return nil, err
	}
	library = &image{layout: ownLayout(), memory: mem}
	size := library.address("own_end")
	base, err := c.Call("mmap", unix.SYS_MMAP, 0, size, unix.PROT_READ|unix.PROT_WRITE, anonymous|unix.MAP_NORESERVE, noFile)
	if err != nil {
		return nil, err
	}
	library.base = base
	if err := fillImage(c, library, fd); err != nil {
		_, unmapErr := c.Call("munmap", unix.SYS_MUNMAP, base, size)
		return nil, errors.Join(err, unmapErr)
	}
	// Under mlockall(MCL_FUTURE), it would use up the process's RLIMIT_MEMLOCK.
	c.Call("munlock", unix.SYS_MUNLOCK, base, size) // a filter may forbid it
	return library, nil
}

// fillMemfd writes the library, if path still leads to an empty file that has no name. A process
// that shares the target's descriptors is not stopped, and could have put any file in its place.
func fillMemfd(path string) error {
	handle, err := os.OpenFile(path, unix.O_PATH, 0)
	if err != nil {
		return err
	}
	defer handle.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(handle.Fd()), &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFREG || stat.Nlink != 0 || stat.Size != 0 {
		return errors.New("its memfd was replaced by another file")
	}
	return os.WriteFile(proc.FDPath(handle), embedded, 0)
}

// fillImage maps the code last, so that a library which can be found is whole.
func fillImage(c *ptrace.Caller, library *image, fd uint64) error {
	own := library.address("own")
	size := library.address("own_end") - own
	c.Call("madvise", unix.SYS_MADVISE, own, size, unix.MADV_NOHUGEPAGE) // a kernel may have no huge pages
	if _, err := c.Call("madvise", unix.SYS_MADVISE, own, size, unix.MADV_WIPEONFORK); err != nil {
		return err
	}
	mapSegment := func(flags elf.ProgFlag, protection uint64) error {
		segments := ownFile().ELF.Progs
		p := segments[slices.IndexFunc(segments, func(p *elf.Prog) bool { return p.Type == elf.PT_LOAD && p.Flags == elf.PF_R|flags })]
		_, err := c.Call("mmap", unix.SYS_MMAP, library.base+p.Vaddr, p.Filesz, unix.PROT_READ|protection, unix.MAP_PRIVATE|unix.MAP_FIXED, fd, p.Off)
		if err == nil && p.Memsz > p.Filesz {
			err = library.write(library.base+p.Vaddr+p.Filesz, make([]byte, roundToPage(p.Filesz)-p.Filesz))
		}
		return err
	}
	if err := cmp.Or(mapSegment(0, 0), mapSegment(elf.PF_W, unix.PROT_WRITE)); err != nil {
		return err
	}
	if err := library.set(assignment{"state", stateDormant}); err != nil {
		return err
	}
	return mapSegment(elf.PF_X, unix.PROT_EXEC)
}

// mapArea gives a target its area, and returns the patches that lead there.
func mapArea(c *ptrace.Caller, p *proc.Process, library *image, t target) ([]diversion, error) {
	mappings, err := p.Maps()
	if err != nil {
		return nil, err
	}
	addr, ok := findRoom(mappings, t.code, t.areaBytes(), detour.Reach(ownFile().ELF.Machine))
	if !ok {
		return nil, fmt.Errorf("no free address is near enough to %q", t.path)
	}
	area, diversions, err := t.buildArea(library, addr)
	if err != nil {
		return nil, err
	}
	// Never writable, which hardened services forbid; /proc/PID/mem writes all the same.
	_, err = c.Call("mmap", unix.SYS_MMAP, addr, t.areaBytes(), unix.PROT_READ|unix.PROT_EXEC, anonymous|unix.MAP_FIXED_NOREPLACE, noFile)
	if err == nil {
		err = library.write(addr, area)
	}
	if err == nil {
		err = library.addArea(addr)
	}
	return diversions, err
}

// unmapRings unmaps the rings of a dormant library, which no longer sees a call of mlockall or setrlimit.
// It leaves them if a stopped thread may be using one.
func unmapRings(ctx context.Context, p *proc.Process, library *image, threads []*ptrace.Thread, spares []spare) error {
	state, stateErr := library.get("state")
	users, usersErr := library.get("users")
	mappings, err := p.Maps()
	if err := cmp.Or(stateErr, usersErr, err); err != nil || state != stateDormant || users != 0 {
		return err
	}
	rings := slices.DeleteFunc(slices.Clone(mappings), func(m proc.Mapping) bool { return !m.Shared || m.Path != "/memfd:"+ring.Name })
	if len(rings) == 0 {
		return nil
	}
	code, err := placeCode(library.memory, spares, mappings)
	if err != nil {
		return err
	}
	if err := library.set(assignment{"token", 0}, assignment{"ring", 0}, assignment{"retired", 0}); err != nil {
		return err
	}
	return ptrace.WithCaller(ctx, p, library.file, threads, code, func(c *ptrace.Caller) error {
		for _, m := range rings {
			if _, err := c.Call("munmap", unix.SYS_MUNMAP, m.Start, m.End-m.Start); err != nil {
				return err
			}
		}
		return nil
	})
}
