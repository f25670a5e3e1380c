package e2e

import (
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/allocprof/allocprof/internal/testenv"
)

// syscallFilter builds the command line of testdata/syscall_filter.c.
type syscallFilter struct {
	numbers      map[string]string
	rules        []string
	defaultErrno syscall.Errno
}

func newSyscallFilter(t *testing.T) *syscallFilter {
	f := &syscallFilter{numbers: map[string]string{}}
	macros := testenv.Run(t, "gcc", "-dM", "-E", "-include", "asm/unistd.h", "-xc", "/dev/null")
	// On arm64 some numbers are defined through __NR3264_ macros.
	for _, macro := range regexp.MustCompile(`(?m)^#define __NR(?:3264)?_(\w+) (\d+)$`).FindAllStringSubmatch(macros, -1) {
		f.numbers[macro[1]] = macro[2]
	}
	return f
}

// addArgumentRule ignores a system call that this architecture lacks. An errno of 0 allows the call.
func (f *syscallFilter) addArgumentRule(errno syscall.Errno, name string, argumentIndex int, mask, value uint32) {
	if number, exists := f.numbers[name]; exists {
		f.rules = append(f.rules, fmt.Sprintf("%s:%d:%d:%d:%d", number, argumentIndex, mask, value, errno))
	}
}

func (f *syscallFilter) addRules(errno syscall.Errno, names ...string) {
	for _, name := range names {
		f.addArgumentRule(errno, name, 0, 0, 0)
	}
}

// formatPrefix returns the start of a command that runs with the unit's capabilities under the filter.
func (f *syscallFilter) formatPrefix(t *testing.T) string {
	return withOnly(unitSettings(t, shippedUnit, "CapabilityBoundingSet")) +
		fmt.Sprintf("/syscall_filter %d %s -- ", f.defaultErrno, strings.Join(f.rules, " "))
}

// expandSyscallGroups replaces each of systemd's @groups with its system calls.
func expandSyscallGroups(t *testing.T, entries []string) (names []string) {
	for _, entry := range entries {
		if !strings.HasPrefix(entry, "@") {
			names = append(names, entry)
			continue
		}
		listing := testenv.Run(t, testenv.Tool(t, "systemd-analyze"), "syscall-filter", entry)
		members := strings.Fields(regexp.MustCompile(`#.*`).ReplaceAllString(listing, ""))[1:]
		names = append(names, expandSyscallGroups(t, members)...)
	}
	return names
}

// deriveUnitFilter follows systemd.exec(5) for the unit's settings. Those that it leaves out deny
// only changes to the host, such as setting the clock.
func deriveUnitFilter(t *testing.T) *syscallFilter {
	f := newSyscallFilter(t)
	getWords := func(key string) []string { return strings.Fields(strings.Join(unitSettings(t, shippedUnit, key), " ")) }
	if slices.Contains(getWords("RestrictSUIDSGID"), "yes") {
		f.addRules(syscall.ENOSYS, "openat2")
	}
	if slices.Contains(getWords("RestrictNamespaces"), "yes") {
		f.addRules(syscall.EPERM, "setns", "unshare")
		f.addRules(syscall.ENOSYS, "clone3")
	}
	if slices.Contains(getWords("MemoryDenyWriteExecute"), "yes") {
		f.addArgumentRule(syscall.EPERM, "mmap", 2, syscall.PROT_WRITE|syscall.PROT_EXEC, syscall.PROT_WRITE|syscall.PROT_EXEC)
		f.addArgumentRule(syscall.EPERM, "mprotect", 2, syscall.PROT_EXEC, syscall.PROT_EXEC)
	}
	families := map[string]uint32{"AF_UNIX": syscall.AF_UNIX, "AF_INET": syscall.AF_INET, "AF_INET6": syscall.AF_INET6}
	for _, family := range getWords("RestrictAddressFamilies") {
		f.addArgumentRule(0, "socket", 0, math.MaxUint32, families[family])
	}
	f.addRules(syscall.EAFNOSUPPORT, "socket")
	f.addRules(0, expandSyscallGroups(t, getWords("SystemCallFilter"))...)
	f.defaultErrno = syscall.EPERM
	return f
}

// buildRuntimeFilter denies calls that container runtimes' default profiles deny to the DaemonSet's
// capabilities, and openat2, which their older profiles lack.
func buildRuntimeFilter(t *testing.T) *syscallFilter {
	f := newSyscallFilter(t)
	f.addRules(syscall.ENOSYS, "clone3")
	f.addRules(syscall.EPERM, "openat2", "setns", "unshare", "mount", "umount2", "open_tree", "fsopen", "chroot", "pivot_root",
		"open_by_handle_at", "io_uring_setup", "userfaultfd", "keyctl", "get_mempolicy", "move_pages", "fanotify_init", "syslog")
	return f
}

// newSandboxHost returns a private host that runs allocprof with args, under the filter and with a
// private /tmp. Its one service is stripped, and has a debug file and a perf map in the host's /tmp.
func newSandboxHost(t *testing.T, filter *syscallFilter, args string) *fleetHost {
	testenv.Root(t)
	service := build(t, "jit_leak.c", "-Wl,--build-id=0x0123456789abcdef")
	h := newFleetHost(t, service, `
		mkdir -p /usr/lib/debug/.build-id/01; ln -s /tmp/symbols /usr/lib/debug/.build-id/01/23456789abcdef.debug
		chmod 1777 /tmp
		`+asNobody+`/jit_leak &
		/unshare -m --propagation unchanged sh -c "mount -t tmpfs none /tmp && exec `+filter.formatPrefix(t)+`/allocprof `+args+`"
		echo "exit status $?"`)
	testenv.Copy(t, build(t, "syscall_filter.c"), h.root)
	testenv.Copy(t, testenv.Tool(t, "unshare"), h.root) // busybox's fails in a chroot
	testenv.Run(t, "sh", "-ec", `cd "$0"; objcopy --only-keep-debug jit_leak tmp/symbols; objcopy --strip-all jit_leak`, h.root)
	return h
}

func TestSandboxKeepsDebugFilesAndPerfMaps(t *testing.T) {
	for name, newFilter := range map[string]func(*testing.T) *syscallFilter{"unit": deriveUnitFilter, "container runtime": buildRuntimeFilter} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			h := newSandboxHost(t, newFilter(t), "-all -listen $ADDRESS")
			testenv.Start(t, h.Cmd)
			testenv.Eventually(t, "names from the debug file and the perf map", func() bool {
				return strings.Contains(string(fetchIfUp("http://"+h.address+"/api/folded")), "main;generated_function;leak_block")
			})
		})
	}
}

func TestCheckFindsASandboxThatHidesFiles(t *testing.T) {
	t.Parallel()
	filter := deriveUnitFilter(t)
	check := func(expected ...string) {
		h := newSandboxHost(t, filter, "check")
		finish(t, h.Cmd)
		for _, pattern := range expected {
			if !regexp.MustCompile(pattern).MatchString(h.log()) {
				t.Errorf("no match for %q", pattern)
			}
		}
	}
	check(`ok +files`, "exit status 0")
	allowingRules := filter.rules
	filter.rules = nil
	filter.addRules(syscall.EPERM, "readlinkat")
	filter.rules = append(filter.rules, allowingRules...)
	check(`FAIL +files +debug files and perf maps cannot be opened.*not permitted`, "exit status 1")
}
