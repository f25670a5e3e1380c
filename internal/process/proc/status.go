package proc

import (
	"bytes"
	"fmt"
	"strconv"
	"strings"
)

// Status returns the fields of the process's status file, such as "Seccomp" and "Tgid".
func (p *Process) Status() (map[string]string, error) { return parseStatus(p.ReadFile("status")) }

// ThreadStatus is Status for one thread.
func (p *Process) ThreadStatus(tid int) (map[string]string, error) {
	return parseStatus(p.read(fmt.Sprintf("task/%d/status", tid)))
}

func parseStatus(data []byte, err error) (map[string]string, error) {
	fields := map[string]string{}
	for line := range strings.Lines(string(data)) {
		name, value, _ := strings.Cut(line, ":")
		fields[name] = strings.TrimSpace(value)
	}
	return fields, err
}

// StackStart returns the address above the main thread's first frame.
func (p *Process) StackStart() (uint64, error) {
	const field = 25
	stat, err := p.ReadFile("stat")
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= field {
		return 0, err
	}
	return strconv.ParseUint(string(fields[field]), 10, 64)
}

// Children is quick, but finds none on a kernel without CONFIG_PROC_CHILDREN.
func (p *Process) Children() (children []int) {
	threads, _ := p.Threads() // none, if it has gone
	for _, tid := range threads {
		list, _ := p.read(fmt.Sprintf("task/%d/children", tid))
		for word := range strings.FieldsSeq(string(list)) {
			if pid, err := strconv.Atoi(word); err == nil {
				children = append(children, pid)
			}
		}
	}
	return children
}
