package aggregate

import (
	"testing"
	"time"
)

func TestZeroValuesWork(t *testing.T) {
	negative := New(Options{MaxStacks: -1, MaxSites: -1, MaxBlocks: -1, MaxExited: -1})
	for name, p := range map[string]*Process{
		"Process": {}, "Heap": new(Heap).Start(ProcessInfo{}), "negative limits": negative.Start(ProcessInfo{}),
	} {
		p.Update(ProcessInfo{})
		p.Alloc(Allocation{})
		p.Free(BlockKey{}, time.Time{})
		p.Alloc(Allocation{Size: 7, Frames: []Frame{{}}})
		p.Cover(0, 0)
		p.Exit()
		check(t, name+": live at an unknown frame", sum(p.Snapshot(SnapshotOptions{}), Truncated).Live.Bytes, 7)
	}
	new(Heap).Tick()
	new(Heap).AddHealth(&Health{})
	new(Cursor).Close()
	check(t, "files", len(new(Heap).Files()), 0)
	check(t, "processes", len(new(Heap).Snapshot(SnapshotOptions{}).Processes), 0)
	check(t, "a suspect's rate", Suspect{}.Rate(), 0)
	check(t, "a block's estimate", Block{}.Estimate(), Estimate{Objects: 1})
}
