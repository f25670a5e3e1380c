package inline

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/allocprof/allocprof/internal/hook/inline/ring"
)

const (
	maxInterval = 1 << 30
	// maxFilterCount fits the two digits that the count has in the environment.
	maxFilterCount = 99
)

// Settings is how a process samples.
type Settings struct {
	// Interval is the mean number of bytes between samples.
	Interval uint64
	// MaxRate is the samples a second above which they are thinned; 0 never thins.
	MaxRate int
	// Server takes the process's ring. Without one, it reports to probes on its USDTs.
	Server *ring.Server
	// Address is that of the process's ring.Endpoint.
	Address ring.Address
	// AttachTimeout is how long a new program that cannot make a ring waits, at its first sample, for Enable.
	AttachTimeout time.Duration
	// SendsMaps has it list its own code, for a profiler that the kernel does not tell.
	SendsMaps bool
}

func (s Settings) check() error {
	if s.Interval == 0 || s.Interval > maxInterval || s.MaxRate < 0 {
		return fmt.Errorf("interval %d at rate %d: give an interval from 1 byte to 1 GiB, and a rate of 0 or more", s.Interval, s.MaxRate)
	}
	return nil
}

// segments is the size of a ring. It holds the burst that MaxRate allows; with none, nothing else absorbs a flood.
func (s Settings) segments() int {
	if s.MaxRate == 0 {
		return ring.MaxSegments
	}
	return 64
}

func flag(set bool) uint64 {
	if set {
		return 1
	}
	return 0
}

// hasSlowClock reports whether the host's clock source is one that the vDSO cannot read.
var hasSlowClock = sync.OnceValue(func() bool {
	name, err := os.ReadFile("/sys/devices/system/clocksource/clocksource0/current_clocksource")
	vdsoSources := []string{"tsc", "kvm-clock", "hyperv_clocksource_tsc_page", "arch_sys_counter"}
	return err == nil && !slices.Contains(vdsoSources, strings.TrimSpace(string(name)))
})

// variables are in the order of read_settings in src/preload.c.
func (s Settings) variables() []assignment {
	var period, socket, token uint64
	if s.MaxRate > 0 && s.Interval > 1 {
		period = max(uint64(time.Second)/uint64(s.MaxRate), 1)
	}
	if s.Server != nil {
		socket, token = s.Server.Socket, s.Server.Token
	}
	return []assignment{
		{"interval", s.Interval}, {"period", period}, {"socket", socket}, {"socket_file", s.Address.SocketFile}, {"owner", s.Address.OwnerUID},
		{"segments", uint64(s.segments())}, {"sends_maps", flag(s.SendsMaps)},
		{"slow_clock", flag(hasSlowClock())}, {"token", token},
	}
}

// environment is the value of settingsVariable.
func (s Settings) environment() (text string, err error) {
	for _, variable := range s.variables() {
		text += strconv.FormatUint(variable.value, 10) + ":"
	}
	own, err := evaluateOwnFilters()
	return fmt.Sprintf("%s%d:%02d:%02d", text, s.AttachTimeout.Nanoseconds(), min(own.filterCount, maxFilterCount), own.permissions), err
}
