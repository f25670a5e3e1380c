// Package reporttest plays scripted programs into the real model, for the tests of what shows it.
package reporttest

import (
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/exporter"
	"github.com/allocprof/allocprof/symbolize"
)

// Hostile is a name with markup, and with the escape codes that retitle and clear a terminal.
const Hostile = "</script><img src=x onerror=alert(1)>\x1b]0;owned\a\x1b[2J"

// Interval is the sampling interval of every Run.
const Interval = 1 << 16

// Run is a report.Source whose clock moves only with Tick.
type Run struct {
	*aggregate.Heap
	// Sampler is what Health returns.
	Sampler aggregate.Health
	// Thread is that of the next samples.
	Thread string
	// Mangled has the system names of those functions that have one.
	Mangled map[string]string

	now       time.Time
	file      *aggregate.File
	functions []string
	offsets   map[string]uint64
	blocks    uint64
}

// New returns a Run without processes.
func New() *Run {
	r := &Run{now: time.Date(2026, 1, 2, 3, 4, 5, 0, time.UTC), offsets: map[string]uint64{},
		file: &aggregate.File{ID: "abcd", Key: "abcd", BuildID: "abcd", Path: "/usr/bin/shop"}}
	r.Heap = aggregate.New(aggregate.Options{Interval: Interval, Now: func() time.Time { return r.now }})
	return r
}

// Rebuilt returns a Run of another build, an hour later. Its stacks have other IDs, and its lines have moved.
func Rebuilt() *Run {
	r := New()
	r.now, r.file = r.now.Add(time.Hour), &aggregate.File{ID: "ef01", Key: "ef01", BuildID: "ef01", Path: "/opt/shop"}
	r.Heap = aggregate.New(aggregate.Options{Interval: Interval, Now: func() time.Time { return r.now }})
	r.frames([]string{"new_function"})
	return r
}

// Shop is a minute of a server with a leak in remember_order, a cache in cache_page that levels
// off, churn in render_reply, and an early spike in load_catalogue.
func Shop() *Run {
	r := New()
	shop := r.Start(100, "shop")
	spike := r.Alloc(shop, 100<<20, "load_catalogue", "main")
	for second := range 60 {
		for range 8 {
			r.Alloc(shop, Interval/2, "xmalloc", "remember_order", "handle_request", "main")
		}
		for range 80 {
			shop.Free(r.Alloc(shop, Interval/4, "render_reply", "handle_request", "main"), r.now)
		}
		if second < 4 {
			r.Alloc(shop, 1<<20, "cache_page", "handle_request", "main")
		}
		if second == 5 {
			shop.Free(spike, r.now)
		}
		r.Tick()
	}
	return r
}

// Tenants has 16 MiB at one line, remember: 9 from the thread billing, and 1 by a path of its own from
// each of 7 workers. Its main thread has 5 MiB in load_config.
func Tenants() *Run {
	r := New()
	shop := r.Start(100, "shop")
	r.Thread = "billing"
	r.Alloc(shop, 9<<20, "xmalloc", "remember", "route_0", "serve")
	for i := 1; i <= 7; i++ {
		r.Thread = fmt.Sprint("worker-", i)
		r.Alloc(shop, 1<<20, "xmalloc", "remember", fmt.Sprint("route_", i), "serve")
	}
	r.Thread = "shop"
	r.Alloc(shop, 5<<20, "load_config", "main")
	r.Tick()
	return r
}

// Mapper is a minute of a process whose RSS grows from 100 MiB by a mapping in map_segment, beside a small heap.
func Mapper() *Run {
	r := New()
	mapper, usage := r.Start(200, "mapper"), aggregate.Usage{Anon: 90 << 20, File: 10 << 20, Threads: 1}
	mapper.Measure(usage)
	r.Alloc(mapper, 1<<20, "read_config", "main")
	r.Touch(mapper, 16, aggregate.HeapMemory, "read_config", "main")
	usage.Anon += 1 << 20
	for range 60 {
		r.Touch(mapper, 16, aggregate.AnonMemory, "map_segment", "main")
		usage.Anon += 1 << 20
		mapper.Measure(usage)
		r.Tick()
	}
	return r
}

// Touch samples pages under functions, each of which stands for the Interval.
func (r *Run) Touch(p *aggregate.Process, pages int, memory aggregate.Memory, functions ...string) {
	for range pages {
		r.blocks++
		r.Sampler.PageSamples++
		p.AddPage(aggregate.Page{Key: r.blocks, Size: 4096, Probability: 4096.0 / Interval, Frames: r.frames(functions), Thread: r.Thread, Memory: memory})
	}
}

