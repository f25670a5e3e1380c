package e2e

import (
	"math"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// profileGrowth attaches to a program at "ready" and stops at "done".
func profileGrowth(t *testing.T, cmd *exec.Cmd, flags ...string) (view jsonView, log string) {
	t.Helper()
	program := testenv.StartProgram(t, cmd)
	s := attach(t, program.Process.Pid, flags...)
	program.Advance("done")
	s.stop()
	return loadJSONView(t, s.getProfilePath()), s.log()
}

// checkMiB allows five standard deviations of independent samples of 64 KiB in 128 MiB.
func checkMiB(t *testing.T, name string, actualBytes, expectedMiB float64) {
	t.Helper()
	if tolerance := 5 * math.Sqrt(128*mib*(64<<10)); math.Abs(actualBytes-expectedMiB*mib) > tolerance {
		t.Errorf("%s is %.1f MiB, expected %.0f", name, actualBytes/mib, expectedMiB)
	}
}

func TestGrowthInARuntimesHeapBlamesNoFunction(t *testing.T) {
	t.Parallel()
	goProgram := filepath.Join(t.TempDir(), "garbage")
	testenv.Run(t, "env", "CGO_ENABLED=0", "go", "build", "-ldflags=-s -w", "-o", goProgram, "testdata/garbage/garbage.go")
	classes, err := compileJavaOnce()
	if err != nil {
		t.Fatal(err)
	}
	for name, test := range map[string]struct {
		runtime string
		command []string
	}{
		"python": {"Python", []string{"/usr/bin/python3", "testdata/garbage/garbage.py", "20000"}},
		"go":     {"Go", []string{goProgram}},
		"serial": {"Java", []string{"java", "-Xmn128m", "-XX:+UseSerialGC", "-cp", classes, "Garbage"}},
		"zgc":    {"Java", []string{"java", "-Xmx512m", "-XX:+UseZGC", "-cp", classes, "Garbage"}},
	} {
		t.Run(name, func(t *testing.T) {
			view, log := profileGrowth(t, exec.Command(test.command[0], test.command[1:]...), "-interval", "64k")
			cause := view.Account.Cause
			if !strings.Contains(cause, "in the "+test.runtime+" heap") || strings.Contains(cause, "render") || strings.Contains(log, "-allocator") {
				t.Errorf("the cause is %q, and the log:\n%s", cause, log)
			}
			if mapped := view.getPart("anon"); name == "go" {
				checkMiB(t, "the mapping outside the heap", mapped.Change, 32)
			} else {
				checkMiB(t, "the memory outside the heap", mapped.Change+view.getPart("shared").Change, 0)
			}
		})
	}
}

func TestOnlyFreedMemoryIsFragmentation(t *testing.T) {
	t.Parallel()
	binary := build(t, "attribution.c")
	for mode, expected := range map[string]struct {
		part, cause string
		partMiB     float64
		freeMiB     float64
	}{
		"filled-pool": {"heap", "from before the attach", 64, 0},
		"headers":     {"overhead", "allocated by allocate_record", 48, 0},
		"fragmented":  {"live", "likely fragmentation", 4, 60},
		"unwritten":   {"live", "allocated by allocate_record", 80, 0},
		"reallocated": {"live", "allocated by main", 64, 0},
	} {
		t.Run(mode, func(t *testing.T) {
			view, _ := profileGrowth(t, exec.Command(binary, mode), "-hook", "inline", "-interval", "16k", "-max-rate", "0")
			checkMiB(t, expected.part, view.getPart(expected.part).Bytes, expected.partMiB)
			checkMiB(t, "free memory", view.getPart("kept").Bytes, expected.freeMiB)
			if !strings.Contains(view.Account.Cause, expected.cause) {
				t.Errorf("the cause is %q, expected %q", view.Account.Cause, expected.cause)
			}
		})
	}
}

func TestEachPageHasOneOwnerAfterAFork(t *testing.T) {
	t.Parallel()
	binary := build(t, "attribution.c")
	// A mode that begins with "old-" loads its table before the attach. The figures are in MiB.
	for mode, expected := range map[string]struct{ total, change, loaded, copied float64 }{
		"old-rewrite":      {128, 64, 0, 64},
		"rewrite":          {128, 128, 64, 64},
		"old-unmap":        {64, 0, 0, 0},
		"unmap":            {64, 64, 64, 0},
		"old-parent-exits": {64, 0, 0, 0},
		"parent-exits":     {64, 64, 64, 0},
		"child-exits":      {64, 64, 64, 0},
	} {
		t.Run(mode, func(t *testing.T) {
			// The children end once the group's leader has been reaped.
			cmd := exec.Command(binary, mode)
			cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true}
			program := testenv.StartProgram(t, cmd)
			s := attach(t, program.Process.Pid, "-hook", "none", "-interval", "64k")
			program.Advance("done")
			if strings.Contains(mode, "parent-exits") {
				program.Resume()
				s.wait()
			} else {
				s.stop()
			}
			view := loadJSONView(t, s.getProfilePath())
			checkMiB(t, "the total", view.Account.Total.Bytes, expected.total)
			checkMiB(t, "the change", view.Account.Total.Change, expected.change)
			resident := map[string]float64{}
			for _, row := range view.Rows {
				resident[row.Function] += row.Resident.Bytes
			}
			checkMiB(t, "load_table", resident["load_table"], expected.loaded)
			if mode != "child-exits" { // the final profile includes what the child kept at its exit
				checkMiB(t, "update_table", resident["update_table"], expected.copied)
			}
			if strings.Contains(view.Account.Cause, "written by update_table") != (mode == "old-rewrite") && mode != "rewrite" {
				t.Errorf("the cause is %q", view.Account.Cause)
			}
		})
	}
}

