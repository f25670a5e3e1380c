package aggregate

// Unused is the leaf for the bytes of a pool's block that no object has. The rest of its stack allocated the block.
var Unused = Frame{File: &File{Path: "[unused in pool]"}}

// SetUnused makes a sampled block a pool's, of which a.Size bytes are in no object; for 0 it is no
// longer live. Those bytes are not counted as allocated, and have no lifetime: objects do.
// Call it before Carve, so that no byte is live twice even for a moment.
func (p *Process) SetUnused(a Allocation) {
	h := p.lock()
	defer h.mu.Unlock()
	now := h.since(a.Time)
	b, wasLive := p.take(a.Key)
	switch {
	case a.Size == 0 || a.Untracked || p.info.Partial || p.ended:
		return
	case h.blocks >= h.options.MaxBlocks:
		h.drops.blocks++
		return
	case !wasLive:
		h.lastBlock++
		b = block{id: h.lastBlock, probability: validProbability(a.Probability), born: now, bornTick: h.ticks}
	}
	if !wasLive || b.site.stack.Frames[0] != Unused {
		b.site = p.siteFor(append([]Frame{Unused}, knownFrames(a.Frames)...), a.Thread, now)
	}
	b.size, b.placed = a.Size, now
	p.blocks[a.Key] = b
	b.site.touch(now)
	b.site.hold(&b)
}

// Carve is Alloc for an object of a pool. That only moves bytes from one site to another, so a heap
// that is at its peak stays there, and the peak shows the object in place of the unused bytes.
func (p *Process) Carve(a Allocation) {
	p.Alloc(a)
	h := p.lock()
	defer h.mu.Unlock()
	for _, g := range []*gauge{&p.live, &h.live} {
		if g.Bytes > g.peak-0.5 {
			g.peakTime = h.since(a.Time)
			g.epoch++
		}
	}
}
