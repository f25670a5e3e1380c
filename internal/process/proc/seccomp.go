package proc

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel seccomp ../../../bpf/seccomp.bpf.c -- -Wall -Werror -mcpu=v2

import (
	"errors"
	"fmt"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// ErrStrictMode means that a thread is in seccomp's strict mode, which allows four system calls.
var ErrStrictMode = errors.New("the process is in seccomp's strict mode")

// CountFilters returns the number of seccomp filters of the thread that has the most.
func (p *Process) CountFilters() (maxCount int, err error) {
	threads, err := p.Threads()
	for _, tid := range threads {
		status, err := p.ThreadStatus(tid)
		if err == ErrGone {
			continue
		} else if err != nil {
			return 0, fmt.Errorf("count seccomp filters: %w", err)
		}
		if status["Seccomp"] == "1" {
			return 0, ErrStrictMode
		}
		count, _ := strconv.Atoi(status["Seccomp_filters"]) // a kernel may have no seccomp
		maxCount = max(maxCount, count)
	}
	return maxCount, err
}

// seccompProgram is loaded when a filter is first read. seccompMu guards its variables.
var (
	seccompProgram = sync.OnceValues(func() (*seccompObjects, error) {
		var objects seccompObjects
		return &objects, loadSeccompObjects(&objects, nil)
	})
	seccompMu sync.Mutex
)

// ReadFilters returns the distinct seccomp filters of all threads, without stopping them. It needs
// CAP_BPF, CAP_PERFMON and Linux 6.1.
func (p *Process) ReadFilters() (filters [][]bpf.RawInstruction, err error) {
	const maxFilters = 256
	objects, err := seccompProgram()
	if err != nil {
		return nil, fmt.Errorf("load the reader of seccomp filters: %w", err)
	}
	seccompMu.Lock()
	defer seccompMu.Unlock()
	instructions := make([]bpf.RawInstruction, unix.BPF_MAXINSNS)
	for query := (seccompFilterQuery{}); ; query = (seccompFilterQuery{MinAddress: query.Address + 1}) {
		err := errors.Join(objects.Query.Set(query), iterate(objects.CopyFilter, p.PID), objects.Query.Get(&query), objects.Instructions.Get(instructions))
		switch {
		case err != nil:
			return nil, fmt.Errorf("iterate over seccomp filters: %w", err)
		case query.TooDeep != 0 || len(filters) == maxFilters:
			return nil, errors.New("the process has too many seccomp filters")
		case query.Address == 0:
			return filters, nil
		case query.Length == 0:
			return nil, errors.New("the kernel keeps no copy of seccomp filters without CONFIG_CHECKPOINT_RESTORE")
		}
		filters = append(filters, slices.Clone(instructions[:query.Length]))
	}
}