func TestBlocksThatThinningHidAreNotFragmentation(t *testing.T) {
	t.Parallel()
	view, _ := profileGrowth(t, exec.Command(build(t, "attribution.c"), "wrapped"), "-hook", "inline")
	checkMiB(t, "free memory", view.getPart("kept").Bytes, 0)
	if strings.Contains(view.Account.Cause, "likely fragmentation") {
		t.Errorf("the cause is %q", view.Account.Cause)
	}
}

func TestMuslHeapIsNoMapping(t *testing.T) {
	t.Parallel()
	binary := filepath.Join(t.TempDir(), "attribution")
	testenv.Run(t, "musl-gcc", "-O1", "-g", "-o", binary, "testdata/attribution.c")
	view, _ := profileGrowth(t, exec.Command(binary, "filled-later"), "-hook", "inline", "-interval", "64k")
	checkMiB(t, "the memory outside the heap", view.getPart("anon").Bytes, 0)
	if !strings.Contains(view.Account.Cause, "in live blocks") {
		t.Errorf("the cause is %q", view.Account.Cause)
	}
}

func TestPythonMappingIsNotItsHeap(t *testing.T) {
	t.Parallel()
	const script = `
import mmap, sys
source, mapping = b"x" * 2**20, mmap.mmap(-1, 64 * 2**20, flags=mmap.MAP_PRIVATE)
print("ready", flush=True), sys.stdin.readline()
for offset in range(0, len(mapping), len(source)):
    memoryview(mapping)[offset:offset + len(source)] = source
print("done", flush=True), sys.stdin.readline()
`
	view, _ := profileGrowth(t, exec.Command("/usr/bin/python3", "-c", script), "-interval", "64k")
	checkMiB(t, "the memory outside the heap", view.getPart("anon").Bytes, 64)
}

func TestExitedChildrenDoNotHideTheirParent(t *testing.T) {
	t.Parallel()
	view, _ := profileGrowth(t, exec.Command(build(t, "attribution.c"), "old-copying-children"), "-hook", "none", "-interval", "64k")
	if total := view.Account.Total.Bytes; total < 64*mib {
		t.Errorf("the total is %.0f bytes, expected at least the parent's 64 MiB", total)
	}
}
