package aggregate

import (
	"math"
	"time"
)

// NoHook is the Hook of a process whose pages alone are sampled.
const NoHook = "none"

// Page is one sampled page that has become resident.
type Page struct {
	// Key names it until DropPage. A page with the same key is replaced.
	Key  uint64
	Size uint64
	// Address is optional. It lets a snapshot tell which live blocks lie in sampled pages.
	Address uint64
	// Probability, Frames, Thread and Time are as for an Allocation.
	Probability float64
	Frames      []Frame
	Thread      string
	Time        time.Time
	// Memory is AnonMemory by default.
	Memory Memory
	// Copied says that it had its contents before the fault, as after a fork. Unhooked says that no
	// sampled block can stand for it, as none was followed then; a copy is so too.
	Copied, Unhooked bool
	// Premapped says that its mapping is older than the hook, so it may be part of a block that was never sampled.
	Premapped bool
}

// Usage is the kernel's count of a process's memory, in bytes.
type Usage struct {
	// Anon, Shared and File are RssAnon, RssShmem and RssFile, which add up to the RSS.
	Anon, Shared, File, Swap uint64
	// Data is VmData: the private writable memory that is mapped, resident or not.
	Data    uint64
	Threads int
}

// RSS is all that is resident.
func (u Usage) RSS() uint64 { return u.Anon + u.Shared + u.File }

// owned is the resident memory that sites account for, which is all but files' pages.
func (u Usage) owned() float64 { return float64(u.Anon + u.Shared) }

// Account is the kernel's side of a process's resident memory. The Resident of its sites, with
// Duplicate, add up to Now.Anon plus Now.Shared.
type Account struct {
	// Start is from when its pages were first sampled, and Now the latest, or that of its exit.
	Start, Now Usage
	// Duplicate is what is left out of its sites since other processes count it too. It is zero in
	// a snapshot of one process.
	Duplicate float64
	// Returned is what was resident at the Start and no longer is, without what others count too.
	// It is negative for a process that now counts such pages in place of its parent.
	Returned float64
	// Excess is by how much the samples were scaled down, to fit the kernel's count. It is within
	// sampling error, unless pages were given back unseen, as just before an exit.
	Excess float64
	// Blocks is set with SnapshotOptions.Lifetimes or Blocks, if the process's allocations are sampled.
	Blocks *BlockResidency
}

// Sharing says what part of a process's memory other processes do not count as well, from 0 to 1.
type Sharing struct {
	// Earlier is of what was resident before its pages were sampled, and Shared of its shared memory.
	Earlier, Shared float64
}

// account is what a process knows of its resident memory.
type account struct {
	start, now Usage
	sharing    Sharing
	// baseline is the part of start.Anon that no other process counted at the attach. It is valid if hasBaseline is set.
	baseline    float64
	hasBaseline bool
	// lowest is the least of each count since its blocks have been followed, and lowestOwned the
	// least resident memory ever.
	lowest      Usage
	lowestOwned float64
	maxData     uint64
	// pasts and lefts are those of the bytes that have no stack. changed is set while a tick has something to add.
	pasts, lefts map[*stack]Past
	changed      bool
	// finalBlocks is set when the process exits.
	finalBlocks *BlockResidency
}

// Measure gives the kernel's count of the process's memory. The first one is the start of its account.
func (p *Process) Measure(usage Usage) {
	p.lock()
	defer p.heap.mu.Unlock()
	if p.ended {
		return
	}
	p.heap.usage.add(p.account, -1)
	if p.account == nil {
		p.measured = true
		p.account = &account{start: usage, sharing: Sharing{1, 1}, lowest: usage, lowestOwned: usage.owned(), changed: true}
	}
	a := p.account
	a.changed = a.changed || usage.Anon != a.now.Anon || usage.Shared != a.now.Shared
	a.now, a.lowestOwned = usage, min(a.lowestOwned, usage.owned())
	a.maxData = max(a.maxData, usage.Data)
	p.heap.usage.add(a, 1)
	if !p.hasHeld {
		a.lowest = usage
	}
	a.lowest.Data = min(a.lowest.Data, usage.Data)
	if usage.Anon+usage.Swap < a.lowest.Anon+a.lowest.Swap {
		a.lowest.Anon, a.lowest.Swap = usage.Anon, usage.Swap
	}
}

// Share says how much of the process's memory counts in a snapshot of several. It follows Measure.
func (p *Process) Share(sharing Sharing) {
	p.lock()
	defer p.heap.mu.Unlock()
	if p.account != nil && !p.ended {
		p.heap.usage.add(p.account, -1)
		p.account.sharing = Sharing{min(max(sharing.Earlier, 0), 1), min(max(sharing.Shared, 0), 1)}
		p.account.changed = true
		p.heap.usage.add(p.account, 1)
	}
}

