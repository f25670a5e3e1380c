package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

func TestPprofOpensTheFile(t *testing.T) {
	program := start(t, build(t, "lives.c"), "steady")
	run := attach(t, program.Process.Pid)
	program.Advance("done")
	run.stop()
	top := testenv.Run(t, "go", "tool", "pprof", "-top", "-lines", filepath.Join(run.folder, "heap.pb.gz"))
	if !regexp.MustCompile(`Type: inuse_space(?s:.*)(4MB|4096kB) .* steady .*lives\.c:\d+`).MatchString(top) {
		t.Errorf("pprof printed:\n%s", top)
	}
}

func TestDebiansProgramsHaveWholeStacks(t *testing.T) {
	for _, command := range [][]string{
		{"sqlite3", ":memory:", "create table t as with recursive n(i) as (select 1 union all select i+1 from n limit 5000) select i, hex(randomblob(99)) b from n; create index x on t(b)"},
		{"/usr/bin/python3", "-c", "import json; json.loads(json.dumps([{'k': 'v' * i} for i in range(2000)]))"},
	} {
		command[0] = testenv.Tool(t, command[0])
		eachHook(t, func(t *testing.T, hook string) {
			_, got := launch(t, []string{"-hook", hook, "-interval", "16k"}, command...)
			if all, cut := got.total("alloc_space"), got.under("[truncated]").total("alloc_space"); all < mib || cut*100 > all {
				t.Errorf("%s: %d of %d bytes are on truncated stacks", command[0], cut, all)
			}
		})
	}
}

// TestFindALeakGuide runs the guide's shell blocks as one script, and looks for its findings.
func TestFindALeakGuide(t *testing.T) {
	guide, err := os.ReadFile("../../docs/find-a-leak.md")
	if err != nil {
		t.Fatal(err)
	}
	script := "set -e; sudo() { \"$@\"; }; trap 'kill $(jobs -p) 2>/dev/null || :' EXIT\n"
	for _, block := range regexp.MustCompile("(?s)```sh\n(.*?)```").FindAllStringSubmatch(string(guide), -1) {
		script += block[1] + "echo '=== next'\n"
	}
	cmd := exec.Command("bash", "-c", script)
	cmd.Dir, cmd.Env = t.TempDir(), append(os.Environ(), "PATH="+filepath.Dir(allocprof(t))+":"+os.Getenv("PATH"))
	testenv.Copy(t, "../../docs/examples/leaky.c", filepath.Join(cmd.Dir, "docs/examples"))
	result := finish(t, cmd)
	steps := strings.Split(result.stdout, "=== next\n")
	if result.status != 0 || len(steps) != 6 {
		t.Fatalf("the guide's commands gave %+v", result)
	}
	for step, want := range map[int]string{1: `Leak suspects.*\n.*open_session`, 2: `open_session`, 3: `open_sessions`} {
		if !regexp.MustCompile(want).MatchString(steps[step]) {
			t.Errorf("step %d does not show %q:\n%s", step, want, steps[step])
		}
	}
}
