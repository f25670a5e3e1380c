// Package pools splits objects off the blocks that they are carved from.
//
// A block is what malloc gives, and an object what a function of -allocator gives. Each is sampled on
// its own. An object counts under its stack; a block that has had one counts, under aggregate.Unused,
// only for the bytes that no live object has. That is exact for a sampled block, since every call is
// reported, so both estimates are unbiased and neither can be negative:
//
//	malloc = 0x1000, 4096 bytes, sampled      grow: 4096
//	pool_get = 0x1000, 1000 bytes, sampled    grow: [unused in pool] 3096, parse: 1000
//	pool_get = 0x1400, 96 bytes               grow: [unused in pool] 3000, parse: 1000
//	free(0x1000)                              nothing
package pools

import (
	"slices"
	"time"

	"github.com/tidwall/btree"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/loader"
)

// A Table holds up to maxEntries blocks and objects, and as many again that are samples.
const maxEntries = 1 << 21

// Table is the pools of one process.
type Table struct {
	model *aggregate.Process
	limit int
	// Both are by address. No two blocks overlap, nor two objects. An object is here only if it
	// or its block is a sample.
	blocks  btree.Map[uint64, *block]
	objects btree.Map[uint64, object]
	// members has the addresses of each pool's objects.
	members map[uint64]*btree.Set[uint64]
	// now is the time of the call that is being applied.
	now time.Time
}

type block struct {
	start, size, born uint64
	// used is the bytes of its objects.
	used uint64
	// inPool is set if a pool's function allocated it, or it has had an object.
	inPool bool
	sample *aggregate.Allocation
}

type object struct {
	size, born, pool uint64
	sampled          bool
}

// New returns an empty table that keeps model up to date.
func New(model *aggregate.Process) *Table {
	return &Table{model: model, limit: maxEntries, members: map[uint64]*btree.Set[uint64]{}}
}

// Apply takes a call, and its sample if it is one. It returns false if there was no room to remember the call.
func (t *Table) Apply(call *loader.PoolCall, at time.Time, sample *aggregate.Allocation) (remembered bool) {
	t.now = at
	switch call.Change {
	case loader.AllocBlock, loader.GrowPool:
		return t.allocBlock(call, sample)
	case loader.AllocObject:
		return t.allocObject(call, sample)
	case loader.FreeBlock:
		t.freeBlock(call.Address)
		// The block may be from before the attach, or a wrapper's result. With no Size, only its start is known.
		t.freeObjectsIn(call.Address, call.Size)
	case loader.FreeObject:
		// A pool's first object may have its block's address. A block with none was handed over from malloc.
		if b, ok := t.blocks.Get(call.Address); ok && !b.inPool {
			t.freeBlock(call.Address)
		}
		t.freeObject(call.Address)
	case loader.ResetPool:
		t.reset(call.Address)
	}
	return true
}

// hasRoom marks a sample for which there is none as untracked.
func (t *Table) hasRoom(sample *aggregate.Allocation) bool {
	entries := t.blocks.Len() + t.objects.Len()
	if sample == nil {
		return entries < t.limit
	}
	sample.Untracked = sample.Untracked || entries >= 2*t.limit
	return entries < 2*t.limit
}

func (t *Table) allocBlock(call *loader.PoolCall, sample *aggregate.Allocation) bool {
	b := &block{start: call.Address, size: call.Size, born: call.Time, inPool: call.Change == loader.GrowPool}
	// One that is younger than the realloc is another thread's, which was given the same address.
	if old, ok := t.blocks.Get(call.Old); ok && old.born <= call.Entered {
		t.move(old, b, sample)
	} else if o, ok := t.objects.Get(call.Old); ok && o.born <= call.Entered {
		t.freeObject(call.Old)
	}
	if call.Address == 0 {
		return true
	}
	// Whatever had these addresses has been freed unseen.
	for _, start := range overlapping(&t.blocks, b.start, b.size, func(b *block) uint64 { return b.size }) {
		t.freeBlock(start)
	}
	if b.used == 0 {
		t.freeObjectsIn(b.start, b.size)
	}
	remembered := t.hasRoom(sample)
	if remembered {
		t.blocks.Set(b.start, b)
	}
	if sample == nil {
		return remembered
	}
	b.sample = new(*sample)
	b.sample.Frames = slices.Clone(sample.Frames)
	if b.inPool {
		t.showUnused(b)
	} else {
		t.model.Alloc(*sample)
	}
	return remembered
}

// move ends the old block of a realloc. Its objects live on if they stay where they are.
func (t *Table) move(old, b *block, sample *aggregate.Allocation) {
	switch {
	case old.inPool && old.start == b.start:
		if b.size < old.size {
			t.freeObjectsIn(b.start+b.size, old.size-b.size)
		}
		b.inPool, b.used = true, old.used
		t.forget(old)
	case !old.inPool && !b.inPool && old.sample != nil && sample != nil:
		sample.MovedFrom = old.sample.Key
		t.blocks.Delete(old.start)
	default:
		t.freeBlock(old.start)
	}
}