// SetBaseline says how many anonymous bytes the process added to a snapshot of several at the attach:
// none, for a child that was forked later. By default that follows from Share. It follows Measure.
func (p *Process) SetBaseline(bytes float64) {
	h := p.lock()
	defer h.mu.Unlock()
	if p.account != nil && !p.ended {
		p.account.baseline, p.account.hasBaseline = bytes, true
	}
}

// AddPage records a sampled page. If a table has no room for it, its bytes stay unexplained.
func (p *Process) AddPage(page Page) {
	page.Frames = knownFrames(page.Frames)
	if page.Memory == "" {
		page.Memory = AnonMemory
	}
	h := p.lock()
	defer h.mu.Unlock()
	now := h.since(page.Time)
	p.dropPage(page.Key, now)
	if p.ended {
		return
	}
	if h.pages >= h.options.MaxBlocks {
		h.drops.pages++
		return
	}
	if s := p.findSite(page.Frames, page.Memory, page.Thread, now); s != nil {
		b := block{site: s, size: page.Size, probability: validProbability(page.Probability), born: now, placed: now, bornTick: h.ticks}
		b.copied, b.unhooked = page.Copied, page.Copied || page.Unhooked
		b.address, b.premapped = page.Address, page.Premapped
		if p.pages == nil {
			p.pages = map[uint64]block{}
		}
		p.pages[page.Key] = b
		s.touch(now)
		s.hold(&b)
		if page.Memory == AnonMemory {
			p.classifyAnonPage(page.Key)
		}
	}
}

// DropPage records that a page is no longer resident. An unknown key is ignored.
func (p *Process) DropPage(key uint64) {
	h := p.lock()
	defer h.mu.Unlock()
	p.dropPage(key, h.now())
}

// MovePage records the new address of a page that mremap has moved. An unknown key is ignored.
func (p *Process) MovePage(key, address uint64) {
	h := p.lock()
	defer h.mu.Unlock()
	if b, ok := p.pages[key]; ok {
		b.address = address
		p.pages[key] = b
	}
}

// GetPage returns a resident page as AddPage took it. Its Frames must not be changed.
func (p *Process) GetPage(key uint64) (Page, bool) {
	h := p.lock()
	defer h.mu.Unlock()
	b, ok := p.pages[key]
	if !ok {
		return Page{}, false
	}
	return Page{
		Key: key, Size: b.size, Address: b.address, Probability: b.probability, Time: h.start.Add(b.born),
		Frames: b.site.stack.Frames, Thread: b.site.thread, Memory: b.site.stack.Memory,
		Copied: b.copied, Unhooked: b.unhooked, Premapped: b.premapped,
	}, true
}

// DisownPage is for a process that is about to exit, and whose page another process now counts. The
// page stays in a snapshot of this process alone, and is left out of a snapshot of several.
func (p *Process) DisownPage(key uint64) {
	h := p.lock()
	defer h.mu.Unlock()
	if b, ok := p.pages[key]; ok {
		b.site.disowned += b.weight().Bytes
	}
}

func (p *Process) dropPage(key uint64, now time.Duration) {
	if b, ok := p.pages[key]; ok {
		delete(p.pages, key)
		b.site.letGo(&b)
		b.site.recordLifetime(&b, now-b.born, now)
	}
}

// UnhookPages makes every page so far Unhooked, for when the live blocks have been forgotten.
func (p *Process) UnhookPages() {
	h := p.lock()
	defer h.mu.Unlock()
	for key, b := range p.pages {
		if !b.unhooked {
			b.unhooked, b.site.unhooked = true, b.site.unhooked+b.weight().Bytes
			p.pages[key] = b
		}
	}
}

// countPage keeps the sums of a process that has ended, for its last profile.
func (s *site) countPage(b *block, bytes float64) {
	if a := s.process.account; a != nil {
		a.changed = true
	}
	if b.copied && !s.process.ended {
		s.copied += bytes
	}
	if b.unhooked && !s.process.ended {
		s.unhooked += bytes
	}
}

// ForgetPages is for a process whose pages are no longer sampled. It loses its account too.
func (p *Process) ForgetPages() {
	h := p.lock()
	defer h.mu.Unlock()
	if !p.ended {
		h.usage.add(p.account, -1)
		p.forgetPages()
	}
}

func (p *Process) forgetPages() {
	for _, b := range p.pages {
		b.site.letGo(&b)
	}
	p.pages, p.account = nil, nil
	for _, s := range p.sites {
		if s.isPages() {
			s.past = nil
		}
	}
}

// hadOnlyPages holds for an ended process that has no total to keep. A host has many.
func (p *Process) hadOnlyPages() bool {
	for _, s := range p.sites {
		if !s.isPages() {
			return false
		}
	}
	return p.ended && p.measured
}

func (s *site) isPages() bool { return s.stack.Memory != "" }

