package e2e

import (
	"os"
	"path/filepath"
	"testing"
)

// checkResidentSites profiles the pages of a program from "ready" to "done", and compares them with
// the expectations that it prints.
func checkResidentSites(t *testing.T, source string, args ...string) {
	t.Helper()
	const interval = 16 << 10
	program := start(t, build(t, source), args...)
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "none")...)
	printed := program.Advance("done")
	checkResident(t, printed, s.stop(), interval)
}

func TestFaultsThatAddNoPageAreNotSampled(t *testing.T) { checkResidentSites(t, "refaults.c", "local") }

func TestCopyOnWriteCopiesAreSampled(t *testing.T) { checkResidentSites(t, "refaults.c", "copy") }

// A file system that serves O_DIRECT from memory faults as any read does. test/kerneltest also runs
// this program on a block device.
func TestDirectReadsAreSampled(t *testing.T) {
	path := filepath.Join(t.TempDir(), "data")
	if err := os.WriteFile(path, make([]byte, 4*mib), 0o644); err != nil {
		t.Fatal(err)
	}
	checkResidentSites(t, "direct_io.c", path)
}
