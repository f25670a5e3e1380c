package model

import (
	"cmp"
	"slices"

	"github.com/allocprof/allocprof/aggregate"
)

// Account splits resident memory into parts that add up to the kernel's count.
type Account struct {
	// Total is the RSS. For Several processes it leaves out files, most of whose pages they share.
	Total   Part
	Several bool
	// Heap to Shared are sampled. Runtime is the heaps of language runtimes. Before is from before the attach.
	Heap, Runtime, Anon, Stacks, Shared, Files, Before, Unexplained Part
	// Profiler is what the inline hook touched for itself.
	Profiler Part
	// Live, Overhead, Kept and Unhooked split the Heap. Overhead is chunk headers and size rounding, Kept
	// is known to be free, and Unhooked is what no sampled block can stand for.
	Live, Overhead, Kept, Unhooked Part
	// Thinned is the part of Unhooked that may be in blocks which thinning hid.
	Thinned float64
	// Copied is the growth, in any of the parts, that is copy-on-write after a fork.
	Copied float64
	// Swap, Duplicate and Excess are no part of the Total. The last two are as in aggregate.Account.
	Swap              Part
	Duplicate, Excess float64
	// LiveElsewhere is the live bytes beyond Live, which are unwritten or lie in older pages.
	LiveElsewhere float64
	NewThreads    int
	// replaced is, for each process, the share of its copied pages that took the place of its own older ones.
	replaced map[*Process]float64
}

// Part is what is resident now, and how much more that is than at the attach.
type Part struct {
	Now    aggregate.Estimate
	Change float64
}

func (p *Part) addNew(e aggregate.Estimate) { p.Now, p.Change = p.Now.Plus(e), p.Change+e.Bytes }

func (p *Part) addCounts(start, now uint64) {
	p.Now.Bytes, p.Change = p.Now.Bytes+float64(now), p.Change+float64(now)-float64(start)
}

// Growth is that of a process that has an Account, without files and without what other processes count.
func (p *Process) Growth() float64 { return p.growth }

// measureGrowth sets Growth from the process's sites.
func (p *Process) measureGrowth(sites []aggregate.Site) {
	if p.Account == nil {
		return
	}
	for _, site := range sites {
		p.resident += site.Resident.Bytes
		if site.Stack.Frames[0] != aggregate.BeforeAttach {
			p.growth, p.copied = p.growth+site.Resident.Bytes, p.copied+site.Copied
		}
	}
	p.growth -= max(p.Account.Returned, 0)
}

// minGrowth is the least growth that decides which processes are accounted.
const minGrowth = 4 << 20

// Accounted returns the processes whose memory can be added up: those that run or, if they had grown
// more, some that have exited and once ran together. Processes that ran in turn never held their sum.
func (p *Profile) Accounted() *Profile {
	var exited []*Process
	running, growth := 0, 0.0
	for _, process := range p.Processes {
		switch {
		case process.Account == nil:
		case process.Exited:
			exited = append(exited, process)
		default:
			running, growth = running+1, growth+process.Growth()
		}
	}
	together, theirs := grownMostTogether(exited)
	// Copies end with the child that kept them, so they must not hide growth that goes on.
	for process, included := range together {
		if included && growth >= minGrowth {
			theirs -= process.copied
		}
	}
	if together != nil && (running == 0 || theirs > max(growth, minGrowth)) {
		return p.Part(func(process *Process) bool { return together[process] || isSteadyPeer(process, together) })
	}
	return p.Part(func(process *Process) bool { return process.Account != nil && !process.Exited })
}

// isSteadyPeer reports whether p still runs, has not grown, and ran under the same name as one of
// those that exited. It then held what it holds now, such as the pages that its children shared.
func isSteadyPeer(p *Process, exited map[*Process]bool) bool {
	if p.Account == nil || p.Exited || p.Growth() >= minGrowth {
		return false
	}
	for other, included := range exited {
		if included && other.Comm == p.Comm && p.StartTime.Before(other.ExitTime) {
			return true
		}
	}
	return false
}

