package loader

import (
	"errors"
	"fmt"
	"iter"
	"math"
	"math/bits"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"github.com/cilium/ebpf"
)

// PageChange is what has happened to a range of pages.
type PageChange int

const (
	// PagesFresh have just been made. PagesPresent may have been resident before, or not be so at all.
	PagesFresh   = PageChange(bpfPageChangePAGES_FRESH)
	PagesPresent = PageChange(bpfPageChangePAGES_PRESENT)
	// PagesCopied are new copy-on-write copies of pages that a parent or child process keeps.
	// A fault that allocates no page, a swap-in and a NUMA migration have no event.
	PagesCopied = PageChange(bpfPageChangePAGES_COPIED)
	// PagesGone have been given back. Not every page that goes has such an event.
	PagesGone  = PageChange(bpfPageChangePAGES_GONE)
	PagesMoved = PageChange(bpfPageChangePAGES_MOVED)
)

// Memory is a kind of mapping.
type Memory int

const (
	AnonMemory = Memory(bpfMemoryMEMORY_ANON)
	// UnreservedMemory is anonymous, and was mapped with MAP_NORESERVE, as some allocators do.
	UnreservedMemory = Memory(bpfMemoryMEMORY_UNRESERVED)
	// HeapMemory is below the program break, or is glibc's by its header.
	HeapMemory   = Memory(bpfMemoryMEMORY_HEAP)
	StackMemory  = Memory(bpfMemoryMEMORY_STACK)
	SharedMemory = Memory(bpfMemoryMEMORY_SHARED)
)

// Pages is a change to the pages from Start up to End. Only those that PageSelection selects are samples.
type Pages struct {
	PID        int
	Time       uint64
	Change     PageChange
	Start, End uint64
	// To and ToEnd are the new range of PagesMoved. What does not fit in it is gone. The move may have failed.
	To, ToEnd uint64
	Memory    Memory
	// Probability is the chance that a page had of being recorded, thinning included. It is zero if
	// thinning left these out, and then there is no stack.
	Probability float64
	Thinned     bool
	// The rest is as in a Sample.
	Thread          [16]byte
	Stack, Captured []byte
	Far             FarStack
	Registers       [32]uint64
	PC              uint64
}

func (*Pages) isEvent() {}

// Usage is the kernel's count of a process's memory, in bytes: RssAnon, RssShmem, RssFile, VmSwap, VmData and VmHWM.
type Usage struct{ Anon, Shared, File, Swap, Data, PeakRSS uint64 }

func usageOf(e *bpfProcessEvent) Usage {
	u, page := e.Usage, uint64(os.Getpagesize())
	return Usage{u.Anon * page, u.Shared * page, u.File * page, u.Swap * page, u.Data * page, max(u.PeakRss, u.Anon+u.Shared+u.File) * page}
}

// PageSelection cuts the address space into strata of equal size, and selects one page of each.
type PageSelection struct {
	seed                    uint64
	pageShift, stratumShift int
}

// Bytes is the size of a stratum.
func (s PageSelection) Bytes() uint64 { return 1 << s.stratumShift }

// Stratum numbers the one that holds an address.
func (s PageSelection) Stratum(address uint64) uint64 { return address >> s.stratumShift }

// Within yields the addresses of the selected pages from start up to end. bpf/pages.h has the same.
func (s PageSelection) Within(start, end uint64) iter.Seq[uint64] {
	return func(yield func(uint64) bool) {
		for stratum := s.Stratum(start); start < end && stratum <= s.Stratum(end-1); stratum++ {
			word := (stratum ^ s.seed) * 0x9e3779b97f4a7c15
			word = (word ^ word>>32) * 0xd6e8feb86659fd93 >> 32
			page := stratum<<s.stratumShift | word<<s.pageShift&(1<<s.stratumShift-1)
			if start <= page && page < end && !yield(page) {
				return
			}
		}
	}
}

type pageSampler struct {
	selection PageSelection
	event     Pages
	faults    faultEvents
}

// PageSelection returns the selection of this Sampler: one page in each Interval, rounded down to a
// power of two, and at most one page in four.
func (s *Sampler) PageSelection() PageSelection { return s.pages.selection }

// A stack for every fault would crowd allocations out of the ring, so a stratum has at least four pages.
const leastStratumShift = 2

const hugePageSettings = "/sys/kernel/mm/transparent_hugepage"

