package inline

import (
	"cmp"
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

// The library makes a system call only if every seccomp filter allows it. allocprof evaluates the
// filters that the process has at the attach, and the library those that it installs later.

// The bits of enum permission in src/permissions.h.
const (
	mayMap = 1 << iota
	mayConnect
	mayCopy
	mayReadClock
	mayUnlock
	maySleep

	allPermissions  = mayMap | mayConnect | mayCopy | mayReadClock | mayUnlock | maySleep
	ringPermissions = mayMap | mayConnect
)

// systemCalls returns the rows of the table in src/seccomp.h: a permission, a number and six arguments.
var systemCalls = sync.OnceValue(func() [][]uint64 {
	const rowWords = 8
	table := ownLayout().symbols["system_calls"]
	var words []uint64
	for word := range slices.Chunk(ownFile().ReadAddr(table.start, table.size), wordBytes) {
		words = append(words, byteOrder.Uint64(word))
	}
	return slices.Collect(slices.Chunk(words, rowWords))
})

// verdict is what the seccomp filters of a process let the library do.
type verdict struct {
	// filterCount is that of the thread with the most filters.
	filterCount, permissions uint64
}

func (v verdict) variables() []assignment {
	return []assignment{{"filter_count", v.filterCount}, {"allowed", v.permissions}}
}

// findPermissions returns the permissions of which isAllowed accepts every call.
func findPermissions(isAllowed func(call []uint64) bool) uint64 {
	permissions := uint64(allPermissions)
	for _, row := range systemCalls() {
		if permissions&row[0] != 0 && !isAllowed(row[1:]) {
			permissions &^= row[0]
		}
	}
	return permissions
}

// evaluateFilters reads the filters of a running process. If it cannot, the verdict has only their count.
func evaluateFilters(p *proc.Process) (verdict, error) {
	count, err := p.CountFilters()
	if errors.Is(err, proc.ErrStrictMode) {
		return verdict{}, nil
	} else if err != nil {
		return verdict{filterCount: maxFilterCount}, err
	}
	result := verdict{filterCount: uint64(count)}
	if result.filterCount == 0 {
		result.permissions = allPermissions
		return result, nil
	}
	programs, err := p.ReadFilters()
	if err != nil {
		return result, err
	} else if len(programs) < count {
		return result, proc.ErrGone
	}
	filters, err := ptrace.NewFilters(programs)
	if err != nil {
		return result, err
	}
	result.permissions = findPermissions(filters.Allow)
	return result, nil
}

// evaluateOwnFilters is for a command, which inherits allocprof's filters. If those cannot be read,
// they are taken for a container's, which return an error and do not kill.
func evaluateOwnFilters() (verdict, error) {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return verdict{}, err
	}
	defer self.Close()
	result, err := evaluateFilters(self)
	if err != nil && result.filterCount < maxFilterCount {
		result.permissions = allPermissions
	}
	return result, nil
}

// updatePermissions tells the library what its process's filters allow. An earlier verdict stays if
// the filters cannot be read and none was added since.
func (c *Control) updatePermissions(p *proc.Process) error {
	if c.hasCurrentVerdict(p) {
		return nil
	}
	result, err := evaluateFilters(p)
	if err != nil {
		c.filterErr = err
		evaluated, err := c.image.get("filter_count")
		if err != nil || result.filterCount <= evaluated {
			return err
		}
		if !sharesOwnFilters(p, result.filterCount) {
			return c.image.set(assignment{"allowed", 0})
		}
		result.permissions = allPermissions
	}
	return c.image.set(result.variables()...)
}

// hasCurrentVerdict reports whether a library that samples has evaluated every filter itself. That
// saves loading the BPF program that reads filters, for which a new process would wait up to 0.1 s.
func (c *Control) hasCurrentVerdict(p *proc.Process) bool {
	if !c.isSet("interval") || !c.isSet("allowed") {
		return false
	}
	evaluatedCount, readErr := c.image.get("filter_count")
	count, err := p.CountFilters()
	return cmp.Or(readErr, err) == nil && uint64(count) == evaluatedCount
}

// sharesOwnFilters reports whether the process's filters are those of the container that it shares with allocprof.
func sharesOwnFilters(p *proc.Process, filterCount uint64) bool {
	self, err := proc.Open(os.Getpid())
	if err != nil {
		return false
	}
	defer self.Close()
	ownCount, err := self.CountFilters()
	ownGroup, ownErr := self.Cgroups()
	group, groupErr := p.Cgroups()
	return cmp.Or(err, ownErr, groupErr) == nil && uint64(ownCount) == filterCount && ownGroup == group
}

// setPermissions evaluates the filters of the stopped threads by ptrace, which works before Linux 6.1 too.
func (in *injection) setPermissions(threads []*ptrace.Thread) error {
	if in.missesFilters {
		return in.image.set(assignment{"denied", allPermissions})
	}
	count, err := in.process.CountFilters()
	if err != nil || count == 0 {
		return nil // Open sets them
	}
	result := verdict{filterCount: uint64(count), permissions: allPermissions}
	calls := map[uint64][][]uint64{}
	for _, row := range systemCalls() {
		calls[row[0]] = append(calls[row[0]], row[1:])
	}
	for permission, calls := range calls {
		if slices.ContainsFunc(threads, func(t *ptrace.Thread) bool { return !t.MayCall(calls...) }) {
			result.permissions &^= permission
		}
	}
	return in.image.set(result.variables()...)
}
