package pools

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/model"
	"github.com/allocprof/allocprof/internal/testenv/testheap"
	"github.com/allocprof/allocprof/loader"
)

type rig struct {
	*Table
	heap  *testheap.Heap
	clock uint64
	// probability is the chance that an allocation has of being sampled.
	probability func(size uint64) float64
	random      *rand.Rand
}

func newRig(seed uint64) *rig {
	heap := testheap.New(aggregate.Options{})
	return &rig{
		Table: New(heap.Start(aggregate.ProcessInfo{PID: 1, Comm: "app"})), heap: heap,
		probability: func(uint64) float64 { return 1 }, random: rand.New(rand.NewPCG(seed, 0)),
	}
}

// do applies a call. function is empty unless it allocates.
func (r *rig) do(function string, call loader.PoolCall) bool {
	r.clock++
	if call.Time = r.clock; call.Entered == 0 {
		call.Entered = r.clock
	}
	if p := r.probability(call.Size); function != "" && r.random.Float64() < p {
		key := aggregate.BlockKey{Address: call.Address, Stamp: call.Time}
		return r.Apply(&call, time.Time{}, &aggregate.Allocation{Key: key, Size: call.Size, Probability: p, Frames: r.heap.Frames(function)})
	}
	return r.Apply(&call, time.Time{}, nil)
}

// bytes gives a measure by stack, without main and with "~" for the unused bytes.
func (r *rig) bytes(measure *model.Measure) map[string]float64 {
	sums, rows := map[string]float64{}, model.FromSnapshot(r.heap.Snapshot(aggregate.SnapshotOptions{}), r.heap).Rows
	for i := range rows {
		if names := rows[i].Functions(); measure.Bytes(&rows[i]) > 0 {
			sums[strings.Replace(strings.Join(names[:len(names)-1], ""), aggregate.Unused.File.Path, "~", 1)] += measure.Bytes(&rows[i])
		}
	}
	return sums
}

type step struct {
	function string
	loader.PoolCall
}

func alloc(change loader.PoolChange, function string, address, size, old, pool uint64) step {
	return step{function, loader.PoolCall{Change: change, Address: address, Size: size, Old: old, Pool: pool}}
}

func free(change loader.PoolChange, address uint64) step {
	return step{"", loader.PoolCall{Change: change, Address: address}}
}

func TestEachWayToEnd(t *testing.T) {
	const block, grow, object = loader.AllocBlock, loader.GrowPool, loader.AllocObject
	// A pool at 1000 has a block of its own and a second one, each with an object.
	start := []step{
		alloc(block, "create", 1000, 500, 0, 0), alloc(object, "a", 1100, 100, 0, 1000),
		alloc(grow, "b", 2000, 1000, 0, 0), alloc(object, "b", 2000, 600, 0, 1000),
	}
	raced := alloc(object, "d", 2700, 50, 2600, 0)
	raced.Entered = 4
	for _, c := range []struct {
		name, want string
		steps      []step
	}{
		{"nothing", "a:100 b:600 ~b:400 ~create:400", nil},
		{"a block is freed", "a:100 ~create:400", []step{free(loader.FreeBlock, 2000)}},
		{"an object at its block's address is freed", "a:100 ~b:1000 ~create:400", []step{free(loader.FreeObject, 2000)}},
		{"the pool is reset", "~b:1000 ~create:500", []step{free(loader.ResetPool, 1000)}},
		{"another pool is reset", "a:100 b:600 ~b:400 ~create:400", []step{free(loader.ResetPool, 1400)}},
		{"a reset of objects that named no pool", "d:10 ~b:990 ~create:500",
			[]step{alloc(object, "c", 1200, 10, 0, 0), alloc(object, "d", 2600, 10, 0, 0), free(loader.ResetPool, 1000)}},
		{"bytes are handed out again", "a:100 c:10 ~b:990 ~create:400", []step{alloc(object, "c", 2300, 10, 0, 0)}},
		{"a block's free was missed", "a:100 c:300 ~create:400", []step{alloc(block, "c", 2900, 300, 0, 0)}},
		{"an object moves", "b:600 c:400 ~create:500", []step{alloc(object, "c", 2600, 400, 1100, 0)}},
		{"a moved object keeps its pool", "~b:1000 ~create:500", []step{alloc(object, "c", 2600, 400, 1100, 0), free(loader.ResetPool, 1000)}},
		{"a realloc's old address has a new owner", "a:100 b:600 c:10 d:50 ~b:340 ~create:400", []step{alloc(object, "c", 2600, 10, 0, 0), raced}},
		{"a block grows in place", "a:100 b:600 ~c:1400 ~create:400", []step{alloc(block, "c", 2000, 2000, 2000, 0)}},
		{"a block moves", "a:100 c:2000 ~create:400", []step{alloc(block, "c", 5000, 2000, 2000, 0)}},
		{"an object outside any block goes to free", "a:100 b:600 ~b:400 ~create:400", []step{alloc(object, "c", 9000, 10, 0, 0), free(loader.FreeBlock, 9000)}},
		{"a block from before the attach is freed", "a:100 b:600 d:10 ~b:400 ~create:400",
			[]step{alloc(object, "c", 9090, 10, 0, 0), alloc(object, "d", 9100, 10, 0, 0), alloc(loader.FreeBlock, "", 9000, 100, 0, 0)}},
		{"a block goes to the pool's free", "a:100 b:600 ~b:400 ~create:400", []step{alloc(block, "c", 9000, 300, 0, 0), free(loader.FreeObject, 9000)}},
	} {
		r := newRig(0)
		for _, s := range append(start, c.steps...) {
			r.do(s.function, s.PoolCall)
		}
		if got := fmt.Sprint(r.bytes(model.Live)); got != "map["+c.want+"]" {
			t.Errorf("%s: live is %s, want %s", c.name, got, c.want)
		}
	}
}