func (s *Sampler) configurePages(pidNamespace uint32) (err error) {
	const rootNamespace = 0xEFFFFFFC // PROC_PID_INIT_INO
	log2 := func(n uint64) int { return max(bits.Len64(n)-1, 0) }
	selection, period := PageSelection{seed: rand.Uint64(), pageShift: log2(uint64(os.Getpagesize()))}, uint64(0)
	if s.config.Pages {
		selection.stratumShift = max(log2(s.config.Interval), selection.pageShift+leastStratumShift)
	}
	if s.config.MaxPageRate > 0 {
		period = uint64(time.Second) / uint64(s.config.MaxPageRate)
	}
	text, _ := os.ReadFile(hugePageSettings + "/hpage_pmd_size") // a kernel without huge pages has none
	hugeBytes, _ := strconv.ParseUint(strings.TrimSpace(string(text)), 10, 64)
	s.pages.selection = selection
	for name, value := range map[string]any{
		bpfVarPageSeed: selection.seed, bpfVarPageShift: uint64(selection.pageShift), bpfVarStratumShift: uint64(selection.stratumShift),
		bpfVarPagePeriod: period, bpfVarHugeShift: uint64(log2(hugeBytes)),
		bpfVarInRootNamespace: pidNamespace == rootNamespace,
	} {
		err = errors.Join(err, s.spec.Variables[name].Set(value))
	}
	return err
}

// preloadPages has the programs verified while the caller of Load prepares its probes.
func (s *Sampler) preloadPages() {
	for _, name := range slices.Concat([]string{bpfProgOnPageAlloc, bpfProgOnFault}, s.selectMappingPrograms()) {
		s.program(programKind{name: name}) // StartPages tries again, and reports
	}
}

// StartPages begins to report the Pages of the processes given to SamplePages, and of their future
// descendants. It needs Config.Pages. With an error, no page is reported. blind is set if faults are
// seen but not the system calls that populate or move pages.
func (s *Sampler) StartPages() (blind, err error) {
	if !s.config.Pages {
		return nil, errors.New("sample pages: the Sampler was not loaded for that")
	}
	if err := s.startFaultEvents(); err != nil {
		return nil, err
	}
	if s.countTracepointArguments("sched_process_exit") < 2 { // group_dead came with the earlier call, in Linux 6.16
		s.attachKernelPrograms(bpfProgOnMmRelease) // without it, an exit reports the usage at the last event
	}
	return s.attachKernelPrograms(s.selectMappingPrograms()...), nil
}

// selectMappingPrograms returns the programs of bpf/unmapping.h and bpf/populate.h that suit this kernel.
// Where mmap_lock_released has a third argument, the cgroup's path, enabling it slows every process.
func (s *Sampler) selectMappingPrograms() []string {
	if s.countTracepointArguments("mmap_lock_released") < 3 {
		return []string{bpfProgOnPlacement, bpfProgOnUnlock}
	}
	names := []string{bpfProgOnUnmap, bpfProgOnMove, bpfProgOnMadvise, bpfProgOnPopulateEntry, bpfProgOnPopulateReturn}
	if !s.config.FollowAll {
		names = append(names, bpfProgOnFileMapping)
	}
	return names
}

// SamplePages adds a process that is followed to those whose pages are sampled.
func (s *Sampler) SamplePages(pid int) error {
	if err := checkID(pid); err != nil {
		return err
	}
	if err := s.shared[bpfMapPaged].Update(uint32(pid), &bpfPaged{}, ebpf.UpdateNoExist); err != nil && !errors.Is(err, ebpf.ErrKeyExist) {
		return fmt.Errorf("sample the pages of %d, in a table of %d processes: %w", pid, maxFollowed, err)
	}
	return nil
}

// IgnorePages undoes SamplePages. A process that exits is removed by itself.
func (s *Sampler) IgnorePages(pid int) { s.remove(s.shared[bpfMapPaged], uint32(pid)) }

func (s *Sampler) decodePages(record []byte) *Pages {
	e, pages, selection := as[bpfPageEvent](record), &s.pages.event, s.pages.selection
	*pages = Pages{
		PID: int(e.Event.Pid), Time: e.Event.Time, Change: PageChange(e.Change), Start: e.Start, End: e.End, To: e.To, ToEnd: e.ToEnd,
		Memory: Memory(e.Memory), Thinned: e.ThinningShift > 0, Thread: e.Thread,
	}
	if !e.ThinnedOut {
		pages.Probability = math.Ldexp(1, selection.pageShift-selection.stratumShift-int(e.ThinningShift))
	}
	if record = record[unsafe.Sizeof(*e):]; len(record) > 0 {
		pages.PC, pages.Stack, pages.Far = s.decodeStack(record, &pages.Registers)
		pages.Captured = s.recipes.take(pages.Time, record)
	}
	return pages
}
