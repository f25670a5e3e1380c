package mmapwatch

import (
	"errors"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// ring is one CPU's perf event and its buffer.
type ring struct {
	fd     int
	memory []byte
}

func openRing(cpu int) (*ring, error) {
	const dataBytes = 128 << 10 // some 800 mappings
	attr := unix.PerfEventAttr{
		Type: unix.PERF_TYPE_SOFTWARE, Config: unix.PERF_COUNT_SW_DUMMY, Size: unix.PERF_ATTR_SIZE_VER3,
		Sample_type: unix.PERF_SAMPLE_TIME, Read_format: unix.PERF_FORMAT_TOTAL_TIME_ENABLED, Wakeup: 1, Clockid: unix.CLOCK_MONOTONIC,
		Bits: unix.PerfBitMmap | unix.PerfBitMmap2 | unix.PerfBitComm | unix.PerfBitCommExec |
			unix.PerfBitSampleIDAll | unix.PerfBitUseClockID | unix.PerfBitWatermark,
	}
	fd, err := unix.PerfEventOpen(&attr, -1, cpu, -1, unix.PERF_FLAG_FD_CLOEXEC)
	if err != nil {
		return nil, err
	}
	memory, err := unix.Mmap(fd, 0, os.Getpagesize()+dataBytes, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		unix.Close(fd)
		return nil, err
	}
	return &ring{fd: fd, memory: memory}, nil
}

func (r *ring) header() *unix.PerfEventMmapPage {
	return (*unix.PerfEventMmapPage)(unsafe.Pointer(&r.memory[0]))
}

func (r *ring) close() {
	unix.Munmap(r.memory)
	unix.Close(r.fd)
}

func remedy(err error) string {
	switch {
	case errors.Is(err, unix.EACCES) && needsSysAdmin():
		return "kernel.perf_event_paranoid is above 2, so " + proc.Grant("CAP_SYS_ADMIN")
	case errors.Is(err, os.ErrPermission):
		return proc.Grant("CAP_PERFMON") + ", and allow perf_event_open"
	}
	return "check the limits on open files and locked memory, and that the kernel has CONFIG_PERF_EVENTS"
}

// needsSysAdmin reports whether CAP_PERFMON may not be enough, as on Debian's and Ubuntu's kernels.
func needsSysAdmin() bool {
	setting, _ := os.ReadFile("/proc/sys/kernel/perf_event_paranoid")
	level, _ := strconv.Atoi(strings.TrimSpace(string(setting)))
	return level > 2
}
