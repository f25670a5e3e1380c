package aggregate_test

import (
	"fmt"
	"time"

	"github.com/allocprof/allocprof/aggregate"
)

// Two blocks are sampled, each with one chance in 50, and one is freed.
func Example() {
	heap := aggregate.New(aggregate.Options{})
	process := heap.Start(aggregate.ProcessInfo{PID: 4312, Comm: "nginx"})
	stack := []aggregate.Frame{{File: &aggregate.File{ID: "5f3a", Path: "/usr/sbin/nginx"}, Offset: 0x1234}}
	first, second := aggregate.BlockKey{Address: 0x1000}, aggregate.BlockKey{Address: 0x2000}

	process.Alloc(aggregate.Allocation{Key: first, Size: 100, Probability: 0.02, Frames: stack})
	process.Alloc(aggregate.Allocation{Key: second, Size: 100, Probability: 0.02, Frames: stack})
	process.Free(first, time.Now())

	site := heap.Snapshot(aggregate.SnapshotOptions{}).Processes[0].Sites[0]
	fmt.Printf("allocated: %.0f bytes in %.0f objects\n", site.Allocated.Bytes, site.Allocated.Objects)
	fmt.Printf("live: %.0f bytes in %.0f objects\n", site.Live.Bytes, site.Live.Objects)
	// Output:
	// allocated: 10000 bytes in 100 objects
	// live: 5000 bytes in 50 objects
}
