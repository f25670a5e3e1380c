package e2e

import (
	"os"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// checkSessions allows for a few blocks to which a stack has a leftover pointer.
func checkSessions(t *testing.T, file string, withStacks bool) {
	t.Helper()
	all := readProfile(t, file)
	for root, site := range map[string]string{"g_sessions": "main;remember", "[unreachable]": "main;reply"} {
		held := all.under(root).where(func(s sample) bool { return !withStacks || strings.HasSuffix(s.labels["alloc_stack"], site) })
		if got := held.total("inuse_objects"); got < 97 || got > 100 {
			t.Errorf("%s has %d blocks from %s, want 100: %v", root, got, site, all)
		}
	}
}

func TestRetainersNeedNoEarlierAttach(t *testing.T) {
	program, file := start(t, build(t, "sessions.c")), filepath.Join(t.TempDir(), "held.pb.gz")
	program.Advance("done")
	result := invoke(t, "retainers", "-p", strconv.Itoa(program.Process.Pid), "-o", file, "-max-pause", "1m")
	if result.status != 0 || !strings.Contains(result.stdout, "paused for") || !strings.Contains(result.stdout, "g_sessions") {
		t.Fatalf("%+v", result)
	}
	checkSessions(t, file, false)
}

func TestRetainersAtTheEndOfARun(t *testing.T) {
	for _, hook := range []string{"uprobe", "inline"} {
		t.Run(hook+"/attached", func(t *testing.T) {
			program := start(t, build(t, "sessions.c"))
			s := attach(t, program.Process.Pid, exact(1, "-hook", hook, "-retainers")...)
			program.Advance("done")
			s.stop()
			checkSessions(t, filepath.Join(s.folder, "heap.retainers.pb.gz"), true)
		})
		t.Run(hook+"/exit", func(t *testing.T) {
			folder := t.TempDir()
			result := invoke(t, exact(1, "-hook", hook, "-retainers", "-o", filepath.Join(folder, "heap.pb.gz"), "--", build(t, "sessions.c"))...)
			if result.status != 7 {
				t.Fatalf("%+v", result)
			}
			checkSessions(t, filepath.Join(folder, "heap.retainers.pb.gz"), true)
		})
	}
}

func TestRetainersSeeThroughAWrapperBehindTheHook(t *testing.T) {
	folder := t.TempDir()
	script := `LD_PRELOAD=$LD_PRELOAD:` + build(t, "wrapper.c", "-shared", "-fPIC") + ` exec "$@"`
	result := invoke(t, exact(1, "-retainers", "-o", filepath.Join(folder, "heap.pb.gz"), "--", "sh", "-c", script, "sh", build(t, "sessions.c"))...)
	if result.status != 7 || strings.Contains(result.stderr, "may not pass it on") {
		t.Fatalf("%+v", result)
	}
	checkSessions(t, filepath.Join(folder, "heap.retainers.pb.gz"), false)
}

func TestTwoCoresSayWhichHolderGrewWithNoRoot(t *testing.T) {
	t.Parallel()
	testenv.Tool(t, "gcore")
	program, folder := start(t, build(t, "sessions.c")), openFolder(t)
	pid := strconv.Itoa(program.Process.Pid)
	var files []string
	for _, moment := range []string{"ready", "done"} {
		if moment == "done" {
			program.Advance(moment)
		}
		core, file := filepath.Join(folder, moment+"."+pid), filepath.Join(folder, moment+".pb.gz")
		testenv.Run(t, "gcore", "-o", filepath.Join(folder, moment), pid)
		os.Chmod(core, 0o644)
		result := finish(t, nobodyRuns(t, allocprof(t), "retainers", "-core", core, "-o", file))
		if result.status != 0 || strings.Contains(result.stdout, "Note:") {
			t.Fatalf("%+v", result)
		}
		files = append(files, file)
	}
	checkSessions(t, files[1], false)
	if result := invoke(t, "diff", files[0], files[1]); !regexp.MustCompile(`\+6\.3 MiB +0 B +6\.3 MiB +\+100  g_sessions\n`).MatchString(result.stdout) {
		t.Errorf("%+v", result)
	}
	for want, args := range map[string][]string{
		"-d needs a running process": {"-core", files[0], "-d", "1s"},
		"would replace the core":     {"-core", files[0], "-o", files[0]},
		"and nothing else":           {"-core", files[0], "-p", pid},
		"-sysroot is for -core":      {"-p", pid, "-sysroot", folder},
	} {
		if result := invoke(t, append([]string{"retainers"}, args...)...); result.status != 2 || !strings.Contains(result.stderr, want) {
			t.Errorf("want %q: %+v", want, result)
		}
	}
}
