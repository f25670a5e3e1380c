package aggregate

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"sync"
	"testing"
	"time"
)

var testFile = &File{ID: "f00d", Key: "f00d", Path: "/bin/app"}

func framesAt(offset uint64) []Frame { return []Frame{{testFile, offset}, {testFile, 1}} }

// world is a Heap with a clock that the test moves.
type world struct {
	*Heap
	clock   time.Time
	lastKey uint64
}

func newWorld(options Options) *world {
	w := &world{clock: time.Unix(1e9, 0)}
	options.Now = func() time.Time { return w.clock }
	w.Heap = New(options)
	return w
}

func (w *world) alloc(p *Process, offset, size uint64, probability float64) BlockKey {
	w.lastKey++
	key := BlockKey{Address: w.lastKey}
	p.Alloc(Allocation{Key: key, Size: size, Probability: probability, Frames: framesAt(offset)})
	return key
}

func (w *world) tick(d time.Duration) {
	w.clock = w.clock.Add(d)
	w.Tick()
}

// sum adds up the sites whose leaf is this frame, or all sites.
func sum(snapshot *Snapshot, leaf ...Frame) (total Site) {
	for _, p := range snapshot.Processes {
		for _, s := range p.Sites {
			if len(leaf) == 0 || s.Stack.Frames[0] == leaf[0] {
				total.Allocated, total.Live = total.Allocated.Plus(s.Allocated), total.Live.Plus(s.Live)
				total.Peak, total.ShortLived = total.Peak.Plus(s.Peak), total.ShortLived.Plus(s.ShortLived)
				total.AllocRate, total.Growth = total.AllocRate+s.AllocRate, total.Growth+s.Growth
			}
		}
	}
	return total
}

func at(offset uint64) Frame { return Frame{testFile, offset} }

func check[T comparable](t *testing.T, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %v, want %v", what, got, want)
	}
}

func TestWeights(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	w.alloc(p, 10, 100, 0.25)
	p.Free(w.alloc(p, 10, 1000, 1), time.Time{})
	p.Free(BlockKey{Address: 999}, time.Time{})
	p.Alloc(Allocation{Key: BlockKey{Address: 50}, Size: 7, Probability: 1, Frames: framesAt(10), Untracked: true})
	p.Lose(Estimate{30, 3, 300})
	snapshot := w.Snapshot(SnapshotOptions{})
	check(t, "allocated", sum(snapshot, at(10)).Allocated, Estimate{1407, 6, 400 * 400 * 0.75})
	check(t, "live", sum(snapshot).Live, Estimate{400, 4, 400 * 400 * 0.75})
	check(t, "lost", sum(snapshot, Lost).Allocated, Estimate{30, 3, 300})
}

func TestLiveReturnsToExactlyZero(t *testing.T) {
	w, random := newWorld(Options{}), rand.New(rand.NewPCG(1, 2))
	p := w.Start(ProcessInfo{PID: 1})
	for range 10000 {
		w.alloc(p, random.Uint64N(5), 1+random.Uint64N(1<<20), random.Float64())
	}
	for _, key := range p.Keys() {
		p.Free(key, time.Time{})
	}
	w.tick(time.Second)
	snapshot := w.Snapshot(SnapshotOptions{History: true})
	check(t, "live", sum(snapshot).Live, Estimate{})
	check(t, "live in the history", snapshot.History[0].Live, Estimate{})
}

func TestReallocMovesABlock(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	born, old := w.clock, w.alloc(p, 10, 100, 1)
	w.tick(time.Minute)
	// In place: the key stays the same.
	p.Alloc(Allocation{Key: old, MovedFrom: old, Size: 300, Probability: 1, Frames: framesAt(20)})
	p.Alloc(Allocation{Key: BlockKey{Address: 77}, MovedFrom: BlockKey{Address: 66}, Size: 5, Probability: 1, Frames: framesAt(30)})
	snapshot := w.Snapshot(SnapshotOptions{Blocks: true})
	blocks := snapshot.Processes[0].Blocks
	check(t, "blocks", len(blocks), 2)
	check(t, "moved block", fmt.Sprint(blocks[0].ID, blocks[0].Size, blocks[0].Born.Equal(born), blocks[0].Stack.Frames[0].Offset), "1 300 true 20")
	check(t, "ID after an unsampled block", blocks[1].ID, 2)
	check(t, "live at the old stack", sum(snapshot, at(10)).Live, Estimate{})
	check(t, "peak", sum(snapshot).Peak.Bytes, 305)
}

