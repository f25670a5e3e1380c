package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// gateWorkersScript takes the number of workers that hold 16 MiB of small objects, and of those that only share the parent's 16 MiB.
const gateWorkersScript = `
import os, sys, time
busy_count, idle_count = map(int, sys.argv[1:])
shared = b"x" * (16 << 20)
ready_reader, ready_writer = os.pipe()
exit_reader, exit_writer = os.pipe()
for index in range(busy_count + idle_count):
    if os.fork() == 0:
        os.close(exit_writer)
        head = None
        for _ in range(40000 if index < busy_count else 0):
            head = (head, os.sep.encode() * 330)
        os.write(ready_writer, b".")
        os.read(exit_reader, 1)
        os._exit(0)
for _ in range(busy_count + idle_count):
    os.read(ready_reader, 1)
time.sleep(2)
os.close(exit_writer)
for _ in range(busy_count + idle_count):
    os.wait()
`

func TestGateChecksTheTotalOfAllProcesses(t *testing.T) {
	t.Parallel()
	for _, user := range []string{"root", "nobody"} {
		t.Run(user, func(t *testing.T) {
			t.Parallel()
			profile := func(busyCount, idleCount string) string {
				args := []string{allocprof(t), "-o", "heap.pb.gz", "--", "/usr/bin/python3", "-c", gateWorkersScript, busyCount, idleCount}
				cmd := nobodyRuns(t, args...)
				if user == "root" {
					cmd = exec.Command(args[0], args[1:]...)
					cmd.Dir = t.TempDir()
				}
				if result := finish(t, cmd); result.status != 0 {
					t.Fatalf("got %+v", result)
				}
				return filepath.Join(cmd.Dir, "heap.pb.gz")
			}
			base := profile("1", "0")
			runGate := func(branch string) outcome {
				return invoke(t, "diff", "-measure", "peak", "-fail-over", "16MiB", base, branch)
			}
			if result := runGate(profile("8", "0")); result.status != 3 || !strings.Contains(result.stdout, "all processes together") {
				t.Errorf("8 workers in place of 1 give %+v", result)
			}
			if result := runGate(profile("1", "7")); result.status != 0 {
				t.Errorf("7 more workers that only share pages give %+v", result)
			}
		})
	}
}
