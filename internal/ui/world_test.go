package ui

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/ui/report/reporttest"
)

const seconds, functions, processes = 8, 100, 5

// world is a random run, with a ledger of its blocks that shares no code with the model.
type world struct {
	*reporttest.Run
	blocks []*block
	// exits has the second in which each process exited. times and files are of the end of each second.
	exits map[int]int
	times []time.Time
	files map[int]string
}

type block struct {
	pid              int
	thread, function string
	bytes, variance  float64
	born, freed      int
	key              aggregate.BlockKey
}

// play saves the run at the end of some seconds, and of the last.
func play(t *testing.T, run *reporttest.Run, seed uint64, saveAt ...int) *world {
	w, random := &world{Run: run, exits: map[int]int{}, files: map[int]string{}}, rand.New(rand.NewPCG(seed, 1))
	running := map[int]*aggregate.Process{}
	for second := range seconds {
		for pid := 1; pid <= processes; pid++ {
			if _, exited := w.exits[pid]; running[pid] == nil && !exited && (pid <= 3 || random.IntN(3) == 0) {
				running[pid] = run.Start(pid, []string{"worker", "server"}[pid%2])
			}
		}
		pids := slices.Sorted(maps.Keys(running))
		for range 80 {
			// With powers of two, every weight is whole, and a file loses nothing to rounding.
			size, probability := 1000+random.Uint64N(1<<(10+random.IntN(10))), 1/float64(int(1)<<random.IntN(4))
			among := []int{3, functions}[random.IntN(2)] // a few sites hold many blocks
			b := &block{pid: pids[random.IntN(len(pids))], thread: []string{"io", "pool-1", "pool-2"}[random.IntN(3)],
				function: fmt.Sprint("site_", random.IntN(among)), bytes: float64(size) / probability, born: second, freed: math.MaxInt}
			b.variance = b.bytes * b.bytes * (1 - probability)
			frames := []string{"xmalloc", b.function, fmt.Sprint("route_", random.IntN(3)), "main"}[random.IntN(2):]
			b.key = run.Sample(running[b.pid], aggregate.Allocation{Size: size, Probability: probability, Thread: b.thread}, frames...)
			w.blocks = append(w.blocks, b)
			if old := w.blocks[random.IntN(len(w.blocks))]; running[old.pid] != nil && old.freed > second {
				running[old.pid].Free(old.key, time.Time{})
				old.freed = second
			}
		}
		if pid := pids[random.IntN(len(pids))]; pid > 2 && second > 0 && random.IntN(2) == 0 {
			running[pid].Exit()
			w.exits[pid] = second
			delete(running, pid)
			run.Sampler.Targets = slices.DeleteFunc(run.Sampler.Targets, func(t aggregate.Target) bool { return t.PID == pid })
		}
		run.Tick()
		w.times = append(w.times, run.Snapshot(aggregate.SnapshotOptions{}).Time)
		if slices.Contains(saveAt, second) || second == seconds-1 {
			w.files[second] = run.Save(t, fmt.Sprintf("%d-%d.pb.gz", seed, second))
		}
	}
	return w
}

func (w *world) runs(pid, second int) bool {
	exit, exited := w.exits[pid]
	return !exited || exit > second
}

// choice is a measure in a part of the run. A PID of zero and an empty thread choose all.
type choice struct {
	measure string
	pid     int
	thread  string
}

// sums returns each function's estimate at the end of a second, in the processes that ran until another.
func (w *world) sums(c choice, second, until int) map[string]aggregate.Estimate {
	sums := map[string]aggregate.Estimate{}
	for _, b := range w.blocks {
		chosen := (c.pid == 0 || b.pid == c.pid) && (c.thread == "" || b.thread == c.thread)
		if chosen && b.born <= second && (c.measure == "allocated" || b.freed > second && w.runs(b.pid, until)) {
			sums[b.function] = sums[b.function].Plus(aggregate.Estimate{Bytes: b.bytes, Variance: b.variance})
		}
	}
	return sums
}

// minus is exact in its bytes. Its variance is right only for two runs, which share no sample.
func minus(after, before map[string]aggregate.Estimate) map[string]aggregate.Estimate {
	for function, e := range before {
		after[function] = after[function].Plus(aggregate.Estimate{Bytes: -e.Bytes, Variance: e.Variance})
	}
	maps.DeleteFunc(after, func(_ string, e aggregate.Estimate) bool { return e.Bytes == 0 })
	return after
}

// ranked lists sums as a view should: the total, and then the largest first.
func ranked(sums map[string]aggregate.Estimate, signed bool) (lines []line) {
	var total aggregate.Estimate
	for _, function := range slices.SortedFunc(maps.Keys(sums), func(a, b string) int {
		return cmp.Or(cmp.Compare(math.Abs(sums[b].Bytes), math.Abs(sums[a].Bytes)), cmp.Compare(a, b))
	}) {
		e := sums[function]
		total = total.Plus(e)
		lines = append(lines, newLine(function, e.Bytes, e.Margin(), signed && math.Abs(e.Bytes) <= e.Margin()))
	}
	return append([]line{newLine("total", total.Bytes, total.Margin(), signed && math.Abs(total.Bytes) <= total.Margin())}, lines...)
}
