// Package trapcost measures what a probe costs on this machine, by probing allocprof itself.
// The cost differs tenfold between processors, hypervisors and mitigations.
package trapcost

import (
	"errors"
	"os"
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

// Prices holds the CPU time of each thing that a hook makes a target do.
type Prices struct {
	loader.Traps[time.Duration]
}

// Sample is the cost of copying a stack to the ring, beyond the trap, with cold caches.
func (p Prices) Sample() time.Duration { return 3 * p.Emulated }

// Crowded returns the prices when `others` more processes have links on the same sites. The kernel
// walks them all at each hit, and if they are sessions it arms a return probe for every call.
func (p Prices) Crowded(others int, sessions bool) Prices {
	extra := time.Duration(others) * p.Emulated / 8
	if others > 0 && sessions {
		extra += p.Returns / 2 // half of all traps are frees
	}
	p.Emulated, p.Stepped, p.Exits = p.Emulated+extra, p.Stepped+extra, p.Exits+extra
	return p
}

// Of returns the cost of so many traps.
func (p Prices) Of(n loader.Traps[uint64]) time.Duration {
	return time.Duration(n.Emulated)*p.Emulated + time.Duration(n.Stepped)*p.Stepped +
		time.Duration(n.Exits)*p.Exits + time.Duration(n.Returns)*p.Returns
}

// In assembly. The first two start with an instruction that the kernel emulates, and single-steps.
// The third calls an allocator that always fails, so it arms a return probe but gives no sample.
func emulated()
func stepped()
func callFailing()
func addresses() (emulated, stepped, failing uint64)

// Measure takes a few milliseconds. It passes the probes on to release, since removing them takes
// longer: that must Detach and Close the process, and then call done.
func Measure(sampler *loader.Sampler, returnProbes bool, release func(p *loader.Process, done func())) (prices Prices, err error) {
	sites, err := ownSites(returnProbes)
	if err != nil {
		return prices, err
	}
	executable, err := os.Open("/proc/self/exe")
	if err != nil {
		return prices, err
	}
	probes, err := sampler.Prepare(sites, nil)
	if err != nil {
		return prices, errors.Join(err, executable.Close())
	}
	done := func() { probes.Close(); executable.Close() }
	self, err := sampler.NewProcess(os.Getpid())
	if err != nil {
		done()
		return prices, err
	}
	defer release(self, done)
	if err := self.Attach(probes, executable, os.Getpid()); err != nil {
		return prices, err
	}
	self.Start(loader.Sampling{})
	prices.Emulated, prices.Stepped = typical(emulated), typical(stepped)
	prices.Exits, prices.Returns = prices.Stepped, max(typical(callFailing)-prices.Emulated, prices.Emulated)
	if n := self.Counts().Traps; n.Emulated == 0 || n.Stepped == 0 || returnProbes && n.Returns == 0 {
		return prices, errors.New("test a probe: it attached but never fired: this kernel or sandbox does not run uprobes")
	}
	return prices, nil
}

func typical(call func()) time.Duration {
	const rounds, calls = 5, 40
	var times [rounds]time.Duration
	for i := range times {
		times[i] = cputime.Of(func() {
			for range calls {
				call()
			}
		})
	}
	slices.Sort(times[:])
	return max(times[rounds/2]/calls, 1)
}

func ownSites(returnProbes bool) ([]loader.Site, error) {
	first, second, third := addresses()
	bias, err := proc.OwnCodeBias(first)
	if err != nil {
		return nil, err
	}
	return []loader.Site{
		{Action: loader.Free, Offset: first + bias, PointerArg: 1, Emulated: true},
		{Action: loader.Free, Offset: second + bias, PointerArg: 1},
		{Action: loader.Alloc, Offset: third + bias, SizeArg: 1, Emulated: true, ReturnProbe: returnProbes},
	}, nil
}
