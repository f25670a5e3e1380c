package textguard

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/btf"
	"github.com/cilium/ebpf/link"
	"golang.org/x/sys/unix"
)

// program is the BPF program that suits this kernel, with its maps.
type program struct {
	bpfMaps
	attach func() (link.Link, error)
}

var loadProgramOnce = sync.OnceValues(loadProgram)

// loadProgram prefers a kprobe, which runs only when a file is unmapped, to a tracepoint that runs
// whenever an address space is locked.
func loadProgram() (*program, error) {
	var namespace unix.Stat_t
	if err := unix.Stat("/proc/self/ns/pid", &namespace); err != nil {
		return nil, fmt.Errorf("stat /proc/self/ns/pid: %w", err)
	}
	spec, err := loadBpf()
	if err != nil {
		return nil, err
	}
	settings := bpfGuardSettings{
		PidNamespace: namespace.Ino, PageSize: uint64(os.Getpagesize()),
		SysMmap: unix.SYS_MMAP, SysMremap: unix.SYS_MREMAP, SysMunmap: unix.SYS_MUNMAP,
	}
	if err := spec.Variables["settings"].Set(settings); err != nil {
		return nil, err
	}
	options := &ebpf.CollectionOptions{Cache: btf.NewCache()}
	if _, err := os.Stat("/sys/bus/event_source/devices/kprobe"); err == nil {
		return loadKprobe(spec, options)
	}
	return loadTracepoint(spec, options)
}

func loadKprobe(spec *ebpf.CollectionSpec, options *ebpf.CollectionOptions) (*program, error) {
	var objects struct {
		Maps   bpfMaps
		Kprobe *ebpf.Program `ebpf:"check_unmapped_file"`
	}
	if err := spec.LoadAndAssign(&objects, options); err != nil {
		return nil, fmt.Errorf("load the kprobe on uprobe_munmap: %w", err)
	}
	attach := func() (link.Link, error) { return link.Kprobe("uprobe_munmap", objects.Kprobe, nil) }
	return &program{objects.Maps, attach}, nil
}

func loadTracepoint(spec *ebpf.CollectionSpec, options *ebpf.CollectionOptions) (*program, error) {
	const name = "mmap_lock_start_locking"
	types, err := options.Cache.Kernel()
	if err != nil {
		return nil, err
	}
	var record *btf.Struct
	if err := types.TypeByName("trace_event_raw_mmap_lock", &record); err != nil {
		return nil, fmt.Errorf("find the tracepoint %s: %w", name, err)
	}
	// The older form builds a cgroup path at each call, which slows every process on the host.
	if !slices.ContainsFunc(record.Members, func(member btf.Member) bool { return member.Name == "memcg_id" }) {
		return nil, errors.New("a kernel before Linux 6.14 needs CONFIG_KPROBE_EVENTS")
	}
	var objects struct {
		Maps       bpfMaps
		Tracepoint *ebpf.Program `ebpf:"check_locked_range"`
	}
	if err := spec.LoadAndAssign(&objects, options); err != nil {
		return nil, fmt.Errorf("load the program on %s: %w", name, err)
	}
	attach := func() (link.Link, error) {
		return link.AttachRawTracepoint(link.RawTracepointOptions{Name: name, Program: objects.Tracepoint})
	}
	return &program{objects.Maps, attach}, nil
}