func (t *Table) allocObject(call *loader.PoolCall, sample *aggregate.Allocation) bool {
	o := object{size: call.Size, born: call.Time, pool: call.Pool, sampled: sample != nil}
	if old, ok := t.objects.Get(call.Old); ok && old.born <= call.Entered {
		if o.pool == 0 {
			o.pool = old.pool
		}
		if old.sampled && o.sampled {
			sample.MovedFrom = old.key(call.Old)
			// Its block shows the room only after the move, or those bytes would be live twice for a moment.
			defer t.showUnused(t.removeObject(call.Old, old))
		} else {
			t.freeObject(call.Old)
		}
	}
	if call.Address == 0 {
		return true
	}
	// A pool that hands the same bytes out again has been reset.
	t.freeObjectsIn(call.Address, o.size)
	b := t.blockAt(call.Address)
	if b != nil {
		b.inPool, b.used = true, b.used+o.size
		t.showUnused(b)
	}
	if sample == nil && (b == nil || b.sample == nil) {
		return true
	}
	remembered := t.hasRoom(sample)
	if remembered {
		t.addObject(call.Address, o)
	}
	if sample != nil {
		t.model.Carve(*sample)
	}
	return remembered
}

func (o object) key(address uint64) aggregate.BlockKey {
	return aggregate.BlockKey{Address: address, Stamp: o.born}
}

func (t *Table) addObject(address uint64, o object) {
	t.objects.Set(address, o)
	if o.pool != 0 {
		if t.members[o.pool] == nil {
			t.members[o.pool] = new(btree.Set[uint64])
		}
		t.members[o.pool].Insert(address)
	}
}

// removeObject leaves the model as it is, and returns the object's block, or nil.
func (t *Table) removeObject(address uint64, o object) *block {
	t.objects.Delete(address)
	if members := t.members[o.pool]; members != nil {
		if members.Delete(address); members.Len() == 0 {
			delete(t.members, o.pool)
		}
	}
	b := t.blockAt(address)
	if b != nil {
		b.used -= min(o.size, b.used)
	}
	return b
}

func (t *Table) freeObject(address uint64) {
	if o, ok := t.objects.Get(address); ok {
		if o.sampled {
			t.model.Free(o.key(address), t.now)
		}
		t.showUnused(t.removeObject(address, o))
	}
}

func (t *Table) objectsIn(start, size uint64) []uint64 {
	return overlapping(&t.objects, start, size, func(o object) uint64 { return o.size })
}

func (t *Table) freeObjectsIn(start, size uint64) {
	for _, address := range t.objectsIn(start, size) {
		t.freeObject(address)
	}
}

func (t *Table) freeBlock(address uint64) {
	if b, ok := t.blocks.Get(address); ok {
		t.forget(b)
		if b.inPool {
			t.freeObjectsIn(b.start, b.size)
		}
	}
}

// forget ends a block, and leaves its objects.
func (t *Table) forget(b *block) {
	t.blocks.Delete(b.start)
	if b.inPool {
		b.used = b.size
		t.showUnused(b)
	} else if b.sample != nil {
		t.model.Free(b.sample.Key, t.now)
	}
}

// reset ends the objects that were asked of a pool. Of those whose function takes no pool, it ends
// the ones in the block that holds the pool itself, which is the block that a reset commonly keeps.
func (t *Table) reset(pool uint64) {
	if members := t.members[pool]; members != nil {
		for _, address := range members.Keys() {
			t.freeObject(address)
		}
	}
	if b := t.blockAt(pool); b != nil && b.inPool {
		for _, address := range t.objectsIn(b.start, b.size) {
			if o, _ := t.objects.Get(address); o.pool == 0 {
				t.freeObject(address)
			}
		}
	}
}

// showUnused tells the model what is left of a block, which may be nil.
func (t *Table) showUnused(b *block) {
	if b != nil && b.sample != nil {
		unused := *b.sample
		unused.Size, unused.Time = b.size-min(b.used, b.size), t.now
		t.model.SetUnused(unused)
	}
}

func (t *Table) blockAt(address uint64) (found *block) {
	t.blocks.Descend(address, func(start uint64, b *block) bool {
		if address-start < b.size {
			found = b
		}
		return false
	})
	return found
}

// overlapping returns the addresses of the entries that share a byte with a range, or its address.
func overlapping[V any](entries *btree.Map[uint64, V], start, size uint64, sizeOf func(V) uint64) (found []uint64) {
	entries.Descend(start+max(size, 1)-1, func(address uint64, entry V) bool {
		if address >= start || start-address < sizeOf(entry) {
			found = append(found, address)
		}
		return address > start
	})
	return found
}
