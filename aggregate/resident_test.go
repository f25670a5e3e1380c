package aggregate

import (
	"math"
	"math/rand/v2"
	"testing"
	"time"
)

const mib = 1 << 20

// touch adds a sampled page that stands for 1 MiB.
func (w *world) touch(p *Process, offset uint64, memory Memory) uint64 {
	w.lastKey++
	p.AddPage(Page{Key: w.lastKey, Size: 4096, Probability: 1.0 / 256, Frames: framesAt(offset), Memory: memory})
	return w.lastKey
}

// resident sums the MiB under a leaf, or under all.
func resident(snapshot *Snapshot, leaf ...Frame) (total float64) {
	for _, p := range snapshot.Processes {
		for _, s := range p.Sites {
			if len(leaf) == 0 || s.Stack.Frames[0] == leaf[0] {
				total += s.Resident.Bytes / mib
			}
		}
	}
	return total
}

func TestAccountSplitsTheKernelsCount(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	p.Measure(Usage{Anon: 10 * mib})
	w.alloc(p, 10, 100, 1)
	w.touch(p, 10, HeapMemory)
	w.touch(p, 20, SharedMemory)
	p.DropPage(w.touch(p, 30, AnonMemory))
	p.Measure(Usage{Anon: 14 * mib, Shared: mib})

	got := w.Snapshot(SnapshotOptions{Resident: true})
	for leaf, want := range map[Frame]float64{at(10): 1, at(20): 1, at(30): 0, BeforeAttach: 10, Unexplained: 3} {
		check(t, "the MiB under "+leaf.File.Path, resident(got, leaf), want)
	}
	check(t, "live, which no page is part of", sum(got).Live.Bytes+sum(got).Peak.Bytes, 200)
	check(t, "the sites without Resident", len(w.Snapshot(SnapshotOptions{}).Processes[0].Sites), 1)

	p.Exit()
	check(t, "resident after the exit", resident(w.Snapshot(SnapshotOptions{Resident: true})), 0)
	check(t, "resident at the exit", resident(w.Snapshot(SnapshotOptions{Resident: true, LiveAtExit: true})), 15)
}

func TestPartsAlwaysAddUp(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	size := func() uint64 { return random.Uint64N(40 * mib) }
	for range 200 {
		w := newWorld(Options{MaxStacks: 16})
		for pid := range 1 + random.IntN(3) {
			p := w.Start(ProcessInfo{PID: pid})
			p.Measure(Usage{Anon: size(), Shared: size()})
			for range random.IntN(60) {
				key := w.touch(p, random.Uint64N(30), []Memory{HeapMemory, AnonMemory, StackMemory, SharedMemory}[random.IntN(4)])
				if p.DropPage(key - random.Uint64N(20)); random.IntN(10) == 0 {
					w.tick(time.Second)
				}
			}
			p.Measure(Usage{Anon: size(), Shared: size()})
			p.Share(Sharing{random.Float64(), random.Float64()})
		}
		held := 0
		for p := range w.running {
			held += len(p.pages)
		}
		check(t, "the count of pages", w.pages, held)
		for _, p := range w.Snapshot(SnapshotOptions{Resident: true}).Processes {
			parts := resident(&Snapshot{Processes: []ProcessSnapshot{p}})*mib + p.Account.Duplicate
			if want := p.Account.Now.owned(); math.Abs(parts-want) > 2 {
				t.Fatalf("the parts add up to %.0f, want %.0f: %+v", parts, want, p.Account)
			}
		}
	}
}

func TestInheritedPagesCountOnce(t *testing.T) {
	w := newWorld(Options{})
	parent, child := w.Start(ProcessInfo{PID: 1}), w.Start(ProcessInfo{PID: 2})
	parent.Measure(Usage{})
	for range 8 {
		w.touch(parent, 10, AnonMemory)
	}
	parent.Measure(Usage{Anon: 8 * mib})
	child.Measure(Usage{Anon: 8 * mib})
	child.Share(Sharing{Earlier: 0, Shared: 1})
	w.touch(child, 20, AnonMemory) // copied on write
	check(t, "the total", resident(w.Snapshot(SnapshotOptions{Resident: true})), 9)
	check(t, "the child alone", resident(child.Snapshot(SnapshotOptions{Resident: true})), 8)
}

func TestSuspectsNeedGrowthByTheKernelsCount(t *testing.T) {
	for name, test := range map[string]struct {
		hook         string
		usage        func(grown uint64) Usage
		block, pages bool
	}{
		"a cache that turns over":         {"uprobe", func(uint64) Usage { return Usage{Anon: 99 * mib, Data: 99 * mib} }, false, false},
		"a leak that is not touched":      {"uprobe", func(grown uint64) Usage { return Usage{Data: grown} }, true, false},
		"a leak, which pages give way to": {"uprobe", func(grown uint64) Usage { return Usage{Anon: grown} }, true, false},
		"a mapping that only pages see":   {NoHook, func(grown uint64) Usage { return Usage{Anon: 3 * grown} }, false, true},
	} {
		w := newWorld(Options{})
		p := w.Start(ProcessInfo{Hook: test.hook})
		for second := range uint64(20) {
			p.Measure(test.usage(second * 4 * mib))
			for range 4 {
				w.touch(p, 10, HeapMemory)
				w.touch(p, 10, GoHeap)
				if test.pages {
					w.touch(p, 10, AnonMemory)
				}
				if test.hook != NoHook {
					w.alloc(p, 20, mib, 1)
				}
			}
			w.tick(time.Second)
		}
		suspects := map[Memory]bool{}
		for _, s := range w.Snapshot(SnapshotOptions{Resident: true, Lifetimes: true}).Processes[0].Sites {
			suspects[s.Stack.Memory] = suspects[s.Stack.Memory] || s.Suspect != nil
		}
		check(t, name+": the blocks' being suspect", suspects[""], test.block)
		check(t, name+": the pages' being suspect", suspects[AnonMemory], test.pages)
		check(t, name+": a first touch in a heap being suspect", suspects[HeapMemory] || suspects[GoHeap], false)
	}
}
