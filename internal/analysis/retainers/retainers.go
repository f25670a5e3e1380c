// Package retainers tells what keeps the heap of a process alive.
//
// It pauses the process, copies its memory, or reads its core, and takes every word that points into a block for a
// reference. Each block then belongs to its dominator: the nearest block or root that lies on
// every path to it. Blocks that share a name and a holder form a group.
package retainers

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/internal/base/human"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/model/holder"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
	"github.com/allocprof/allocprof/symbolize"
)

// DefaultMaxPause is the limit on a pause unless Options gives another.
const DefaultMaxPause = 5 * time.Second

// Names of the roots that stand for no place in memory.
const (
	Unreachable   = holder.Unreachable
	HolderUnknown = holder.Unknown
)

// Options configures Analyze. The zero value suits a process whose heap can be walked.
type Options struct {
	MaxPause time.Duration
	// Symbols says where to look for the names of globals and vtables.
	Symbols symbolize.Options
	// Tracked returns the live sampled blocks. It is called while the process is paused.
	Tracked func() []aggregate.Block
	// Account is the profile's account of the process's RSS just now, if it has one.
	Account *model.Account
	// Names resolves the stacks of tracked blocks. It is used after the pause.
	Names exporter.Resolver
	// Exiting is the thread that ptrace.RunToExit holds, if Analyze is called from there.
	Exiting *ptrace.Thread
}

// The tree of holders is the model's, which every view shows.
type (
	Amount = holder.Amount
	Group  = holder.Group
)

// Result is the heap of one process, by holder. Every block is in exactly one group.
type Result struct {
	PID       int
	Comm      string
	Allocator string
	Time      time.Time
	// Pause is how long the process stood still in all. It is paused again if a copy does not validate.
	Pause  time.Duration
	Pauses int
	// Core is the path of the core that was read, if any. Its RSS is then the memory in it that is not all zeros.
	Core string
	// Partial means that only tracked blocks are known: amounts are estimates, and none is unreachable.
	Partial bool
	// RSS is the process's resident memory, and Heaps the allocators' parts of it. A partial result has none.
	RSS   uint64
	Heaps []HeapRSS
	// Roots are sorted, the largest first.
	Roots []*Group
	Total Amount
	// Notes are the reasons to doubt the result.
	Notes []string

	// incomplete means that HolderUnknown stands in the place of Unreachable.
	incomplete bool
	account    *model.Account
}

// Analyze pauses p for as long as it takes to copy its memory, and analyses the copy.
func Analyze(ctx context.Context, p *proc.Process, options Options) (*Result, error) {
	options.MaxPause = cmp.Or(options.MaxPause, DefaultMaxPause)
	result := &Result{PID: p.PID, Comm: p.Comm(), account: options.Account}
	if err := analyze(ctx, p, options, result); err != nil {
		return nil, fmt.Errorf("find retainers in %d (%s): %w", p.PID, human.Text(result.Comm), err)
	}
	return result, nil
}

func analyze(ctx context.Context, p *proc.Process, options Options, result *Result) error {
	mappings, err := p.Maps()
	switch {
	case errors.Is(err, fs.ErrPermission):
		return fmt.Errorf("%w: %s", fs.ErrPermission, proc.Grant("CAP_SYS_PTRACE"))
	case err != nil:
		return err
	case len(mappings) == 0:
		return errors.New("a kernel thread has no heap: give the PID of a program")
	}
	files, err := newModules(p, options.Symbols)
	if err != nil {
		return err
	}
	defer files.close()
	files.load(mappings)
	heap, err := captureHeap(ctx, p, files, options, result)
	if err != nil {
		return err
	}
	return findHolders(ctx, heap, files, options, result)
}

// findHolders puts each block in a group, under its holder.
func findHolders(ctx context.Context, heap *heap, files *modules, options Options, result *Result) error {
	files.noteUnopened(result)
	roots := findRoots(ctx, heap, files)
	names := nameBlocks(heap, findTypes(ctx, heap, files, result))
	graph, err := buildGraph(ctx, heap, roots)
	if err != nil {
		return err
	}
	groups := newGrouper(heap, graph, names)
	if err := groups.assign(ctx); err != nil {
		return err
	}
	top := groups.finish(options.Names)
	result.Roots, result.Total = top.Holds, top.Retained
	if groups.pathsCut > 0 {
		result.note("the search for paths reached its limit, so %d shared groups may lack some", groups.pathsCut)
	}
	if groups.overflowed > 0 {
		result.note("%s blocks are in %s groups, as there are limits of %s groups and %d levels",
			human.Count(float64(groups.overflowed)), moreBlocks, human.Count(maxGroups), maxDepth)
	}
	return nil
}

func (r *Result) note(format string, args ...any) {
	r.Notes = append(r.Notes, fmt.Sprintf(format, args...))
}

// Root returns the root with that name, or an empty group.
func (r *Result) Root(name string) *Group {
	for _, root := range r.Roots {
		if root.Name == name {
			return root
		}
	}
	return &Group{Name: name}
}
