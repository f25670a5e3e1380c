package bench

import (
	"fmt"
	"path/filepath"
	"slices"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
)

const (
	unprofiled   = "unprofiled"
	uprobe       = "allocprof, uprobe"
	empty        = "empty programs on the same sites"
	bpftrace     = "bpftrace"
	heaptrack    = "heaptrack"
	preloaded    = "allocprof, inline, preloaded"
	injected     = "allocprof, inline, injected"
	largeHeap    = "allocprof, inline, preloaded, 50 GiB live"
	jemalloc     = "jemalloc"
	jemallocProf = "jemalloc, `prof:true`"

	// At this interval next to no pair is sampled.
	gib           = "1073741824"
	preloadedBare = preloaded + ", unsampled (`-interval 1GiB`)"
	injectedBare  = injected + ", unsampled (`-interval 1GiB`)"
)

// largeHeapBlocks of 512 KiB, each of which is sampled, make 50 GiB.
const largeHeapBlocks = 102400

func timePair(t testing.TB, loop *testenv.Program) float64 { return number(t, loop.Advance("done")) }

func libcOf(binary string) string { return filepath.Join(filepath.Dir(binary), "libc.so.6") }

// startPairs starts a loop of testdata/pairs.c, with its own libc, in one of the ways.
func startPairs(t *testing.T, way string) (loop *testenv.Program, s *session) {
	binary := testenv.Build(t, "testdata/pairs.c")
	switch way {
	case heaptrack:
		return startProgram(t, underHeaptrack(t, binary)...), nil
	case jemalloc, jemallocProf:
		return startProgram(t, onJemalloc(t, way == jemallocProf, binary)...), nil
	case preloaded:
		s, loop = launch(t, nil, binary)
		return loop, s
	case preloadedBare:
		s, loop = launch(t, []string{"-interval", gib}, binary, "1", gib)
		return loop, s
	case largeHeap:
		s, loop = launch(t, []string{"-max-rate", "0"}, binary, fmt.Sprint(largeHeapBlocks), fmt.Sprint(512<<10))
		return loop, s
	}
	loop = startProgram(t, binary, "1", gib) // so that even the shortest run has a sample
	switch pid := loop.Process.Pid; way {
	case uprobe:
		s = attach(t, "-hook uprobe", pid)
	case injected:
		s = attach(t, "-hook inline", pid)
	case injectedBare:
		s = attach(t, "-hook inline -interval "+gib, pid)
	case empty:
		newFloor(t, libcOf(binary)).attach(pid)
	case bpftrace:
		attachBpftrace(t, pid, libcOf(binary))
	}
	return loop, s
}

// timePairs starts every way afresh, and returns the median of each over interleaved bursts.
func timePairs(t *testing.T, ways []string, record func(way string, ns float64)) {
	var contenders []contender
	sessions := map[string]*session{}
	for _, way := range ways {
		loop, s := startPairs(t, way)
		timePair(t, loop)
		contenders = append(contenders, contender{way, func() float64 { return timePair(t, loop) }})
		if s != nil {
			sessions[way] = s
		}
	}
	for way, bursts := range interleave(rounds(15), contenders) {
		record(way, bursts.median())
	}
	for way, s := range sessions {
		if live := testheap.Total(s.stop().Profile, "inuse_objects", ""); way == largeHeap && live < largeHeapBlocks {
			t.Fatalf("only %d blocks of the large heap were live", live)
		}
	}
}

func TestPair(t *testing.T) {
	ways := []string{unprofiled, uprobe, empty, bpftrace, heaptrack, preloadedBare, injectedBare, preloaded, injected, largeHeap, jemalloc, jemallocProf}
	if !hasSessions(t) {
		ways = slices.DeleteFunc(ways, func(way string) bool { return way == empty })
	}
	ns := map[string]series{}
	// A process's layout shifts its times, so the intervals are over fresh processes.
	for range rounds(8) {
		round(t, func(t *testing.T) {
			timePairs(t, ways, func(way string, median float64) { ns[way] = append(ns[way], median) })
		})
	}
	heading("One `malloc(64)` and `free`, in CPU time of the calling thread, with its share of samples at the default interval.\n"+
		"The 50 GiB are 102,400 sampled blocks of untouched address space.", "Hook", "ns a pair", "ns added")
	for _, way := range ways {
		base, added := map[bool]string{false: unprofiled, true: jemalloc}[way == jemallocProf], ""
		if way != unprofiled && way != jemalloc {
			added = ns[way].minus(ns[base]).in("")
		}
		row(way, ns[way].mean().in(""), added)
	}
	targets()
	atLeast("bpftrace against the uprobe hook", ns[bpftrace].over(ns[uprobe]), 2.5, "x")
	if ns[empty] != nil {
		atMost("The uprobe hook above empty programs", ns[uprobe].over(ns[empty]).percentMore(), 10, "%")
	}
	atMost("Added to an unsampled pair, preloaded", ns[preloadedBare].minus(ns[unprofiled]), 1.5, " ns")
	atMost("Added to an unsampled pair, injected", ns[injectedBare].minus(ns[unprofiled]), 1.5, " ns")
}
