package engine

import (
	"slices"
	"time"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/hook"
	"github.com/allocprof/allocprof/loader"
)

const dropUnseenFree = "unseen_free"

// streamReceiver passes a stream's events from the reader to the loop.
type streamReceiver struct{ *loop }

func (r streamReceiver) OnSample(sample *loader.Sample) { r.passSample(sample) }
func (r streamReceiver) OnFree(freed *loader.Freed)     { r.passFree(freed) }
func (r streamReceiver) OnOpened(opened hook.Opened)    { r.pass(func() { r.handler.onOpened(opened) }) }
func (r streamReceiver) OnCode(code hook.Code)          { r.pass(func() { r.handler.onCode(code) }) }
func (r streamReceiver) OnLost(lost hook.Lost)          { r.pass(func() { r.handler.onLost(lost) }) }

func (e *Engine) onOpened(opened hook.Opened) {
	if e.poller != nil && !e.closing {
		e.discover(opened)
	}
	p := e.processes[opened.PID]
	if p == nil || p.space == nil || e.closing {
		return
	}
	target := e.target(p)
	chosen := opened.Hook
	if h := e.hooks.Choose(target, p.declined); h != nil {
		chosen = h.Traits()
	}
	if chosen.Name != opened.Hook.Name {
		return // that hook will stop this one, and not see the frees of its blocks
	}
	p.streamHook = opened.Hook
	p.describe(func(info *aggregate.ProcessInfo) {
		info.Hook, info.Allocator = opened.Hook.Name, target.Allocators()
		if p.handle == nil {
			info.Comm = opened.Comm
		}
	})
	e.send(p, tracker.Streaming{Hook: opened.Hook, FromStart: opened.FromStart && !chosen.Patches})
	e.streamRecipe(p)
}

// admits reports whether a sample counts, and if so notes its cost.
func (e *Engine) admits(p *process, sample *loader.Sample) bool {
	if sample.Process != nil {
		if a := p.attachment; a != nil {
			p.noteCost(a.traits, sample)
		}
		return true
	}
	if !p.Streams() {
		return false
	}
	// Its table may also hold blocks from before this run.
	if sample.Replaces != (loader.Block{}) && e.modelOf(p).Holds(aggregate.BlockKey(sample.Replaces)) {
		e.report.Drop(dropUnseenFree, 1)
	}
	p.noteCost(p.streamHook, sample)
	return true
}

func (e *Engine) onLost(lost hook.Lost) {
	p := e.processes[lost.PID]
	if p == nil || e.closing {
		return
	}
	if lost.Children {
		e.send(p, tracker.Sandboxed{})
		if e.poller != nil {
			e.report.Warn("sandboxed "+p.info.Comm, p.String()+" has entered a sandbox, where the children that it starts are profiled only by root")
		}
	}
	if !p.Streams() {
		return
	}
	if lost.Samples > 0 {
		e.lose(p, lost.Bytes, lost.Samples)
	}
	if lost.Frees {
		p.forgetBlocks()
	}
}

// readStream hands over what a process has sent up to that time; with pid 0, what all have.
func (l *loop) readStream(pid int, until uint64) {
	if l.stream != nil {
		l.stream.Read(pid, until, streamReceiver{l})
	}
}

func (l *loop) endStream(pid int, at uint64) {
	if l.stream != nil {
		l.stream.End(pid, at, streamReceiver{l})
		l.pass(func() { l.handler.onStreamEnd(pid) })
	}
}

// onStreamEnd precedes each exec and exit. It reports a process that exits with the inline hook, but
// has had neither a ring nor probes.
func (e *Engine) onStreamEnd(pid int) {
	p := e.processes[pid]
	if p == nil || e.closing || p.HasReported() || p.SkipReason() != nil || p.State() == tracker.Vforked {
		return
	}
	_, isInherited := p.Carries()
	if !isInherited && e.host() || !slices.ContainsFunc(e.target(p).Files, func(file hook.Mapped) bool { return file.IsLibrary }) {
		return
	}
	e.send(p, tracker.Unreached{})
	execCount := p.execs
	e.queue.waiters = append(e.queue.waiters, func() bool {
		if p.execs != execCount || p.HasReported() {
			return true
		}
		if p.released {
			e.report.Warn("unattached "+p.info.Comm, "a process has exited before the attach without sending a ring, as in another namespace, root or seccomp filter, so any samples of it are missing", "process", p)
		}
		return p.released
	})
}

// collectStream returns how soon it must be called again.
func (l *loop) collectStream() time.Duration {
	if l.stream == nil {
		return time.Hour
	}
	return l.stream.Collect()
}