// Large has a live block at each of 100,000 stacks of 30 frames, among 20,000 functions.
// A few stacks are heavy and most are light, and they branch more towards their leaves.
func Large() *Run {
	r := New()
	process, random := r.Start(100, "large"), rand.New(rand.NewPCG(1, 2))
	names := make([]string, 20000)
	for i := range names {
		names[i] = fmt.Sprintf("service::Module%d::step_%d", i%97, i)
	}
	var functions [30]string
	for seen := map[[30]string]bool{}; len(seen) < 100000; {
		for depth, function := 0, 0; depth < len(functions); depth++ {
			function = (function*31 + 1 + int(random.ExpFloat64()*float64(depth)/20)) % len(names)
			functions[len(functions)-1-depth] = names[function]
		}
		seen[functions] = true
		r.Alloc(process, uint64(100+(1<<28)/len(seen)), functions[:]...)
	}
	r.Tick()
	return r
}

// Start adds a process that is profiled.
func (r *Run) Start(pid int, comm string) *aggregate.Process {
	info := aggregate.ProcessInfo{PID: pid, Comm: comm, Allocator: "glibc", Hook: "uprobe"}
	r.Sampler.Targets = append(r.Sampler.Targets, aggregate.Target{ProcessInfo: info, Cost: 0.004, Coverage: 1})
	return r.Heap.Start(info)
}

func (r *Run) frames(functions []string) []aggregate.Frame {
	frames := make([]aggregate.Frame, len(functions))
	for i, function := range functions {
		if _, known := r.offsets[function]; !known {
			r.offsets[function], r.functions = uint64(len(r.functions)), append(r.functions, function)
		}
		frames[i] = aggregate.Frame{File: r.file, Offset: r.offsets[function]}
	}
	return frames
}

// Alloc samples a block under functions, leaf first. One below the Interval stands for the Interval.
func (r *Run) Alloc(p *aggregate.Process, size uint64, functions ...string) aggregate.BlockKey {
	return r.Sample(p, aggregate.Allocation{Size: size, Probability: min(float64(size)/Interval, 1), Thread: r.Thread}, functions...)
}

// Sample is Alloc for any allocation, to which it gives a key and frames. Without a Probability it is exact.
func (r *Run) Sample(p *aggregate.Process, a aggregate.Allocation, functions ...string) aggregate.BlockKey {
	r.blocks++
	a.Key, a.Frames = aggregate.BlockKey{Address: 16 * r.blocks, Stamp: r.blocks}, r.frames(functions)
	p.Alloc(a)
	r.Sampler.Calls++
	r.Sampler.Samples++
	r.Sampler.Bytes += float64(max(a.Size, Interval))
	return a.Key
}

// Tick lets a second pass.
func (r *Run) Tick() { r.Pass(time.Second) }

// Pass is one long tick.
func (r *Run) Pass(d time.Duration) {
	r.now = r.now.Add(d)
	r.Heap.Tick()
}

// Health implements report.Source.
func (r *Run) Health() aggregate.Health {
	health := r.Sampler
	health.Targets = slices.Clone(health.Targets)
	r.AddHealth(&health)
	return health
}

// Resolve puts the nth function that was named on line 10n of shop.c, counting from 1.
func (r *Run) Resolve(_ string, offset uint64) []symbolize.Line {
	return []symbolize.Line{{Function: r.functions[offset], SystemName: r.Mangled[r.functions[offset]], File: "/src/shop.c", Line: 10 * int(offset+1)}}
}

// Save writes the run as `allocprof -o` does, and returns the file's path.
func (r *Run) Save(t testing.TB, name string) string {
	t.Helper()
	return r.save(t, name, exporter.WriteProfile, aggregate.SnapshotOptions{Lifetimes: true, History: true, Resident: true})
}

// SaveFinal is Save for the end of `allocprof -- COMMAND`, in which what was live at an exit stays so.
func (r *Run) SaveFinal(t testing.TB, name string) string {
	t.Helper()
	return r.save(t, name, exporter.WriteProfile, aggregate.SnapshotOptions{Lifetimes: true, History: true, Resident: true, LiveAtExit: true})
}

// SaveBlocks is Save for /snapshot.
func (r *Run) SaveBlocks(t testing.TB, name string) string {
	t.Helper()
	return r.save(t, name, exporter.WriteBlocks, aggregate.SnapshotOptions{Blocks: true, Resident: true})
}

func (r *Run) save(t testing.TB, name string, write func(io.Writer, *aggregate.Snapshot, exporter.ProfileOptions) error, take aggregate.SnapshotOptions) string {
	t.Helper()
	file, err := os.Create(filepath.Join(t.TempDir(), name))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	options := exporter.ProfileOptions{Names: r, Health: new(r.Health()), Details: true, Types: exporter.AllTypes}
	if err := write(file, r.Snapshot(take), options); err != nil {
		t.Fatal(err)
	}
	return file.Name()
}
