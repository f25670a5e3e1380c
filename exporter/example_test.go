package exporter_test

import (
	"bytes"
	"fmt"
	"log"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
)

// Write a heap as a pprof file, and read it back. Without a Resolver, frames are offsets.
func Example() {
	heap := aggregate.New(aggregate.Options{Interval: 4096})
	server := &aggregate.File{ID: "b111d1d0", Key: "b111d1d0", Path: "/usr/bin/server"}
	heap.Start(aggregate.ProcessInfo{PID: 4312, Comm: "server"}).Alloc(aggregate.Allocation{
		Key: aggregate.BlockKey{Address: 0x1000}, Size: 1024, Probability: 0.25,
		Frames: []aggregate.Frame{{File: server, Offset: 0x1a2b}},
	})

	var file bytes.Buffer
	if err := exporter.WriteProfile(&file, heap.Snapshot(aggregate.SnapshotOptions{}), exporter.ProfileOptions{}); err != nil {
		log.Fatal(err)
	}
	saved, err := exporter.Read(&file)
	if err != nil {
		log.Fatal(err)
	}
	for _, process := range saved.Snapshot.Processes {
		for _, site := range process.Sites {
			fmt.Println(process.Comm, exporter.Functions(saved.Names, site.Stack), site.Live.Bytes)
		}
	}
	// Output: server [server+0x1a2b] 4096
}
