package e2e

import (
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// jsonView is the part of `view -format json` that tests assert on.
type jsonView struct {
	Total   map[string]jsonEstimate
	Account struct {
		Total       jsonPart
		Parts       []jsonPart
		Cause, Next string
	}
	Processes []struct {
		PID        int
		Comm, Hook string
		Partial    bool
		Cost       float64
		CPURatio   float64 `json:"cpu_ratio"`
		ExitStatus struct {
			Kind, Signal string
			Code         int
		} `json:"exit_status"`
	}
	Rows []struct {
		Function, Memory string
		Live, Resident   jsonEstimate
		Suspect          *struct{}
	}
}

type jsonEstimate struct{ Bytes, Margin float64 }

type jsonPart struct {
	Key, Behind   string
	Bytes, Change float64
}

func loadJSONView(t testing.TB, path string, flags ...string) (view jsonView) {
	t.Helper()
	text := testenv.Run(t, allocprof(t), append(append([]string{"view", "-format", "json"}, flags...), path)...)
	if err := json.Unmarshal([]byte(text), &view); err != nil {
		t.Fatal(err)
	}
	return view
}

func (v jsonView) getPart(key string) jsonPart {
	for _, part := range v.Account.Parts {
		if part.Key == key {
			return part
		}
	}
	return jsonPart{}
}

func (s *session) getProfilePath() string { return filepath.Join(s.folder, "heap.pb.gz") }

func startBusyService(t *testing.T) (pid int) {
	service := exec.Command(build(t, "service.c"), "leaking")
	testenv.Start(t, service)
	return service.Process.Pid
}

func hasInjectedHook(t *testing.T, pid int) bool {
	maps, err := os.ReadFile(fmt.Sprintf("/proc/%d/maps", pid))
	if err != nil {
		t.Fatal(err)
	}
	return strings.Contains(string(maps), "allocprof")
}

func TestAttachHasADefaultBudget(t *testing.T) {
	t.Parallel()
	pid := startBusyService(t)
	s := attach(t, pid)
	testenv.Eventually(t, "the budget to be exceeded", func() bool { return strings.Contains(s.log(), "exceeds -budget 5%") })
	testenv.Eventually(t, "a CPU ratio", func() bool { return s.metric("allocprof_target_cpu_ratio") > 0 })
	if s.stop().under("spin").total("alloc_space") == 0 {
		t.Error("the profile has no allocation shares")
	}
	if hasInjectedHook(t, pid) {
		t.Error("the hook was injected without consent")
	}
	summary := testenv.Run(t, allocprof(t), "view", "-format", "text", s.getProfilePath())
	notice, _, _ := strings.Cut(summary, "\n\n")
	if !strings.Contains(notice, "live heap") || !strings.HasSuffix(notice, fmt.Sprintf("allocprof -p %d -hook inline", pid)) {
		t.Errorf("the summary does not start with the missing live heap and its remedy:\n%s", summary)
	}
	if process := loadJSONView(t, s.getProfilePath()).Processes[0]; !process.Partial || process.CPURatio == 0 {
		t.Errorf("expected a partial process with a CPU ratio, got %+v", process)
	}
}

func TestExplicitFlagsLiftTheDefaultBudget(t *testing.T) {
	for _, flags := range [][]string{{"-hook", "uprobe"}, {"-budget", "none"}, {"-allocator", "malloc=pvalloc"}} {
		t.Run(flags[0], func(t *testing.T) {
			s := attach(t, startBusyService(t), flags...)
			const budgetSeconds = 0.05 * 10
			testenv.Eventually(t, "the cost to pass the default budget", func() bool { return s.metric("allocprof_hook_cpu_seconds_total") > budgetSeconds })
			s.stop()
			if loadJSONView(t, s.getProfilePath()).Processes[0].Partial {
				t.Errorf("the process was cut off:\n%s", s.log())
			}
		})
	}
}

func TestShortLivedChildrenCountAgainstTheParentsBudget(t *testing.T) {
	server := start(t, build(t, "forking_server.c"))
	s := attach(t, server.Process.Pid)
	server.Resume()
	cutOff := fmt.Sprintf("use -hook inline [process: %d (forking_server)]", server.Process.Pid)
	testenv.Eventually(t, "the parent to be cut off", func() bool { return strings.Contains(s.log(), cutOff) })
	s.stop()
}

func TestTerminalViewInjectsOnRequest(t *testing.T) {
	t.Parallel()
	pid := startBusyService(t)
	term := inTerminal(t, "%s -p %d", allocprof(t), pid)
	term.await(`No live heap: press i to inject(?s:.*)i inject`)
	if hasInjectedHook(t, pid) {
		t.Error("the hook was injected before the key was pressed")
	}
	term.press("i")
	term.await(`FUNCTION.*\n.* MiB ± .*drip(?s:.*)Injected the inline hook`)
	if !hasInjectedHook(t, pid) {
		t.Error("the hook was not injected")
	}
	term.press("q")
	term.awaitRestored()
}
