package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestPerfMapOfAnotherUserIsIgnored(t *testing.T) {
	testenv.Root(t)
	program, pid := container(t, "testdata/lives.c", "jit", "/tmp/perf-1.map")
	path := fmt.Sprintf("/proc/%d/root/tmp/perf-1.map", pid)
	if err := os.WriteFile(path, nil, 0o644); err != nil {
		t.Fatal(err)
	}
	if err := os.Chown(path, 54321, 54321); err != nil {
		t.Fatal(err)
	}
	const reason = "is ignored, because it belongs to UID 54321"
	if report := invoke(t, "check", "-p", fmt.Sprint(pid)).stdout; !strings.Contains(report, reason) {
		t.Errorf("check does not give the reason:\n%s", report)
	}
	run := attach(t, pid)
	program.Advance("done")
	if got := run.stop(); len(got.under("compiled_just_in_time")) > 0 || !strings.Contains(run.log(), reason) {
		t.Errorf("expected a warning, and no name from the map:\n%s", run.log())
	}
}