func TestMissedFreesRecordNoLifetime(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	kept, reused := w.alloc(p, 10, 1, 1), w.alloc(p, 10, 20, 1)
	w.alloc(p, 10, 300, 1)
	p.Alloc(Allocation{Key: reused, Size: 4000, Probability: 1, Frames: framesAt(10)})
	p.Retain(func(key BlockKey) bool { return key == kept || key == reused })
	site := w.Snapshot(SnapshotOptions{Lifetimes: true}).Processes[0].Sites[0]
	check(t, "live", site.Live.Bytes, 4001)
	check(t, "lifetimes", site.Lifetimes.Freed, Histogram{})
}

func TestEndings(t *testing.T) {
	for name, c := range map[string]struct {
		end    func(*Process)
		atExit float64
	}{
		"exit":    {(*Process).Exit, 100},
		"exec":    {(*Process).Exec, 0},
		"partial": {func(p *Process) { p.Update(ProcessInfo{PID: 1, Partial: true}) }, 0},
	} {
		t.Run(name, func(t *testing.T) {
			w := newWorld(Options{})
			p := w.Start(ProcessInfo{PID: 1})
			key := w.alloc(p, 10, 100, 1)
			c.end(p)
			p.Free(key, time.Time{})
			w.alloc(p, 10, 5, 1)
			check(t, "live", sum(w.Snapshot(SnapshotOptions{})).Live, Estimate{})
			final := sum(w.Snapshot(SnapshotOptions{LiveAtExit: true}))
			check(t, "live at exit", final.Live.Bytes, c.atExit)
			check(t, "live in the process's own snapshot", sum(p.Snapshot(SnapshotOptions{})).Live.Bytes, c.atExit)
			check(t, "allocated", final.Allocated.Bytes, 105)
			check(t, "peak", final.Peak.Bytes, 100)
		})
	}
}

func TestStackID(t *testing.T) {
	check(t, "an ID that saved files and dashboards rely on", stackID(framesAt(10), ""), 7286781051612619719)
	elsewhere := &File{ID: "f00d", Key: "f00d", Path: "/opt/renamed"}
	check(t, "ID under another path", stackID([]Frame{{elsewhere, 10}, {elsewhere, 1}}, ""), stackID(framesAt(10), ""))
	jit1, jit2 := &File{Key: "jit:1"}, &File{Key: "jit:2"}
	distinct := map[uint64]bool{}
	for _, frames := range [][]Frame{framesAt(10), framesAt(11), {at(1), at(10)}, {Lost}, {Other}, {Truncated}, {Expired},
		{{jit1, 1}}, {{jit1, 2}}, {{jit2, 1}}} {
		distinct[stackID(frames, "")] = true
	}
	check(t, "distinct IDs", len(distinct), 10)
}

func TestAKnownStackAllocatesNothing(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	w.Snapshot(SnapshotOptions{Since: new(Cursor)})
	a := Allocation{Size: 64, Probability: 0.5, Frames: framesAt(10)}
	check(t, "allocations", testing.AllocsPerRun(1000, func() {
		a.Key.Address++
		p.Alloc(a)
		p.Free(a.Key, time.Time{})
	}), 0)
}

// Tiny limits make every kind of folding happen often, and a plain model says what must remain true.
func TestChurnAgainstAModel(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		w := newWorld(Options{MaxStacks: 40, MaxSites: 60, MaxExited: 4, Retention: time.Duration(seed%2) * 30 * time.Second})
		var processes []*Process
		var cursor Cursor
		sizes := map[*Process]map[BlockKey]float64{}
		var allocated, live, peak, seen float64
		for step := range 5000 {
			if len(processes) < 3 {
				p := w.Start(ProcessInfo{PID: step + 1, Comm: fmt.Sprint(random.IntN(9))})
				processes, sizes[p] = append(processes, p), map[BlockKey]float64{}
			}
			i := random.IntN(len(processes))
			switch p, roll := processes[i], random.IntN(100); {
			case roll < 45:
				size := 1 + random.Uint64N(1000)
				sizes[p][w.alloc(p, random.Uint64N(200), size, 0.5)] = float64(2 * size)
				allocated, live = allocated+float64(2*size), live+float64(2*size)
				peak = max(peak, live)
			case roll < 85:
				for key, size := range sizes[p] {
					p.Free(key, time.Time{})
					delete(sizes[p], key)
					live -= size
					break
				}
			case roll < 87:
				for _, size := range sizes[p] {
					live -= size
				}
				p.Exit()
				processes = slices.Delete(processes, i, i+1)
			case roll < 88:
				p.Update(ProcessInfo{PID: step + 1, Comm: fmt.Sprint(random.IntN(9))})
			case roll < 98:
				w.tick(time.Second)
			default:
				seen += sum(w.Snapshot(SnapshotOptions{Since: &cursor})).Allocated.Bytes
				total := sum(w.Snapshot(SnapshotOptions{}))
				got, want := []float64{total.Allocated.Bytes, seen, total.Live.Bytes, total.Peak.Bytes}, []float64{allocated, allocated, live, peak}
				if !slices.Equal(got, want) {
					t.Fatalf("seed %d, step %d: allocated, seen by the cursor, live and peak are %v, want %v", seed, step, got, want)
				}
				checkTables(t, w.Heap)
			}
		}
		var health Health
		if w.AddHealth(&health); health.FoldedProcesses == 0 || health.ExpiredSites == 0 {
			t.Errorf("seed %d never folded or expired: %+v", seed, health)
		}
	}
}

