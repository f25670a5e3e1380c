package aggregate

import (
	"fmt"
	"testing"
	"time"
)

func TestThreadNamesAreBounded(t *testing.T) {
	h, frames := New(Options{}), []Frame{{&File{ID: "f", Key: "f"}, 1}}
	p := h.Start(ProcessInfo{PID: 1})
	for i := range 2000 {
		thread := fmt.Sprint("request-", i)
		if i >= 1000 {
			thread = fmt.Sprintf("%c%c", 'a'+i%40, 'a'+i/40)
		}
		p.Alloc(Allocation{Key: BlockKey{Address: uint64(1 + i)}, Size: 1, Frames: frames, Thread: thread})
	}
	live, sites := map[string]float64{}, h.Snapshot(SnapshotOptions{}).Processes[0].Sites
	for _, site := range sites {
		if live[site.Thread] = site.Live.Bytes; site.Stack.ID != stackID(frames, "") {
			t.Fatalf("%s has a stack_id of its own", site.Thread)
		}
	}
	if len(sites) != 2*maxThreads+1 || live["request-0"] != 1 || live["request-*"] != 1000-maxThreads || live[OtherThreads] != 1000-(maxThreads-1) {
		t.Errorf("%d sites: %v", len(sites), live)
	}
	checkTables(t, h)
}

func TestBlocksThatOnlyChangeThreadsAreNoLeak(t *testing.T) {
	now, frames := time.Unix(1, 0), []Frame{{&File{ID: "f", Key: "f"}, 1}}
	h := New(Options{Now: func() time.Time { return now }})
	p := h.Start(ProcessInfo{PID: 1})
	put := func(slot int, thread string) {
		p.Free(BlockKey{Address: uint64(1 + slot)}, now)
		p.Alloc(Allocation{Key: BlockKey{Address: uint64(1 + slot)}, Size: 1 << 20, Frames: frames, Thread: thread})
	}
	for slot := range 60 {
		put(slot, "warm-up")
	}
	for slot := range 60 {
		put(slot, "refresh")
		now = now.Add(time.Second)
		h.Tick()
	}
	sites := h.Snapshot(SnapshotOptions{Lifetimes: true}).Processes[0].Sites
	if sites[0].Thread != "refresh" || sites[0].Suspect != nil {
		t.Errorf("got %+v", sites[0])
	}
	if JudgeTogether([]*Site{&sites[0]}); sites[0].Suspect == nil {
		t.Error("the thread alone does not grow, so this test shows nothing")
	}
}
