package retainers

import "math/bits"

const (
	// maxGap is the distance between blocks that starts a new zone.
	maxGap = 16 << 20
	// blocksPerBucket is about a cache line of them.
	blocksPerBucket = 4
)

// blockIndex finds the block that contains an address, mostly with two reads of memory.
type blockIndex struct {
	blocks []span
	zones  []zone
	all    span
}

// zone is a row of blocks, cut into equal buckets.
type zone struct {
	span
	shift int
	// first holds, for each bucket and one more, the first block that ends after the bucket starts.
	first []uint32
}

func newBlockIndex(blocks []span) blockIndex {
	index := blockIndex{blocks: blocks}
	for from, to := 0, 1; from < len(blocks); from, to = to, to+1 {
		for to < len(blocks) && blocks[to].Start-blocks[to-1].End < maxGap {
			to++
		}
		z := zone{span: span{Start: blocks[from].Start, End: blocks[to-1].End}}
		z.shift = bits.Len64(z.Len() / uint64(to-from) * (blocksPerBucket - 1))
		z.first = make([]uint32, z.Len()>>z.shift+2)
		block := from
		for bucket := range z.first {
			for block < to-1 && blocks[block].End-z.Start <= uint64(bucket)<<z.shift {
				block++
			}
			z.first[bucket] = uint32(block)
		}
		index.zones = append(index.zones, z)
		index.all = span{Start: blocks[0].Start, End: z.End}
	}
	return index
}

// zoneAt returns nil for an address between the zones.
func (x *blockIndex) zoneAt(addr uint64) *zone {
	if !x.all.Contains(addr) {
		return nil
	}
	zones := x.zones
	for len(zones) > 1 {
		if half := len(zones) / 2; zones[half].Start <= addr {
			zones = zones[half:]
		} else {
			zones = zones[:half]
		}
	}
	if addr >= zones[0].End {
		return nil
	}
	return &zones[0]
}

// near overwrites pointers with a block of each one's bucket, and leaves out those that have none.
func (x *blockIndex) near(pointers []uint64) (blocks []uint64) {
	blocks = pointers[:0]
	for _, addr := range pointers {
		if z := x.zoneAt(addr); z != nil {
			bucket := (addr - z.Start) >> z.shift
			blocks = append(blocks, (uint64(z.first[bucket])+uint64(z.first[bucket+1]))/2)
		}
	}
	return blocks
}

func (x *blockIndex) find(addr uint64) (block uint32, ok bool) {
	z := x.zoneAt(addr)
	if z == nil {
		return 0, false
	}
	bucket := (addr - z.Start) >> z.shift
	low, high := z.first[bucket], z.first[bucket+1]
	for low < high {
		if middle := low + (high-low)/2; x.blocks[middle].End > addr {
			high = middle
		} else {
			low = middle + 1
		}
	}
	return low, x.blocks[low].Contains(addr)
}