// grownMostTogether tries those that ran at each one's exit. One whose start is not known counts alone.
func grownMostTogether(exited []*Process) (most map[*Process]bool, growth float64) {
	const limit = 1024 // a run keeps no more, but a file may claim to, and the work is quadratic
	slices.SortStableFunc(exited, func(a, b *Process) int { return cmp.Compare(b.Growth(), a.Growth()) })
	exited = exited[:min(len(exited), limit)]
	ranAtExit := func(p, of *Process) bool {
		return p == of || !p.StartTime.IsZero() && p.StartTime.Before(of.ExitTime) && !p.ExitTime.Before(of.ExitTime)
	}
	var first *Process
	for _, candidate := range exited {
		sum := 0.0
		for _, p := range exited {
			if ranAtExit(p, candidate) {
				sum += p.Growth()
			}
		}
		isTied := max(sum, growth) < minGrowth
		if first == nil || !isTied && sum > growth || isTied && candidate.resident > first.resident {
			first, growth = candidate, sum
		}
	}
	if first == nil {
		return nil, 0
	}
	most = map[*Process]bool{}
	for _, p := range exited {
		most[p] = ranAtExit(p, first)
	}
	return most, growth
}

// Added is by how much a row of pages has made its process grow.
func (a *Account) Added(row *Row) float64 {
	return row.Resident.Bytes - row.Copied*a.replaced[row.Process]
}

// Account returns nil if no process has one.
func (p *Profile) Account() *Account {
	a, counted, returnedBytes := &Account{replaced: map[*Process]float64{}}, 0, 0.0
	for _, process := range p.Processes {
		if kernel := process.Account; kernel != nil {
			counted++
			a.Files.addCounts(kernel.Start.File, kernel.Now.File)
			a.Swap.addCounts(kernel.Start.Swap, kernel.Now.Swap)
			a.Before.Change -= kernel.Returned
			returnedBytes += max(kernel.Returned, 0)
			a.Duplicate, a.Excess = a.Duplicate+kernel.Duplicate, a.Excess+kernel.Excess
			a.NewThreads += kernel.Now.Threads - kernel.Start.Threads
		}
	}
	if counted == 0 {
		return nil
	}
	if a.Several = counted > 1; a.Several {
		a.Files = Part{}
	}
	sums := map[*Process]*heapSum{}
	for _, process := range p.Processes {
		sums[process] = &heapSum{}
	}
	for i := range p.Rows {
		sums[p.Rows[i].Process].add(&p.Rows[i])
	}
	// An original that one process has returned may still be resident in another.
	releasedShare := max(-a.Before.Change, 0) / max(returnedBytes, 1)
	for process, sum := range sums {
		if process.Account != nil && sum.copied > 0 {
			replaced := min(sum.copied, releasedShare*max(process.Account.Returned, 0))
			a.replaced[process], a.Before.Change = replaced/sum.copied, a.Before.Change+replaced
			a.Copied += sum.copied - replaced
		}
		a.splitHeap(process.getBlockResidency(), sum)
	}
	for i := range p.Rows {
		row := &p.Rows[i]
		if part := a.partOf(row); part != nil {
			if part.Now = part.Now.Plus(row.Resident); part != &a.Before {
				part.Change += a.Added(row)
			}
		}
	}
	hooked := a.Live.Change + a.Overhead.Change + a.Kept.Change
	a.Unhooked = Part{aggregate.Estimate{Bytes: a.Heap.Now.Bytes - hooked}, a.Heap.Change - hooked}
	for _, part := range []Part{a.Heap, a.Runtime, a.Anon, a.Stacks, a.Shared, a.Files, a.Before, a.Unexplained, a.Profiler} {
		a.Total.Now.Bytes, a.Total.Change = a.Total.Now.Bytes+part.Now.Bytes, a.Total.Change+part.Change
	}
	return a
}

// splitHeap divides one process's allocator pages among Live, Overhead and Kept.
func (a *Account) splitHeap(blocks aggregate.BlockResidency, sum *heapSum) {
	live := aggregate.Estimate{Bytes: min(sum.resident.Bytes, sum.hooked.Bytes)}
	live.Variance = min(sum.resident.Variance, live.Bytes*live.Bytes)
	a.Live.addNew(live)
	a.LiveElsewhere += sum.liveBytes - live.Bytes
	overhead := min(blocks.Overhead, sum.hooked.Bytes-live.Bytes)
	a.Overhead.addNew(aggregate.Estimate{Bytes: overhead})
	free := max(sum.hooked.Bytes-live.Bytes-overhead-blocks.Older, 0)
	thinned := min(free, aggregate.Estimate{Variance: sum.resident.Variance - live.Variance}.Margin())
	a.Thinned += thinned
	if free -= thinned; free >= 1 {
		a.Kept.addNew(aggregate.Estimate{Bytes: free, Variance: sum.hooked.Variance + live.Variance})
	}
}

