package sink

import (
	"context"

	"github.com/coreos/go-systemd/v22/daemon"
)

// feedWatchdog lets systemd kill a hung allocprof, which nothing else would take the probes from.
func (s *Set) feedWatchdog(ctx context.Context) {
	notify := func(state string) {
		if _, err := daemon.SdNotify(false, state); err != nil {
			s.Log.Warn("cannot notify systemd, which may kill allocprof for it", "error", err)
		}
	}
	notify(daemon.SdNotifyReady)
	limit, err := daemon.SdWatchdogEnabled(false)
	if err != nil {
		s.Log.Warn("systemd's watchdog is not fed", "error", err)
	}
	if limit > 0 {
		every(ctx, limit/3, func() {
			s.Profiler.Sync()
			notify(daemon.SdNotifyWatchdog)
		})
	}
}
