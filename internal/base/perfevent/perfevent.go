// Package perfevent inspects open perf events.
package perfevent

import "golang.org/x/sys/unix"

// IsEnabled reports whether the event's enabled time advances. The kernel disables a per-CPU event
// permanently, with no notification, when its CPU goes offline. The event's read_format must be
// PERF_FORMAT_TOTAL_TIME_ENABLED.
func IsEnabled(fd int) bool {
	var readings [2][16]byte // the count, then the enabled time
	for i := range readings {
		if _, err := unix.Read(fd, readings[i][:]); err != nil {
			return false
		}
	}
	return readings[0] != readings[1]
}
