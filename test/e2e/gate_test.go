package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestGateFailsOnMemoryThatNoHookSees(t *testing.T) {
	t.Parallel()
	static := testenv.Copy(t, build(t, "touch.c", "-static"), openFolder(t))
	for name, command := range map[string][]string{
		"Python's small objects": {"/usr/bin/python3", "-c", "import sys; big = bytes(1 << 20); keep = [str(i) for i in range(int(sys.argv[1]) << 14)]"},
		"a child with no hook":   {"sh", "-c", `dd if=/dev/zero of=/dev/null bs=1M count=1; "$0" "$1" && true`, static},
	} {
		t.Run(name, func(t *testing.T) {
			profile := func(sizeMiB string) string {
				cmd := nobodyRuns(t, append(append([]string{allocprof(t), "-o", "heap.pb.gz", "--"}, command...), sizeMiB)...)
				if result := finish(t, cmd); result.status != 0 {
					t.Fatalf("got %+v", result)
				}
				return filepath.Join(cmd.Dir, "heap.pb.gz")
			}
			base := profile("8")
			// A size limit, since the heap of these jobs is a few samples.
			gate := func(branch string) outcome {
				return invoke(t, "diff", "-measure", "peak", "-fail-over", "8MiB", base, branch)
			}
			if result := gate(profile("8")); result.status != 0 {
				t.Errorf("an unchanged job gives %+v", result)
			}
			if result := gate(profile("24")); result.status != 3 || !strings.Contains(result.stdout, "FAIL: peak RSS") {
				t.Errorf("a job that needs 16 MiB more gives %+v", result)
			}
		})
	}
}
