// Package loader loads allocprof's BPF programs, attaches them to processes and reads their events.
//
// Every probe is filtered to one process; the package cannot place one that is not. Drain and SweepLive
// each belong to one goroutine. So do the methods of a Process that change it, but for CutOffAfter and Detach.
package loader

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// Limits of the kernel's tables.
const (
	MaxProcesses = 2048
	MaxInterval  = 1 << 30

	maxSites        = 32 << 10
	maxInnerReturns = 64 << 10
	maxFollowed     = 32 << 10
	maxCalls        = 16 << 10
)

// Config holds the settings that are fixed at load. Only Interval is required.
type Config struct {
	// Interval is the mean number of bytes between samples.
	Interval uint64
	// Mechanism forces a way to attach. By default it is the best that the kernel has.
	Mechanism Mechanism
	// FollowAll reports the fork of every visible process, not only of followed ones' children.
	// The events of a process without probes then do not end the wait of Drain.
	FollowAll bool
	// RingBytes is the size of the event ring, a power of two: 8 MiB by default.
	RingBytes uint32
	// LiveBlocks limits the set of sampled live blocks: 2^20 by default, and 2^17 on kernels that
	// must allocate it beforehand.
	LiveBlocks uint32
	// Pages prepares for StartPages. MaxPageRate is as Sampling.MaxRate, for the pages of a process.
	Pages       bool
	MaxPageRate int
}

// Sampler is the loaded programs and their tables.
type Sampler struct {
	config  Config
	spec    *ebpf.CollectionSpec
	types   *btf.Cache
	shared  map[string]*ebpf.Map
	closers []io.Closer

	programs   sync.Map // from programKind to *loadedProgram
	preloading sync.WaitGroup

	// Views of the kernel's arrays.
	sites  []bpfSite
	slots  []bpfProcess
	traps  []bpfTraps
	filter []bpfLiveFilter
	drops  *ebpf.Variable

	processes [MaxProcesses]atomic.Pointer[Process]
	anyCutOff atomic.Bool
	// mu guards the free slots and sites, the programs and the closers.
	mu        sync.Mutex
	freeSites []uint32
	lastFile  uint64
	stale     atomic.Bool // the live set holds blocks of owners that are gone
	// sweptUnpaired is the count of unpaired calls at the last sweep.
	sweptUnpaired uint64
	evictedCalls  atomic.Uint64
	failures      failures

	ring     *ring
	alarms   *ringbuf.Reader
	woken    chan struct{}
	sample   Sample
	free     Freed
	poolCall PoolCall
	// mended is an event's stack, if that had to be changed.
	mended  []byte
	pages   pageSampler
	recipes recipes
}

// Load loads the programs. It attaches no probe yet.
func Load(config Config) (_ *Sampler, err error) {
	if config.Interval == 0 || config.Interval > MaxInterval {
		return nil, fmt.Errorf("load BPF: the interval is %d bytes: give one from 1 byte to 1 GiB", config.Interval)
	}
	if size := config.RingBytes; size != 0 && (size&(size-1) != 0 || int(size) < os.Getpagesize()) {
		return nil, fmt.Errorf("load BPF: the ring is %d bytes: give a power of two, of at least a page", size)
	}
	if config.Mechanism, err = chooseMechanism(config.Mechanism); err != nil {
		return nil, err
	}
	if isLockedDown() {
		return nil, fmt.Errorf("load BPF: %w", ErrLockdown)
	}
	s := &Sampler{config: config, types: btf.NewCache(), woken: make(chan struct{}, 1)}
	if err := s.load(); err != nil {
		return nil, errors.Join(explain("load BPF", err), s.Close())
	}
	for index := range uint32(maxSites) {
		s.freeSites = append(s.freeSites, maxSites-1-index)
	}
	if config.Pages {
		s.preloading.Go(s.preloadPages)
	}
	return s, nil
}

func (s *Sampler) load() (err error) {
	if err := s.configure(); err != nil {
		return err
	}
	lifecycle := s.spec.Copy()
	maps.DeleteFunc(lifecycle.Programs, func(name string, _ *ebpf.ProgramSpec) bool {
		return name != bpfProgOnFork && name != bpfProgOnExec && name != bpfProgOnExit
	})
	delete(lifecycle.Maps, bpfMapNoPrograms)
	loaded, err := ebpf.NewCollectionWithOptions(lifecycle, ebpf.CollectionOptions{Cache: s.types})
	if err != nil {
		return err
	}
	s.closers = append(s.closers, collection{loaded})
	s.shared, s.drops = maps.Clone(loaded.Maps), loaded.Variables[bpfVarDrops]
	delete(s.shared, ".rodata") // frozen, so each later load makes its own

	s.pages.faults.hotplugSteps = loaded.Variables[bpfVarHotplugStepCount]

	if s.sites, err = view[bpfSite](s, bpfMapSites); err != nil {
		return err
	}
	if s.slots, err = view[bpfProcess](s, bpfMapProcesses); err != nil {
		return err
	}
	if s.traps, err = view[bpfTraps](s, bpfMapTraps); err != nil {
		return err
	}
	if s.filter, err = view[bpfLiveFilter](s, bpfMapLiveFilter); err != nil {
		return err
	}
	if s.ring, err = openRing(s.shared[bpfMapRing]); err != nil {
		return err
	}
	s.closers = append(s.closers, s.ring)
	if err := s.wakeOnUrgentEvents(); err != nil {
		return err
	}
	if s.alarms, err = ringbuf.NewReader(s.shared[bpfMapAlarms]); err != nil {
		return err
	}
	s.background(s.alarms, s.cutOffOnAlarms)
	for name, program := range loaded.Programs {
		attached, err := attachToKernel(s.spec.Programs[name], program)
		if err != nil {
			return err
		}
		s.closers = append(s.closers, attached)
	}
	return nil
}

