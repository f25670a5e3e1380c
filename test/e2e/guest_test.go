//go:build guest

// These tests change the state of the whole machine, so only test/kerneltest builds them.

package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/allocprof/allocprof/internal/testenv"
)

// requireBootParameter fails the test unless test/kerneltest has booted this kernel with parameter.
func requireBootParameter(t *testing.T, parameter string) {
	t.Helper()
	if !slices.Contains(strings.Fields(textOf(t, "/proc/cmdline")), parameter) {
		t.Fatalf("this test runs only in a guest of test/kerneltest: /proc/cmdline lacks %s", parameter)
	}
}

func requireGuest(t *testing.T) {
	t.Helper()
	requireBootParameter(t, "kerneltest.guest")
}

func writeKernelSetting(t *testing.T, path, value string) {
	t.Helper()
	requireGuest(t)
	if err := os.WriteFile(path, []byte(value), 0); err != nil {
		t.Fatal(err)
	}
}

func TestGuestSoftDirtyAndSwapInAddNoPages(t *testing.T) {
	requireGuest(t)
	testenv.Run(t, "/busybox/mkswap", "/dev/ram0")
	testenv.Run(t, "/busybox/swapon", "/dev/ram0")
	t.Cleanup(func() { testenv.Run(t, "/busybox/swapoff", "/dev/ram0") })
	checkResidentSites(t, "refaults.c", "guest")
}

// From Linux 6.8, one fault can map a folio of several pages that is smaller than a huge page.
func TestGuestLargeFoliosAreSampled(t *testing.T) {
	const directory = "/sys/kernel/mm/transparent_hugepage/"
	writeKernelSetting(t, directory+"hugepages-2048kB/enabled", "never")
	writeKernelSetting(t, directory+"hugepages-64kB/enabled", "always")
	t.Cleanup(func() {
		writeKernelSetting(t, directory+"hugepages-2048kB/enabled", "inherit")
		writeKernelSetting(t, directory+"hugepages-64kB/enabled", "never")
	})
	checkResidentSites(t, "resident.c", "ways")
}

func TestGuestDirectReadsAreSampled(t *testing.T) {
	requireGuest(t)
	checkResidentSites(t, "direct_io.c", "/dev/ram1")
}

func TestGuestNUMABalancing(t *testing.T) {
	const interval, setting = 16 << 10, "/proc/sys/kernel/numa_balancing"
	writeKernelSetting(t, setting, "1")
	t.Cleanup(func() { writeKernelSetting(t, setting, "0") })
	program := start(t, build(t, "refaults.c"), "numa")
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "uprobe")...)
	printed := program.Advance("done")
	profile := s.stop()
	checkResident(t, printed, profile, interval)
	blocks := profile.under("allocate_block")
	if all, whole := blocks.total("alloc_objects"), blocks.under("_start").total("alloc_objects"); all == 0 || whole != all {
		t.Errorf("%d of %d allocations have a whole stack", whole, all)
	}
}

func TestGuestCPUThatWasOffline(t *testing.T) {
	const interval, setting = 16 << 10, "/sys/devices/system/cpu/cpu1/online"
	requireGuest(t)
	program := start(t, build(t, "refaults.c"), "plugin", build(t, "refaults.c", "-shared", "-fPIC"))
	s := attach(t, program.Process.Pid, exact(interval, "-hook", "none")...)
	writeKernelSetting(t, setting, "0")
	writeKernelSetting(t, setting, "1")
	for _, reason := range []string{"lost_page", "mapping_event"} {
		testenv.Eventually(t, "the gap to be counted as "+reason, func() bool {
			return s.metric("allocprof_drops_total", reason) > 0
		})
	}
	printed := program.Advance("done")
	checkResident(t, printed, s.stop(), interval)
}

// Lockdown lasts until the next boot, so this test must run last.
func TestGuestLockdownIsNamed(t *testing.T) {
	requireGuest(t)
	program := start(t, build(t, "refaults.c"), "local")
	if err := unix.Mount("securityfs", "/sys/kernel/security", "securityfs", 0, ""); err != nil {
		t.Fatal(err)
	}
	writeKernelSetting(t, "/sys/kernel/security/lockdown", "confidentiality")
	// A container seldom has securityfs, so the message must not depend on it.
	if err := unix.Unmount("/sys/kernel/security", 0); err != nil {
		t.Fatal(err)
	}
	for _, args := range [][]string{{"check"}, {"-p", fmt.Sprint(program.Process.Pid), "-d", "1s"}} {
		result := invoke(t, args...)
		output := result.stdout + result.stderr
		if result.status == 0 || !strings.Contains(output, "lockdown=integrity") || strings.Contains(output, "verifier") {
			t.Errorf("allocprof %s exited %d; expected a failure that names lockdown and its remedy:\n%s", args[0], result.status, output)
		}
	}
	if result, _ := launch(t, nil, build(t, "touch.c"), "1"); !strings.Contains(result.stderr, "lockdown=integrity") {
		t.Errorf("a command's run does not name lockdown:\n%s", result.stderr)
	}
}

// The counts are deterministic, so the limits need little margin. docs/kernels.md has the results.
func TestGuestInstructionsOfUnprofiledProcess(t *testing.T) {
	requireGuest(t)
	requireBootParameter(t, "kerneltest.icount")
	const podID = "pod0f1e2d3c_4b5a_6978_8796_a5b4c3d2e1f0"
	cgroup := filepath.Join("/sys/fs/cgroup/kubepods.slice/kubepods-burstable.slice", "kubepods-burstable-"+podID+".slice",
		"cri-containerd-"+strings.Repeat("0123456789abcdef", 4)+".scope")
	if err := os.MkdirAll(cgroup, 0o755); err != nil {
		t.Fatal(err)
	}
	// Each level needs the memory controller for the leaf to be a memory cgroup.
	parent := "/sys/fs/cgroup"
	for name := range strings.SplitSeq(strings.TrimPrefix(cgroup, parent+"/"), "/") {
		writeKernelSetting(t, filepath.Join(parent, "cgroup.subtree_control"), "+memory")
		parent = filepath.Join(parent, name)
	}
	binary := build(t, "unprofiled.c")
	countInstructions := func() (counts [3]float64) {
		printed := testenv.Run(t, "sh", "-c", `echo $$ >"$0/cgroup.procs" && exec "$1"`, cgroup, binary)
		if _, err := fmt.Sscan(printed, &counts[0], &counts[1], &counts[2]); err != nil {
			t.Fatalf("%q: %v", printed, err)
		}
		return counts
	}
	baseline := countInstructions()
	s := attach(t, start(t, build(t, "refaults.c"), "local").Process.Pid)
	profiled := countInstructions()
	s.stop()
	for i, operation := range []struct {
		name     string
		maxAdded float64
	}{{"page fault", 1000}, {"mmap and munmap", 1500}, {"madvise", 1000}} {
		added := profiled[i] - baseline[i]
		t.Logf("result: %s: %.0f instructions alone, %.0f beside allocprof (%+.0f%%)", operation.name, baseline[i], profiled[i], 100*added/baseline[i])
		if added > operation.maxAdded {
			t.Errorf("%s: allocprof adds %.0f instructions, expected at most %.0f", operation.name, added, operation.maxAdded)
		}
	}
}
