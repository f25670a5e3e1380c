package proc

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel bpf ../../../bpf/backing.bpf.c -- -Wall -Werror -mcpu=v2

import (
	"errors"
	"fmt"
	"os"
	"sync"
	"unsafe"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"
)

// backing identifies the inode whose pages a mapping has, which is what a uprobe must be placed on.
// It is zero where no file is mapped. Two can be compared only while both are mapped.
type backing struct {
	// key is the inode's address in the kernel, or its device before Linux 6.1.
	key    uint64
	number uint64
}

// backingAt returns what is mapped at an address.
func (p *Process) backingAt(address uint64) (backing, error) {
	found, err := askKernel(p.PID, address)
	// Linux before 6.1 cannot iterate over one process, but its maps show the layer's own inode.
	if errors.Is(err, unix.E2BIG) {
		m, err := p.mappingAt(address)
		return backing{m.Device, m.Inode}, err
	}
	return found, err
}

// mappingAt returns the zero Mapping if there is none.
func (p *Process) mappingAt(address uint64) (Mapping, error) {
	mappings, err := p.Maps()
	for _, m := range mappings {
		if m.Start <= address && address < m.End {
			return m, nil
		}
	}
	return Mapping{}, err
}

// inspectMapped maps a page of f into this process, and returns what look finds there.
func inspectMapped[T any](f *os.File, look func(*Process, uint64) (T, error)) (T, error) {
	var none T
	self, err := Open(os.Getpid())
	if err != nil {
		return none, err
	}
	defer self.Close()
	// The kernel puts no breakpoints in a shared mapping.
	page, err := unix.Mmap(int(f.Fd()), 0, 1, unix.PROT_NONE, unix.MAP_SHARED)
	if err != nil {
		return none, os.NewSyscallError("mmap", err)
	}
	defer unix.Munmap(page)
	return look(self, uint64(uintptr(unsafe.Pointer(unsafe.SliceData(page)))))
}

// isBehind reports whether f, which must be newly opened, leads to this inode.
func (b backing) isBehind(f *os.File) (bool, error) {
	own, err := inspectMapped(f, (*Process).backingAt)
	return err == nil && own == b, err
}

// backingProgram is loaded when a file on overlayfs is first met. queryMu guards its variable.
var (
	backingProgram = sync.OnceValues(func() (*bpfObjects, error) {
		var objects bpfObjects
		return &objects, loadBpfObjects(&objects, nil)
	})
	queryMu sync.Mutex
)

func askKernel(pid int, address uint64) (backing, error) {
	objects, err := backingProgram()
	if err != nil {
		return backing{}, fmt.Errorf("load the iterator over mappings: %w", err)
	}
	queryMu.Lock()
	defer queryMu.Unlock()
	query := bpfBackingQuery{Address: address}
	if err := objects.Query.Set(query); err != nil {
		return backing{}, err
	}
	if err := iterate(objects.FindBacking, pid); err != nil {
		return backing{}, fmt.Errorf("iterate over mappings: %w", err)
	}
	err = objects.Query.Get(&query)
	return backing{query.Inode, query.Number}, err
}

// iterate runs a task iterator on one process. cilium/ebpf can only run one on all of them.
func iterate(program *ebpf.Program, pid int) error {
	type taskInfo struct{ _, pid, _, _ uint32 } // bpf_iter_link_info.task
	link, err := bpfCall(unix.BPF_LINK_CREATE, &struct {
		program, target, attach, flags uint32
		info                           *taskInfo
		infoSize, _                    uint32
	}{
		program: uint32(program.FD()), target: 0, attach: unix.BPF_TRACE_ITER, flags: 0,
		info: &taskInfo{pid: uint32(pid)}, infoSize: uint32(unsafe.Sizeof(taskInfo{})),
	})
	if err != nil {
		return err
	}
	defer unix.Close(link)
	iterator, err := bpfCall(unix.BPF_ITER_CREATE, &struct{ link, flags uint32 }{link: uint32(link)})
	if err != nil {
		return err
	}
	defer unix.Close(iterator)
	// EAGAIN is how the kernel reports that the program stopped early.
	if _, err := unix.Read(iterator, make([]byte, 1)); !errors.Is(err, unix.EAGAIN) {
		return err
	}
	return nil
}

func bpfCall[T any](command uintptr, attr *T) (fd int, err error) {
	result, _, errno := unix.Syscall(unix.SYS_BPF, command, uintptr(unsafe.Pointer(attr)), unsafe.Sizeof(*attr))
	if errno != 0 {
		return -1, errno
	}
	return int(result), nil
}
