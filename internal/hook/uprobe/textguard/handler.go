package textguard

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/internal/process/ptrace"
)

const (
	// repairTimeout bounds the wait for a process to stop, and to fill the replaced range.
	repairTimeout = 5 * time.Second
	// stepTimeout is how long the copying thread runs between two checks if it makes no system call.
	stepTimeout = 10 * time.Millisecond
)

// handler repairs and continues the processes that the BPF program has stopped, one at a time.
type handler struct {
	reader *ringbuf.Reader
	// queue holds the events that were read and not handled yet.
	queue          []bpfReplacement
	flushRequested bool
	flushed        chan struct{}
}

func startHandler(reader *ringbuf.Reader) *handler {
	h := &handler{reader: reader, flushed: make(chan struct{})}
	go func() {
		for h.readEvent() {
			for len(h.queue) > 0 {
				h.handleProcess(int(h.queue[0].Pid))
			}
			if h.flushRequested {
				h.flushRequested = false
				h.flushed <- struct{}{}
			}
		}
	}()
	return h
}

// flush returns once every event so far has been handled.
func (h *handler) flush() {
	if h.reader.Flush() == nil {
		<-h.flushed
	}
}

// readEvent blocks until an event or a flush comes. It returns false once the reader is closed.
func (h *handler) readEvent() bool {
	record, err := h.reader.Read()
	if errors.Is(err, ringbuf.ErrFlushed) {
		h.flushRequested = true
		return true
	}
	var event bpfReplacement
	if _, decodeErr := binary.Decode(record.RawSample, binary.NativeEndian, &event); decodeErr == nil {
		h.queue = append(h.queue, event)
	}
	return !errors.Is(err, ringbuf.ErrClosed)
}

// collectEvents moves every event of the job's process into the job.
func (h *handler) collectEvents(job *repairJob) {
	for h.reader.AvailableBytes() > 0 && h.readEvent() {
	}
	h.queue = slices.DeleteFunc(h.queue, func(event bpfReplacement) bool {
		if int(event.Pid) != job.pid {
			return false
		}
		job.addEvent(event)
		return true
	})
}

func (h *handler) handleProcess(pid int) {
	job := &repairJob{pid: pid}
	h.collectEvents(job)
	var err error
	if job.process, err = proc.Open(pid); err != nil {
		unix.Kill(pid, unix.SIGCONT) // unless it has exited
		job.report(err)
		return
	}
	defer job.process.Close()
	ctx, cancel := context.WithTimeout(context.Background(), repairTimeout)
	defer cancel()
	var continued bool
	err = ptrace.WithStopped(ctx, job.process, func(threads []*ptrace.Thread) error {
		err := h.repairStopped(ctx, job, threads)
		// With every thread held, this cannot cancel the SIGSTOP of a later event.
		continued = true
		return errors.Join(err, unix.Kill(pid, unix.SIGCONT))
	})
	if !continued { // as under a debugger; a copy that is complete needs no ptrace
		complete, repairErr := job.repairSites(ctx, nil)
		if complete {
			err = repairErr
		}
		unix.Kill(pid, unix.SIGCONT)
	}
	job.report(job.process.OrGone(err))
}

// repairStopped runs only the copying thread, from system call to system call, until the copy is
// complete. So the process can neither execute a breakpoint for long nor fork with one.
func (h *handler) repairStopped(ctx context.Context, job *repairJob, threads []*ptrace.Thread) error {
	for {
		h.collectEvents(job)
		complete, err := job.repairSites(ctx, threads)
		if err != nil {
			return err
		}
		for _, thread := range threads {
			if err := thread.CancelBreakpointTrap(job.isSite); err != nil {
				return err
			}
		}
		if complete {
			return nil
		}
		copier := slices.IndexFunc(threads, func(t *ptrace.Thread) bool { return t.TID == job.copierTID })
		if copier < 0 || ctx.Err() != nil {
			return fmt.Errorf("thread %d did not refill the text within %v", job.copierTID, repairTimeout)
		}
		if err := threads[copier].RunToSyscall(stepTimeout); err != nil {
			return err
		}
	}
}