// checkTables recounts what the Heap counts as it goes.
func checkTables(t *testing.T, h *Heap) {
	t.Helper()
	refs, sites, processes := map[*stack]int{}, 0, 0
	for p := range h.all() {
		processes++
		for key := range p.sites {
			refs[key.stack]++
			sites++
		}
	}
	for _, m := range h.history {
		for _, st := range m.held {
			refs[st]++
		}
	}
	for _, marker := range []*stack{h.stacks.lost, h.stacks.other, h.stacks.expired} {
		delete(refs, marker)
	}
	for st, count := range refs {
		check(t, "references", st.refs, count)
	}
	check(t, "stacks", h.stacks.count, len(refs))
	check(t, "sites", h.sites, sites)
	if o := h.options; len(refs) > o.MaxStacks || sites > o.MaxSites+3*processes || processes > len(h.running)+2*o.MaxExited+1 {
		t.Fatalf("over a limit: %d stacks, %d sites, %d processes", len(refs), sites, processes)
	}
}

func TestFullTablesCountTheirDrops(t *testing.T) {
	w := newWorld(Options{MaxStacks: 2, MaxBlocks: 4})
	p := w.Start(ProcessInfo{PID: 1})
	for offset := range uint64(5) {
		w.alloc(p, offset, 10, 1)
	}
	snapshot := w.Snapshot(SnapshotOptions{})
	check(t, "allocated under Expired, and live under Other",
		[2]float64{sum(snapshot, Expired).Allocated.Bytes, sum(snapshot, Other).Live.Bytes}, [2]float64{30, 30})
	var health Health
	w.AddHealth(&health)
	check(t, "drops", fmt.Sprint(health.Drops), "map[blocks_full:1 pages_full:0 stacks_full:3]")
	check(t, "use", health.Tables["stacks"], TableUse{2, 2})
}

func TestStaleStacksMakeRoomForALateLeak(t *testing.T) {
	w := newWorld(Options{MaxStacks: 100})
	p := w.Start(ProcessInfo{PID: 1})
	p.Free(w.alloc(p, 5000, 1<<30, 1), time.Time{})
	for offset := range uint64(200) {
		p.Free(w.alloc(p, offset, 10, 1), time.Time{})
	}
	for range tidyTicks {
		w.tick(time.Second)
	}
	w.alloc(p, 1000, 77, 1)
	snapshot := w.Snapshot(SnapshotOptions{})
	check(t, "the leak", sum(snapshot, at(1000)).Live.Bytes, 77)
	check(t, "the largest idle stack", sum(snapshot, at(5000)).Allocated.Bytes, 1<<30)
}

func TestRetentionReleasesFiles(t *testing.T) {
	w := newWorld(Options{Retention: time.Minute})
	p := w.Start(ProcessInfo{PID: 1, Comm: "brief"})
	w.alloc(p, 10, 100, 1)
	p.Exit()
	for second := range 120 {
		if w.tick(time.Second); second == 50 && !slices.Equal(w.Files(), []*File{testFile}) {
			t.Errorf("files within the retention: %v", w.Files())
		}
	}
	check(t, "files", len(w.Files()), 0)
	w.alloc(p, 10, 1, 1)
	check(t, "allocated, with a late sample", sum(w.Snapshot(SnapshotOptions{})).Allocated.Bytes, 101)
}

func TestPeakOfAllAndOfOne(t *testing.T) {
	w := newWorld(Options{})
	small, large := w.Start(ProcessInfo{PID: 1}), w.Start(ProcessInfo{PID: 2})
	small.Free(w.alloc(small, 10, 50, 1), time.Time{})
	w.alloc(small, 11, 5, 1)
	w.tick(time.Second)
	peakTime := w.clock
	large.Free(w.alloc(large, 20, 1000, 1), time.Time{})
	w.tick(time.Second)
	w.alloc(large, 21, 900, 1)

	all := w.Snapshot(SnapshotOptions{})
	check(t, "peak time", all.PeakTime, peakTime)
	for offset, want := range map[uint64]float64{10: 0, 11: 5, 20: 1000, 21: 0} {
		check(t, fmt.Sprint("peak at ", offset), sum(all, at(offset)).Peak.Bytes, want)
	}
	one := w.Snapshot(SnapshotOptions{Keep: func(info ProcessInfo) bool { return info.PID == 1 }})
	check(t, "own peak", sum(one).Peak.Bytes, 50)
}