func (p *Process) getBlockResidency() aggregate.BlockResidency {
	if p.Account == nil || p.Account.Blocks == nil {
		return aggregate.BlockResidency{}
	}
	return *p.Account.Blocks
}

// GetResidentLive returns the part of the row's live bytes that lies in pages that became resident
// since the attach. Only that part can explain growth in RSS.
func (r *Row) GetResidentLive() aggregate.Estimate {
	share := 1 - min(max(r.Process.getBlockResidency().Absent[r.ID], 0), 1)
	return aggregate.Estimate{Bytes: share * r.Live.Bytes, Variance: share * share * r.Live.Variance}
}

// GetAddedCopies returns the part of Added that is copy-on-write.
func (a *Account) GetAddedCopies(row *Row) float64 { return row.Copied * (1 - a.replaced[row.Process]) }

// heapSum has a process's live blocks, the allocator's pages that they may lie in, and all its copied pages.
type heapSum struct {
	// resident is the sum of GetResidentLive.
	resident, hooked  aggregate.Estimate
	liveBytes, copied float64
}

func (s *heapSum) add(row *Row) {
	s.resident, s.liveBytes, s.copied = s.resident.Plus(row.GetResidentLive()), s.liveBytes+row.Live.Bytes, s.copied+row.Copied
	if row.Memory() == aggregate.HeapMemory && row.Process.FollowsBlocks() && row.Unhooked < row.Resident.Bytes {
		s.hooked = s.hooked.Plus(aggregate.Estimate{Bytes: row.Resident.Bytes - row.Unhooked, Variance: row.Resident.Variance})
	}
}

func (a *Account) partOf(row *Row) *Part {
	switch {
	case row.Memory() == "":
		return nil
	case row.Site.Stack.Frames[0] == aggregate.BeforeAttach:
		return &a.Before
	case row.Site.Stack.Frames[0] == aggregate.Profiler:
		return &a.Profiler
	case !row.HasStack():
		return &a.Unexplained
	}
	return a.Of(row.Memory())
}

// Of returns the part that has a kind of sampled memory.
func (a *Account) Of(memory aggregate.Memory) *Part {
	if memory.Runtime() != "" {
		return &a.Runtime
	}
	switch memory {
	case aggregate.HeapMemory:
		return &a.Heap
	case aggregate.StackMemory:
		return &a.Stacks
	case aggregate.SharedMemory:
		return &a.Shared
	}
	return &a.Anon
}

// FollowsBlocks reports whether the process's allocations and frees are sampled.
func (p *Process) FollowsBlocks() bool {
	return p.Hook != aggregate.NoHook && !p.Partial && p.Skipped == ""
}

// Memory is the kind of a row of pages, and empty for one of blocks.
func (r *Row) Memory() aggregate.Memory {
	if r.Site.Stack == nil {
		return ""
	}
	return r.Site.Stack.Memory
}

// HasStack is false for the rows that make the pages add up to the kernel's count, and for the inline hook's own.
func (r *Row) HasStack() bool {
	s := r.Site.Stack
	return s == nil || !s.IsRemainder() && !slices.Contains(s.Frames[:min(len(s.Frames), 1)], aggregate.Profiler)
}

// GivesWay reports whether the rows of sampled blocks say more about these pages than their first touch does.
func (r *Row) GivesWay() bool {
	return r.Memory() == aggregate.HeapMemory && r.Process.FollowsBlocks() && r.Unhooked < r.Resident.Bytes/2
}

// IsHint reports whether the row's stack only touched heap pages first, and so says nothing of what they hold.
func (r *Row) IsHint() bool { return r.Memory().IsHeap() && r.Copied <= r.Resident.Bytes/2 }

// Held is what the row holds now, in blocks or in pages.
func (r *Row) Held() (*Measure, aggregate.Estimate) {
	if r.Memory() != "" {
		return Resident, r.Resident
	}
	return Live, r.Live
}
