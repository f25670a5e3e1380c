package loader

import (
	"errors"
	"io"
	"os"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// probe is one breakpoint. Its offset is not 0, or cilium/ebpf would parse the file for a symbol.
type probe struct{ offset, semaphore, cookie uint64 }

// linkMulti places probes in one process, through a uprobe_multi link or a session.
func linkMulti(program *ebpf.Program, attach ebpf.AttachType, path string, pid uint32, onReturn bool, probes []probe) (io.Closer, error) {
	if pid == 0 { // the kernel would probe every process
		return nil, checkID(0)
	}
	options := &link.UprobeMultiOptions{PID: pid}
	for _, p := range probes {
		options.Addresses = append(options.Addresses, p.offset)
		options.RefCtrOffsets = append(options.RefCtrOffsets, p.semaphore)
		options.Cookies = append(options.Cookies, p.cookie)
	}
	if attach == attachSession {
		return linkSession(program, path, options)
	}
	file, err := link.OpenExecutable(path)
	if err != nil {
		return nil, err
	}
	create := file.UprobeMulti
	if onReturn {
		create = file.UretprobeMulti
	}
	created, err := create(nil, program, options)
	if errors.Is(err, os.ErrNotExist) { // cilium/ebpf's error for ESRCH
		return nil, unix.ESRCH
	}
	return created, err
}

// linkSession makes the system call itself, since cilium/ebpf has no uprobe sessions.
func linkSession(program *ebpf.Program, path string, options *link.UprobeMultiOptions) (io.Closer, error) {
	name, err := unix.BytePtrFromString(path)
	if err != nil {
		return nil, err
	}
	attr := struct {
		program, _, attach, _        uint32
		path                         *byte
		offsets, semaphores, cookies *uint64
		count, _, pid, _             uint32
	}{
		program: uint32(program.FD()), attach: uint32(attachSession), path: name,
		offsets: &options.Addresses[0], semaphores: &options.RefCtrOffsets[0], cookies: &options.Cookies[0],
		count: uint32(len(options.Addresses)), pid: options.PID,
	}
	fd, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_LINK_CREATE, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr))
	if errno != 0 {
		return nil, errno
	}
	return os.NewFile(fd, "uprobe session"), nil
}

// linkPerf places a probe in the address space of one thread, for as long as that thread lives.
func linkPerf(program *ebpf.Program, path string, thread int, onReturn bool, p probe) (io.Closer, error) {
	if err := checkID(thread); err != nil { // 0 and -1 would probe every process
		return nil, err
	}
	file, err := link.OpenExecutable(path)
	if err != nil {
		return nil, err
	}
	create := file.Uprobe
	if onReturn {
		create = file.Uretprobe
	}
	return create("", program, &link.UprobeOptions{Address: p.offset, RefCtrOffset: p.semaphore, Cookie: p.cookie, PID: thread})
}
