package ptrace

import (
	"fmt"

	"golang.org/x/net/bpf"
)

// Filters is a set of seccomp filters that were read by other means than ptrace.
type Filters struct{ sandbox }

// NewFilters decodes the instructions of each filter.
func NewFilters(programs [][]bpf.RawInstruction) (filters Filters, err error) {
	for _, raw := range programs {
		program, _ := bpf.Disassemble(raw) // Allow fails at an instruction that was not decoded
		filter, err := bpf.NewVM(program)
		if err != nil {
			return Filters{}, fmt.Errorf("decode a seccomp filter: %w", err)
		}
		filters.sandbox = append(filters.sandbox, filter)
	}
	return filters, nil
}

// Allow reports whether every filter lets the call through. call is its number and its arguments.
func (f Filters) Allow(call []uint64) bool { return f.check("", call[0], 0, call[1:]) == nil }
