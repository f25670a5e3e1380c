package retainers

import (
	"context"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const (
	// maxSettleTime is how long threads get to leave the allocator.
	maxSettleTime = 250 * time.Millisecond
	// callerWords covers the frames of libc's memmove, mutexes and system calls.
	callerWords = 8
)

var errThreadsChanged = errors.New("threads started or ended during every pause: try again")

// settle lets each thread that is inside an allocator run until it is seen outside, and returns
// how many never were.
func (p *pauser) settle(ctx context.Context, threads []*ptrace.Thread) (int, error) {
	memory, err := p.process.OpenFile("mem", os.O_RDONLY)
	if err != nil {
		return 0, err
	}
	defer memory.Close()
	deadline := time.Now().Add(min(maxSettleTime, p.options.MaxPause/4))
	inside := slices.Clone(threads)
	for {
		inside = slices.DeleteFunc(inside, func(t *ptrace.Thread) bool { return !p.isInside(t, memory) })
		if len(inside) == 0 || time.Now().After(deadline) {
			return len(inside), nil
		}
		if err := ptrace.RunBriefly(ctx, inside); errors.Is(err, proc.ErrGone) || err == nil && p.threadsChanged(threads) {
			return 0, errThreadsChanged
		} else if err != nil {
			return 0, err
		}
	}
}

// isInside knows that glibc's malloc is in mid-change only in its own code, and after mremap, when a
// chunk's header is out of date. The others call libc while they move blocks between their caches.
func (p *pauser) isInside(t *ptrace.Thread, memory io.ReaderAt) bool {
	const futexWait, futexOperation = 0, 0x7f
	call, waits := t.Syscall()
	switch {
	case !waits:
		if p.files.inMalloc(t.Regs.PC()) {
			return true
		}
	case call == unix.SYS_MREMAP:
		return true
	case call == unix.SYS_FUTEX && t.Regs.Words()[secondArgument]&futexOperation == futexWait: // a lock, not a condition
	case !slices.Contains([]int{unix.SYS_MADVISE, unix.SYS_MMAP, unix.SYS_MUNMAP, unix.SYS_BRK, unix.SYS_SCHED_YIELD}, call):
		return false
	}
	m := p.files.at(t.Regs.PC())
	if m == nil || m.allocator == nil || !p.files.hasReplacementCode() {
		return false
	}
	if !m.allocator.IsLibc() {
		return waits && p.files.inMalloc(t.Regs.PC())
	}
	callers := make([]uint64, callerWords)
	if binary.Read(io.NewSectionReader(memory, int64(t.Regs.SP()), 8*callerWords), binary.LittleEndian, callers) != nil {
		return false
	}
	for _, addr := range append(linkRegister(t.Regs.Words()), callers...) {
		if caller := p.files.at(addr); caller != nil && caller != m && caller.isCode(addr) {
			return caller.isMallocCode(addr)
		}
	}
	return false
}

// threadsChanged catches a thread that was started by one that ran on, and so is not stopped.
func (p *pauser) threadsChanged(stopped []*ptrace.Thread) bool {
	known := map[int]bool{p.process.PID: true}
	for _, t := range stopped {
		known[t.TID] = true
	}
	ids, err := p.process.Threads()
	return err != nil || slices.ContainsFunc(ids, func(id int) bool { return !known[id] })
}
