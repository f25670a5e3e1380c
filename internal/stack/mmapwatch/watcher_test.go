package mmapwatch

import (
	"os/exec"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/base/cputime"
	"github.com/allocprof/allocprof/internal/testenv"
)

func TestCPUsThatHaveBeenOfflineAreWatchedAgain(t *testing.T) {
	testenv.Root(t)
	w, err := Open(func() {}, time.Second)
	if err != nil {
		t.Fatal(err)
	}
	defer w.Close()
	hearsOfAnExec := func() (heard bool) {
		w.Until(cputime.Monotonic(), func(Event) {}) // makes room
		cmd := exec.Command("true")
		if err := cmd.Run(); err != nil {
			t.Fatal(err)
		}
		w.Until(cputime.Monotonic(), func(e Event) { heard = heard || e.PID == cmd.Process.Pid })
		return heard
	}
	first := map[*ring]bool{}
	for _, r := range w.rings {
		first[r] = true
	}
	w.FollowCPUs()
	for _, r := range w.rings {
		if !first[r] {
			t.Error("a ring that works was replaced")
		}
		// This leaves the event as taking its CPU offline would.
		if err := unix.IoctlSetInt(r.fd, unix.PERF_EVENT_IOC_DISABLE, 0); err != nil {
			t.Fatal(err)
		}
	}
	if hearsOfAnExec() {
		t.Fatal("the events still run, so this test would see nothing")
	}
	lost := w.Lost()
	w.FollowCPUs()
	w.FollowCPUs()
	if got := w.Lost() - lost; got != uint64(len(first)) {
		t.Errorf("%d losses were counted for %d CPUs", got, len(first))
	}
	testenv.Eventually(t, "an exec", hearsOfAnExec)
}
