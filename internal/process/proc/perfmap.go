package proc

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// clockTick is the unit of times in /proc/PID/stat, and the longest period of the clock that stamps files.
const clockTick = 10 * time.Millisecond

// ErrUntrusted means that a perf map exists, but that the process may not have written it.
var ErrUntrusted = errors.New("ignored")

// PerfMap is the /tmp/perf-PID.map of a process. It stays usable after the process has exited.
// It is not safe for concurrent use.
type PerfMap struct {
	root  *Root
	pid   int
	path  string
	owner perfMapOwner
}

// perfMapOwner identifies the process that may have written a perf map.
type perfMapOwner struct {
	// uid is the filesystem UID. Like a file's owner, it is given in our user namespace.
	uid uint32
	// startTime is the time from boot to the process's start.
	startTime time.Duration
}

// PerfMap returns the process's perf map in root, which must stay open. The file need not exist yet.
func (p *Process) PerfMap(root *Root) (*PerfMap, error) {
	status, err := p.Status()
	if err != nil {
		return nil, err
	}
	// The process names the file by its PID in its own namespace, which is the last.
	pids := strings.Fields(strconv.Itoa(p.PID) + " " + status["NStgid"])
	owner, err := p.readPerfMapOwner()
	if err != nil {
		return nil, err
	}
	return &PerfMap{root: root, pid: p.PID, path: "/tmp/perf-" + pids[len(pids)-1] + ".map", owner: owner}, nil
}

func (p *Process) readPerfMapOwner() (owner perfMapOwner, err error) {
	const startTimeField = 19 // after the name
	status, err := p.Status()
	if err != nil {
		return owner, err
	}
	var realUID, effectiveUID, savedUID uint32
	if _, err := fmt.Sscan(status["Uid"], &realUID, &effectiveUID, &savedUID, &owner.uid); err != nil {
		return owner, fmt.Errorf("parse the Uid of process %d: %w", p.PID, err)
	}
	stat, err := p.read("stat")
	if err != nil {
		return owner, err
	}
	fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:])
	if len(fields) <= startTimeField {
		return owner, ErrGone
	}
	ticks, err := strconv.ParseInt(string(fields[startTimeField]), 10, 64)
	owner.startTime = time.Duration(ticks) * clockTick
	return owner, err
}

// Open opens the map for reading. Any user can create a file of that name, and one may remain from an
// earlier process with the same PID, so the error wraps ErrUntrusted unless the file is a regular
// one of the process's user, reached by no link, and written since the process started.
func (m *PerfMap) Open() (*os.File, error) {
	handle, symlinkCount, err := m.root.resolve(m.path)
	if err != nil {
		return nil, err
	}
	defer handle.Close()
	var stat unix.Stat_t
	if err := unix.Fstat(int(handle.Fd()), &stat); err != nil {
		return nil, &os.PathError{Op: "stat", Path: m.path, Err: err}
	}
	if stat.Uid != m.owner.uid {
		m.refreshOwner()
	}
	var reason string
	switch {
	case symlinkCount > 0:
		reason = "its path has a symbolic link"
	case stat.Mode&unix.S_IFMT != unix.S_IFREG:
		reason = "it is not a regular file"
	case stat.Uid != m.owner.uid:
		reason = fmt.Sprintf("it belongs to UID %d, and the process has UID %d", stat.Uid, m.owner.uid)
	case stat.Nlink > 1:
		reason = fmt.Sprintf("it has %d hard links", stat.Nlink)
	case m.owner.startedAfter(stat.Mtim) || m.owner.startedAfter(stat.Ctim):
		reason = "it is older than the process"
	default:
		return reopen(handle)
	}
	return nil, fmt.Errorf("%s of process %d is %w, because %s: remove it, and have the process write its own", m.path, m.pid, ErrUntrusted, reason)
}

// refreshOwner rereads the UID, which the process may have changed. It does nothing once the process has exited.
func (m *PerfMap) refreshOwner() {
	p, err := Open(m.pid)
	if err != nil {
		return
	}
	defer p.Close()
	owner, err := p.readPerfMapOwner()
	if err == nil && owner.startTime == m.owner.startTime {
		m.owner = owner
	}
}

// startedAfter reports whether the process started after a file's timestamp, beyond that timestamp's precision.
func (o perfMapOwner) startedAfter(timestamp unix.Timespec) bool {
	precision := clockTick
	if timestamp.Nsec == 0 { // the filesystem may store whole seconds
		precision += time.Second
	}
	fileAge := time.Since(time.Unix(timestamp.Unix()))
	var uptime unix.Timespec
	unix.ClockGettime(unix.CLOCK_BOOTTIME, &uptime) // fails only for an unknown clock
	processAge := time.Duration(uptime.Nano()) - o.startTime
	return fileAge > processAge+precision
}
