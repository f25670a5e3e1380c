package inline

import (
	"github.com/allocprof/allocprof/internal/process/proc"
)

// addGuards adds to the set of src/guards.h each unreadable mapping that may be inside a stack: one
// that lies directly above writable memory. Of a large one it adds only the first page, as
// observe_unreadable does. The process must be stopped.
func (i *image) addGuards(mappings []proc.Mapping) error {
	const guardPageBytes, smallRangeBytes = 4096, 1 << 20
	bitmap, err := i.read(i.address("guards"), int(ownLayout().symbols["guards"].size))
	if err != nil {
		return err
	}
	bitCount, changed := uint64(len(bitmap))*8-1, map[uint64]bool{}
	for index := 1; index < len(mappings); index++ {
		below, m := mappings[index-1], mappings[index]
		if m.Read || m.Inode != 0 || !below.Write || below.End != m.Start {
			continue
		}
		end := m.End
		if end-m.Start > smallRangeBytes {
			end = m.Start + guardPageBytes
		}
		for address := m.Start; address < end; address += guardPageBytes {
			bit := address / guardPageBytes % bitCount
			bitmap[bit/8] |= 1 << (bit % 8)
			changed[bit/8] = true
		}
	}
	for offset := range changed { // the other pages of the bitmap stay untouched
		if err := i.write(i.address("guards")+offset, bitmap[offset:offset+1]); err != nil {
			return err
		}
	}
	return nil
}
