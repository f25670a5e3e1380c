// Package proc reads facts about a process from /proc, and opens its files without leaving its root.
package proc

import (
	"bytes"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// ErrGone means that the process has exited.
var ErrGone = errors.New("no such process")

// Process is a handle on one process. It is safe against PID reuse.
type Process struct {
	PID int
	dir *os.File
}

// Open returns a handle on the process with that ID.
func Open(pid int) (*Process, error) {
	dir, err := os.OpenFile("/proc/"+strconv.Itoa(pid), unix.O_PATH|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil, orGone(err)
	}
	return &Process{PID: pid, dir: dir}, nil
}

// Close releases the handle.
func (p *Process) Close() error { return p.dir.Close() }

func (p *Process) fd() int { return int(p.dir.Fd()) }

// read makes a third of the system calls that os.Root would, which matters under -all.
func (p *Process) read(name string) ([]byte, error) {
	fd, err := unix.Openat(p.fd(), name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, orGone(&fs.PathError{Op: "open", Path: fmt.Sprintf("/proc/%d/%s", p.PID, name), Err: err})
	}
	defer unix.Close(fd)
	for data := make([]byte, 0, 2048); ; {
		data = slices.Grow(data, 512)
		n, err := unix.Read(fd, data[len(data):cap(data)])
		if n <= 0 {
			return data, orGone(err)
		}
		data = data[:len(data)+n]
	}
}

func orGone(err error) error {
	if errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ESRCH) {
		return ErrGone
	}
	return err
}

// PIDs lists the processes that are visible in /proc.
func PIDs() ([]int, error) { return numbersIn(unix.AT_FDCWD, "/proc") }

// ChildrenOf lists the running children of the parents. It reads every process, since a kernel
// need not have the "children" files.
func ChildrenOf(parents []int) (children []int, err error) {
	pids, err := PIDs()
	for _, pid := range pids {
		p, err := Open(pid)
		if err != nil {
			continue
		}
		status, _ := p.Status()
		if parent, err := strconv.Atoi(status["PPid"]); err == nil && slices.Contains(parents, parent) {
			children = append(children, pid)
		}
		p.Close()
	}
	return children, err
}

// Threads lists the IDs of the process's threads, a main thread that has exited included.
func (p *Process) Threads() ([]int, error) { return numbersIn(p.fd(), "task") }

func numbersIn(dir int, name string) ([]int, error) {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, orGone(err)
	}
	folder := os.NewFile(uintptr(fd), name)
	defer folder.Close()
	names, err := folder.Readdirnames(-1)
	var numbers []int
	for _, name := range names {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	return numbers, orGone(err)
}

// LiveThread returns a thread that still runs: the main thread, unless it has exited.
func (p *Process) LiveThread() (int, error) {
	if runs, err := p.runs(p.PID); runs || err != nil {
		return p.PID, err
	}
	threads, err := p.Threads()
	if err != nil {
		return 0, err
	}
	for _, tid := range threads {
		if runs, err := p.runs(tid); runs || err != nil {
			return tid, err
		}
	}
	return 0, ErrGone
}

// runs gives an error if it cannot tell, as when we are out of file descriptors.
func (p *Process) runs(tid int) (bool, error) {
	stat, err := p.read(fmt.Sprintf("task/%d/stat", tid))
	if err == ErrGone {
		return false, nil
	}
	state := stat[bytes.LastIndexByte(stat, ')')+1:]
	return err == nil && len(state) > 1 && state[1] != 'Z' && state[1] != 'X', err
}

// OpenFile opens an entry of the process's folder in /proc, such as "mem" or "exe". It goes
// through a live thread, since a main thread that has exited has no memory or root.
func (p *Process) OpenFile(name string, flags int) (*os.File, error) {
	path, err := p.livePath(name)
	if err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, flags, 0)
	if err == nil && !p.exists() {
		f.Close()
		return nil, ErrGone
	}
	return f, orGone(err)
}

// livePath does not use task/TID, which lacks map_files.
func (p *Process) livePath(name string) (string, error) {
	tid, err := p.LiveThread()
	return fmt.Sprintf("/proc/%d/%s", tid, name), err
}

func (p *Process) exists() bool {
	return unix.Fstatat(p.fd(), "stat", &unix.Stat_t{}, 0) == nil
}

// ReadFile reads an entry of the process's folder in /proc, through a live thread.
func (p *Process) ReadFile(name string) ([]byte, error) {
	tid, err := p.LiveThread()
	if err != nil {
		return nil, err
	}
	return p.read(fmt.Sprintf("task/%d/%s", tid, name))
}

// Comm returns the process's short name, as it chose it: untrusted bytes.
func (p *Process) Comm() string {
	comm, _ := p.read("comm")
	return strings.TrimSuffix(string(comm), "\n")
}

// Cgroups returns the cgroup file of the main thread. Under cgroup v1, one that has exited is in the root.
func (p *Process) Cgroups() (string, error) {
	cgroups, err := p.read("cgroup")
	return string(cgroups), err
}

// Executable returns the path of the program, or "" for a kernel thread or a process that is gone.
func (p *Process) Executable() string {
	buffer := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(p.fd(), "exe", buffer)
	path := string(buffer[:max(n, 0)])
	if err != nil { // the main thread may have exited
		link, err := p.livePath("exe")
		if err != nil {
			return ""
		}
		path, _ = os.Readlink(link)
	}
	return strings.TrimSuffix(path, deletedSuffix)
}

// IsKernelThread reports whether the process has no memory of its own.
func (p *Process) IsKernelThread() bool {
	status, err := p.Status()
	return err == nil && status["VmSize"] == ""
}
