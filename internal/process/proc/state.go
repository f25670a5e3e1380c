package proc

import (
	"bytes"
	"fmt"
	"strconv"
	"syscall"
)

// IsExiting reports whether every thread has exited, is exiting, or has been killed.
func (p *Process) IsExiting() bool {
	// An exit or a fatal signal makes SIGKILL pending for each thread, which then sets PF_SIGNALED and PF_EXITING.
	const flagsField, pendingField, exiting, killed = 6, 28, 0x404, 1 << 8
	threads, err := p.Threads()
	for _, tid := range threads {
		stat, _ := p.read(fmt.Sprintf("task/%d/stat", tid)) // empty if the thread has gone
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > pendingField {
			flags, _ := strconv.ParseUint(string(fields[flagsField]), 10, 64)
			pending, _ := strconv.ParseUint(string(fields[pendingField]), 10, 64)
			if flags&exiting == 0 && pending&killed == 0 {
				return false
			}
		}
	}
	return err == nil || err == ErrGone
}

// ZombieStatus returns the wait status of a process that has exited and has not been reaped.
func (p *Process) ZombieStatus() (status syscall.WaitStatus, known bool) {
	const stateField, exitCodeField = 0, 49
	stat, _ := p.read("stat") // empty once it has been reaped
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= exitCodeField || string(fields[stateField]) != "Z" {
		return 0, false
	}
	code, err := strconv.ParseUint(string(fields[exitCodeField]), 10, 32)
	return syscall.WaitStatus(code), err == nil
}

// OrGone returns err, or ErrGone in its place if the process is exiting. An exit takes a process
// apart step by step, so what was being done to it can fail in any way.
func (p *Process) OrGone(err error) error {
	if err != nil && p.IsExiting() {
		return ErrGone
	}
	return err
}
