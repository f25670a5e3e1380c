package ptrace

import (
	"encoding/binary"
	"time"

	"golang.org/x/sys/unix"
)

// countdown is the timeout of ppoll, select or pselect6. The kernel stores the remaining time in it
// and restarts the call, so only the length of the stop has to be subtracted.
type countdown struct {
	address uint64
	// unit is that of the second field: nanoseconds in a timespec, microseconds in a timeval.
	unit     time.Duration
	deadline time.Duration
}

// readCountdown returns nil unless the interrupted call has such a timeout.
func (t *Thread) readCountdown(call systemCall) *countdown {
	var c countdown
	switch call.Number {
	case unix.SYS_PPOLL:
		c = countdown{address: call.Args[2], unit: time.Nanosecond}
	case unix.SYS_PSELECT6:
		c = countdown{address: call.Args[4], unit: time.Nanosecond}
	case sysSelect:
		c = countdown{address: call.Args[4], unit: time.Microsecond}
	}
	var fields [2]int64
	if c.address == 0 || t.readValue(c.address, &fields) != nil {
		return nil
	}
	remaining := convertTimeout(fields[0], fields[0]*int64(time.Second)+fields[1]*int64(c.unit))
	if remaining <= 0 {
		return nil
	}
	c.deadline = getMonotonicTime() + remaining
	return &c
}

// writeCountdown stores the time that remains now. If that fails, the earlier value applies.
func (t *Thread) writeCountdown(c *countdown) {
	remaining := max(c.deadline-getMonotonicTime(), 0)
	fields, _ := binary.Append(nil, byteOrder, [2]time.Duration{remaining / time.Second, remaining % time.Second / c.unit})
	t.transferMemory(unix.ProcessVMWritev, c.address, fields)
}