func (s *Sampler) configure() (err error) {
	if s.spec, err = loadBpf(); err != nil {
		return err
	}
	cpus, err := ebpf.PossibleCPU()
	if err != nil {
		return err
	}
	namespace, err := ownPIDNamespace()
	if err != nil {
		return err
	}
	liveBlocks := uint32(1 << 20)
	from61 := canAllocateInProbes(s.types)
	s.configureRecipes(from61, cpus)
	if !from61 {
		liveBlocks = 1 << 17
		for _, name := range []string{bpfMapLive, bpfMapInnerReturns, bpfMapCalls} {
			s.spec.Maps[name].Flags = 0
		}
	}
	if from61 && isNUMABalancingEnabled() {
		if err := s.makeUprobesSleepable(canSleepableProgramsTailCall()); err != nil {
			return err
		}
	}
	s.config.LiveBlocks = cmp.Or(s.config.LiveBlocks, liveBlocks)
	s.config.RingBytes = cmp.Or(s.config.RingBytes, 8<<20)
	for name, entries := range map[string]uint32{
		bpfMapSites: maxSites, bpfMapProcesses: MaxProcesses, bpfMapTraps: MaxProcesses * uint32(cpus),
		bpfMapFollowed: maxFollowed, bpfMapPaged: maxFollowed, bpfMapInnerReturns: maxInnerReturns, bpfMapCalls: maxCalls,
		bpfMapLive: s.config.LiveBlocks, bpfMapLiveFilter: 1, bpfMapRing: s.config.RingBytes,
	} {
		s.spec.Maps[name].MaxEntries = entries
	}
	for name, value := range map[string]any{
		bpfVarInterval: s.config.Interval, bpfVarRingBytes: uint64(s.config.RingBytes),
		bpfVarSlotCount: uint32(MaxProcesses), bpfVarCpuCount: uint32(cpus), bpfVarPidNamespace: namespace, bpfVarFollowAll: s.config.FollowAll,
	} {
		err = errors.Join(err, s.spec.Variables[name].Set(value))
	}
	return errors.Join(err, s.configurePages(namespace))
}

func ownPIDNamespace() (uint32, error) {
	if self, err := os.Readlink("/proc/self"); err != nil || self != strconv.Itoa(os.Getpid()) {
		return 0, errors.New("/proc is not that of allocprof's PID namespace: mount a fresh one")
	}
	var namespace unix.Stat_t
	err := unix.Stat("/proc/self/ns/pid", &namespace)
	return uint32(namespace.Ino), err
}

// view maps one of the kernel's arrays, so that reading and writing it takes no system call.
func view[T any](s *Sampler, name string) ([]T, error) {
	array := s.shared[name]
	memory, err := unix.Mmap(array.FD(), 0, int(array.MaxEntries()*array.ValueSize()), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		return nil, fmt.Errorf("map %s: %w", name, err)
	}
	s.closers = append(s.closers, closerFunc(func() error { return unix.Munmap(memory) }))
	return unsafe.Slice((*T)(unsafe.Pointer(&memory[0])), array.MaxEntries()), nil
}

type closerFunc func() error

func (f closerFunc) Close() error { return f() }

type collection struct{ *ebpf.Collection }

func (c collection) Close() error {
	c.Collection.Close()
	return nil
}

// Mechanism returns the way in which probes attach.
func (s *Sampler) Mechanism() Mechanism { return s.config.Mechanism }

// Close unloads the programs. Detach every Process first.
func (s *Sampler) Close() (err error) {
	s.preloading.Wait()
	for _, closer := range slices.Backward(s.closers) {
		err = errors.Join(err, closer.Close())
	}
	s.closers = nil
	return err
}

func (s *Sampler) kernelDrops() (counts [bpfDropDROP_REASONS]uint64) {
	s.failures.add("read the counts of drops", s.drops.Get(&counts))
	return counts
}

// Drops counts what the programs lost, by reason.
func (s *Sampler) Drops() map[string]uint64 {
	counts := s.kernelDrops()
	return map[string]uint64{
		"ring_full_stack":  counts[bpfDropDROP_STACK],
		"runtime_frames":   counts[bpfDropDROP_CAPTURE],
		"ring_full_sample": counts[bpfDropDROP_SAMPLE],
		"lost_free":        counts[bpfDropDROP_FREE],
		"unseen_free":      counts[bpfDropDROP_MISSED_FREE],
		"live_set_full":    counts[bpfDropDROP_LIVE_SET_FULL],
		"thread_state":     counts[bpfDropDROP_THREAD_STATE],
		"unpaired_call":    counts[bpfDropDROP_UNPAIRED_CALL] + s.evictedCalls.Load(),
		"lost_pool_call":   counts[bpfDropDROP_POOL_CALL],
		"lost_page":        counts[bpfDropDROP_PAGE] + s.pages.faults.gapCount.Load(),
		"sampler_error":    s.failures.count.Load(),
		DropProcessEvent:   counts[bpfDropDROP_PROCESS_EVENT],
	}
}

// DropProcessEvent is the key in Drops of forks, execs and exits that were not reported.
const DropProcessEvent = "process_event"

func (s *Sampler) onClose(closer io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closers = append(s.closers, closer)
}
