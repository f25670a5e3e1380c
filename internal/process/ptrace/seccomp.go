package ptrace

import (
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/net/bpf"
	"golang.org/x/sys/unix"
)

// sandbox is a thread's seccomp filters. We run them on each call before the thread does, and
// never suspend them: that would end with the tracer, in the middle of a call.
type sandbox []*bpf.VM

func (t *Thread) readSandbox(status string) (sandbox, error) {
	if strings.Contains(status, "\nSeccomp:\t1") {
		return nil, errors.New("the process is in seccomp's strict mode")
	}
	if !strings.Contains(status, "\nSeccomp:\t2") {
		return nil, nil
	}
	var filters sandbox
	for raw := make([]bpf.RawInstruction, unix.BPF_MAXINSNS); ; {
		length, err := t.exchange(unix.PTRACE_SECCOMP_GET_FILTER, uintptr(len(filters)), unsafe.Pointer(&raw[0]))
		if err == unix.ENOENT && len(filters) > 0 {
			return filters, nil
		} else if err != nil {
			return nil, fmt.Errorf("the process has a seccomp filter, and reading it needs CAP_SYS_ADMIN outside any seccomp filter: %w", err)
		}
		program, _ := bpf.Disassemble(raw[:length]) // check fails at an instruction that was not decoded
		filter, err := bpf.NewVM(program)
		if err != nil {
			return nil, fmt.Errorf("the process has a seccomp filter that cannot be checked: %w", err)
		}
		filters = append(filters, filter)
	}
}

// MayCall reports whether the thread's seccomp filters are known to let these system calls through.
// Each is a number and its arguments.
func (t *Thread) MayCall(calls ...[]uint64) bool {
	status, err := t.status()
	if err != nil {
		return false
	}
	filters, err := t.readSandbox(status)
	return err == nil && !slices.ContainsFunc(calls, func(call []uint64) bool { return filters.check("", call[0], t.Regs.PC(), call[1:]) != nil })
}

// mayRestartSyscall reports whether seccomp is known to allow the call with which the kernel resumes
// a sleep. If not, the thread has to repeat its own call.
func (t *Thread) mayRestartSyscall(call systemCall) bool {
	return call.Number == unix.SYS_RESTART_SYSCALL || t.MayCall(append([]uint64{unix.SYS_RESTART_SYSCALL}, call.Args[:]...))
}

func (s sandbox) check(name string, number, pc uint64, args []uint64) error {
	// This is struct seccomp_data, with each half word in the order in which the VM reads packets.
	words := [8]uint64{auditArch<<32 | number, pc}
	copy(words[2:], args)
	var data []byte
	for _, word := range words {
		data = binary.BigEndian.AppendUint64(data, word<<32|word>>32)
	}
	for _, filter := range s {
		verdict, err := filter.Run(data)
		action := verdict & unix.SECCOMP_RET_ACTION_FULL
		if err != nil || action != unix.SECCOMP_RET_ALLOW && action != unix.SECCOMP_RET_LOG {
			return fmt.Errorf("the process's seccomp filter forbids %s", name)
		}
	}
	return nil
}
