package ring

import (
	"strconv"
	"strings"
	"time"

	"github.com/allocprof/allocprof/internal/process/proc"
)

// threadNames looks up the names that the hook has not seen set: inherited ones, and those from before an injection.
type threadNames struct {
	// byID is keyed by the ID in the process's own PID namespace.
	byID map[uint64][nameBytes]byte
	// No scan comes before nextScan, and none for a known thread before expiry.
	nextScan, expiry time.Time
}

// get returns `fallback` for a thread that has exited.
func (n *threadNames) get(pid int, threadID uint64, fallback [nameBytes]byte) [nameBytes]byte {
	if threadID == 0 {
		return fallback
	}
	_, known := n.byID[threadID]
	if now := time.Now(); now.After(n.nextScan) && (!known || now.After(n.expiry)) {
		n.scan(pid, now)
	}
	if name, known := n.byID[threadID]; known {
		return name
	}
	return fallback
}

// scan reads all threads, since /proc cannot find one by its ID in another namespace. It takes at most 1% of the time.
func (n *threadNames) scan(pid int, start time.Time) {
	const maxThreads, pauseFactor = 4096, 100
	defer func() {
		n.nextScan = start.Add(time.Since(start) * pauseFactor)
		n.expiry = n.nextScan.Add(time.Second)
	}()
	p, err := proc.Open(pid)
	if err != nil {
		return
	}
	defer p.Close()
	threads, _ := p.Threads() // none, if it has exited
	if n.byID == nil || len(n.byID) > 2*maxThreads {
		n.byID = map[uint64][nameBytes]byte{}
	}
	for _, tid := range threads[:min(len(threads), maxThreads)] {
		status, _ := p.ThreadStatus(tid) // empty, if it has exited
		id := uint64(tid)
		if ids := strings.Fields(status["NSpid"]); len(ids) > 0 {
			id, _ = strconv.ParseUint(ids[len(ids)-1], 10, 64)
		}
		if status["Name"] != "" {
			var name [nameBytes]byte
			copy(name[:nameBytes-1], status["Name"])
			n.byID[id] = name
		}
	}
}
