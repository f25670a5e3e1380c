package ptrace

import (
	"fmt"
	"math"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The kernel does not tell when a blocked call began, but it does tell when the thread last ran.
// That time is on the task clock of the thread's CPU, which omits steal and interrupt time and so
// has an offset of its own from CLOCK_MONOTONIC. Every error makes the start later, never earlier.

// schedStats is the part of a thread's scheduler statistics that dates its last run.
type schedStats struct {
	// lastRun is on the task clock of cpu. It is 0 if unknown: the kernel clears it if it migrates
	// a thread that has blocked but is still on a run queue. The time of the migration is only on the
	// load tracking clock, which can lag and so would give too early a start.
	lastRun           time.Duration
	cpu               int
	voluntarySwitches int
}

// blockedCall is the call in which a thread was blocked just before its stop.
type blockedCall struct {
	systemCall
	stats schedStats
	// start is on CLOCK_MONOTONIC. It is 0 if the offset of the CPU's task clock is unknown.
	start time.Duration
}

func getMonotonicTime() time.Duration {
	var now unix.Timespec
	unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // cannot fail
	return time.Duration(now.Nano())
}

// readBlockedCalls omits the threads that run or have exited. It must precede their stop, which
// overwrites the time of their last run and, on arm64, the call's first argument.
func (s *stopper) readBlockedCalls(tids []int) map[int]*blockedCall {
	calls := map[int]*blockedCall{}
	hasFilter := (&Thread{TID: s.process.PID}).statusField("Seccomp") != "0"
	clockOffsets := map[int]time.Duration{}
	for _, tid := range tids {
		line, _ := os.ReadFile(fmt.Sprintf("/proc/%d/syscall", tid))
		call := &blockedCall{}
		args := &call.Args
		if _, err := fmt.Sscan(string(line), &call.Number, &args[0], &args[1], &args[2], &args[3], &args[4], &args[5], &call.SP, &call.PC); err != nil {
			continue
		}
		calls[tid] = call
		kind, _ := call.classify()
		if kind.format == noTimeout || kind.usesRestartBlock && !hasFilter {
			continue
		}
		call.stats = (&Thread{TID: tid}).readSchedStats()
		offset, measured := clockOffsets[call.stats.cpu]
		if !measured && len(s.threads) == 0 { // no stopped thread waits while we wait for that CPU
			offset = measureClockOffset(call.stats.cpu)
			clockOffsets[call.stats.cpu] = offset
		}
		if offset != 0 {
			call.start = call.stats.lastRun + offset
		}
	}
	return calls
}

// discardStartIfWoken must directly precede the interrupt. A thread that has woken since call was
// read may enter an identical call, whose start findWaitStart would take to be that of call.
func (t *Thread) discardStartIfWoken(call *blockedCall) {
	if call != nil && call.stats.lastRun != 0 && t.stat()[0] != "S" {
		call.stats.lastRun = 0
	}
}

// findWaitStart returns when the stopped thread began call, on CLOCK_MONOTONIC. It returns the
// present time and false unless the thread was blocked in that call until the stop.
func (t *Thread) findWaitStart(call *systemCall, blocked *blockedCall) (start time.Duration, known bool) {
	if blocked == nil || blocked.systemCall != *call || blocked.stats.lastRun == 0 {
		return getMonotonicTime(), false
	}
	stats := t.readSchedStats()
	now := getMonotonicTime()
	switch {
	case stats.voluntarySwitches != blocked.stats.voluntarySwitches+1: // the stop is one switch
	case blocked.start != 0:
		return min(blocked.start, now), true
	case stats.cpu == blocked.stats.cpu:
		return now - (stats.lastRun - blocked.stats.lastRun), true
	}
	return now, false
}

// readSchedStats returns zeros if the thread has exited, or the kernel has no such file.
func (t *Thread) readSchedStats() (stats schedStats) {
	const processorIndex = 36
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/task/%[1]d/sched", t.TID))
	stat := t.stat()
	if len(stat) <= processorIndex {
		return stats
	}
	stats.cpu, _ = strconv.Atoi(stat[processorIndex])
	for line := range strings.Lines(string(text)) {
		name, value, _ := strings.Cut(line, ":")
		switch value = strings.TrimSpace(value); strings.TrimSpace(name) {
		case "se.exec_start":
			stats.lastRun, _ = time.ParseDuration(value + "ms")
		case "nr_voluntary_switches":
			stats.voluntarySwitches, _ = strconv.Atoi(value)
		}
	}
	return stats
}

// measureClockOffset returns CLOCK_MONOTONIC minus the task clock of cpu, or 0 if the calling
// thread, which must be locked, cannot run there.
func measureClockOffset(cpu int) time.Duration {
	const attemptCount = 3
	var original, pinned unix.CPUSet
	pinned.Set(cpu)
	if unix.SchedGetaffinity(0, &original) != nil || unix.SchedSetaffinity(0, &pinned) != nil {
		return 0
	}
	defer unix.SchedSetaffinity(0, &original)
	self := &Thread{TID: unix.Gettid()}
	offset := time.Duration(math.MaxInt64)
	for range attemptCount {
		unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &unix.Timespec{}) // updates lastRun
		stats := self.readSchedStats()
		if stats.lastRun == 0 {
			return 0
		}
		offset = min(offset, getMonotonicTime()-stats.lastRun)
	}
	return offset
}