func TestLifetimesAndRates(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	for range 5 {
		w.alloc(p, 10, 100, 1)
		p.Free(w.alloc(p, 10, 20, 1), w.clock.Add(5*time.Millisecond))
		p.Free(w.alloc(p, 10, 3, 1), w.clock.Add(ShortLife))
		w.tick(4 * time.Second)
	}
	site := w.Snapshot(SnapshotOptions{Lifetimes: true}).Processes[0].Sites[0]
	check(t, "lifetimes", *site.Lifetimes, Lifetimes{Ages: Histogram{4: 200, 5: 300}, Freed: Histogram{1: 100, 3: 15}})
	check(t, "short-lived", site.ShortLived.Bytes, 100)
	check(t, "rates", [2]float64{site.AllocRate, site.Growth}, [2]float64{123. / 4, 25})
	for range 100 {
		w.tick(time.Second)
	}
	if rate := sum(w.Snapshot(SnapshotOptions{})).AllocRate; rate > 0.01 {
		t.Errorf("the rate is still %v after 100 idle seconds", rate)
	}
}

func TestHistoryCoversALongRun(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	const ticks = 20000
	for range ticks {
		w.alloc(p, 10, 1, 1)
		w.tick(time.Second)
	}
	history := w.Snapshot(SnapshotOptions{History: true}).History
	check(t, "moments", len(history), maxMoments)
	check(t, "first and last", [2]float64{history[0].Live.Bytes, history[maxMoments-1].Live.Bytes}, [2]float64{1, ticks})
	for i, m := range history[1:] {
		if gap, age := m.Time.Sub(history[i].Time), w.clock.Sub(m.Time); gap > (age+recentHistory)/20 {
			t.Errorf("a gap of %v at age %v", gap, age)
		}
	}
}

func TestMomentsListTheLargestStacks(t *testing.T) {
	w := newWorld(Options{})
	p := w.Start(ProcessInfo{PID: 1})
	for offset := range uint64(100) {
		w.alloc(p, 100+offset, 1+offset, 1)
	}
	gone := w.alloc(p, 10, 500, 1)
	w.tick(time.Second)
	p.Free(gone, time.Time{})
	w.alloc(w.Start(ProcessInfo{PID: 2}), 199, 700, 1)
	w.tick(time.Second)
	history := w.Snapshot(SnapshotOptions{History: true}).History
	check(t, "the largest stack before", history[0].Stacks[0].Live.Bytes, 500)
	check(t, "the largest, over both processes", history[1].Stacks[0].Live.Bytes, 800)
	check(t, "the listed stacks", len(history[1].Stacks), momentStacks)
	check(t, "the largest that is not listed", history[1].Unlisted, 100-momentStacks)
}

func TestConcurrentReaders(t *testing.T) {
	h := New(Options{MaxExited: 2})
	var readers sync.WaitGroup
	const total = 20000
	for range 2 {
		readers.Go(func() {
			var cursor Cursor
			defer cursor.Close()
			var seen float64
			for done := false; !done; {
				done = sum(h.Snapshot(SnapshotOptions{Lifetimes: true, Blocks: true, History: true})).Allocated.Bytes == total
				seen += sum(h.Snapshot(SnapshotOptions{Since: &cursor})).Allocated.Bytes
				h.Tick()
			}
			check(t, "bytes seen by a cursor", seen, total)
		})
	}
	for pid := range total / 100 {
		p := h.Start(ProcessInfo{PID: pid + 1})
		for i := range uint64(100) {
			p.Alloc(Allocation{Key: BlockKey{Address: i}, Size: 1, Probability: 1, Frames: framesAt(i % 7)})
		}
		p.Exit()
	}
	readers.Wait()
	check(t, "cursors", len(h.cursors), 0)
}

func BenchmarkAllocAndFree(b *testing.B) {
	h := New(Options{})
	p := h.Start(ProcessInfo{PID: 1})
	h.Snapshot(SnapshotOptions{Since: new(Cursor)})
	a := Allocation{Size: 64, Probability: 0.01, Frames: slices.Repeat(framesAt(10), 15), Time: time.Now()}
	b.ReportAllocs()
	for b.Loop() {
		a.Key.Address++
		a.Frames[0].Offset = a.Key.Address % 1000
		p.Alloc(a)
		p.Free(BlockKey{Address: a.Key.Address - 10000}, a.Time)
	}
}

func BenchmarkTickWith500Processes(b *testing.B) {
	w := newWorld(Options{})
	for pid := range uint64(500) {
		p := w.Start(ProcessInfo{PID: int(pid + 1)})
		for offset := range uint64(50) {
			w.alloc(p, pid*50+offset, 1+(pid*7919+offset*104729)%1000, 0.01)
		}
	}
	for b.Loop() {
		w.tick(time.Second)
	}
}
