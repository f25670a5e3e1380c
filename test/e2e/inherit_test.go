package e2e

import (
	"os/exec"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestCommandInheritsWhatAllocprofInherited(t *testing.T) {
	t.Parallel()
	openFolder(t) // so that every user can run the programs
	dynamic, static := build(t, "inherit.c"), build(t, "inherit.c", "-static")
	for name, variant := range map[string]struct {
		binary       string
		flags, env   []string
		unprivileged bool
	}{
		"preloaded":    {binary: dynamic},
		"uprobe":       {binary: static, flags: []string{"-hook", "uprobe"}},
		"no hook":      {binary: dynamic, flags: []string{"-hook", "none"}},
		"sudo":         {binary: dynamic, env: []string{"SUDO_UID=65534", "SUDO_GID=65534"}},
		"unprivileged": {binary: dynamic, unprivileged: true},
	} {
		t.Run(name, func(t *testing.T) {
			expected := testenv.Run(t, dynamic, variant.binary)
			args := slices.Concat([]string{dynamic, allocprof(t), "-o", "heap.pb.gz"}, variant.flags, []string{"--", variant.binary})
			cmd := nobodyRuns(t, args...)
			cmd.Env = append(cmd.Env, variant.env...)
			if !variant.unprivileged {
				cmd.SysProcAttr = nil
			}
			if result := finish(t, cmd); result.status != 0 || result.stdout != expected {
				t.Errorf("got %+v\nexpected %s", result, expected)
			}
		})
	}
}

func TestAllocprofKeepsIgnoringSignals(t *testing.T) {
	t.Parallel()
	script := `trap '' HUP INT QUIT ABRT SEGV TERM SYS; exec "$0" -o heap.pb.gz -- sh -c 'echo ready; read line; echo done'`
	cmd := exec.Command("sh", "-c", script, allocprof(t))
	var stderr strings.Builder
	cmd.Dir, cmd.Stderr = t.TempDir(), &stderr
	testenv.Root(t)
	program := testenv.StartProgram(t, cmd)
	for _, signal := range []syscall.Signal{syscall.SIGHUP, syscall.SIGINT, syscall.SIGQUIT, syscall.SIGABRT, syscall.SIGSEGV, syscall.SIGTERM, syscall.SIGSYS} {
		program.Process.Signal(signal)
	}
	program.Advance("done")
	if err := program.Wait(); err != nil {
		t.Errorf("allocprof ended with %v:\n%s", err, &stderr)
	}
}
