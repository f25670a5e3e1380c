// Package cputime reads the kernel's clocks that package time does not offer.
package cputime

import (
	"runtime"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Of returns the CPU time that work takes, in the kernel too. Waiting does not count.
func Of(work func()) time.Duration {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	before := read(unix.CLOCK_THREAD_CPUTIME_ID)
	work()
	return time.Duration(read(unix.CLOCK_THREAD_CPUTIME_ID) - before)
}

// Monotonic returns the nanoseconds with which BPF and perf stamp their events.
func Monotonic() uint64 { return uint64(read(unix.CLOCK_MONOTONIC)) }

// read makes a raw call. Any other wakes Go's monitor thread, whose polling costs an idle
// allocprof more than its own work does.
func read(clock uintptr) int64 {
	var now unix.Timespec
	unix.RawSyscallNoError(unix.SYS_CLOCK_GETTIME, clock, uintptr(unsafe.Pointer(&now)), 0)
	return now.Nano()
}
