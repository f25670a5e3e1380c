package loader

import (
	"errors"
	"os"
	"sync"
	"sync/atomic"

	"github.com/cilium/ebpf"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/perfevent"
)

// faultEvents is the perf events that run on_fault after each minor and major page fault.
type faultEvents struct {
	// hotplugSteps counts the steps of CPU hotplug operations on the host.
	hotplugSteps *ebpf.Variable
	// gapCount counts the times that a CPU was online with no events.
	gapCount atomic.Uint64

	mu      sync.Mutex
	program *ebpf.Program
	// fdsByCPU is nil unless the events have been started.
	fdsByCPU map[int][]int
	// handledSteps is the value of hotplugSteps for which fdsByCPU is up to date.
	handledSteps uint64
}

func (s *Sampler) startFaultEvents() error {
	faults := &s.pages.faults
	program, err := s.program(programKind{name: bpfProgOnFault})
	if err == nil {
		s.onClose(closerFunc(faults.close))
		err = faults.start(program)
	}
	if err != nil {
		return errors.Join(explain("sample pages", err), faults.close())
	}
	if err := s.attachKernelPrograms(bpfProgOnPageAlloc, bpfProgOnCpuHotplug); err != nil {
		return errors.Join(err, faults.close())
	}
	return nil
}

func (f *faultEvents) start(program *ebpf.Program) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.program, f.fdsByCPU = program, map[int][]int{}
	_, err := f.openMissing()
	return err
}

// FollowCPUs covers the faults on CPUs that have come online since StartPages, including those that
// were offline in between. Each such CPU adds one to the drop count "lost_page".
func (s *Sampler) FollowCPUs() error {
	f := &s.pages.faults
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.fdsByCPU == nil {
		return nil
	}
	// Reading an event interrupts its CPU, so that is done only after a hotplug operation.
	var steps uint64
	if err := f.hotplugSteps.Get(&steps); err != nil || steps == f.handledSteps {
		return err
	}
	for cpu, fds := range f.fdsByCPU {
		if perfevent.IsEnabled(fds[0]) {
			continue
		}
		if err := f.closeCPU(cpu); err != nil {
			return err
		}
	}
	cpuCount, err := f.openMissing()
	f.gapCount.Add(cpuCount)
	if err == nil {
		f.handledSteps = steps
	}
	return err
}

// openMissing opens events on each online CPU that has none, and returns the number of such CPUs.
func (f *faultEvents) openMissing() (cpuCount uint64, err error) {
	possibleCPUs, err := ebpf.PossibleCPU()
	if err != nil {
		return 0, err
	}
	for cpu := range possibleCPUs {
		if f.fdsByCPU[cpu] != nil {
			continue
		}
		err := f.openCPU(cpu)
		if err == nil {
			cpuCount++
			continue
		}
		closeErr := f.closeCPU(cpu)
		if isOffline := errors.Is(err, unix.ENODEV); !isOffline {
			return cpuCount, errors.Join(err, closeErr)
		}
	}
	return cpuCount, nil
}

func (f *faultEvents) openCPU(cpu int) error {
	for _, kind := range []uint64{unix.PERF_COUNT_SW_PAGE_FAULTS_MIN, unix.PERF_COUNT_SW_PAGE_FAULTS_MAJ} {
		attr := unix.PerfEventAttr{
			Type: unix.PERF_TYPE_SOFTWARE, Config: kind, Size: unix.PERF_ATTR_SIZE_VER3,
			Sample: 1, Sample_type: unix.PERF_SAMPLE_ADDR, Read_format: unix.PERF_FORMAT_TOTAL_TIME_ENABLED,
		}
		fd, err := unix.PerfEventOpen(&attr, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("perf_event_open", err)
		}
		f.fdsByCPU[cpu] = append(f.fdsByCPU[cpu], fd)
		if err := unix.IoctlSetInt(fd, unix.PERF_EVENT_IOC_SET_BPF, f.program.FD()); err != nil {
			return os.NewSyscallError("PERF_EVENT_IOC_SET_BPF", err)
		}
	}
	return nil
}

func (f *faultEvents) closeCPU(cpu int) (err error) {
	for _, fd := range f.fdsByCPU[cpu] {
		err = errors.Join(err, unix.Close(fd))
	}
	delete(f.fdsByCPU, cpu)
	return err
}

func (f *faultEvents) close() (err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for cpu := range f.fdsByCPU {
		err = errors.Join(err, f.closeCPU(cpu))
	}
	f.fdsByCPU = nil
	return err
}
