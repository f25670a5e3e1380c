package engine

import (
	"cmp"
	"errors"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/aggregate"
	"github.com/allocprof/allocprof/internal/engine/tracker"
	"github.com/allocprof/allocprof/internal/process/proc"
	"github.com/allocprof/allocprof/loader"
)

// watchExit tells of an exit at once, where BPF does not. Else the peak would add up all the
// processes of one second. If it fails, the next tick finds the exit.
func (e *Engine) watchExit(p *process) {
	fd, err := unix.PidfdOpen(p.info.PID, 0)
	if err != nil {
		return
	}
	if unix.SetNonblock(fd, true) != nil {
		unix.Close(fd)
		return
	}
	p.pidfd = os.NewFile(uintptr(fd), "pidfd")
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return
	}
	go func() {
		err := conn.Read(func(fd uintptr) (exited bool) {
			ready, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, 0)
			return ready > 0
		})
		if err == nil {
			e.loop.later(func() { e.pollExit(p) }) // its children's streams come first, and inherit its code
		}
	}()
}

// pollExit reports whether the process has gone, and if so tells the loop.
func (e *Engine) pollExit(p *process) (gone bool) {
	if p.released {
		return true
	}
	if p.handle != nil {
		if _, err := p.handle.LiveThread(); !errors.Is(err, proc.ErrGone) {
			return false
		}
	}
	if p.handle == nil || !p.isCommand { // whose status is on its way
		e.poller.postExit(p.info.PID, 0)
	}
	return true
}

// pollExits keeps a process that ended just before the profile from counting as one that runs on.
func (e *Engine) pollExits() {
	for _, p := range e.processes {
		e.pollExit(p)
	}
}

// recordExit gives the model the exit status of a process.
func (e *Engine) recordExit(p *process, exit *loader.ProcessEvent) {
	status := exit.Status
	if e.poller != nil && !p.isCommand { // only its parent was given the status
		var known bool
		if status, known = p.readWaitStatus(); !known {
			return
		}
	}
	result := aggregate.ExitStatus{Kind: aggregate.ExitedNormally, Code: status.ExitStatus()}
	if status.Signaled() {
		result = aggregate.ExitStatus{Kind: aggregate.Signaled, Signal: cmp.Or(unix.SignalName(status.Signal()), status.Signal().String())}
	}
	if exit.OOMKilled {
		result = aggregate.ExitStatus{Kind: aggregate.OOMKilled, Signal: "SIGKILL"}
	}
	if p.model != nil || p.described().Hook != "" {
		e.totals.exits[result.Kind]++
	}
	if p.model != nil || p.Role() != tracker.Other && !p.isLauncher() {
		e.modelOf(p).SetExitStatus(result)
	}
}

// readWaitStatus reads the status of a zombie or, from Linux 6.15, of a process that has been reaped.
func (p *process) readWaitStatus() (status syscall.WaitStatus, known bool) {
	if p.handle == nil {
		return 0, false
	}
	if status, known = p.handle.ZombieStatus(); known || p.pidfd == nil {
		return status, known
	}
	conn, err := p.pidfd.SyscallConn()
	if err != nil {
		return 0, false
	}
	info := unix.PidfdInfo{Mask: unix.PIDFD_INFO_EXIT}
	conn.Control(func(fd uintptr) {
		known = unix.IoctlPidfdInfo(int(fd), &info) == nil && info.Mask&unix.PIDFD_INFO_EXIT != 0
	})
	return syscall.WaitStatus(info.Exit_code), known
}
