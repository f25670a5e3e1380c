package proc

import (
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime returns the CPU time of all threads of the process. It fails once the process has been reaped.
func (p *Process) CPUTime() (time.Duration, error) {
	// The encoding of clock_getcpuclockid(3).
	const schedulerClock = 2
	var now unix.Timespec
	err := unix.ClockGettime(int32(^p.PID)<<3|schedulerClock, &now)
	return time.Duration(now.Nano()), err
}