// mostGrowth is the most that the kernel's counts bear out that a site has grown by. Where a
// cache turns over that is little: the blocks that it frees are from before the attach.
func (s *site) mostGrowth() float64 {
	const leastShare = 0.5
	a := s.process.account
	if a == nil {
		return math.Inf(1)
	}
	if s.isPages() {
		return (a.now.owned() + float64(a.now.Swap) - a.lowestOwned) / leastShare
	}
	// A leak that is never written is mapped, but not resident.
	resident := float64(a.now.Anon+a.now.Swap) - float64(a.lowest.Anon+a.lowest.Swap)
	return max(resident, float64(a.now.Data-a.lowest.Data)) / leastShare
}

// isHint reports whether the site's stack only touched heap pages first. A copy-on-write fault is
// different: that write is what caused the copy.
func (s *site) isHint() bool { return s.stack.Memory.IsHeap() && s.copied <= s.live.Bytes/2 }

// settle fits the sampled pages to the kernel's count, and adds the sites of what has no stack.
func (a *account) settle(copied *ProcessSnapshot, stacks *stackTable, alone bool) {
	result := &Account{Start: a.start, Now: a.now}
	sharing := a.sharing
	if alone {
		sharing = Sharing{1, 1}
	}
	for _, part := range []struct {
		memory          Memory
		start, now      uint64
		sampledShare    float64
		earlierShare    float64
		before, unknown *stack
	}{
		{AnonMemory, a.start.Anon, a.now.Anon, 1, sharing.Earlier, stacks.beforeAnon, stacks.unexplainedAnon},
		{SharedMemory, a.start.Shared, a.now.Shared, sharing.Shared, sharing.Shared, stacks.beforeShared, stacks.unexplainedShared},
	} {
		inPart := func(s Site) bool {
			return s.Stack.Memory != "" && s.Stack.Memory.IsShared() == part.memory.IsShared()
		}
		var sampled Estimate
		for _, s := range copied.Sites {
			if inPart(s) {
				sampled = sampled.Plus(s.Resident)
			}
		}
		total, fit := float64(part.now), 1.0
		if sampled.Bytes > total {
			result.Excess, fit = result.Excess+sampled.Bytes-total, total/sampled.Bytes
		}
		for i, s := range copied.Sites {
			if inPart(s) {
				by, site := fit*part.sampledShare, &copied.Sites[i]
				if !alone && s.disowned > 0 {
					ownShare := max(1-s.disowned/s.Resident.Bytes, 0)
					result.Duplicate += by * (1 - ownShare) * s.Resident.Bytes
					by *= ownShare
				}
				site.Resident, site.Copied, site.Unhooked = s.Resident.scaled(by), by*s.Copied, by*s.Unhooked
			}
		}
		rest := total - fit*sampled.Bytes
		before := min(rest, float64(part.start))
		result.Duplicate += (total-before)*(1-part.sampledShare) + before*(1-part.earlierShare)
		baseline := float64(part.start) * part.earlierShare
		if a.hasBaseline && !alone && part.memory == AnonMemory {
			baseline = a.baseline
		}
		result.Returned += baseline - before*part.earlierShare
		// The rest is known only as well as the samples are, and all of that doubt is in its last part.
		earlier, unknown := Estimate{Bytes: before}, Estimate{Bytes: rest - before, Variance: sampled.Variance}
		if rest == before {
			earlier.Variance = min(sampled.Variance, before*before)
		}
		copied.addUnsampled(part.before, earlier.scaled(part.earlierShare))
		copied.addUnsampled(part.unknown, unknown.scaled(part.sampledShare))
	}
	copied.Account = result
}

// usageSum is that of the running processes. It is kept up as they change, since most do not.
type usageSum struct {
	anon, shared, file, swap, data, threads int64
	// anonTwice and sharedTwice are what other processes count as well.
	anonTwice, sharedTwice int64
}

// add takes an account in, or with a sign of -1 out. It may be nil.
func (s *usageSum) add(a *account, sign int64) {
	if a == nil {
		return
	}
	u := a.now
	s.anon, s.shared, s.file = s.anon+sign*int64(u.Anon), s.shared+sign*int64(u.Shared), s.file+sign*int64(u.File)
	s.swap, s.data, s.threads = s.swap+sign*int64(u.Swap), s.data+sign*int64(u.Data), s.threads+sign*int64(u.Threads)
	s.anonTwice += sign * int64(float64(min(a.start.Anon, u.Anon))*(1-a.sharing.Earlier))
	s.sharedTwice += sign * int64(float64(u.Shared)*(1-a.sharing.Shared))
}

func (s usageSum) total(alone bool) Usage {
	if !alone {
		s.anon, s.shared = s.anon-s.anonTwice, s.shared-s.sharedTwice
	}
	return Usage{uint64(s.anon), uint64(s.shared), uint64(s.file), uint64(s.swap), uint64(s.data), int(s.threads)}
}

func (p *ProcessSnapshot) addUnsampled(st *stack, bytes Estimate) {
	if bytes.Bytes >= 0.5 {
		p.Sites = append(p.Sites, Site{Stack: &st.Stack, Resident: bytes})
	}
}

func (e Estimate) scaled(by float64) Estimate {
	return Estimate{e.Bytes * by, e.Objects * by, e.Variance * by * by}
}
