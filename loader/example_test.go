package loader_test

import (
	"fmt"
	"log"
	"os"
	"time"

	"github.com/allocprof/allocprof/loader"
)

// Sample one process's calls of malloc for ten seconds. This needs root.
// Package allocprof also finds the sites, follows frees and unwinds the stacks.
func Example() {
	const pid, mallocOffset = 4312, 0x98930 // malloc's offset in that libc's file
	must := func(err error) {
		if err != nil {
			log.Panic(err)
		}
	}
	libc, err := os.Open("/usr/lib/x86_64-linux-gnu/libc.so.6")
	must(err)
	defer libc.Close()
	sampler, err := loader.Load(loader.Config{Interval: 512 << 10})
	must(err)
	defer sampler.Close()

	// A return probe kills a process where the kernel has this fault.
	must(loader.KernelFaults().ReturnProbes)
	probes, err := sampler.Prepare([]loader.Site{{Action: loader.Alloc, Offset: mallocOffset, SizeArg: 1, ReturnProbe: true}}, nil)
	must(err)
	defer probes.Close()
	process, err := sampler.NewProcess(pid)
	must(err)
	defer process.Close()
	defer process.Detach()
	must(process.Attach(probes, libc, pid))
	process.Start(loader.Sampling{MaxRate: 1000, AllocationsOnly: true})

	var allocated float64
	for end := time.Now().Add(10 * time.Second); time.Now().Before(end); {
		sampler.Drain(end, func(event loader.Event) {
			if sample, ok := event.(*loader.Sample); ok {
				allocated += float64(sample.Size) / sample.Probability
			}
		})
	}
	fmt.Printf("about %.0f bytes allocated\n", allocated)
}
