package engine

import (
	"slices"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/hook/pages"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// family is the processes that run one program and descend from one exec, and so may share private pages.
//
// Each such page must count once. A sampled page belongs to the one table that has its record. Of the
// others, the oldest member counts all that it maps, and the rest count what no other process maps,
// plus their part of what the family's total Pss still leaves over.
type family struct {
	key familyKey
	// members has the oldest first.
	members []*process
	// version counts the changes in any member's pages, and membership those in members.
	version, membership int
}

// familyKey identifies a family whose forks were not observed: a fork keeps the randomized stack address.
type familyKey struct {
	executable string
	stackStart uint64
}

// kinship is one program's part in its family.
type kinship struct {
	family *family
	// parent is the nearest ancestor in the family, and forkIndex the number of the fork there that led to this process.
	parent    *process
	forkIndex uint32
	children  []*process
	forkCount uint32

	// reading is the last look at the kernel's counts of shared pages, which was at readVersion and readMembership.
	reading                     *proc.Sharing
	readVersion, readMembership int
	// startAnon and anonBytes are its RssAnon at its start, and now.
	startAnon, anonBytes float64
	// unsampledShare is the part of its unsampled private pages that it counts.
	unsampledShare float64
	// baseline is as for aggregate.Process.SetBaseline. It is valid if hasBaseline is set.
	baseline    float64
	hasBaseline bool
}

func (f *family) add(p *process) {
	p.family, f.members = f, append(f.members, p)
	f.version++
	f.membership++
}

func (p *process) isOldestInFamily() bool { return p.family == nil || p.family.members[0] == p }

// notePageChange invalidates the readings of the family.
func (p *process) notePageChange() {
	if p.family != nil {
		p.family.version++
	}
}

// joinFamily is for a process whose fork was not observed. It does nothing for a member of a family.
func (e *Engine) joinFamily(p *process) {
	if p.family != nil {
		return
	}
	f := &family{}
	if p.execs == 0 && p.handle != nil {
		if stackStart, err := p.handle.StackStart(); err == nil && stackStart != 0 {
			f.key = familyKey{p.names.Executable, stackStart}
			if e.families[f.key] == nil {
				e.families[f.key] = f
			}
			f = e.families[f.key]
		}
	}
	f.add(p)
	p.unsampledShare = 1
}

// addChild is for a fork after the attach. The child adds nothing until it or its parent writes.
func (e *Engine) addChild(parent, child *process, sharesMemory bool) {
	child.hasBaseline = true
	if sharesMemory {
		new(family).add(child) // until its exec, its unsampledShare stays 0
		return
	}
	e.joinFamily(parent)
	parent.family.add(child)
	child.parent, child.forkIndex = parent, parent.forkCount
	parent.children = append(parent.children, child)
	parent.forkCount++
	if parent.table != nil {
		parent.table.Forked()
	}
}

// listHeirs is for pages.Table.SetChildren.
func (e *Engine) listHeirs(p *process, sinceFork uint32) (heirs []pages.Heir) {
	for _, child := range p.children {
		if child.forkIndex < sinceFork {
			continue
		}
		f := child.family
		heirs = append(heirs, func() *pages.Table {
			if child.family != f {
				return nil
			}
			child.stirred = true
			e.activate(child)
			return e.getPageTable(child)
		})
	}
	return heirs
}

// getUnsampledBytes returns the part of anonBytes that the process's table does not stand for.
func (e *Engine) getUnsampledBytes(p *process, anonBytes float64) float64 {
	if p.table == nil {
		return anonBytes
	}
	return anonBytes - float64(p.table.PrivateLen())*float64(e.sampler.PageSelection().Bytes())
}

// divideUnsampledPages gives each member its share, from the members' last readings.
func (e *Engine) divideUnsampledPages(f *family) {
	exclusive, shared := make([]float64, len(f.members)), make([]float64, len(f.members))
	var leftOver, privateLeftOver, maxSharedBytes, sampledBytes, totalShared float64
	complete := true
	for i, p := range f.members {
		complete = complete && p.reading != nil && p.readMembership == f.membership
		if p.reading == nil {
			continue
		}
		unsampled := max(e.getUnsampledBytes(p, float64(p.reading.Anon)), 0)
		sampledBytes += float64(p.reading.Anon) - unsampled
		exclusive[i] = unsampled
		if i > 0 {
			exclusive[i] = min(max(e.getUnsampledBytes(p, float64(p.reading.Private)), 0), unsampled)
		}
		shared[i] = unsampled - exclusive[i]
		totalShared += shared[i]
		leftOver += e.getUnsampledBytes(p, float64(p.reading.AnonShare)) - exclusive[i]
		privateLeftOver += e.getUnsampledBytes(p, float64(p.reading.Private)) - exclusive[i]
		maxSharedBytes = max(maxSharedBytes, float64(p.reading.Anon)-float64(p.reading.Private))
	}
	// Pss understates that where a process outside the family, such as a master that is not profiled, maps the pages too.
	leftOver = max(leftOver, privateLeftOver+maxSharedBytes)
	if !complete { // a fork or an exit changes every member's Pss
		leftOver = 0
	}
	for i, p := range f.members {
		if p.reading == nil {
			continue
		}
		getShare := func(leftOver float64) float64 {
			counted := exclusive[i] + shared[i]*min(max(leftOver, 0)/max(totalShared, 1), 1)
			return (counted + 1) / (exclusive[i] + shared[i] + 1)
		}
		p.unsampledShare = getShare(leftOver)
		if !p.hasBaseline { // the originals of the pages that were copied before this first reading were not left over at the attach
			p.baseline, p.hasBaseline = p.startAnon*getShare(leftOver-sampledBytes), true
		}
		p.publishSharing()
	}
}

func (p *process) publishSharing() {
	if p.model == nil {
		return
	}
	sharing := aggregate.Sharing{Earlier: p.unsampledShare, Shared: 1}
	if p.reading != nil {
		sharing.Shared = float64(p.reading.SharedShare+1) / float64(p.reading.Shared+1)
	}
	p.model.Share(sharing)
	if p.hasBaseline {
		p.model.SetBaseline(p.baseline)
	}
}

// leaveFamily hands the pages of a program that ends to the members that still map them.
func (e *Engine) leaveFamily(p *process) {
	f := p.family
	if f == nil {
		return
	}
	if p.table != nil {
		for _, key := range p.table.BequeathAll() {
			p.model.DisownPage(key)
		}
	}
	if p.isOldestInFamily() && len(f.members) > 1 {
		e.passOnUnsampledPages(p, f.members[1])
	}
	isLeaving := func(other *process) bool { return other == p }
	if p.parent != nil {
		p.parent.children = append(slices.DeleteFunc(p.parent.children, isLeaving), p.children...)
	}
	for _, child := range p.children {
		child.parent, child.forkIndex = p.parent, p.forkIndex
	}
	f.members = slices.DeleteFunc(f.members, isLeaving)
	f.version++
	f.membership++
	if len(f.members) == 0 {
		delete(e.families, f.key)
	}
	p.kinship = kinship{}
}

// passOnUnsampledPages makes successor count what it shares with oldest, which then no longer does.
func (e *Engine) passOnUnsampledPages(oldest, successor *process) {
	movedBytes := max(e.getUnsampledBytes(successor, successor.anonBytes), 0) * (1 - successor.unsampledShare)
	oldest.unsampledShare = max(1-movedBytes/max(e.getUnsampledBytes(oldest, oldest.anonBytes), 1), 0)
	if !oldest.hasBaseline {
		oldest.baseline, oldest.hasBaseline = oldest.startAnon, true
	}
	if successor.hasBaseline {
		movedBaseline := min(oldest.baseline, max(successor.startAnon-successor.baseline, 0))
		oldest.baseline, successor.baseline = oldest.baseline-movedBaseline, successor.baseline+movedBaseline
	}
	successor.unsampledShare = 1
	oldest.publishSharing()
	successor.publishSharing()
}
