package loader

import (
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestShadowStackFaults(t *testing.T) {
	for release, want := range map[string][2]bool{
		"6.8.0-51-generic": {true, true}, "6.10.14": {true, true}, "unknown": {true, true},
		"6.11-rc1": {false, true}, "7.1.9": {false, true}, "7.2.0": {}, "10.0.1": {},
	} {
		faults := shadowStackFaults(release, func() bool { return true })
		if got := [2]bool{faults.ReturnProbes != nil, faults.Calls != nil}; got != want {
			t.Errorf("%s: got %+v", release, faults)
		}
		if faults = shadowStackFaults(release, func() bool { return false }); faults != (Faults{}) {
			t.Errorf("%s without shadow stacks: got %+v", release, faults)
		}
	}
}

func TestSeccompFaultIsFoundInAChild(t *testing.T) {
	testenv.Root(t)
	if killed, err := returnProbeKills(unix.SYS_EXIT_GROUP); killed || err != nil {
		t.Errorf("killed is %v on a kernel that should have the fix: %v", killed, err)
	}
	// A filter that forbids the exit ends the child as a faulty kernel's trampoline would.
	if killed, err := returnProbeKills(unix.SYS_GETPID); !killed || err != nil {
		t.Errorf("a death by seccomp went unseen: %v", err)
	}
	if pid, err := unix.Wait4(-1, nil, unix.WCLONE|unix.WNOHANG, nil); err != unix.ECHILD {
		t.Errorf("a child is left: %d, %v", pid, err)
	}
}
