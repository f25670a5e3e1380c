package loader

import (
	"cmp"
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cilium/ebpf"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/process/proc"
)

// programKind names one load of a program: the kernel ties each to one way of attaching.
type programKind struct {
	name   string
	attach ebpf.AttachType
}

const attachSession = ebpf.AttachType(57) // BPF_TRACE_UPROBE_SESSION

var (
	sessionProgram = programKind{bpfProgOnSession, attachSession}
	multiProgram   = programKind{bpfProgOnProbe, ebpf.AttachTraceUprobeMulti}
	perfProgram    = programKind{bpfProgOnProbe, ebpf.AttachNone}
)

// loadedProgram has a lock of its own, so that the verifier can work on several at once.
type loadedProgram struct {
	mu      sync.Mutex
	program *ebpf.Program
}

// program loads a program on first use. Each gets its own empty array for the tail call, since
// programs of different attach types may not share one.
func (s *Sampler) program(kind programKind) (*ebpf.Program, error) {
	entry, _ := s.programs.LoadOrStore(kind, &loadedProgram{})
	l := entry.(*loadedProgram)
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.program != nil {
		return l.program, nil
	}
	spec := s.spec.Copy()
	maps.DeleteFunc(spec.Programs, func(name string, _ *ebpf.ProgramSpec) bool { return name != kind.name })
	spec.Programs[kind.name].AttachType = kind.attach
	loaded, err := ebpf.NewCollectionWithOptions(spec, ebpf.CollectionOptions{MapReplacements: s.shared, Cache: s.types})
	if err != nil {
		return nil, err
	}
	s.onClose(collection{loaded})
	l.program = loaded.Programs[kind.name]
	return l.program, nil
}

// fileLinks is one file's probes in one process. The kernel removes them when allocprof dies.
type fileLinks struct {
	probes *Probes
	file   *os.File
	links  []io.Closer
	// perThread is set for perf events, which end with the thread that they were opened on.
	perThread bool
}

// ErrDetached means that the process's probes are gone, and a new Process must take its place.
var ErrDetached = errors.New("the probes were removed")