func TestAWrapperCountsOnceInEveryMeasure(t *testing.T) {
	r := newRig(0)
	r.do("a", loader.PoolCall{Change: loader.GrowPool, Address: 1000, Size: 500})
	r.do("a", loader.PoolCall{Change: loader.AllocObject, Address: 1000, Size: 500})
	r.do("", loader.PoolCall{Change: loader.FreeBlock, Address: 1000})
	for _, measure := range []*model.Measure{model.Allocated, model.Peak, model.ShortLived} {
		if got := r.bytes(measure); !maps.Equal(got, map[string]float64{"a": 500}) {
			t.Errorf("%s is %v", measure.Name, got)
		}
	}
	if r.blocks.Len()+r.objects.Len()+len(r.bytes(model.Live)) > 0 {
		t.Errorf("%v is left", r.bytes(model.Live))
	}
}

// Most sampled objects lie in blocks that are not sampled, and most sampled blocks have no sampled object.
func TestEstimatesAreUnbiased(t *testing.T) {
	const interval, blockSize, objectSize, perBlock, blocks = 16384, 4096, 250, 16, 30000
	r := newRig(1)
	r.probability = func(size uint64) float64 { return -math.Expm1(-float64(size) / interval) }
	for i := range uint64(blocks) {
		start, function := (i+1)*blockSize, []string{"kept", "freed", "reset"}[i%3]
		r.do(function, loader.PoolCall{Change: loader.GrowPool, Address: start, Size: blockSize})
		for j := range uint64(perBlock) {
			r.do(function, loader.PoolCall{Change: loader.AllocObject, Address: start + j*objectSize, Size: objectSize, Pool: i%3 + 1})
		}
		if function == "freed" {
			r.do("", loader.PoolCall{Change: loader.FreeBlock, Address: start})
		}
	}
	r.do("", loader.PoolCall{Change: loader.ResetPool, Address: 3})
	got := r.bytes(model.Live)
	for stack, truth := range map[string]struct{ count, bytes, sampledAs float64 }{
		"kept":   {blocks / 3 * perBlock, objectSize, objectSize},
		"~kept":  {blocks / 3, blockSize - perBlock*objectSize, blockSize},
		"~reset": {blocks / 3, blockSize, blockSize},
	} {
		p := r.probability(uint64(truth.sampledAs))
		if want := truth.count * truth.bytes; math.Abs(got[stack]-want) > 4*truth.bytes*math.Sqrt(truth.count*(1-p)/p) {
			t.Errorf("%s has %.0f bytes, want %.0f", stack, got[stack], want)
		}
	}
	if len(got) != 3 {
		t.Errorf("what has ended is live: %v", got)
	}
}

func TestAFullTableSaysSo(t *testing.T) {
	r := newRig(0)
	r.limit = 2
	var forgotten int
	for i := range uint64(6) {
		if !r.do("a", loader.PoolCall{Change: loader.AllocObject, Address: 100 + i, Size: 1}) {
			forgotten++
		}
	}
	if forgotten != 2 || r.bytes(model.Live)["a"] != 4 || r.bytes(model.Allocated)["a"] != 6 {
		t.Errorf("%d were forgotten, and %v is live", forgotten, r.bytes(model.Live))
	}
}
