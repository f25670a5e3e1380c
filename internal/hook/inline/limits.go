package inline

import (
	"fmt"
	"os"
	"strconv"
	"strings"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// maxShare is the part of the room under a memory limit that the library may take: 1%.
const maxShare = 100

// memoryLimit is a resource limit that the library's mappings count against.
type memoryLimit struct {
	name string
	// row is its label in /proc/PID/limits, and usage is the field of /proc/PID/status that it bounds.
	row, usage string
}

var memoryLimits = []memoryLimit{{"RLIMIT_AS", "Max address space", "VmSize"}, {"RLIMIT_DATA", "Max data size", "VmData"}}

// in returns the soft limit, given the text of /proc/PID/limits, or false if there is none.
func (l memoryLimit) in(limits []byte) (bytes uint64, limited bool) {
	_, row, _ := strings.Cut(string(limits), l.row)
	soft, _, _ := strings.Cut(strings.TrimSpace(row), " ")
	bytes, err := strconv.ParseUint(soft, 10, 64)
	return bytes, err == nil
}

// checkRoom refuses a process that may need the memory which the library would take.
func checkRoom(limits []byte, status map[string]string) error {
	size := ownLayout().symbols["own_end"].start
	for _, l := range memoryLimits {
		limit, limited := l.in(limits)
		usedKiB, _ := strconv.ParseUint(strings.TrimSuffix(status[l.usage], " kB"), 10, 64) // a new program uses none
		if room := limit - min(usedKiB<<10, limit); limited && room/maxShare < size {
			return fmt.Errorf("%s leaves it %d KiB, and the hook's %d KiB would be over 1%% of that", l.name, room>>10, size>>10)
		}
	}
	return nil
}

func checkRoomIn(p *proc.Process) error {
	limits, err := p.ReadFile("limits")
	if err != nil {
		return err
	}
	status, err := p.Status()
	if err != nil {
		return err
	}
	return checkRoom(limits, status)
}

// checkOwnRoom is for a command, which inherits this process's limits.
func checkOwnRoom() error {
	limits, err := os.ReadFile("/proc/self/limits")
	if err != nil {
		return err
	}
	return checkRoom(limits, nil)
}