// Attach places probes in the process's mappings of file, present and future. thread is one that is
// alive; unless it is the main thread, perf events are used whatever the mechanism. The file must
// stay open until Detach, which is needed after an error too. Sampling pauses until the next Start.
func (p *Process) Attach(probes *Probes, file *os.File, thread int) error {
	if probes == nil || probes.sampler != p.sampler || probes.indices == nil || file == nil {
		return errors.New("place probes: give an open file, and Probes that this Sampler prepared and that are not closed")
	}
	if err := checkID(thread); err != nil {
		return fmt.Errorf("place probes: %w", err)
	}
	if p.cutOff.Load() {
		return ErrDetached
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.detached {
		return ErrDetached
	}
	p.state.Sampling = false // or a block could be sampled here before its free is probed
	p.hasPools = p.hasPools || slices.ContainsFunc(probes.sites, func(s Site) bool { return s.Pooled && s.Action != Free })
	l := &fileLinks{probes: probes, file: file, perThread: p.sampler.config.Mechanism == Perf || thread != p.pid}
	p.links = append(p.links, l)
	err := p.anchor(thread)
	if err == nil && l.perThread {
		err = p.attachPerf(l, thread)
	} else if err == nil {
		err = p.attachMulti(l)
	}
	if err != nil {
		return explain("place probes", err)
	}
	return nil
}

func (p *Process) probe(site Site, index uint32) probe {
	return probe{offset: site.Offset, semaphore: site.Semaphore, cookie: uint64(p.slot)<<32 | uint64(index)}
}

func (p *Process) attachMulti(l *fileLinks) error {
	probes, path := l.probes, proc.FDPath(l.file)
	// Only sites that may have a return probe go in a session: where another process's session
	// shares a site, the kernel arms the return whatever we answer.
	var plain, sessions, returns []probe
	for i, site := range probes.sites {
		entry := p.probe(site, probes.indices[i])
		switch {
		case !site.ReturnProbe:
			plain = append(plain, entry)
		case p.sampler.config.Mechanism == Session:
			sessions = append(sessions, entry)
		default:
			plain, returns = append(plain, entry), append(returns, p.probe(site, probes.returnIndex()))
		}
	}
	attach := func(kind programKind, onReturn bool, group []probe) error {
		if len(group) == 0 {
			return nil
		}
		program, err := p.sampler.program(kind)
		if err != nil {
			return err
		}
		return l.keep(linkMulti(program, kind.attach, path, uint32(p.pid), onReturn, group))
	}
	return cmp.Or(attach(multiProgram, true, returns), attach(multiProgram, false, plain), attach(sessionProgram, false, sessions))
}

func (p *Process) attachPerf(l *fileLinks, thread int) error {
	probes, path := l.probes, proc.FDPath(l.file)
	program, err := p.sampler.program(perfProgram)
	if err != nil {
		return err
	}
	attach := func(onReturn bool, entry probe) error {
		return l.keep(linkPerf(program, path, thread, onReturn, entry))
	}
	// The busiest go last, so that the process does not pay for them while the others are placed.
	for i, site := range slices.Backward(probes.sites) {
		if site.ReturnProbe {
			err = attach(true, p.probe(site, probes.returnIndex()))
		}
		if err = cmp.Or(err, attach(false, p.probe(site, probes.indices[i]))); err != nil {
			return err
		}
	}
	return nil
}

// Reanchor keeps the probes in force after an AnchorExit. A link still fires, but the kernel no
// longer counts it when it decides which breakpoints to keep; idle perf events on thread do count.
// Probes that were perf events themselves have ended, which gives ErrDetached.
func (p *Process) Reanchor(thread int) error {
	if err := checkID(thread); err != nil {
		return fmt.Errorf("keep probes: %w", err)
	}
	idle, err := emptyProgram(perfProgram.attach)
	if err != nil {
		return explain("keep probes", err)
	}
	defer idle.Close()
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, l := range p.links {
		if l.perThread {
			return ErrDetached
		}
		for _, site := range l.probes.sites {
			if err := l.keep(linkPerf(idle, proc.FDPath(l.file), thread, false, p.probe(site, 0))); err != nil {
				return explain("keep probes", err)
			}
		}
	}
	return p.anchor(thread)
}

func (l *fileLinks) keep(link io.Closer, err error) error {
	if err == nil {
		l.links = append(l.links, link)
	}
	return err
}

// Detach removes the probes, and with them any breakpoints on the same sites that children
// inherited and no link covers. It takes tens of milliseconds, for each probe if they are perf
// events, and may be called from any goroutine.
// It returns the CPU time that it took, which grows with the processes that map the same files.
func (p *Process) Detach() time.Duration {
	p.mu.Lock()
	defer p.mu.Unlock()
	var closing sync.WaitGroup
	var cpu atomic.Int64
	for _, l := range p.links {
		closing.Go(func() { l.close(&cpu) })
	}
	closing.Wait()
	p.detachCPU += time.Duration(cpu.Load())
	p.links, p.detached = nil, true
	return p.detachCPU
}

// closeSlots limits the threads that wait in close, when thousands of processes detach at once.
var closeSlots = make(chan struct{}, 256)

// close ends links together, since each waits for RCU grace periods. Perf events share only some of
// those waits, and queue for the rest; so the batches start small, with the busiest.
func (l *fileLinks) close(cpu *atomic.Int64) {
	const firstBatch, largestBatch = 3, 48
	size := len(l.links)
	if l.perThread {
		size = firstBatch
	}
	for left := l.links; len(left) > 0; size = min(2*size, largestBatch) {
		var batch sync.WaitGroup
		rest := max(len(left)-size, 0)
		for _, link := range left[rest:] {
			closeSlots <- struct{}{}
			batch.Go(func() {
				// Whatever Close returns, the descriptor is gone, and the link with it.
				cpu.Add(int64(cputime.Of(func() { link.Close() })))
				<-closeSlots
			})
		}
		batch.Wait()
		left = left[:rest]
	}
}
