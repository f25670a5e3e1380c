package loader

import (
	"fmt"
	"math"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"
)

// Follow asks for the ProcessEvents of a process and of its future descendants.
func (s *Sampler) Follow(pid int) error {
	if err := checkID(pid); err != nil {
		return err
	}
	return s.follow(pid, bpfFollowed{Slot: -1, Anchor: uint32(pid)})
}

// Unfollow undoes Follow. A process that exits is unfollowed by itself.
func (s *Sampler) Unfollow(pid int) { s.remove(s.shared[bpfMapFollowed], uint32(pid)) }

// checkID refuses what the kernel would take for "every process", or for the caller.
func checkID(id int) error {
	if id <= 0 || id > math.MaxInt32 {
		return fmt.Errorf("%d is not the ID of a process or thread", id)
	}
	return nil
}

func (s *Sampler) follow(pid int, entry bpfFollowed) error {
	if err := s.shared[bpfMapFollowed].Put(uint32(pid), &entry); err != nil {
		return fmt.Errorf("follow %d, in a table of %d processes: %w", pid, maxFollowed, err)
	}
	return nil
}

// Process is the sampler's state for one process.
type Process struct {
	sampler *Sampler
	pid     int
	slot    uint32
	state   *bpfProcess
	// Events from before firstOwner are another process's. Blocks from before trustedOwner may have
	// been freed unseen.
	firstOwner   uint64
	trustedOwner atomic.Uint64
	trapsBefore  bpfTraps
	inner        []bpfInnerReturn
	// untrimmed says that a trimmed copy may have ended too early, so that no more are trimmed.
	untrimmed bool
	hasPools  bool

	hasAllowance, cutOff atomic.Bool
	// mu guards the links, which Detach closes from any goroutine.
	mu        sync.Mutex
	links     []*fileLinks
	detached  bool
	detachCPU time.Duration
}

// NewProcess makes room for a process. It takes no samples until Start.
func (s *Sampler) NewProcess(pid int) (*Process, error) {
	if err := checkID(pid); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	slot := 0
	for slot < MaxProcesses && s.processes[slot].Load() != nil {
		slot++
	}
	if slot == MaxProcesses {
		return nil, fmt.Errorf("the table of %d processes is full: profile fewer at once", MaxProcesses)
	}
	state := &s.slots[slot]
	owner := uint64(slot)<<32 | uint64(uint32(state.Owner+1))
	*state = bpfProcess{Owner: owner, Pid: uint32(pid)}
	p := &Process{sampler: s, pid: pid, slot: uint32(slot), state: state, firstOwner: owner}
	p.trustedOwner.Store(owner)
	p.trapsBefore = p.traps()
	s.processes[slot].Store(p)
	return p, nil
}

// anchor ties the slot to the process, if it is still followed, and names the thread whose exit
// gives an AnchorExit.
func (p *Process) anchor(thread int) error {
	entry := bpfFollowed{Slot: int32(p.slot), Anchor: uint32(thread)}
	return ignoreMissing(p.sampler.shared[bpfMapFollowed].Update(uint32(p.pid), &entry, ebpf.UpdateExist))
}

// PID returns the ID that the process was made with.
func (p *Process) PID() int { return p.pid }

// Sampling holds the settings of one process.
type Sampling struct {
	// MaxRate is the samples a second, after a burst, above which they are thinned. With 0 they
	// are thinned only when the ring is nearly full.
	MaxRate int
	// AllocationsOnly keeps no live set, for a process whose frees are not probed.
	AllocationsOnly bool
}

// Start begins to take samples. Call it once all probes are live, so that no free is missed.
func (p *Process) Start(settings Sampling) {
	p.state.Period = 0
	if settings.MaxRate > 0 {
		p.state.Period = uint64(time.Second) / uint64(settings.MaxRate)
	}
	p.state.Pools = p.hasPools && !settings.AllocationsOnly
	p.state.AllocationsOnly, p.state.Sampling = settings.AllocationsOnly, true
}

// Stop ends sampling and forgets the live set. Samples that are still in the ring come as Untracked.
func (p *Process) Stop() {
	p.state.Sampling, p.state.Stopped = false, true
	atomic.StoreUint32(&p.state.AlarmSet, 0)
	p.hasAllowance.Store(false)
	p.trustedOwner.Store(atomic.AddUint64(&p.state.Owner, 1))
	p.sampler.stale.Store(true)
	p.sampler.failures.add("untie a process from its slot", ignoreMissing(p.untie()))
}

// untie keeps an exec of this process from invalidating the live set of the slot's next user.
func (p *Process) untie() error {
	followed := p.sampler.shared[bpfMapFollowed]
	var entry bpfFollowed
	if err := followed.Lookup(uint32(p.pid), &entry); err != nil || entry.Slot != int32(p.slot) {
		return err
	}
	entry.Slot = -1
	return followed.Update(uint32(p.pid), &entry, ebpf.UpdateExist)
}

// SetInnerReturns gives the addresses to which calls return that an allocator function in one
// file makes to one in another. They hold until the next exec or Stop.
func (p *Process) SetInnerReturns(addresses []uint64) (err error) {
	p.sampler.removeInnerReturns(p.inner)
	p.inner, err = p.sampler.addInnerReturns(atomic.LoadUint64(&p.state.Owner), addresses)
	return err
}

// Close frees the slot, once Detach has returned.
func (p *Process) Close() {
	p.Stop()
	p.sampler.removeInnerReturns(p.inner)
	p.sampler.processes[p.slot].Store(nil)
}

// Traps holds a figure for each kind of trap.
type Traps[T any] struct {
	// Emulated and Stepped are hits of entries and USDTs, by Site.Emulated.
	Emulated, Stepped T
	Exits, Returns    T
}

// Counts is what a process's probes have done so far.
type Counts struct {
	Traps Traps[uint64]
	// LostBytes and LostObjects estimate what the samples that never reached the ring stood for.
	LostBytes, LostObjects float64
	// LostFrees counts frees that never reached the ring. SweepLive tells which blocks they were.
	LostFrees uint64
}

// Counts reads the process's counters, with no system call.
func (p *Process) Counts() Counts {
	now := p.traps()
	since := func(kind bpfTrap) uint64 { return now.Count[kind] - p.trapsBefore.Count[kind] }
	return Counts{
		Traps: Traps[uint64]{
			since(bpfTrapTRAP_EMULATED), since(bpfTrapTRAP_STEPPED), since(bpfTrapTRAP_EXIT), since(bpfTrapTRAP_RETURN),
		},
		LostBytes:   float64(atomic.LoadUint64(&p.state.LostBytes)),
		LostObjects: float64(atomic.LoadUint64(&p.state.LostObjectsQ16)) / (1 << 16),
		LostFrees:   atomic.LoadUint64(&p.state.LostFrees),
	}
}

func (p *Process) traps() (sum bpfTraps) {
	for cell := int(p.slot); cell < len(p.sampler.traps); cell += MaxProcesses {
		for kind := range sum.Count {
			sum.Count[kind] += atomic.LoadUint64(&p.sampler.traps[cell].Count[kind])
		}
	}
	return sum
}
