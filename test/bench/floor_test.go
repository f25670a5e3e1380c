package bench

import (
	"sync"
	"testing"
	"unsafe"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/binary/allocator"
	"github.com/allocprof/allocprof/internal/binary/objfile"
	"github.com/allocprof/allocprof/internal/binary/probesite"
	"github.com/allocprof/allocprof/internal/testenv"
	"github.com/allocprof/allocprof/loader"
)

const attachSession = ebpf.AttachType(57) // BPF_TRACE_UPROBE_SESSION

// floor is empty programs on the sites that allocprof probes, with the same kinds of link:
// what the kernel alone costs.
type floor struct {
	t        *testing.T
	libc     string
	offsets  map[ebpf.AttachType][]uint64
	programs map[ebpf.AttachType]*ebpf.Program
	links    []int
}

func hasSessions(t *testing.T) bool {
	mechanisms, err := loader.Mechanisms()
	check(t, err)
	return mechanisms[0] == loader.Session
}

func newFloor(t *testing.T, libc string) *floor {
	if !hasSessions(t) {
		testenv.Missing(t, "uprobe sessions, from Linux 6.13")
	}
	file, err := objfile.Open(libc)
	check(t, err)
	defer file.Close()
	sites, err := probesite.Plan(file, allocator.Find(file, nil), probesite.Limits{})
	check(t, err)
	f := &floor{t: t, libc: libc, offsets: map[ebpf.AttachType][]uint64{}, programs: map[ebpf.AttachType]*ebpf.Program{}}
	add := func(session bool, addresses ...uint64) {
		kind := map[bool]ebpf.AttachType{true: attachSession, false: ebpf.AttachTraceUprobeMulti}[session]
		for _, address := range addresses {
			offset, _ := file.Offset(address)
			f.offsets[kind] = append(f.offsets[kind], offset)
		}
	}
	for _, entry := range sites.Entries {
		add(entry.ReturnProbe, entry.At)
	}
	add(false, sites.Exits...)
	add(false, sites.ArgumentExits...)
	for kind := range f.offsets {
		// In a session, 1 declines the return probe.
		verdict := map[ebpf.AttachType]int32{attachSession: 1}[kind]
		program, err := ebpf.NewProgram(&ebpf.ProgramSpec{
			Type: ebpf.Kprobe, AttachType: kind, License: "Dual MIT/GPL",
			Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, verdict), asm.Return()},
		})
		check(t, err)
		t.Cleanup(func() { program.Close() })
		f.programs[kind] = program
	}
	t.Cleanup(f.detach)
	return f
}

// attach links the programs for one process, or with 0 for all that map the file.
func (f *floor) attach(pid int) {
	path, err := unix.BytePtrFromString(f.libc)
	check(f.t, err)
	for kind, offsets := range f.offsets {
		attr := struct {
			program, _, kind, _ uint32
			path                *byte
			offsets, _, _       *uint64
			count, _, pid, _    uint32
		}{program: uint32(f.programs[kind].FD()), kind: uint32(kind), path: path, offsets: &offsets[0], count: uint32(len(offsets)), pid: uint32(pid)}
		link, _, errno := unix.Syscall(unix.SYS_BPF, unix.BPF_LINK_CREATE, uintptr(unsafe.Pointer(&attr)), unsafe.Sizeof(attr))
		if errno != 0 {
			f.t.Fatal("link an empty program: ", errno)
		}
		f.links = append(f.links, int(link))
	}
}

func (f *floor) detach() {
	var closing sync.WaitGroup
	for _, link := range f.links {
		closing.Go(func() { unix.Close(link) })
	}
	closing.Wait()
	f.links = nil
}
