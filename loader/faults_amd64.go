package loader

import (
	"bufio"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

func findFaults() Faults {
	var name unix.Utsname
	unix.Uname(&name) // with no release, the kernel counts as old
	faults := shadowStackFaults(unix.ByteSliceToString(name.Release[:]), hasShadowStacks)
	if faults.ReturnProbes != nil {
		return faults
	}
	killed, err := returnProbeKills(unix.SYS_EXIT_GROUP)
	if err != nil {
		faults.ReturnProbes = explain("test whether return probes kill processes under seccomp", err)
	} else if killed {
		faults.ReturnProbes = errors.New("return probes kill processes under seccomp on this kernel (CVE-2025-21834, fixed in 6.12.14 and 6.13.3)")
	}
	return faults
}

// shadowStackFaults goes by version, so a kernel with a fix backported is only slower than it could be.
func shadowStackFaults(release string, available func() bool) (faults Faults) {
	var major, minor int
	fmt.Sscanf(release, "%d.%d", &major, &minor) // what cannot be read counts as old
	before := func(version ...int) bool { return slices.Compare([]int{major, minor}, version) < 0 }
	if !before(7, 2) || !available() {
		return faults
	}
	faults.Calls = errors.New("a probe on a call kills a process with a shadow stack before Linux 7.2")
	if before(6, 11) {
		faults.ReturnProbes = errors.New("return probes kill processes with a shadow stack before Linux 6.11")
	}
	return faults
}

// hasShadowStacks reports whether processes can have them here, and says yes if in doubt.
func hasShadowStacks() bool {
	cpus, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return true
	}
	defer cpus.Close()
	for lines := bufio.NewScanner(cpus); lines.Scan(); {
		if words := strings.Fields(lines.Text()); len(words) > 0 && words[0] == "flags" {
			return slices.Contains(words, "user_shstk")
		}
	}
	return true
}
