package proc

import (
	"bytes"
	"os"
	"strconv"

	"golang.org/x/sys/unix"
)

// Usage is the kernel's count of a process's memory. It converts to aggregate.Usage.
type Usage struct {
	Anon, Shared, File, Swap uint64
	Data                     uint64
	Threads                  int
}

// Usage takes no lock of the process's, so it is quick.
func (p *Process) Usage() (Usage, error) {
	usage, _, err := p.UsageAndPeak()
	return usage, err
}

// UsageAndPeak also returns VmHWM, the peak RSS in bytes.
func (p *Process) UsageAndPeak() (_ Usage, peakRSS uint64, _ error) {
	const mark = "\nRssAnon:"
	status, err := p.read("status")
	if err == nil && !bytes.Contains(status, []byte(mark)) { // the main thread may have exited
		status, err = p.ReadFile("status")
	}
	if err == nil && !bytes.Contains(status, []byte(mark)) {
		err = ErrGone // it has given up its memory
	}
	kib := func(name string) uint64 { return field(status, name) << 10 }
	return Usage{kib("RssAnon"), kib("RssShmem"), kib("RssFile"), kib("VmSwap"), kib("VmData"), int(field(status, "Threads"))}, kib("VmHWM"), err
}

// Sharing is a process's anonymous and shared memory, in bytes.
type Sharing struct {
	Anon, Shared uint64
	// The shares divide each page among the processes that map it. Private is in changed pages that no other maps.
	AnonShare, SharedShare, Private uint64
}

// Sharing makes the kernel visit every resident page.
func (p *Process) Sharing() (Sharing, error) {
	usage, err := p.Usage()
	if err != nil {
		return Sharing{}, err
	}
	rollup, err := p.read("smaps_rollup")
	if err != nil { // the main thread may have exited
		rollup, err = p.ReadFile("smaps_rollup")
	}
	kib := func(name string) uint64 { return field(rollup, name) << 10 }
	return Sharing{usage.Anon, usage.Shared, kib("Pss_Anon"), kib("Pss_Shmem"), min(kib("Private_Dirty"), kib("Pss_Anon"))}, err
}

// OpenPagemap takes a quarter of the system calls that OpenFile does, unless the main thread has exited.
func (p *Process) OpenPagemap() (*os.File, error) {
	if fd, err := unix.Openat(p.fd(), "pagemap", unix.O_RDONLY|unix.O_CLOEXEC, 0); err == nil {
		if n, _ := unix.Pread(fd, make([]byte, 8), 0); n > 0 {
			return os.NewFile(uintptr(fd), "pagemap"), nil
		}
		unix.Close(fd)
	}
	return p.OpenFile("pagemap", os.O_RDONLY)
}

// field reads the number of a line such as "RssAnon:  12 kB", which is not the first. A missing one is 0.
func field(text []byte, name string) uint64 {
	_, value, _ := bytes.Cut(text, []byte("\n"+name+":"))
	value, _, _ = bytes.Cut(value, []byte("\n"))
	number, _ := strconv.ParseUint(string(bytes.Trim(value, " \tkB")), 10, 64)
	return number
}
