// Package textguard keeps uprobes from killing a process that replaces its text with a copy, as for
// huge pages. The copy holds the breakpoints, and the kernel sends SIGTRAP for one that it does not
// know. A BPF program stops the process in the system call that removes the original text. The
// guard then takes the breakpoints out of the copy, and continues the process.
package textguard

//go:generate go tool bpf2go -cc clang-19 -strip llvm-strip-19 -target bpfel bpf ../../../../bpf/textguard.bpf.c -- -Wall -Werror -mcpu=v2

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/cilium/ebpf/link"
	"github.com/cilium/ebpf/ringbuf"
	"golang.org/x/sys/unix"
)

// releaseDelay is how long a process stays guarded after its probes are removed, since it may have
// copied its text already.
const releaseDelay = 2 * time.Second

// Watch is one probed file in one process.
type Watch struct {
	PID      int
	FileSize int64
	// Sites is sorted by offset, and not empty.
	Sites []Site
	// Breakpoint is the instruction that the kernel puts at each site.
	Breakpoint []byte
	// Replaced is called when a process, which is PID or a child of it, has replaced probed text.
	// The process is stopped meanwhile, so it must not block.
	Replaced func(pid int)
	// Continued is called once that process runs again, with the error of its repair.
	Continued func(pid int, err error)
}

func (w *Watch) getKey() bpfWatchKey {
	return bpfWatchKey{Pid: uint64(w.PID), FileSize: uint64(w.FileSize)}
}

func (w *Watch) getProcessKey() bpfWatchKey { return bpfWatchKey{Pid: uint64(w.PID)} }

// guard serves every Watch of this process. Its program is attached only while there is one.
var guard struct {
	// lifecycleLock serializes Start and remove, and guards the fields up to watchesLock.
	lifecycleLock sync.Mutex
	link          link.Link
	handler       *handler

	watchesLock sync.Mutex
	watches     []*Watch
}

// Preload does the slow part of the first Start, which also reports its error.
func Preload() { loadProgramOnce() }

// Start guards the process until Release. It must precede the attach of the probes.
func (w *Watch) Start() error {
	if err := checkMayContinue(w.PID); err != nil {
		return err
	}
	program, err := loadProgramOnce()
	if err != nil {
		return err
	}
	guard.lifecycleLock.Lock()
	defer guard.lifecycleLock.Unlock()
	if guard.link == nil {
		reader, err := ringbuf.NewReader(program.Replacements)
		if err != nil {
			return err
		}
		attached, err := program.attach()
		if err != nil {
			return errors.Join(err, reader.Close())
		}
		guard.link, guard.handler = attached, startHandler(reader)
	}
	guard.watchesLock.Lock()
	guard.watches = append(guard.watches, w)
	guard.watchesLock.Unlock()
	probes := bpfWatchRange{First: w.Sites[0].Offset, Last: w.Sites[len(w.Sites)-1].Offset}
	err = errors.Join(program.Watches.Put(w.getKey(), probes), program.Watches.Put(w.getProcessKey(), probes))
	if err != nil {
		w.remove()
		return fmt.Errorf("add process %d to the guarded processes: %w", w.PID, err)
	}
	return nil
}

// checkMayContinue fails unless this process can send SIGCONT to pid, now and after pid has changed
// its user.
func checkMayContinue(pid int) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var sets [2]unix.CapUserData
	if err := unix.Capget(&header, &sets[0]); err != nil {
		return err
	}
	err := unix.Kill(pid, 0)
	if err == nil && os.Geteuid() == 0 && sets[0].Effective&(1<<unix.CAP_KILL) == 0 {
		err = unix.EPERM
	}
	if err != nil {
		return fmt.Errorf("signal process %d: %w: grant CAP_KILL", pid, err)
	}
	return nil
}

// Release ends the watch after releaseDelay. It follows the removal of the probes.
func (w *Watch) Release() {
	time.AfterFunc(releaseDelay, func() {
		guard.lifecycleLock.Lock()
		defer guard.lifecycleLock.Unlock()
		w.remove()
	})
}

// Shutdown ends every watch, and returns once no process is left stopped. It is for the exit.
func Shutdown() {
	guard.lifecycleLock.Lock()
	defer guard.lifecycleLock.Unlock()
	for len(guard.watches) > 0 {
		guard.watches[0].remove()
	}
}

// remove requires lifecycleLock, without which guard.watches does not change.
func (w *Watch) remove() {
	index := slices.Index(guard.watches, w)
	if index < 0 {
		return
	}
	program, _ := loadProgramOnce()
	for _, getKey := range []func(*Watch) bpfWatchKey{(*Watch).getKey, (*Watch).getProcessKey} {
		if !slices.ContainsFunc(guard.watches, func(other *Watch) bool { return other != w && getKey(other) == getKey(w) }) {
			program.Watches.Delete(getKey(w)) // absent if Start failed
		}
	}
	isLast := len(guard.watches) == 1
	if isLast {
		guard.link.Close()
	}
	guard.handler.flush()
	if isLast {
		guard.handler.reader.Close()
		guard.link, guard.handler = nil, nil
	}
	guard.watchesLock.Lock()
	defer guard.watchesLock.Unlock()
	guard.watches = slices.Delete(guard.watches, index, index+1)
}

func findWatches(key bpfWatchKey) []*Watch {
	guard.watchesLock.Lock()
	defer guard.watchesLock.Unlock()
	return slices.DeleteFunc(slices.Clone(guard.watches), func(w *Watch) bool { return w.getKey() != key })
}
