package allocprof_test

import (
	"context"
	"fmt"
	"log"
	"os"
	"time"

	"github.com/allocprof/allocprof"
	"github.com/allocprof/allocprof/aggregate"
)

// Profile a running process for a minute, and print which functions hold its memory. This needs root.
func Example() {
	p, err := allocprof.Start(allocprof.Options{})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
	if _, err := p.Watch(context.Background(), 4312); err != nil {
		log.Print(err)
		return
	}
	time.Sleep(time.Minute)

	for _, process := range p.Snapshot(aggregate.SnapshotOptions{}).Processes {
		for _, site := range process.Sites {
			leaf := site.Stack.Frames[0]
			name := leaf.File.Path
			if lines := p.Resolve(leaf.File.Key, leaf.Offset); len(lines) > 0 {
				name = lines[0].Function
			}
			fmt.Printf("%s holds %.0f ± %.0f bytes\n", name, site.Live.Bytes, site.Live.Margin())
		}
	}
}

// Profile a command from its first allocation to its exit, and write a pprof. This needs root.
func ExampleProfiler_Run() {
	p, err := allocprof.Start(allocprof.Options{Interval: 4096})
	if err != nil {
		log.Fatal(err)
	}
	defer p.Close()
	command := allocprof.Command{Path: "/usr/bin/sort", Args: []string{"sort", "-o", "sorted.txt", "words.txt"}}
	if _, err := p.Run(context.Background(), command); err != nil {
		log.Print(err)
		return
	}
	if err := p.WriteProfile(os.Stdout, nil); err != nil {
		log.Print(err)
	}
}
