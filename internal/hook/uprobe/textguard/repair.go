package textguard

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

// SiteBytes is how much of the file identifies a site in a copy.
const SiteBytes = 16

// Site is a probed instruction.
type Site struct {
	Offset uint64
	// Original is up to SiteBytes of the file at Offset.
	Original []byte
}

// replacedSite is a Site at an address whose mapping was replaced.
type replacedSite struct {
	original, breakpoint []byte
}

// repairJob is the repair of one process.
type repairJob struct {
	pid       int
	process   *proc.Process
	copierTID int
	sites     map[uint64]replacedSite // by address
	watches   []*Watch
}

func (j *repairJob) addEvent(event bpfReplacement) {
	j.copierTID = int(event.Tid)
	if j.sites == nil {
		j.sites = map[uint64]replacedSite{}
	}
	for _, watch := range findWatches(event.Key) {
		for _, site := range watch.Sites {
			address := event.Bias + site.Offset
			if address < event.Start || address >= event.End {
				continue
			}
			j.sites[address] = replacedSite{site.Original[:min(uint64(len(site.Original)), event.End-address)], watch.Breakpoint}
			if !slices.Contains(j.watches, watch) {
				j.watches = append(j.watches, watch)
				watch.Replaced(j.pid)
			}
		}
	}
}

func (j *repairJob) isSite(address uint64) bool {
	_, found := j.sites[address]
	return found
}

func (j *repairJob) report(err error) {
	if errors.Is(err, proc.ErrGone) {
		err = nil
	}
	for _, watch := range j.watches {
		watch.Continued(j.pid, err)
	}
}

// repairSites restores each site that holds a breakpoint. The copy is complete if no site is still
// unmapped or zero. threads is empty if the process is not traced.
func (j *repairJob) repairSites(ctx context.Context, threads []*ptrace.Thread) (complete bool, err error) {
	memory, err := j.process.OpenFile("mem", os.O_RDWR)
	if err != nil {
		return false, err
	}
	defer memory.Close()
	complete = true
	for address, site := range j.sites {
		found := make([]byte, len(site.original))
		memory.ReadAt(found, int64(address)) // an unmapped site stays zero
		if bytes.Count(found[:len(site.breakpoint)], []byte{0}) == len(site.breakpoint) && !bytes.Equal(found, site.original) {
			complete = false
		}
		if !site.holdsBreakpoint(found) {
			continue
		}
		instruction := site.original[:len(site.breakpoint)]
		if _, err = memory.WriteAt(instruction, int64(address)); err != nil {
			err = j.writeProtected(ctx, threads, memory, address, instruction)
		}
		if err != nil {
			return false, fmt.Errorf("remove a breakpoint from the copied text: %w", err)
		}
	}
	return complete, nil
}

// holdsBreakpoint tells a copy of the probed code from other code at its address. A byte may also
// be zero, as not copied yet, or belong to the next breakpoint.
func (s replacedSite) holdsBreakpoint(found []byte) bool {
	for i, value := range found {
		if value != s.original[i] && value != 0 && value != s.breakpoint[i%len(s.breakpoint)] {
			return false
		}
	}
	return bytes.HasPrefix(found, s.breakpoint)
}

// writeProtected writes to a read-only mapping that the kernel does not copy on write: a shared
// one or, before Linux 6.14, one of hugetlbfs.
func (j *repairJob) writeProtected(ctx context.Context, threads []*ptrace.Thread, memory *os.File, address uint64, data []byte) error {
	mappings, err := j.process.Maps()
	if err != nil {
		return err
	}
	index := slices.IndexFunc(mappings, func(m proc.Mapping) bool { return m.Start <= address && address < m.End })
	if index < 0 {
		return unix.EFAULT
	}
	m := mappings[index]
	if m.Shared || proc.CleanPath(m.Path) != "/anon_hugepage" {
		return j.writeMappedFile(m, address, data)
	}
	if len(threads) == 0 {
		return errors.New("its huge pages are read-only, and the process cannot be traced")
	}
	// The mapping stays executable, so the process survives if allocprof is killed in between.
	const readOnly = unix.PROT_READ | unix.PROT_EXEC
	return ptrace.WithVDSOCaller(ctx, threads, func(c *ptrace.Caller) error {
		if _, err := c.Call("mprotect", unix.SYS_MPROTECT, m.Start, m.End-m.Start, readOnly|unix.PROT_WRITE); err != nil {
			return err
		}
		_, writeErr := memory.WriteAt(data, int64(address))
		_, err := c.Call("mprotect", unix.SYS_MPROTECT, m.Start, m.End-m.Start, readOnly)
		return errors.Join(writeErr, err)
	})
}

// writeMappedFile maps the file behind m, since hugetlbfs has no write method.
func (j *repairJob) writeMappedFile(m proc.Mapping, address uint64, data []byte) error {
	file, err := os.OpenFile(fmt.Sprintf("/proc/%d/map_files/%x-%x", j.copierTID, m.Start, m.End), os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer file.Close()
	text, err := unix.Mmap(int(file.Fd()), int64(m.Offset), int(m.End-m.Start), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(text)
	// Through the kernel, so that a truncation of the file is an error and not SIGBUS.
	target := unix.RemoteIovec{Base: uintptr(unsafe.Pointer(&text[address-m.Start])), Len: len(data)}
	_, err = unix.ProcessVMWritev(os.Getpid(), []unix.Iovec{{Base: &data[0], Len: uint64(len(data))}}, []unix.RemoteIovec{target}, 0)
	return err
}
