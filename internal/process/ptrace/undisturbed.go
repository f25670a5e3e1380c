package ptrace

import (
	"context"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// Undisturbed is WithStopped for a process that must see no EINTR: a call whose deadline cannot
// be kept is restarted all the same, and its timeout then starts anew.
func Undisturbed(ctx context.Context, p *proc.Process, f func([]*Thread) error) error {
	return withStopped(ctx, p, true, f)
}

// WithHeld is Undisturbed for a process of one thread, which this OS thread holds in a stop already.
// It leaves it stopped.
func WithHeld(ctx context.Context, p *proc.Process, f func([]*Thread) error) error {
	t := &Thread{TID: p.PID}
	// It may stand inside a system call, where its registers are not ours to change.
	t.interrupt()
	t.restart(unix.PTRACE_CONT)
	if err := t.awaitStop(ctx); err != nil {
		return err
	}
	return f([]*Thread{t})
}

// reapKilled breaks a deadlock: a thread in exec waits until the traced threads that it killed
// are collected, and holds a lock that PTRACE_SEIZE needs. The main thread is left to its parent.
func reapKilled(ctx context.Context, p *proc.Process) {
	for ticks := time.Tick(100 * time.Millisecond); ; {
		select {
		case <-ctx.Done():
			return
		case <-ticks:
		}
		tids, _ := p.Threads() // tried again at the next tick
		for _, tid := range tids {
			if tid != p.PID && (&Thread{TID: tid}).exited() {
				unix.Wait4(tid, nil, unix.WNOHANG|unix.WALL, nil)
			}
		}
	}
}

// SetPC makes the thread go on from another address.
func (t *Thread) SetPC(pc uint64) error {
	t.Regs.SetPC(pc)
	return t.setRegs(&t.Regs)
}

func (t *Thread) setRegs(r *Regs) error {
	_, err := t.regset(unix.PTRACE_SETREGSET, unix.NT_PRSTATUS, r.bytes())
	return err
}
