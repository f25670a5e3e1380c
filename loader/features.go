package loader

import (
	"errors"
	"fmt"
	"math"
	"os"
	"slices"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/features"
	"golang.org/x/sys/unix"
)

const uprobePMU = "/sys/bus/event_source/devices/uprobe/type"

// Mechanism is a way to attach uprobes. All give the same results.
type Mechanism string

const (
	// Session arms a return probe only for a sampled call. It needs Linux 6.13.
	Session Mechanism = "session"
	// Multi attaches many probes at once. It needs Linux 6.10, or 6.6 with the PID filter's fix.
	Multi Mechanism = "multi"
	// Perf uses a perf event for each probe. It needs Linux 5.15 and CAP_SYS_ADMIN.
	Perf Mechanism = "perf"
)

// Mechanisms returns those that this kernel has, best first. The error says why there is none.
func Mechanisms() ([]Mechanism, error) {
	if _, err := os.Stat(uprobePMU); err != nil {
		return nil, errors.New("this kernel has no uprobes, or /sys is not mounted: use a kernel built with CONFIG_UPROBE_EVENTS")
	}
	var found []Mechanism
	for _, candidate := range []struct {
		mechanism Mechanism
		attach    ebpf.AttachType
	}{{Session, attachSession}, {Multi, ebpf.AttachTraceUprobeMulti}} {
		works, err := linkWorks(candidate.attach)
		if err != nil {
			return nil, explain("load BPF", err)
		}
		if works {
			found = append(found, candidate.mechanism)
		}
	}
	// The newest thing that the programs need. Loading them would fail too, but for a misleading reason.
	if errors.Is(features.HaveProgramHelper(ebpf.Kprobe, asm.FnGetAttachCookie), ebpf.ErrNotSupported) {
		return nil, errors.New("this kernel is too old, as its probes carry no BPF cookie: use Linux 5.15 or later")
	}
	return append(found, Perf), nil
}

// ErrLockdown is the error of Load on a kernel whose lockdown forbids the programs.
var ErrLockdown = errors.New("kernel lockdown is in confidentiality mode, which forbids BPF to read kernel memory: boot with lockdown=integrity")

// isLockedDown asks the verifier for bpf_probe_read_kernel, which Linux 5.5 and later withhold from
// a privileged caller only under lockdown. /sys/kernel/security/lockdown is seldom in a container.
func isLockedDown() bool {
	// cilium/ebpf replaces that helper with bpf_probe_read, which is withheld too, if it is missing.
	return features.HaveProgramHelper(ebpf.Kprobe, asm.FnProbeReadKernel) != nil &&
		errors.Is(features.HaveProgramHelper(ebpf.Kprobe, asm.FnProbeRead), ebpf.ErrNotSupported)
}

func chooseMechanism(wanted Mechanism) (Mechanism, error) {
	found, err := Mechanisms()
	switch {
	case err != nil:
		return "", err
	case wanted == "":
		return found[0], nil
	case !slices.Contains(found, wanted):
		return "", fmt.Errorf("attach by %q: this kernel has only %q (sessions came in Linux 6.13, multi in 6.10)", wanted, found)
	}
	return wanted, nil
}

func emptyProgram(attach ebpf.AttachType) (*ebpf.Program, error) {
	return ebpf.NewProgram(&ebpf.ProgramSpec{
		Type: ebpf.Kprobe, AttachType: attach, License: "MIT",
		Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 0), asm.Return()},
	})
}

// linkWorks asks for links on a folder, which attach nothing, and reads the kernel's errors.
func linkWorks(attach ebpf.AttachType) (bool, error) {
	program, err := emptyProgram(attach)
	if err != nil {
		return false, err
	}
	defer program.Close()
	try := func(pid uint32) error {
		_, err := linkMulti(program, attach, "/", pid, false, []probe{{offset: 1}})
		return err
	}
	// The kernel change that made the PID filter match every thread also refuses a negative PID
	// before it looks at the path (46ba0e49b642).
	return errors.Is(try(uint32(os.Getpid())), unix.EBADF) && errors.Is(try(math.MaxUint32), unix.EINVAL), nil
}

// canAllocateInProbes looks for the BPF allocator of Linux 6.1. Earlier kernels warn that hash
// maps are unsafe in probes unless they are allocated beforehand.
func canAllocateInProbes(types *btf.Cache) bool {
	kernel, err := types.Kernel()
	if err != nil {
		return false
	}
	_, err = kernel.AnyTypesByName("bpf_mem_alloc")
	return err == nil
}

// explain adds the remedy to an error from the kernel.
func explain(operation string, err error) error {
	var verifier *ebpf.VerifierError
	switch {
	case errors.As(err, &verifier) && len(verifier.Log) > 0:
		return fmt.Errorf("%s: the kernel's verifier refused a program; Linux 5.15 or later is needed, and there this is a bug: %+v", operation, verifier)
	case errors.Is(err, os.ErrPermission) && os.Geteuid() == 0:
		return fmt.Errorf("%s: %w, even as root: grant CAP_BPF, CAP_PERFMON, CAP_SYS_PTRACE and CAP_SYS_ADMIN, and see that no seccomp filter, security module or lockdown forbids it", operation, os.ErrPermission)
	case errors.Is(err, os.ErrPermission):
		return fmt.Errorf("%s: %w: run with sudo, or grant CAP_BPF, CAP_PERFMON, CAP_SYS_PTRACE and CAP_SYS_ADMIN", operation, os.ErrPermission)
	case errors.Is(err, ebpf.ErrNotSupported):
		return fmt.Errorf("%s: %w: use Linux 5.15 or later, built with CONFIG_DEBUG_INFO_BTF", operation, err)
	}
	return fmt.Errorf("%s: %w", operation, err)
}

// hasKprobes looks for the kprobe PMU. Without it cilium/ebpf would create events in tracefs, which
// outlive a killed process.
func hasKprobes() bool {
	_, err := os.Stat("/sys/bus/event_source/devices/kprobe/type")
	return err == nil
}
