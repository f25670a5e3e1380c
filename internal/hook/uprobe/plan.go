package uprobe

import (
	"cmp"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/probesite"
	"github.com/allocprof/allocprof/internal/binary/usdt"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/loader"
)

// plan is where the probes go in one file.
type plan struct {
	file   *hook.File
	kernel *Kernel
	// links are those that have these probes. The kernel's lock guards them.
	links map[*Links]struct{}

	mu       sync.Mutex
	sites    *probesite.Sites
	prepared map[variant]*loader.Probes
}

type variant struct{ functions, allocationsOnly bool }

var usdtActions = map[string]struct {
	action   loader.Action
	operands int
}{
	"otel_memory:alloc":       {loader.USDTAlloc, 3},
	"otel_memory:free":        {loader.USDTFree, 1},
	"allocprof:realloc_begin": {loader.USDTReallocBegin, 1},
	"allocprof:realloc_end":   {loader.USDTReallocEnd, 3},
}

var roleActions = map[allocator.Role]loader.Action{
	allocator.Alloc: loader.Alloc, allocator.Realloc: loader.Realloc, allocator.Free: loader.Free,
}

func (pl *plan) close() {
	for _, probes := range pl.prepared {
		probes.Close()
	}
}

// functionSites is empty until the functions have been prepared.
func (pl *plan) functionSites() probesite.Sites {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	return *cmp.Or(pl.sites, &probesite.Sites{})
}

func (pl *plan) warnings() []string { return pl.functionSites().Warnings }

func (pl *plan) prepare(v variant) (probes *loader.Probes, err error) {
	pl.mu.Lock()
	defer pl.mu.Unlock()
	if probes = pl.prepared[v]; probes != nil {
		return probes, nil
	}
	var sites []loader.Site
	var inner []uint64
	if v.functions {
		sites, inner, err = pl.planFunctions(v.allocationsOnly)
	} else {
		sites, err = pl.planUSDTs()
	}
	if err == nil {
		probes, err = pl.kernel.Sampler.Prepare(sites, inner)
	}
	if err != nil {
		return nil, fmt.Errorf("probe %s: %w", pl.file.Path, err)
	}
	pl.prepared[v] = probes
	return probes, nil
}

// offset gives 0 for an address outside the file, at which the loader refuses a site.
func (pl *plan) offset(addr uint64) uint64 {
	offset, _ := pl.file.Offset(addr)
	return offset
}

func (pl *plan) planFunctions(allocationsOnly bool) (sites []loader.Site, innerReturns []uint64, err error) {
	if pl.sites == nil {
		faults := loader.KernelFaults()
		limits := probesite.Limits{NoReturnProbes: faults.ReturnProbes != nil, NoCalls: faults.Calls != nil}
		if pl.sites, err = probesite.Plan(pl.file.Object.File, pl.file.Allocator, limits); err != nil {
			return nil, nil, err
		}
	}
	entries := slices.Clone(pl.sites.Entries)
	slices.SortStableFunc(entries, func(a, b probesite.Entry) int { return cmp.Compare(callFrequency(b.Name), callFrequency(a.Name)) })
	for _, e := range entries {
		if e.Role != allocator.Free || !allocationsOnly {
			sites = append(sites, loader.Site{
				Action: roleActions[e.Role], Offset: pl.offset(e.At), Emulated: e.Emulated,
				SizeArg: e.SizeArg + 1, CountArg: e.CountArg + 1, PointerArg: e.PointerArg + 1, OutArg: e.OutArg + 1,
				InPlace: e.InPlace, MayJump: e.MayJump, ReturnProbe: e.ReturnProbe,
				Pooled: e.Pooled, Resets: e.Resets, PoolArg: e.PoolArg + 1, GlibcChunk: pl.file.Allocator.Name == "glibc" && !e.Pooled,
			})
		}
	}
	for _, addr := range pl.sites.Exits {
		sites = append(sites, loader.Site{Action: loader.Exit, Offset: pl.offset(addr)})
	}
	for _, addr := range pl.sites.ArgumentExits {
		sites = append(sites, loader.Site{Action: loader.Exit, Offset: pl.offset(addr), PointerArg: 1})
	}
	for _, addr := range pl.sites.InnerReturns {
		innerReturns = append(innerReturns, pl.offset(addr))
	}
	return sites, innerReturns, nil
}

// callFrequency guesses which functions are called most, and so should lose their probes first.
func callFrequency(function string) int {
	return slices.IndexFunc([]string{"realloc", "calloc", "_Zdl", "_Znw", "free", "malloc"}, func(part string) bool {
		return strings.Contains(function, part)
	})
}

func (pl *plan) planUSDTs() (sites []loader.Site, err error) {
	for _, probe := range pl.file.USDTs {
		name := probe.Provider + ":" + probe.Name
		known, ok := usdtActions[name]
		if !ok {
			continue
		}
		offset, inFile := pl.file.Offset(probe.Addr)
		if probe.Err != nil || len(probe.Args) < known.operands || !inFile {
			return nil, fmt.Errorf("cannot read the USDT %s (%v): use -hook uprobe", name, cmp.Or(probe.Err, error(io.ErrUnexpectedEOF)))
		}
		site := loader.Site{Action: known.action, Offset: offset, Emulated: true, Thin: !pl.file.IsLibrary}
		if probe.Semaphore != 0 {
			if site.Semaphore, inFile = pl.file.Offset(probe.Semaphore); !inFile {
				return nil, fmt.Errorf("cannot enable the USDT %s, whose semaphore is not in the file: use -hook uprobe", name)
			}
		}
		for _, arg := range probe.Args[:known.operands] {
			site.Operands = append(site.Operands, loader.Operand{
				InRegister: arg.Kind == usdt.Register, InMemory: arg.Kind == usdt.Memory,
				Register: arg.Register, Value: arg.Value, Bytes: arg.Size,
			})
		}
		sites = append(sites, site)
	}
	return sites, nil
}
