// Package aggregate is the model of sampled heaps: stacks, live blocks, totals and their history.
// It does no I/O, takes its clock from the caller, and is safe for concurrent use.
//
// A block of 100 bytes that had one chance in 50 of being sampled stands for 5,000 bytes in 50
// objects. Process.Alloc adds that to the allocated and the live bytes of its site, which is one
// stack on one thread of a process, and Process.Free takes it off the live bytes again.
//
// Memory is bounded, and allocated bytes are never dropped: when a table fills, the least useful
// detail is given up. Ended processes are folded into one record for each set of labels, then idle
// sites into the Expired stack, and at last the blocks of the smallest sites move to Other.
package aggregate

import (
	"cmp"
	"crypto/rand"
	"sync"
	"time"
)

// Options configures a Heap. Every zero or negative field has a default.
type Options struct {
	// Interval is the mean number of bytes between samples. It is only passed on to snapshots.
	Interval uint64
	// Now is the clock; time.Now by default.
	Now func() time.Time
	// Run names this run; random by default.
	Run string
	// MaxStacks limits distinct stacks (131,072), and their frames to 32 times as many.
	MaxStacks int
	// MaxSites limits sites (262,144).
	MaxSites int
	// MaxBlocks limits live sampled blocks (4,194,304). One above it counts as allocated only.
	// It limits sampled pages too.
	MaxBlocks int
	// MaxExited limits the ended processes that are kept apart, and also the records that sum up
	// the others (1,024 of each).
	MaxExited int
	// Retention is how long the stacks of an ended process are kept. By default they stay until
	// their room is needed, and so do the Files that they refer to.
	Retention time.Duration
}

// Heap holds the sampled heaps of any number of processes. The zero Heap has the default Options.
type Heap struct {
	options Options
	start   time.Time

	mu      sync.Mutex
	stacks  stackTable
	running map[*Process]struct{}
	// clocked has those of them that each Tick visits, and usage the sum of their accounts.
	clocked []*Process
	usage   usageSum
	exited  []*Process // oldest first
	records map[string]*Process
	cursors map[*Cursor]struct{}
	// active holds the sites that Tick must visit: those with live blocks or recent changes.
	active  []*site
	live    gauge
	history []moment
	// points counts those of all pasts, of which pointsKept outlasted the last compaction.
	points, pointsKept int
	// credit is what a new site starts with, in evictLive. evictionStalled holds that off until the next tick.
	credit          float64
	evictionStalled bool

	sites, blocks, pages   int
	allocated              float64
	lastBlock, lastProcess uint64
	ticks                  uint64
	lastTick               time.Duration
	drops                  struct{ stacks, blocks, pages, sites, processes uint64 }
}

// New returns an empty Heap.
func New(options Options) *Heap {
	h := &Heap{}
	h.init(options)
	return h
}

func (h *Heap) init(options Options) {
	if options.Now == nil {
		options.Now = time.Now
	}
	options.Run = cmp.Or(options.Run, rand.Text())
	options.MaxStacks = cmp.Or(max(options.MaxStacks, 0), 1<<17)
	options.MaxSites = cmp.Or(max(options.MaxSites, 0), 1<<18)
	options.MaxBlocks = cmp.Or(max(options.MaxBlocks, 0), 1<<22)
	options.MaxExited = cmp.Or(max(options.MaxExited, 0), 1<<10)
	h.options, h.start, h.stacks = options, options.Now(), newStackTable(options.MaxStacks)
	h.running, h.records, h.cursors = map[*Process]struct{}{}, map[string]*Process{}, map[*Cursor]struct{}{}
}

// lock also sets up the zero Heap.
func (h *Heap) lock() {
	h.mu.Lock()
	if h.running == nil {
		h.init(Options{})
	}
}

// Start adds a running process.
func (h *Heap) Start(info ProcessInfo) *Process {
	p := &Process{info: info}
	h.run(p)
	return p
}

func (h *Heap) run(p *Process) {
	h.lock()
	defer h.mu.Unlock()
	h.enrol(p)
	p.blocks = map[BlockKey]block{}
	h.running[p] = struct{}{}
}

func (h *Heap) enrol(p *Process) {
	h.lastProcess++
	p.heap, p.serial, p.started, p.sites = h, h.lastProcess, h.now(), map[siteKey]*site{}
	p.firstTick = h.ticks
}

// Files returns the files that the Heap's stacks still refer to, without the markers.
func (h *Heap) Files() []*File {
	h.lock()
	defer h.mu.Unlock()
	files := make([]*File, 0, len(h.stacks.files))
	for file := range h.stacks.files {
		if !file.isMarker() {
			files = append(files, file)
		}
	}
	return files
}

// AddHealth adds the Heap's own tables and drops to a report.
func (h *Heap) AddHealth(health *Health) {
	h.lock()
	defer h.mu.Unlock()
	if health.Tables == nil {
		health.Tables = map[string]TableUse{}
	}
	if health.Drops == nil {
		health.Drops = map[string]uint64{}
	}
	use := func(used, limit int) TableUse { return TableUse{uint64(used), uint64(limit)} }
	health.Tables["stacks"] = use(h.stacks.count, h.stacks.maxCount)
	health.Tables["frames"] = use(h.stacks.frames, h.stacks.maxFrames)
	health.Tables["sites"] = use(h.sites, h.options.MaxSites)
	health.Tables["blocks"] = use(h.blocks, h.options.MaxBlocks)
	health.Tables["exited_processes"] = use(len(h.exited), h.options.MaxExited)
	health.Tables["pages"] = use(h.pages, h.options.MaxBlocks)
	health.Drops["pages_full"] = h.drops.pages
	health.Drops["stacks_full"] = h.drops.stacks
	health.Drops["blocks_full"] = h.drops.blocks
	health.FoldedProcesses, health.ExpiredSites = h.drops.processes, h.drops.sites
}

// now and since give times as offsets from the start, which take a third of the room.
func (h *Heap) now() time.Duration { return h.options.Now().Sub(h.start) }

func (h *Heap) since(t time.Time) time.Duration {
	if t.IsZero() {
		return h.now()
	}
	return t.Sub(h.start)
}
