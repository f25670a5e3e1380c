package uprobe

import (
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/internal/hook/uprobe/textguard"
	"github.com/allocprof/allocprof/loader"
)

// maxFiles limits the files probed in one process, over all the programs that it execs.
const maxFiles = 32

// Links is the uprobes of one process. With an Update, it is a hook.Attachment.
type Links struct {
	kernel *Kernel
	// functions is set if they are on an allocator's functions, and not on USDTs.
	functions bool
	// The target's counts at the last Attach. Once the anchor is lost, an exec ends the links.
	execs, anchorExits int
	anchorLost         bool
	watches            []*textguard.Watch

	// The rest is written under the kernel's lock.
	process   *loader.Process
	plans     []*plan
	traps     loader.Traps[uint64]
	usage     hook.Usage
	allowance time.Duration
	limited   bool
	// replacedPath names a probed file whose text the process has replaced with a copy.
	replacedPath          string
	replacementUnreported bool
}

// NewLinks returns links on no file yet.
func (k *Kernel) NewLinks(functions bool) *Links { return &Links{kernel: k, functions: functions} }

func (l *Links) covers(file *hook.File) bool {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	return slices.ContainsFunc(l.plans, func(pl *plan) bool { return pl.file == file })
}

// Attach probes those of the files that have no links yet. Sampling pauses until Start.
func (l *Links) Attach(t hook.Target, files []hook.Mapped, settings hook.Settings) error {
	if len(files) > maxFiles {
		return fmt.Errorf("it has more than %d allocators", maxFiles)
	}
	if len(l.plans) > 0 && len(l.plans)+len(files) > maxFiles {
		return hook.ErrRenew
	}
	if err := l.checkTextInPlace(t); err != nil {
		return err
	}
	thread, err := t.Process.LiveThread()
	if err == nil {
		err = l.follow(t, thread)
	}
	if err != nil {
		return err
	}
	if settings.Limited {
		l.Limit(settings.Allowance)
	}
	for _, file := range files {
		if err := l.attachFile(t, file, thread, settings.Window); errors.Is(err, loader.ErrDetached) {
			return hook.ErrNotReady // a cut-off, which Usage tells of
		} else if err != nil {
			return err
		}
	}
	// Guard against PID reuse while the links were being attached.
	if _, err := t.Process.LiveThread(); err != nil {
		return err
	}
	if l.functions && len(files) > 1 {
		return l.process.SetInnerReturns(l.innerReturns(files))
	}
	return nil
}

// follow gives the process its slot, and keeps its links tied to a thread that runs.
func (l *Links) follow(t hook.Target, thread int) error {
	execed, anchorExited := t.Execs != l.execs, t.AnchorExits != l.anchorExits
	l.execs, l.anchorExits = t.Execs, t.AnchorExits
	if l.process == nil {
		process, err := l.kernel.Sampler.NewProcess(t.Process.PID)
		l.kernel.mu.Lock()
		defer l.kernel.mu.Unlock()
		l.process = process
		return err
	}
	l.anchorLost = l.anchorLost || anchorExited
	if l.anchorLost && execed || anchorExited && l.process.Reanchor(thread) != nil {
		return hook.ErrRenew
	}
	return nil
}

func (l *Links) attachFile(t hook.Target, file hook.Mapped, thread int, window bool) error {
	pl := l.kernel.planOf(file.File)
	if l.covers(file.File) && !file.Region.Copied {
		return nil
	}
	probes, err := pl.prepare(variant{functions: l.functions, allocationsOnly: window && l.functions})
	if err != nil {
		return err
	}
	if err := errors.Join(pl.repairCopy(t, file), pl.checkReachable(t, file, l.functions)); err != nil || l.covers(file.File) {
		return err
	}
	for _, warning := range pl.warnings() {
		l.kernel.Warn("probe "+file.Path+warning, warning, "file", file.Path)
	}
	file.Pin(1)
	l.join(pl)
	l.guardText(t, pl)
	return l.process.Attach(probes, file.OS(), thread)
}

// innerReturns lets an allocator that wraps another, in another file, count once.
func (l *Links) innerReturns(files []hook.Mapped) (addresses []uint64) {
	for _, file := range files {
		for _, linked := range l.kernel.planOf(file.File).functionSites().InnerReturns {
			if address, ok := file.Address(linked); ok {
				addresses = append(addresses, address)
			}
		}
	}
	return addresses
}

// Start begins to take samples. With allocationsOnly, no block counts as live.
func (l *Links) Start(allocationsOnly bool) {
	l.process.Start(loader.Sampling{MaxRate: l.kernel.maxRate, AllocationsOnly: allocationsOnly})
}

// Stop is as for hook.Attachment.
func (l *Links) Stop() {
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	if l.limited = false; l.process != nil {
		l.process.Stop()
	}
}

// Detach is as for hook.Attachment.
func (l *Links) Detach() time.Duration {
	process := l.process
	if process == nil {
		return 0
	}
	cpu := process.Detach()
	for _, watch := range l.watches {
		watch.Release()
	}
	l.watches = nil
	l.kernel.mu.Lock()
	defer l.kernel.mu.Unlock()
	l.count()
	for _, pl := range l.plans {
		delete(pl.links, l)
		pl.file.Pin(-1)
	}
	l.process, l.plans = nil, nil
	l.kernel.AfterEvents(process.Close)
	return cpu
}
