package e2e

import (
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestEveryViewSaysHowAProcessEnded(t *testing.T) {
	t.Parallel()
	shell := testenv.StartProgram(t, exec.Command("sh", "-c", `echo ready; read line; "$0" quiet; read line; exit 7`, build(t, "service.c")))
	s := attach(t, shell.Process.Pid)
	shell.Resume()
	var leaks samples
	testenv.Eventually(t, "the child to be profiled", func() bool {
		leaks = s.heap().under("drip")
		return len(leaks) > 0
	})
	testenv.Run(t, "sh", "-c", "kill -KILL "+leaks[0].labels["pid"])
	testenv.Eventually(t, "the kill to be counted", func() bool { return s.metric("allocprof_process_exits_total", `cause="signaled"`) == 1 })
	if page := string(get(t, s.address, "/api/page")); !strings.Contains(page, "was killed by SIGKILL") {
		t.Error("the page does not name the signal")
	}
	shell.Resume()
	s.wait()

	kinds := map[string]bool{}
	for _, process := range loadJSONView(t, s.getProfilePath()).Processes {
		status := process.ExitStatus
		kinds[status.Kind] = true
		if status.Kind == "signaled" && status.Signal != "SIGKILL" || status.Kind == "exited" && status.Code != 7 {
			t.Errorf("process %d has the exit status %+v", process.PID, status)
		}
	}
	if !kinds["signaled"] || !kinds["exited"] {
		t.Errorf("expected a signaled and an exited process, got %v", kinds)
	}
	for view, text := range map[string]string{
		"summary": s.log(),
		"pprof":   testenv.Run(t, "gzip", "-dc", s.getProfilePath()),
	} {
		if !strings.Contains(text, "was killed by SIGKILL") || !strings.Contains(text, "exited with status 7") {
			t.Errorf("the %s does not say how both processes ended", view)
		}
	}
}

func TestExitStatusOfACommandNeedsNoPrivilege(t *testing.T) {
	t.Parallel()
	cmd := nobodyRuns(t, allocprof(t), "-o", "heap.pb.gz", "--", "sh", "-c", "kill -TERM $$")
	if result := finish(t, cmd); !strings.Contains(result.stdout+result.stderr, "was killed by SIGTERM") {
		t.Errorf("the summary does not name the signal:\n%s%s", result.stdout, result.stderr)
	}
	if status := loadJSONView(t, filepath.Join(cmd.Dir, "heap.pb.gz")).Processes[0].ExitStatus; status.Signal != "SIGTERM" {
		t.Errorf("the file has the exit status %+v", status)
	}
}
