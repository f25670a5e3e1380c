package aggregate

// Holds reports whether the block is live.
func (p *Process) Holds(key BlockKey) bool {
	p.lock()
	defer p.heap.mu.Unlock()
	_, ok := p.blocks[key]
	return ok
}
